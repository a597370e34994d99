//! Executes a plan: starts its services and workers, injects its faults, and collects the results.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::process::{ChildStdin, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use trunkline::Endpoint;
use trunkline_tests::{Cluster, Network, Process, poll_until};

use crate::address_files::withdraw_address;
use crate::history::{Operation, Record, list_pending_operations, parse_history, read_clock};
use crate::mpi_job::{MpiJob, MpiPrograms};
use crate::plan::{JobKind, LONG_TIMEOUT, Plan};
use crate::schedule::{Action, Direction};

/// How long after the last step a job may still run. It allows for two timeouts in a row.
pub const FINISH_TIMEOUT: Duration = Duration::from_secs(2 * LONG_TIMEOUT.as_secs() + 10);
/// How long a step waits for workers at most. It affects only where faults fall, and no check.
const STEP_TIMEOUT: Duration = Duration::from_millis(500);
const WAIT_INTERVAL: Duration = Duration::from_millis(250);
const HOST_NAMES: [&str; 4] = ["node0", "node1", "node2", "node3"];
const PEER_PORT: u16 = 7470;

/// All times are from [`read_clock`].
pub struct Outcome {
    pub start_time: Duration,
    /// When each step was executed, and what it did.
    pub timeline: Vec<(Duration, String)>,
    /// The longest that a wait of [`WAIT_INTERVAL`] took after the last step.
    longest_wait: Duration,
    pub nodes: Vec<NodeOutcome>,
    pub jobs: Vec<JobOutcome>,
}

impl Outcome {
    /// Whether load stretched the schedule, or paused the machine, for so long that the run was no
    /// longer well within [`LONG_TIMEOUT`].
    pub fn has_overrun(&self) -> bool {
        let (last_step_time, _) = self.timeline.last().expect("a schedule has steps");
        *last_step_time - self.start_time + self.longest_wait > LONG_TIMEOUT * 2 / 3
    }
}

#[derive(Default)]
pub struct NodeOutcome {
    /// Each from before the signal that ended a service until after its successor was ready.
    pub outages: Vec<Range<Duration>>,
    pub was_killed: bool,
    /// Whether a service exited without having been told to.
    pub has_crashed: bool,
    pub log: String,
}

#[derive(Default)]
pub struct JobOutcome {
    /// By rank, the time before the signal.
    pub kill_times: HashMap<usize, Duration>,
    /// One for each rank, or for an MPI job's launcher.
    pub processes: Vec<ProcessOutcome>,
}

pub struct ProcessOutcome {
    /// `None` if it was still running after [`FINISH_TIMEOUT`].
    pub status: Option<ExitStatus>,
    pub history: Vec<Record>,
    /// What it printed apart from its history.
    pub output: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ServiceState {
    Running,
    Stopped,
    Terminated,
}

/// The fields are dropped in this order.
struct Runner<'a> {
    plan: &'a Plan,
    workers: HashMap<(usize, usize), Process>,
    /// The standard input of each worker, until its job is told to finish.
    inputs: HashMap<(usize, usize), ChildStdin>,
    /// The workers that have been started since the last fault.
    attaching_workers: Vec<(usize, usize)>,
    mpi_jobs: HashMap<usize, MpiJob>,
    cluster: Cluster,
    network: Network,
    states: Vec<ServiceState>,
    /// The hosts on which each filter is installed.
    filters: HashMap<usize, Vec<usize>>,
    outcome: Outcome,
}

pub fn run_plan(plan: &Plan, programs: &MpiPrograms) -> Outcome {
    let mut runner = Runner::start(plan, programs);
    let mut previous_time = Duration::ZERO;
    for step in &plan.steps {
        std::thread::sleep(step.time - std::mem::replace(&mut previous_time, step.time));
        if step.action.is_fault() {
            runner.wait_for_attaches();
        }
        runner.outcome.timeline.push((read_clock(), format!("{:?}", step.action)));
        runner.execute_action(&step.action);
    }
    runner.collect_outcome()
}

