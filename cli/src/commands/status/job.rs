//! [`JobReport`] is one job on all of its nodes: its parts, its ranks' waits and the conclusion.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::conclusion::find_conclusion;
use super::ranks::{Activity, AwaitedRank, Rank, RankWait, resolve_ranks};
use crate::cluster::jobs::ClusterJob;
use crate::cluster::links::LinkProblems;
use crate::format::{format_duration, format_lines, format_size, format_table};
use crate::status_summary::{describe_job_problems, get_user_name};

pub(super) struct JobReport<'a> {
    job: ClusterJob<'a>,
    ranks: Vec<Rank<'a>>,
    links: LinkProblems,
}

impl<'a> JobReport<'a> {
    pub(super) fn new(job: ClusterJob<'a>) -> Self {
        let parts = job.parts.iter().filter_map(|part| Some((&part.contact.as_ref()?.node, part)));
        let nodes: HashSet<_> = parts.clone().map(|(node, _)| node).collect();
        let mut links = LinkProblems::default();
        // A job on one node uses no link.
        for (node, part) in parts.filter(|_| nodes.len() > 1) {
            let trunks = part.trunks.iter().filter(|trunk| nodes.contains(&trunk.node));
            links.add_node((node, &part.host), trunks, &part.rails);
        }
        Self { ranks: resolve_ranks(&job), job, links }
    }

    pub(super) fn find_conclusion(&self) -> String {
        find_conclusion(&self.job, &self.ranks, &self.links)
    }

    pub(super) fn to_json(&self) -> Value {
        let part = self.job.get_first_part();
        json!({ "job": part.name, "uid": part.uid, "conclusion": self.find_conclusion() })
    }

    pub(super) fn format_sections(&self) -> Vec<String> {
        let mut sections = vec![
            format_lines("", [self.format_title()]),
            self.format_parts(),
            self.format_traffic(),
            self.format_ranks(),
        ];
        let links = self.links.list_descriptions();
        sections.extend((!links.is_empty()).then(|| format_lines("warning: ", links)));
        sections.push(format_lines("Conclusion: ", [self.find_conclusion() + "."]));
        sections
    }

    fn format_title(&self) -> String {
        let (part, node_count) = (self.job.get_first_part(), self.job.parts.len());
        let mut title = format!("Job {} of user {}", part.name, get_user_name(part));
        if part.slurm_job != 0 {
            title += &format!(", in Slurm job {}", part.slurm_job);
        }
        let size = match &part.kind[..] {
            "open" => format!("Endpoints: {}", self.ranks.len()),
            "mpi" => format!("MPI ranks: {}", part.size),
            _ => format!("Ranks: {}", part.size),
        };
        format!("{title}. {size}. Nodes: {node_count}.")
    }

    fn format_parts(&self) -> String {
        let rows = self.job.parts.iter().map(|part| {
            [
                part.host.clone(),
                part.phase.clone(),
                part.ranks.clone(),
                format_size(part.network_sent_bytes),
                format_size(part.network_received_bytes),
                format_size(part.local_bytes),
                describe_job_problems(part),
            ]
        });
        format_table(["HOST", "PHASE", "RANKS", "OUT", "IN", "LOCAL", "NOTE"], rows)
    }

    fn format_traffic(&self) -> String {
        let rows = self.job.parts.iter().flat_map(|part| {
            part.sent_by_protocol.iter().chain(&part.sent_by_route).map(|(path, sent)| {
                [part.host.clone(), path.clone(), sent.count.to_string(), format_size(sent.bytes)]
            })
        });
        format_table(["HOST", "SENT BY", "MESSAGES", "BYTES"], rows)
    }

    fn format_ranks(&self) -> String {
        let rows = self.ranks.iter().map(|rank| {
            let (state, duration) = match &rank.activity {
                Activity::Waiting(wait) => ("waiting", Some(wait.duration)),
                Activity::Running => ("running", None),
                Activity::Idle(duration) => ("computing", Some(*duration)),
                Activity::Stopped => ("stopped", None),
                Activity::Awaited => ("awaited", None),
                Activity::Attaching => ("attaching", None),
                Activity::Ended => ("ended", None),
            };
            [
                rank.rank.unwrap_or(rank.endpoint.number).to_string(),
                rank.host.into(),
                rank.endpoint.pid.to_string(),
                state.into(),
                duration.map(|duration| format_duration(duration.as_secs())).unwrap_or_default(),
                format_size(rank.unexpected_bytes),
                rank.get_wait().map(|wait| self.describe_wait(wait)).unwrap_or_default(),
            ]
        });
        let id_heading = if self.job.get_first_part().size == 0 { "ENDPOINT" } else { "RANK" };
        format_table([id_heading, "HOST", "PID", "STATE", "FOR", "UNEXPECTED", "WAITS FOR"], rows)
    }

    fn describe_wait(&self, wait: &RankWait) -> String {
        let descriptions = wait.peers.iter().map(|&(peer, is_receiver)| {
            let name = match peer {
                AwaitedRank::Found(index) => self.ranks[index].format_name(),
                AwaitedRank::Missing(Some(rank)) => format!("rank {rank}"),
                AwaitedRank::Missing(None) => "an endpoint that was not found".into(),
            };
            if is_receiver {
                format!("{name} to receive")
            } else {
                format!("a message from {name}")
            }
        });
        match Vec::from_iter(descriptions).join("; ") {
            text if !text.is_empty() => text,
            _ if self.job.get_first_part().kind == "mpi" => "unknown".into(),
            _ => wait.description.clone(),
        }
    }
}
