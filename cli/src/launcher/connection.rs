//! The launcher's connection to one node: starts its agent, and forwards messages.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

use super::host_options::HostOptions;
use super::login::AgentCommand;
pub use super::login::build_agent_command;
use super::output::Printer;
use crate::protocol::messages::{self, HANDSHAKE, HANDSHAKE_PREFIX, Instruction, Report};
use crate::signals;

/// How much a login script may print before the agent starts.
const MAX_BANNER_BYTES: u64 = 1 << 20;

/// An event from the connection to one agent.
pub enum AgentEvent {
    Report(Report),
    /// The agent has ended, or never started.
    Closed(anyhow::Result<()>),
}

/// Opens connections to agents, and holds the state that they share.
#[derive(Clone)]
pub struct Connector {
    events: mpsc::UnboundedSender<(usize, AgentEvent)>,
    pub printer: Printer,
    /// Bounds the logins in progress. Closing it cancels those that have not begun.
    pub login_permits: Arc<Semaphore>,
    start_timeout: Duration,
}

impl Connector {
    /// Also returns the receiver of all nodes' events.
    pub fn new(
        hosts: &HostOptions,
        printer: Printer,
    ) -> (Self, mpsc::UnboundedReceiver<(usize, AgentEvent)>) {
        let (events, event_receiver) = mpsc::unbounded_channel();
        let login_permits =
            Arc::new(Semaphore::new(hosts.fan_out.get().min(Semaphore::MAX_PERMITS)));
        (
            Self { events, printer, login_permits, start_timeout: hosts.start_timeout },
            event_receiver,
        )
    }

    /// Starts a node's agent. Dropping the returned sender makes it terminate its ranks and exit.
    pub fn connect(
        &self,
        node: usize,
        command: AgentCommand,
    ) -> mpsc::UnboundedSender<Instruction> {
        let (instructions, queue) = mpsc::unbounded_channel();
        let connector = self.clone();
        tokio::spawn(async move {
            let result = connector.run_agent(node, command, queue).await;
            connector.events.send((node, AgentEvent::Closed(result))).ok();
        });
        instructions
    }

    async fn run_agent(
        &self,
        node: usize,
        command: AgentCommand,
        instructions: mpsc::UnboundedReceiver<Instruction>,
    ) -> anyhow::Result<()> {
        let Ok(login) = self.login_permits.acquire().await else { return Ok(()) };
        let mut command = command.into_command().await;
        let program = command.as_std().get_program().display().to_string();
        let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
        let group =
            child.id().and_then(|id| Pid::from_raw(id as i32)).expect("the child is not reaped");
        let result =
            self.exchange_messages(node, (&program, &mut child), instructions, login).await;
        if result.is_err() {
            // Kills a hung login, or the descendants of a killed agent.
            kill_process_group(group, Signal::KILL).ok();
        }
        result
    }

    async fn exchange_messages(
        &self,
        node: usize,
        (program, child): (&str, &mut Child),
        mut instructions: mpsc::UnboundedReceiver<Instruction>,
        login: SemaphorePermit<'_>,
    ) -> anyhow::Result<()> {
        let mut input = child.stdin.take().expect("stdin is piped");
        let mut output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        let mut forwarder = tokio::spawn(async move {
            while let Some(instruction) = instructions.recv().await {
                // The agent's exit is detected as EOF on its output.
                messages::write_frame(&mut input, &instruction).await.ok();
            }
        });
        let has_handshake = tokio::select! {
            result = tokio::time::timeout(self.start_timeout, read_handshake(&mut output)) => {
                let timeout = humantime::format_duration(self.start_timeout);
                result.ok().with_context(|| {
                    format!("the login timed out after {timeout}; check the host, or raise --start-timeout")
                })??
            }
            _ = &mut forwarder => bail!("the job ended during the login"),
        };
        let login_hint = match program {
            "srun" => "the Slurm job is running and can start another step",
            _ => "you can log in without a password",
        };
        ensure!(
            has_handshake,
            "{program} {} before trunkline started; check that {login_hint}, \
             and that trunkline is at the same path there or at --remote-path",
            wait_and_describe_exit(child).await?
        );
        drop(login);

        while let Some(report) = messages::read_frame(&mut output).await? {
            match report {
                Report::Output(output) => self.printer.print(output).await,
                report => drop(self.events.send((node, AgentEvent::Report(report)))),
            }
        }
        if !child.wait().await?.success() {
            bail!(
                "the connection to its agent was lost: {program} {}",
                wait_and_describe_exit(child).await?
            );
        }
        Ok(())
    }
}

async fn wait_and_describe_exit(child: &mut Child) -> std::io::Result<String> {
    Ok(signals::describe_exit(child.wait().await?).0)
}

/// Discards login output up to the handshake line. Returns false at EOF.
async fn read_handshake(output: &mut BufReader<ChildStdout>) -> anyhow::Result<bool> {
    let mut banner = output.take(MAX_BANNER_BYTES);
    let mut line = Vec::new();
    while banner.read_until(b'\n', &mut line).await? > 0 {
        if line.ends_with(HANDSHAKE.as_bytes()) {
            return Ok(true);
        }
        if let Some((_, version)) = String::from_utf8_lossy(&line).split_once(HANDSHAKE_PREFIX) {
            let (version, local_version) = (version.trim(), env!("CARGO_PKG_VERSION"));
            bail!("it has trunkline {version:?}, and this node {local_version}; see --remote-path");
        }
        line.clear();
    }
    ensure!(banner.limit() > 0, "its login script printed {MAX_BANNER_BYTES} bytes or more");
    Ok(false)
}