fn get_peer_address(node: usize) -> String {
    format!("{}:{PEER_PORT}", Network::get_bridged_address(node))
}

fn connect_trunks(cluster: &Cluster) {
    let mut endpoints: Vec<_> =
        (0..cluster.nodes.len()).map(|node| cluster.open_endpoint(node, "setup")).collect();
    let addresses: Vec<_> = endpoints.iter().map(Endpoint::address).collect();
    for (node, endpoint) in endpoints.iter_mut().enumerate() {
        // Under load a short `link_timeout` may expire, which only leaves a trunk to be made later.
        let _ = addresses[..node]
            .iter()
            .try_for_each(|address| {
                let peer = endpoint.connect(address)?;
                endpoint.send::<u8>(peer, 0, &[])
            })
            .and_then(|()| endpoint.flush());
    }
}

impl<'a> Runner<'a> {
    fn start(plan: &'a Plan, programs: &MpiPrograms) -> Self {
        let network = Network::create_bridged_network(&HOST_NAMES[..plan.nodes.len()]);
        let mut cluster = Cluster::start(0, &[]);
        for (node, settings) in plan.nodes.iter().enumerate() {
            let listen_setting = format!("peer_listen={}", get_peer_address(node));
            let assignments = settings.to_assignments();
            let mut settings = vec!["transport=tcp", "metrics_listen=off", &listen_setting];
            settings.extend(assignments.iter().map(String::as_str));
            cluster.add_node(&network.hosts[node].get_command_prefix(), &settings);
        }

        let mut mpi_jobs = HashMap::new();
        for (index, job) in plan.jobs.iter().enumerate() {
            if let JobKind::Mpi(mpi) = job.kind {
                mpi_jobs.insert(index, MpiJob::launch(mpi, job, &cluster, programs));
            }
        }
        if plan.has_trunks {
            connect_trunks(&cluster);
        }
        let outcome = Outcome {
            start_time: read_clock(),
            timeline: Vec::new(),
            longest_wait: Duration::ZERO,
            nodes: plan.nodes.iter().map(|_| NodeOutcome::default()).collect(),
            jobs: plan.jobs.iter().map(|_| JobOutcome::default()).collect(),
        };
        let states = vec![ServiceState::Running; plan.nodes.len()];
        let (workers, inputs, attaching_workers, filters) = Default::default();
        Self {
            plan,
            workers,
            inputs,
            attaching_workers,
            mpi_jobs,
            cluster,
            network,
            states,
            filters,
            outcome,
        }
    }

