//! Owns the connections to the agents during a check, and runs their tasks in lockstep.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use tokio::sync::mpsc;

use super::results::{LinkResult, NodeResult};
use super::rounds::schedule_rounds;
use crate::launcher::connection::{AgentEvent, Connector, build_agent_command};
use crate::launcher::host_options::HostOptions;
use crate::launcher::layout::Layout;
use crate::launcher::output::Printer;
use crate::process::get_host_name;
use crate::protocol::check::{CheckResult, CheckTask, LinkTest, NodeError, NodeInfo};
use crate::protocol::messages::{Instruction, Report};

/// How many waits, each bounded by `--timeout`, one task may make in sequence.
const TIMEOUTS_PER_TASK: u32 = 5;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
const UNEXPECTED_REPORT: &str = "its agent sent a report that does not match the task";

pub struct Coordinator<'a> {
    options: &'a HostOptions,
    timeout: Duration,
    names: Vec<String>,
    /// The channel to each node's agent, or the error that ended it.
    agents: Vec<Result<mpsc::UnboundedSender<Instruction>, String>>,
    events: mpsc::UnboundedReceiver<(usize, AgentEvent)>,
}

impl<'a> Coordinator<'a> {
    pub fn start(options: &'a HostOptions, timeout: Duration) -> anyhow::Result<Self> {
        let hosts = match options.read()? {
            None => vec![None],
            Some(file) => {
                let nodes = Layout::from_host_file(file, None)?.nodes;
                nodes.into_iter().map(|node| Some(node.host)).collect()
            }
        };
        let (connector, events) = Connector::new(options, Printer::start(0, false).0);
        let mut coordinator =
            Self { options, timeout, names: Vec::new(), agents: Vec::new(), events };
        for (index, host) in hosts.into_iter().enumerate() {
            let command = build_agent_command(options, host.as_ref())?;
            coordinator.agents.push(Ok(connector.connect(index, command)));
            coordinator.names.push(host.map_or_else(get_host_name, |host| host.name));
        }
        Ok(coordinator)
    }

    pub async fn inspect_nodes(&mut self, socket: Option<OsString>) -> Vec<NodeResult> {
        let Self { options, timeout, .. } = *self;
        let task = |node| (node, CheckTask::Inspect { socket: socket.clone(), timeout });
        let count = self.agents.len();
        let login_timeout =
            options.start_timeout.saturating_mul(count.div_ceil(options.fan_out.get()) as u32);
        let results = self.run_tasks((0..count).map(task).collect(), login_timeout).await;
        let nodes = results.into_iter().map(|(node, result)| NodeResult {
            name: self.names[node].clone(),
            info: match result {
                Ok(CheckResult::Inspected(info)) => info.map(|info| *info),
                Ok(CheckResult::LinkTested { .. }) => {
                    Err(NodeError::Login(UNEXPECTED_REPORT.into()))
                }
                Err(reason) => Err(NodeError::Login(reason)),
            },
        });
        nodes.collect()
    }

    /// Tests the links between those `nodes` that have a peer port and an endpoint.
    pub async fn test_links(&mut self, nodes: &[NodeResult], all_pairs: bool) -> Vec<LinkResult> {
        let eligible_nodes = nodes.iter().enumerate().filter_map(|(index, node)| {
            let info = node.info.as_ref().ok().filter(|info| info.peer_address.is_some())?;
            Some((index, info, info.address.as_ref().ok()?))
        });
        let eligible_nodes: Vec<(usize, &NodeInfo, &Vec<u8>)> = eligible_nodes.collect();
        let (mut links, timeout) = (Vec::new(), self.timeout);
        for pairs in schedule_rounds(eligible_nodes.len(), all_pairs) {
            let task = |local: usize, remote: usize| {
                let link_test = LinkTest {
                    peer_address: eligible_nodes[remote].2.clone(),
                    is_initiator: local < remote,
                    timeout,
                };
                (eligible_nodes[local].0, CheckTask::LinkTest(link_test))
            };
            let tasks = pairs.iter().flat_map(|&[a, b]| [task(a, b), task(b, a)]);
            let mut results = self.run_tasks(tasks.collect(), Duration::ZERO).await;
            for pair in pairs {
                let node_indices = pair.map(|end| eligible_nodes[end].0);
                let [(local_mtu, local_error, result), (remote_mtu, remote_error, remote_result)] =
                    node_indices.map(|node| {
                        match results.remove(&node).expect("each task has a result") {
                            Ok(CheckResult::LinkTested { mtu_bytes, probe_error, result }) => {
                                (mtu_bytes, probe_error, result)
                            }
                            Ok(CheckResult::Inspected(_)) => {
                                (None, None, Err(UNEXPECTED_REPORT.into()))
                            }
                            Err(reason) => {
                                (None, None, Err(format!("{}: {reason}", self.names[node])))
                            }
                        }
                    });
                links.push(LinkResult {
                    node_names: node_indices.map(|node| self.names[node].clone()),
                    is_rdma_capable: pair
                        .iter()
                        .all(|end| !eligible_nodes[*end].1.ports.is_empty()),
                    mtu_bytes: [local_mtu, remote_mtu],
                    probe_errors: [local_error, remote_error],
                    result: Some(result.and_then(|measurement| remote_result.map(|_| measurement))),
                });
            }
        }
        links
    }

    /// Sends each task to its node, and returns each node's result or error.
    async fn run_tasks(
        &mut self,
        tasks: Vec<(usize, CheckTask)>,
        extra_timeout: Duration,
    ) -> BTreeMap<usize, Result<CheckResult, String>> {
        let (mut results, mut pending_nodes) = (BTreeMap::new(), std::collections::BTreeSet::new());
        for (node, task) in tasks {
            match &self.agents[node] {
                Ok(agent) => {
                    agent.send(Instruction::Check(task)).ok();
                    pending_nodes.insert(node);
                }
                Err(reason) => drop(results.insert(node, Err(reason.clone()))),
            }
        }
        let task_timeout =
            self.timeout.saturating_mul(TIMEOUTS_PER_TASK).saturating_add(extra_timeout);
        let mut deadline = std::pin::pin!(tokio::time::sleep(task_timeout));
        while let Some(&first) = pending_nodes.first() {
            let (node, result) = tokio::select! {
                biased;
                Some((node, event)) = self.events.recv() => (node, match event {
                    AgentEvent::Report(Report::Checked(result)) => Ok(result),
                    AgentEvent::Report(Report::Failed(failure)) => Err(failure.message),
                    AgentEvent::Report(_) => Err(UNEXPECTED_REPORT.into()),
                    AgentEvent::Closed(Ok(())) => Err("the connection to its agent was lost".into()),
                    AgentEvent::Closed(Err(error)) => Err(format!("{error:#}")),
                }),
                () = &mut deadline => {
                    let timeout = humantime::format_duration(task_timeout);
                    (first, Err(format!("its agent did not respond in {timeout}")))
                }
            };
            if let (Err(reason), Ok(_)) = (&result, &self.agents[node]) {
                self.agents[node] = Err(reason.clone());
            }
            if pending_nodes.remove(&node) {
                results.insert(node, result);
            }
        }
        results
    }

    /// Closes the agents' input, and waits up to `SHUTDOWN_TIMEOUT` for them to exit.
    pub async fn finish(mut self) {
        self.agents.clear();
        let all_exited = async { while self.events.recv().await.is_some() {} };
        tokio::time::timeout(SHUTDOWN_TIMEOUT, all_exited).await.ok();
    }
}
