//! Chooses how a node's agent is started: as a child process, through `srun`, or through ssh.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use tokio::process::Command;
use trunkline::launcher::is_local_address;

use super::allocation;
use super::host_options::HostOptions;
use super::hostfile::Host;
use crate::process::get_host_name;

/// Many hosts cannot share one terminal for passwords, so ssh must fail rather than ask.
const DEFAULT_SSH_COMMAND: &str = "ssh -T -o BatchMode=yes -o ServerAliveInterval=30";
/// A name that takes longer to resolve is left to ssh, for which it may be an alias.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

pub struct AgentCommand {
    executable_path: PathBuf,
    login: Login,
}

enum Login {
    Local,
    Srun(Command),
    Shell(Command),
    /// The command is not needed if the name turns out to be this node's.
    ShellUnlessLocal(Command, String),
}

/// The command that starts the agent for `host`, or for a node on loopback.
pub fn build_agent_command(
    hosts: &HostOptions,
    host: Option<&Host>,
) -> anyhow::Result<AgentCommand> {
    let executable_path = std::env::current_exe().context("cannot find the trunkline program")?;
    let remote_path = hosts.remote_path.as_ref().unwrap_or(&executable_path);
    let login = match (host, &hosts.rsh) {
        (None, _) => Login::Local,
        (Some(host), Some(rsh)) => Login::Shell(build_shell_command(rsh, host, remote_path)?),
        (Some(host), None) => choose_login(host, remote_path)?,
    };
    Ok(AgentCommand { executable_path, login })
}

fn choose_login(host: &Host, remote_path: &Path) -> anyhow::Result<Login> {
    let ssh_command = build_shell_command(DEFAULT_SSH_COMMAND, host, remote_path)?;
    Ok(match host.name.as_str() {
        _ if host.user.is_some() || host.ssh_port.is_some() => Login::Shell(ssh_command),
        name if allocation::is_current_node(name) => Login::Local,
        name if allocation::contains_node(name) => {
            let mut command = allocation::build_srun_command(name);
            command.arg(remote_path);
            Login::Srun(command)
        }
        name if is_own_name(name) => Login::Local,
        name => Login::ShellUnlessLocal(ssh_command, name.into()),
    })
}

fn build_shell_command(rsh: &str, host: &Host, remote_path: &Path) -> anyhow::Result<Command> {
    let arguments = shlex::split(rsh).filter(|arguments| !arguments.is_empty());
    let arguments = arguments.with_context(|| format!("--rsh {rsh:?} is not a command"))?;
    let mut command = Command::new(&arguments[0]);
    command.args(&arguments[1..]);
    if let Some(port) = host.ssh_port {
        command.args(["-p", &port.to_string()]);
    }
    command.arg(match &host.user {
        Some(user) => format!("{user}@{}", host.name),
        None => host.name.clone(),
    });
    // Only this path is parsed by the remote shell. The job's arguments are sent in frames.
    let quoted_path = shlex::bytes::try_quote(remote_path.as_os_str().as_bytes())?;
    command.arg(OsString::from_vec(quoted_path.into()));
    Ok(command)
}

fn is_own_name(name: &str) -> bool {
    let host_name = get_host_name();
    let short_name = host_name.split('.').next().unwrap_or_default();
    [&host_name, short_name, "localhost"].iter().any(|own_name| own_name.eq_ignore_ascii_case(name))
}

async fn resolves_to_this_node(name: String) -> bool {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // Unlike tokio's blocking pool, a detached thread does not delay the launcher's exit.
    std::thread::spawn(move || {
        let addresses = std::net::ToSocketAddrs::to_socket_addrs(&(name, 0));
        sender.send(addresses.into_iter().flatten().any(|address| is_local_address(address.ip())))
    });
    tokio::time::timeout(LOOKUP_TIMEOUT, receiver).await == Ok(Ok(true))
}

impl AgentCommand {
    /// Whether the agent gets the launcher's environment, with its own node's values where Slurm
    /// sets any, such as `CUDA_VISIBLE_DEVICES`.
    pub fn inherits_environment(&self) -> bool {
        matches!(self.login, Login::Srun(_))
    }

    pub(super) async fn into_command(self) -> Command {
        let mut command = match self.login {
            Login::Srun(command) | Login::Shell(command) => command,
            Login::Local => Command::new(self.executable_path),
            Login::ShellUnlessLocal(command, name) => {
                let is_local = resolves_to_this_node(name).await;
                if is_local { Command::new(self.executable_path) } else { command }
            }
        };
        // In its own process group, it receives terminal signals only once, through the launcher.
        command.arg("agent").stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        command
    }
}