    /// Faults overlap, so an action may find nothing to do.
    fn execute_action(&mut self, action: &Action) {
        match *action {
            Action::StartRank { job, rank } => self.start_rank(job, rank),
            Action::ContinueJoin { job, rank } => {
                // It fails only if the worker has exited.
                let _ = (&self.inputs[&(job, rank)]).write_all(b"\n");
            }
            Action::AwaitJoins { job } => self.wait_for_joins(job),
            Action::FinishJob { job } => {
                self.mpi_jobs.get(&job).into_iter().for_each(MpiJob::request_finish);
                self.inputs.retain(|(owner, _), _| *owner != job);
            }
            Action::SignalRank { job, rank, signal } => self.signal_rank(job, rank, signal),
            Action::SignalService { node, signal } => {
                if self.states[node] != ServiceState::Terminated {
                    self.cluster.nodes[node].process.send_signal(signal);
                    let is_stopped = signal == Signal::STOP;
                    self.states[node] =
                        if is_stopped { ServiceState::Stopped } else { ServiceState::Running };
                }
            }
            Action::TerminateService { node, signal } => self.terminate_service(node, signal),
            Action::StartService { node, ref settings } => {
                if self.states[node] == ServiceState::Terminated {
                    self.cluster.nodes[node].settings.extend(settings.to_assignments());
                    self.cluster.nodes[node].restart();
                    self.states[node] = ServiceState::Running;
                    let outage = self.outcome.nodes[node].outages.last_mut();
                    outage.expect("the termination began one").end = read_clock();
                }
            }
            Action::Partition { filter, node, ref peers, direction } => {
                let match_sources = |nodes: &[usize]| {
                    let addresses =
                        nodes.iter().map(|&node| Network::get_bridged_address(node).to_string());
                    format!("ip saddr {{ {} }}", addresses.collect::<Vec<_>>().join(", "))
                };
                let expressions = [match_sources(peers), match_sources(&[node])];
                self.add_filter(filter, node, peers, direction, expressions);
            }
            Action::StallConnection { filter, node, peer, choice, direction } => {
                let mut connections = self.network.hosts[node].list_connections();
                connections
                    .retain(|[_, remote]| *remote.ip() == Network::get_bridged_address(peer));
                if let Some(&[local, remote]) = connections.get(choice % connections.len().max(1)) {
                    self.outcome.timeline.push((
                        read_clock(),
                        format!("stalled {local} - {remote} of {connections:?}"),
                    ));
                    let expressions = [(remote, local), (local, remote)].map(|(source, target)| {
                        let (address, source, target) = (source.ip(), source.port(), target.port());
                        format!("ip saddr {address} tcp sport {source} tcp dport {target}")
                    });
                    self.add_filter(filter, node, &[peer], direction, expressions);
                }
            }
            Action::RemoveFilter { filter } => {
                for host in self.filters.remove(&filter).unwrap_or_default() {
                    self.network.hosts[host].remove_filter(&format!("fault{filter}"));
                }
            }
        }
    }

    fn get_job_directory(&self, job: usize) -> PathBuf {
        let directory = self.cluster.directory().join(format!("job{job}"));
        std::fs::create_dir_all(&directory).expect("the cluster's directory is writable");
        directory
    }

    fn start_rank(&mut self, job: usize, rank: usize) {
        let (plan, program) = (&self.plan.jobs[job], std::env::current_exe().unwrap());
        let (node, size) = (plan.nodes[rank], plan.nodes.len());
        let mut command =
            self.cluster.build_rank_command(node, &format!("job{job}"), (rank, size), program);
        command.env("TRUNKLINE_ROOT", get_peer_address(plan.root_node));
        command.env("TRUNKLINE_WAIT", "block").args(["worker", &self.plan.seed.to_string()]);
        command.args([job.to_string(), rank.to_string()]).arg(self.get_job_directory(job));
        let mut worker = Process::start(&mut command);
        self.inputs.insert((job, rank), worker.take_stdin());
        self.workers.insert((job, rank), worker);
        self.attaching_workers.push((job, rank));
    }

    /// Gives the ranks that were just started time to attach, so that load does not move a fault
    /// from their join to before it.
    fn wait_for_attaches(&mut self) {
        let mut attaching_workers = std::mem::take(&mut self.attaching_workers);
        poll_until(STEP_TIMEOUT, || {
            attaching_workers.retain(|&(job, rank)| {
                // The first two records are the start and the end of the attach.
                self.states[self.plan.jobs[job].nodes[rank]] == ServiceState::Running
                    && self.workers[&(job, rank)].stdout().lines().count() < 2
            });
            attaching_workers.is_empty().then_some(())
        });
    }

    fn wait_for_joins(&mut self, job: usize) {
        self.wait_for_attaches();
        let has_fault = !self.filters.is_empty()
            || self.states.iter().any(|state| *state != ServiceState::Running);
        let is_joining = |rank| {
            list_pending_operations(&parse_history(&self.workers[&(job, rank)].stdout()))
                .contains(&Operation::Join)
        };
        let ranks = 0..self.plan.jobs[job].nodes.len();
        poll_until(STEP_TIMEOUT, || (has_fault || !ranks.clone().any(is_joining)).then_some(()));
    }

