//! The links and rails that have a problem, as the nodes at their ends report them.

use std::collections::BTreeMap;

use trunkline_proto::grpc::{RailStatus, StatusReply, TrunkStatus};

use crate::status_summary::{describe_trunk_problem, get_problem, get_trunk_name};

/// What the two ends say of one link.
struct LinkProblem {
    hosts: [String; 2],
    is_down: bool,
    /// Each end's host, and its description.
    reports: Vec<(String, String)>,
}

#[derive(Default)]
pub struct LinkProblems {
    /// By the ids of the two nodes, in order.
    links: BTreeMap<[String; 2], LinkProblem>,
    rails: Vec<String>,
}

impl LinkProblems {
    pub fn from_replies<'a>(replies: impl Iterator<Item = &'a StatusReply>) -> Self {
        let mut problems = Self::default();
        for StatusReply { node, host, trunks, rails, .. } in replies {
            problems.add_node((node, host), trunks, rails);
        }
        problems
    }

    /// Adds what the node with the id `node` and the name `host` reports.
    pub fn add_node<'a>(
        &mut self,
        (node, host): (&str, &str),
        trunks: impl IntoIterator<Item = &'a TrunkStatus>,
        rails: &[RailStatus],
    ) {
        for trunk in trunks.into_iter().filter(|trunk| trunk.state != "closed") {
            let problem = describe_trunk_problem(trunk);
            if problem.is_empty() {
                continue;
            }
            let (mut ids, mut hosts) =
                ([node.into(), trunk.node.clone()], [host.into(), get_trunk_name(trunk)]);
            ids.sort();
            hosts.sort();
            let link = LinkProblem { hosts, is_down: false, reports: Vec::new() };
            let link = self.links.entry(ids).or_insert(link);
            link.is_down |=
                trunk.state != "up" || trunk.health.as_ref().is_some_and(|health| health.is_silent);
            link.reports.push((host.into(), problem));
        }
        let rails = rails.iter().map(|rail| (&rail.name, get_problem(&rail.health)));
        let rails = rails.filter(|(_, problem)| !problem.is_empty());
        self.rails
            .extend(rails.map(|(name, problem)| {
                format!("the rail {name} of {host} is degraded: {problem}")
            }));
    }

    /// One description for each link, those that are down first, and then for each rail.
    pub fn list_descriptions(&self) -> Vec<String> {
        let links = [true, false].into_iter().flat_map(|is_down| self.iterate_links(is_down));
        links.map(LinkProblem::describe_problem).chain(self.rails.iter().cloned()).collect()
    }

    /// One sentence for the links that are down, if there are any.
    pub fn summarize_down_links(&self) -> Option<String> {
        summarize_links(self.iterate_links(true).collect(), "down")
    }

    /// One sentence for the links that work badly, or else for the first such rail.
    pub fn summarize_degraded_links(&self) -> Option<String> {
        summarize_links(self.iterate_links(false).collect(), "degraded")
            .or_else(|| self.rails.first().cloned())
    }

    fn iterate_links(&self, is_down: bool) -> impl Iterator<Item = &LinkProblem> {
        self.links.values().filter(move |link| link.is_down == is_down)
    }
}

impl LinkProblem {
    fn describe_problem(&self) -> String {
        let ([first, second], state) =
            (&self.hosts, if self.is_down { "down" } else { "degraded" });
        let reports = self.reports.iter().map(|(host, problem)| format!("at {host}: {problem}"));
        let reports = Vec::from_iter(reports).join("; ");
        format!("the link between {first} and {second} is {state} ({reports})")
    }
}

fn summarize_links(links: Vec<&LinkProblem>, state: &str) -> Option<String> {
    let (first, count) = (links.first()?, links.len());
    let is_common = |host: &&String| links.iter().all(|link| link.hosts.contains(host));
    Some(match first.hosts.iter().find(is_common) {
        _ if count == 1 => first.describe_problem(),
        Some(host) => format!(
            "{count} links are {state}, and all end at {host}, so look at its cable, port and service"
        ),
        None => format!("{count} links are {state}; for one, {}", first.describe_problem()),
    })
}
