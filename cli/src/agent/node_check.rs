//! Runs the tasks of `trunkline check` on a dedicated thread, because endpoint calls block.

use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::oneshot;
use trunkline::Endpoint;
use trunkline_proto::socket::find_socket;

use super::link_test::{get_route_mtu, probe_peer_port, run_link_test};
use crate::protocol::check::{CheckResult, CheckTask, NodeError, NodeInfo};
use crate::service_client::{self, BlockingClient};

/// Closing an endpoint blocks indefinitely if a link is broken, so the wait for it is bounded.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct NodeChecker {
    tasks: Option<mpsc::Sender<(CheckTask, oneshot::Sender<CheckResult>)>>,
    /// Disconnects when the thread has closed its endpoint.
    close_receiver: mpsc::Receiver<()>,
}

impl NodeChecker {
    pub fn start() -> Self {
        let (tasks, queue) = mpsc::channel::<(CheckTask, oneshot::Sender<CheckResult>)>();
        let (exit_guard, close_receiver) = mpsc::channel();
        std::thread::spawn(move || {
            let mut attachment = None;
            for (task, reply) in queue {
                reply.send(run_task(task, &mut attachment)).ok();
            }
            drop(attachment);
            drop(exit_guard);
        });
        Self { tasks: Some(tasks), close_receiver }
    }

    pub fn submit_task(&self, task: CheckTask) -> oneshot::Receiver<CheckResult> {
        let (reply, result) = oneshot::channel();
        self.tasks.as_ref().map(|tasks| tasks.send((task, reply)).ok());
        result
    }
}

impl Drop for NodeChecker {
    fn drop(&mut self) {
        self.tasks = None;
        self.close_receiver.recv_timeout(CLOSE_TIMEOUT).ok();
    }
}

fn run_task(task: CheckTask, attachment: &mut Option<(BlockingClient, Endpoint)>) -> CheckResult {
    match (task, &mut *attachment) {
        (CheckTask::Inspect { socket, timeout }, _) => {
            let service = BlockingClient::new(socket.map_or_else(find_socket, Into::into), timeout);
            let status =
                service.fetch_status().map_err(|error| {
                    match service_client::is_not_running(&error) {
                        true => NodeError::NotRunning(format!(
                            "no service is running at {:?}",
                            service.socket()
                        )),
                        false => NodeError::Service(format!("{error:#}")),
                    }
                });
            CheckResult::Inspected(status.map(|status| {
                let job = format!("trunkline-check-{}", std::process::id());
                let address = Endpoint::open_at(service.socket(), &job).map(|endpoint| {
                    attachment.insert((service, endpoint)).1.address().to_bytes().into()
                });
                Box::new(NodeInfo::new(status, address.map_err(|error| error.to_string())))
            }))
        }
        (CheckTask::LinkTest(link_test), Some((service, endpoint))) => {
            let result =
                run_link_test(&link_test, service, endpoint).map_err(|error| format!("{error:#}"));
            // A link that has failed needs no second finding.
            let probe_error =
                result.as_ref().ok().and_then(|_| probe_peer_port(&link_test, service).err());
            CheckResult::LinkTested {
                mtu_bytes: get_route_mtu(&link_test.peer_address),
                probe_error: probe_error.map(|error| format!("{error:#}")),
                result,
            }
        }
        (CheckTask::LinkTest(_), None) => CheckResult::LinkTested {
            mtu_bytes: None,
            probe_error: None,
            result: Err("the node check has no open endpoint".into()),
        },
    }
}
