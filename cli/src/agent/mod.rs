//! `trunkline agent`: the process that the launcher starts on each node. It executes the launcher's
//! instructions, and terminates all of its descendants when its input closes.
//!
//! It has one thread and little memory, which keeps thousands of forks cheap.

mod children;
pub mod link_test;
mod node_check;
pub mod rail_check;
mod ranks;
mod reporter;
mod root;
mod service;
mod spawn;

use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::Signal;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use children::Children;
use ranks::Ranks;
use reporter::Reporter;
use service::NodeService;

use crate::process::{build_runtime, raise_descriptor_limit};
use crate::protocol::messages::{self, Failure, HANDSHAKE, Instruction, Report, Serving};
use crate::signals::{self, SignalListener};
use node_check::NodeChecker;

/// The time between the terminating signal and SIGKILL.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(2);

pub fn run_command() -> anyhow::Result<ExitCode> {
    raise_descriptor_limit();
    build_runtime()?.block_on(async {
        let (mut signals, children) = (SignalListener::install()?, Children::become_subreaper()?);
        disable_output_processing()?;
        let mut output =
            pipe::Sender::from_owned_fd_unchecked(clone_nonblocking(std::io::stdout())?)?;
        output.write_all(HANDSHAKE.as_bytes()).await?;
        let (mut instructions, reporter) = (spawn_instruction_reader()?, Reporter::new(output));

        let mut agent =
            Agent { children, reporter, service: None, ranks: None, node_checker: None };
        if let Err(error) = agent.run_event_loop(&mut instructions, &mut signals).await {
            agent.reporter.queue_report(Report::Failed(Failure::from_node_error(&error)));
        }
        agent.shut_down().await;
        Ok(ExitCode::SUCCESS)
    })
}

/// Under `srun --unbuffered`, standard output is a terminal, which must not alter the frames.
fn disable_output_processing() -> std::io::Result<()> {
    use rustix::termios::{OptionalActions, OutputModes, tcgetattr, tcsetattr};
    let is_slurm_task = std::env::var("SLURM_TASK_PID") == Ok(std::process::id().to_string());
    if let Some(mut attributes) = tcgetattr(std::io::stdout()).ok().filter(|_| is_slurm_task) {
        attributes.output_modes -= OutputModes::OPOST;
        tcsetattr(std::io::stdout(), OptionalActions::Now, &attributes)?;
    }
    Ok(())
}

/// A non-blocking duplicate of `stream`, which is a pipe, a terminal or a socket.
fn clone_nonblocking(stream: impl AsFd) -> std::io::Result<std::os::fd::OwnedFd> {
    rustix::io::ioctl_fionbio(&stream, true)?;
    stream.as_fd().try_clone_to_owned()
}

fn spawn_instruction_reader() -> anyhow::Result<mpsc::Receiver<Instruction>> {
    let input = pipe::Receiver::from_owned_fd_unchecked(clone_nonblocking(std::io::stdin())?)?;
    let (mut input, (instructions, receiver)) = (BufReader::new(input), mpsc::channel(1));
    tokio::spawn(async move {
        while let Ok(Some(instruction)) = messages::read_frame(&mut input).await {
            instructions.send(instruction).await.ok();
        }
    });
    Ok(receiver)
}

struct Agent {
    children: Children,
    reporter: Reporter,
    service: Option<NodeService>,
    ranks: Option<Ranks>,
    node_checker: Option<NodeChecker>,
}

impl Agent {
    /// Returns when the launcher has closed its end, or at the node's first failure.
    async fn run_event_loop(
        &mut self,
        instructions: &mut mpsc::Receiver<Instruction>,
        signals: &mut SignalListener,
    ) -> anyhow::Result<()> {
        loop {
            let is_starting = self.ranks.as_ref().is_some_and(Ranks::is_starting);
            tokio::select! {
                biased;
                instruction = instructions.recv() => match instruction {
                    Some(instruction) => self.handle_instruction(instruction).await?,
                    None => return Ok(()),
                },
                // The agent leads the ranks' process group, so it also receives the signals that it
                // sends.
                signal = signals.next() => if signals::is_terminating(signal) && !self.is_terminating() {
                    bail!("its agent was stopped by signal {}", signal.as_raw());
                },
                () = self.children.wait_for_sigchld() => self.reap_children()?,
                () = tokio::task::yield_now(), if is_starting => {
                    let ranks = self.ranks.as_mut().expect("is_starting implies that ranks exist");
                    ranks.spawn_next_rank(&mut self.reporter);
                }
            }
        }
    }