    fn signal_rank(&mut self, job: usize, rank: usize, signal: Signal) {
        let time = read_clock();
        if let Some(mpi_job) = self.mpi_jobs.get(&job) {
            mpi_job.signal_rank(rank, signal);
        } else if let Some(worker) = self.workers.get_mut(&(job, rank)) {
            worker.send_signal(signal);
        } else {
            return;
        }
        if signal == Signal::KILL {
            self.outcome.jobs[job].kill_times.entry(rank).or_insert(time);
            withdraw_address(&self.get_job_directory(job), rank);
        }
    }

    fn terminate_service(&mut self, node: usize, signal: Signal) {
        if std::mem::replace(&mut self.states[node], ServiceState::Terminated)
            == ServiceState::Terminated
        {
            return;
        }
        let (service, outcome) = (&mut self.cluster.nodes[node], &mut self.outcome.nodes[node]);
        outcome.outages.push(read_clock()..Duration::MAX);
        outcome.has_crashed |= !service.process.is_running();
        outcome.was_killed |= signal == Signal::KILL;
        service.process.send_signal(signal);
        // A stopped service handles TERM only once it runs.
        service.stop(Signal::CONT);
        let status = service.process.wait_for_exit(Duration::ZERO);
        outcome.has_crashed |=
            signal == Signal::TERM && !status.is_some_and(|status| status.success());
        outcome.log += &service.read_log();
    }

    /// `expressions` match what `node` gets from `peers`, and what they get from it.
    fn add_filter(
        &mut self,
        filter: usize,
        node: usize,
        peers: &[usize],
        direction: Direction,
        [inbound, outbound]: [String; 2],
    ) {
        let node_filter = (direction != Direction::Outbound).then_some((node, &inbound));
        let peer_filters = peers.iter().filter(|_| direction != Direction::Inbound);
        for (host, expression) in peer_filters.map(|&peer| (peer, &outbound)).chain(node_filter) {
            self.network.hosts[host].add_filter(&format!("fault{filter}"), expression);
            self.filters.entry(filter).or_default().push(host);
        }
    }

    fn collect_outcome(mut self) -> Outcome {
        // Counting waits, not the time, means that a pause of the whole machine is no hang.
        let mut remaining_waits = FINISH_TIMEOUT.as_millis() / WAIT_INTERVAL.as_millis();
        let longest_wait = &mut self.outcome.longest_wait;
        let mut wait_for_exit = |process: &mut Process| loop {
            let start = Instant::now();
            let status = process.wait_for_exit(WAIT_INTERVAL);
            *longest_wait = start.elapsed().max(*longest_wait);
            if status.is_some() || remaining_waits == 0 {
                return status;
            }
            remaining_waits -= 1;
        };
        for (job, outcome) in self.outcome.jobs.iter_mut().enumerate() {
            if let Some(mpi_job) = self.mpi_jobs.get_mut(&job) {
                let status =
                    wait_for_exit(&mut mpi_job.launcher).or_else(|| mpi_job.kill_idle_launcher());
                let output = mpi_job.launcher.stdout() + &mpi_job.launcher.stderr();
                outcome.processes.push(ProcessOutcome { status, history: Vec::new(), output });
                continue;
            }
            for rank in 0..self.plan.jobs[job].nodes.len() {
                let worker = self.workers.get_mut(&(job, rank)).expect("every rank has a step");
                let (status, history) = (wait_for_exit(worker), parse_history(&worker.stdout()));
                outcome.processes.push(ProcessOutcome { status, history, output: worker.stderr() });
            }
        }
        for (service, outcome) in self.cluster.nodes.iter_mut().zip(&mut self.outcome.nodes) {
            outcome.has_crashed |= !service.process.is_running();
            outcome.log += &service.read_log();
        }
        self.outcome
    }
}
