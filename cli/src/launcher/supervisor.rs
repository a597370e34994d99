//! The launcher's event loop: advances all nodes through each step together, and terminates the
//! job.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use trunkline_server::ClusterKey;

use super::allocation::WITHHELD_VARIABLES;
use super::connection::{AgentEvent, Connector, build_agent_command};
use super::host_options::HostOptions;
use super::input;
use super::layout::Layout;
use super::output::{Printer, print_warning};
use crate::protocol::messages::{
    Failure, Instruction, PrivateServiceConfig, Program, Report, ServiceSummary, Serving, Start,
};
use crate::signals::{self, SignalListener};

/// How long a terminated job waits for unresponsive nodes.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// The options of `trunkline run` that apply to the launch, not to the program.
pub struct LaunchOptions<'a> {
    pub hosts: &'a HostOptions,
    /// `KEY=VALUE` settings, which only a private service can apply.
    pub private_settings: Vec<String>,
    /// Start private services even if every node has a usable service.
    pub force_private_services: bool,
    pub bind_ranks: bool,
    pub label_output: bool,
}

pub async fn run_job(
    options: &LaunchOptions<'_>,
    layout: &Layout,
    program: Program,
) -> anyhow::Result<ExitCode> {
    let mut signals = SignalListener::install()?;
    let (printer, mut printer_result) = Printer::start(layout.size(), options.label_output);
    let partial_line = printer.get_partial_line();
    let (connector, mut event_receiver) = Connector::new(options.hosts, printer);
    let mut job = Supervisor::connect(options, layout, program, connector)?;

    let mut input = input::spawn_input_reader();
    let mut is_printing = true;
    while job.connector.is_some() || is_printing {
        tokio::select! {
            biased;
            signal = signals.next() => job.forward_signal(signal),
            result = &mut printer_result, if is_printing => {
                is_printing = false;
                if let Ok(Err(error)) = result {
                    job.handle_output_error(&error);
                }
            }
            Some((node, event)) = event_receiver.recv() => job.handle_event(node, event),
            Some(bytes) = input.recv(), if job.is_input_requested => {
                job.is_input_requested = false;
                job.send_instruction(0, Instruction::Input(bytes));
            }
            () = sleep_until(job.deadline.unwrap_or_else(Instant::now)), if job.deadline.is_some() => {
                if job.is_interrupted || !job.is_output_blocked() {
                    break;
                }
                job.deadline = Some(Instant::now() + SHUTDOWN_TIMEOUT);
            }
        }
    }
    let is_blocked = is_printing && job.is_output_blocked();
    let Some(Termination { message, exit_code }) = job.termination else {
        return Ok(ExitCode::SUCCESS);
    };
    if let Some(message) = message.filter(|_| !is_blocked) {
        partial_line.finish();
        print_warning(&message);
    }
    Ok(exit_code.into())
}

/// The first cause of the job's termination.
struct Termination {
    message: Option<String>,
    exit_code: u8,
}