    fn is_terminating(&self) -> bool {
        self.ranks.as_ref().is_some_and(Ranks::is_terminating)
    }

    async fn handle_instruction(&mut self, instruction: Instruction) -> anyhow::Result<()> {
        match (instruction, &mut self.service, &mut self.ranks) {
            (Instruction::Probe { socket }, ..) => {
                self.service = NodeService::find(socket).await?;
                self.reporter.queue_report(Report::Probed(
                    self.service.as_ref().map(NodeService::get_summary),
                ));
            }
            (Instruction::Serve(config), service, _) => {
                if let Some(config) = config {
                    *service = Some(NodeService::start(config).await?);
                }
                let service = service.as_ref().context("it has no service")?.get_summary();
                let uid = rustix::process::getuid().as_raw();
                self.reporter.queue_report(Report::Serving(Serving { service, uid }));
            }
            (Instruction::FindRoot(root), Some(service), _) => {
                let (socket, own_service) = (service.socket().to_owned(), service.get_summary());
                let sender = self.reporter.clone_sender();
                tokio::spawn(async move {
                    let report = match root::find_root_address(&socket, &own_service, &root).await {
                        Ok(address) => Report::RootFound(address),
                        Err(error) => Report::Failed(Failure::from_node_error(&error)),
                    };
                    sender.send(&report).await;
                });
            }
            (Instruction::Start(start), Some(service), ranks @ None) => {
                if start.report_progress {
                    service
                        .report_progress(start.program.job.clone(), self.reporter.clone_sender());
                }
                let ranks = ranks.insert(Ranks::new(start, service.socket())?);
                if let Some(cores) = ranks.get_unused_cores() {
                    service.set_affinity(&cores)?;
                }
            }
            (Instruction::Input(bytes), _, Some(ranks)) => ranks.queue_input(bytes),
            (Instruction::Signal(signal), _, ranks) => {
                if let Some((ranks, signal)) = ranks.as_mut().zip(Signal::from_named_raw(signal)) {
                    ranks.send_signal(signal);
                }
            }
            (Instruction::Check(task), ..) => {
                let result =
                    self.node_checker.get_or_insert_with(NodeChecker::start).submit_task(task);
                let sender = self.reporter.clone_sender();
                tokio::spawn(async move {
                    if let Ok(result) = result.await {
                        sender.send(&Report::Checked(result)).await;
                    }
                });
            }
            _ => bail!("the launcher sent an instruction that is invalid in the agent's state"),
        }
        Ok(())
    }

    fn reap_children(&mut self) -> anyhow::Result<()> {
        let exit_statuses = self.children.reap_exited_children();
        let service =
            self.service.as_mut().map_or(Ok(()), |service| service.handle_exits(&exit_statuses));
        if let Some(ranks) = &mut self.ranks {
            // Report the service's exit, not the rank failures that it causes.
            if service.is_err() {
                ranks.send_signal(Signal::TERM);
            }
            ranks.handle_exits(&exit_statuses, &mut self.reporter);
        }
        service
    }

    /// Terminates the ranks, then the private service, then all other descendants.
    async fn shut_down(mut self) {
        if let Some(ranks) = self.ranks.as_mut().filter(|ranks| !ranks.is_terminating()) {
            ranks.send_signal(Signal::TERM);
        }
        let deadline = Instant::now() + TERMINATION_TIMEOUT;
        self.wait_while(deadline, |agent| agent.ranks.as_ref().is_some_and(Ranks::is_running))
            .await;
        self.ranks.iter().for_each(Ranks::kill);
        self.service.iter_mut().for_each(NodeService::stop);
        let deadline = Instant::now() + TERMINATION_TIMEOUT;
        self.wait_while(deadline, |agent| {
            agent.service.as_ref().is_some_and(NodeService::is_running)
        })
        .await;
        self.children.kill_all_children().await;
        drop(self.service);
        self.reporter.finish().await;
    }

    async fn wait_while(&mut self, deadline: Instant, condition: impl Fn(&Self) -> bool) {
        while condition(self) {
            tokio::select! {
                () = self.children.wait_for_sigchld() => drop(self.reap_children()),
                () = sleep_until(deadline) => return,
            }
        }
    }
}