struct Supervisor<'a> {
    options: &'a LaunchOptions<'a>,
    layout: &'a Layout,
    program: Program,
    /// Dropped when the last agent has exited, which lets the printer finish.
    connector: Option<Connector>,
    /// One per node, until the job is over.
    instructions: Vec<mpsc::UnboundedSender<Instruction>>,
    probe_results: Vec<(usize, Option<ServiceSummary>)>,
    /// By node: whether its agent has the launcher's environment already.
    has_environment: Vec<bool>,
    services: BTreeMap<usize, Serving>,
    /// By node: where it reaches the root's service. `None` for a job on one node.
    root_addresses: BTreeMap<usize, Option<SocketAddr>>,
    done_count: usize,
    closed_count: usize,
    is_input_requested: bool,
    termination: Option<Termination>,
    is_interrupted: bool,
    deadline: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    fn connect(
        options: &'a LaunchOptions<'a>,
        layout: &'a Layout,
        program: Program,
        connector: Connector,
    ) -> anyhow::Result<Self> {
        let socket = std::env::var_os("TRUNKLINE_SOCKET").filter(|path| !path.is_empty());
        let socket = socket.map(std::path::absolute).transpose()?.map(Into::into);
        let (mut instructions, mut has_environment) = (Vec::new(), Vec::new());
        for (index, node) in layout.nodes.iter().enumerate() {
            let host = Some(&node.host).filter(|_| !layout.is_loopback_only);
            let command = build_agent_command(options.hosts, host)?;
            has_environment.push(command.inherits_environment());
            instructions.push(connector.connect(index, command));
            instructions[index].send(Instruction::Probe { socket: socket.clone() }).ok();
        }
        Ok(Self {
            options,
            layout,
            program,
            connector: Some(connector),
            instructions,
            probe_results: Vec::new(),
            has_environment,
            services: BTreeMap::new(),
            root_addresses: BTreeMap::new(),
            done_count: 0,
            closed_count: 0,
            is_input_requested: false,
            termination: None,
            is_interrupted: false,
            deadline: None,
        })
    }

    fn handle_event(&mut self, node: usize, event: AgentEvent) {
        let node_count = self.layout.nodes.len();
        match event {
            AgentEvent::Report(Report::Probed(probed)) => {
                self.probe_results.push((node, probed));
                if self.probe_results.len() == node_count {
                    let private_service = self.select_private_service();
                    (0..node_count).for_each(|node| {
                        self.send_instruction(node, Instruction::Serve(private_service.clone()))
                    });
                }
            }
            AgentEvent::Report(Report::Serving(serving)) => {
                self.services.insert(node, serving);
                if self.services.len() == node_count {
                    self.find_root_addresses();
                }
            }
            AgentEvent::Report(Report::RootFound(address)) => {
                self.record_root_address(node, Some(address))
            }
            AgentEvent::Report(Report::InputConsumed) => self.is_input_requested = true,
            AgentEvent::Report(Report::Progress(progress)) => {
                self.connector
                    .as_ref()
                    .expect("an agent is running")
                    .printer
                    .show_progress(progress);
            }
            AgentEvent::Report(Report::Failed(failure)) => self.handle_failure(node, failure),
            AgentEvent::Report(Report::Done) => {
                self.done_count += 1;
                // Services run until all nodes are done, as they may still be delivering to other
                // nodes.
                if self.done_count == node_count {
                    self.instructions.clear();
                }
            }
            AgentEvent::Report(Report::Output(_)) => unreachable!("the connection prints output"),
            AgentEvent::Report(Report::Checked(_)) => {
                unreachable!("only `check` sends check tasks")
            }
            AgentEvent::Closed(result) => {
                if self.done_count < node_count {
                    let error = result
                        .err()
                        .unwrap_or_else(|| anyhow!("the connection to its agent was lost"));
                    self.handle_failure(node, Failure::from_node_error(&error));
                }
                self.closed_count += 1;
                if self.closed_count == node_count {
                    self.connector = None;
                }
            }
        }
    }

    fn send_instruction(&self, node: usize, instruction: Instruction) {
        if let Some(instructions) = self.instructions.get(node) {
            instructions.send(instruction).ok();
        }
    }

    /// The private service that every node must start, or `None` if all have a usable service.
    fn select_private_service(&self) -> Option<PrivateServiceConfig> {
        let has_peers = self.layout.nodes.len() > 1;
        let mut settings = self.options.private_settings.clone();
        if settings.is_empty() && !self.options.force_private_services {
            let is_usable =
                |service: &ServiceSummary| !has_peers || !service.peer_addresses.is_empty();
            let (node, _) = self
                .probe_results
                .iter()
                .find(|(_, probe_result)| !probe_result.as_ref().is_some_and(is_usable))?;
            // A private service has no cluster key, so it cannot work with the others.
            let name = &self.layout.nodes[*node].host.name;
            if self.probe_results.iter().any(|(_, probe_result)| probe_result.is_some()) {
                print_warning(&format!(
                    "{name} has no service that reaches other nodes, \
                     so this job gets private ones on all of its nodes"
                ));
            } else if std::env::var_os("TRUNKLINE_SOCKET").is_some_and(|path| !path.is_empty()) {
                print_warning("no service is at TRUNKLINE_SOCKET; starting a private one");
            }
        }
        if has_peers {
            let address = if self.layout.is_loopback_only { "127.0.0.1:0" } else { "[::]:0" };
            settings.insert(0, format!("peer_listen={address}"));
        }
        Some(PrivateServiceConfig {
            key: has_peers.then(|| ClusterKey::generate().to_text()),
            settings,
        })
    }

    /// Fails the job before any rank starts if its nodes cannot meet.
    fn find_root_addresses(&mut self) {
        let Serving { service: root, uid: root_uid } = &self.services[&0];
        if let Some((&node, Serving { uid, .. })) =
            self.services.iter().find(|(_, serving)| serving.uid != *root_uid)
        {
            let error = anyhow!(
                "the login has user id {uid}, but that on {} has {root_uid}; all ranks of a job \
                 must have the same user id",
                self.layout.nodes[0].host.name
            );
            return self.handle_failure(node, Failure::from_node_error(&error));
        }
        let (root, node_count) = (root.clone(), self.layout.nodes.len());
        for node in 0..node_count {
            if self.layout.is_loopback_only || self.services[&node].service.node_id == root.node_id
            {
                let address = root.peer_addresses.first().filter(|_| node_count > 1);
                self.record_root_address(node, address.copied());
            } else {
                self.send_instruction(node, Instruction::FindRoot(root.clone()));
            }
        }
    }

    fn record_root_address(&mut self, node: usize, address: Option<SocketAddr>) {
        self.root_addresses.insert(node, address);
        if self.root_addresses.len() == self.layout.nodes.len() {
            self.start_ranks();
        }
    }

    fn start_ranks(&mut self) {
        let size = self.program.size;
        for (index, node) in self.layout.nodes.iter().enumerate() {
            // Nodes on loopback share this machine's cores.
            let first_core = if self.layout.is_loopback_only { node.ranks[0] } else { 0 };
            let mut program = self.program.clone();
            if self.has_environment[index] {
                program
                    .environment
                    .retain(|(name, _)| WITHHELD_VARIABLES.iter().any(|withheld| name == withheld));
            }
            let start = Start {
                program,
                ranks: node.ranks.clone(),
                root: self.root_addresses[&index]
                    .map(|address| address.to_string())
                    .unwrap_or_default(),
                first_core: self.options.bind_ranks.then_some(first_core),
                is_line_buffered: size > 1,
                report_progress: index == 0 && size > 1 && io::stderr().is_terminal(),
            };
            self.send_instruction(index, Instruction::Start(start));
        }
        self.is_input_requested = true;
    }

    fn forward_signal(&mut self, signal: Signal) {
        (0..self.instructions.len())
            .for_each(|node| self.send_instruction(node, Instruction::Signal(signal.as_raw())));
        if signals::is_terminating(signal) {
            // A second signal exits at once. Agents terminate their ranks without the launcher.
            let timeout = if self.is_interrupted { Duration::ZERO } else { SHUTDOWN_TIMEOUT };
            self.terminate_job(None, signals::get_exit_code(signal.as_raw()));
            (self.is_interrupted, self.deadline) = (true, Some(Instant::now() + timeout));
        }
    }

    fn is_output_blocked(&self) -> bool {
        self.connector.as_ref().is_none_or(|connector| connector.printer.is_queue_full())
    }

    fn handle_failure(&mut self, node: usize, Failure { rank, message, exit_code }: Failure) {
        let host = &self.layout.nodes[node].host.name;
        let message = match rank {
            Some(rank) => format!("rank {rank} on {host} {message}"),
            None => format!("{host}: {message}"),
        };
        self.terminate_job(Some(message), exit_code);
    }

    fn handle_output_error(&mut self, error: &io::Error) {
        match error.kind() {
            io::ErrorKind::BrokenPipe => {
                self.terminate_job(None, signals::get_exit_code(libc::SIGPIPE))
            }
            _ => self.terminate_job(Some(format!("cannot write the job's output: {error}")), 1),
        }
    }

    fn terminate_job(&mut self, message: Option<String>, exit_code: u8) {
        self.termination.get_or_insert(Termination { message, exit_code });
        self.deadline.get_or_insert(Instant::now() + SHUTDOWN_TIMEOUT);
        self.instructions.clear();
        self.connector.iter().for_each(|connector| connector.login_permits.close());
    }
}
