//! The service that a node's ranks use: the node's own, or a private one for the job's life.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::Pid;
use tempfile::TempDir;
use trunkline_proto::grpc::StatusRequest;
use trunkline_server::ClusterKey;

use super::reporter::ReportSender;
use crate::protocol::messages::{PrivateServiceConfig, Progress, Report, ServiceSummary};
use crate::{service_client, signals};

const PROGRESS_POLL_INTERVAL: Duration = Duration::from_millis(300);

pub struct NodeService {
    socket: PathBuf,
    summary: ServiceSummary,
    /// A private service, while it runs. It stops when its standard input closes.
    process: Option<Child>,
    _directory: Option<TempDir>,
}

/// The output of `trunkline serve --announce`.
impl NodeService {
    pub async fn find(socket: Option<OsString>) -> anyhow::Result<Option<Self>> {
        let socket = socket.map_or_else(trunkline_proto::socket::find_socket, PathBuf::from);
        let status = match service_client::fetch_status(&socket, StatusRequest::default()).await {
            Err(error) if service_client::is_not_running(&error) => return Ok(None),
            status => status?,
        };
        let peer_addresses = status.peer_addresses.iter().flat_map(|text| text.parse()).collect();
        let summary = ServiceSummary { node_id: status.node, peer_addresses };
        Ok(Some(Self { socket, summary, process: None, _directory: None }))
    }

    pub async fn start(
        PrivateServiceConfig { key, settings }: PrivateServiceConfig,
    ) -> anyhow::Result<Self> {
        let directory = create_private_directory()?;
        let (socket, key_file) =
            (directory.path().join("socket"), directory.path().join("cluster.key"));
        if let Some(key) = key {
            ClusterKey::parse(&key)?.write(&key_file)?;
        }
        let mut key_setting = OsString::from("key_file=");
        key_setting.push(key_file);
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--config", "/dev/null", "--announce", "--until-stdin-closes"]);
        command.arg("--socket").arg(&socket).arg("--set").arg(key_setting);
        let defaults = ["metrics_listen=off", "log_level=error"].into_iter();
        let settings = defaults.chain(settings.iter().map(String::as_str));
        command.args(settings.flat_map(|setting| ["--set", setting]));
        // It must not report to systemd in the name of a unit that runs the job.
        command.env_remove("NOTIFY_SOCKET");
        // In its own process group, it does not receive the signals that terminate the ranks.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut process = command.spawn().context("cannot start a private service")?;

        let mut line = String::new();
        BufReader::new(process.stdout.take().expect("stdout is piped")).read_line(&mut line)?;
        if line.is_empty() {
            bail!(
                "its private service {} during start-up",
                signals::describe_exit(process.wait()?).0
            );
        }
        let service = Self::find(Some(socket.into())).await?;
        let service = service.context("its private service stopped during start-up")?;
        Ok(Self { process: Some(process), _directory: Some(directory), ..service })
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn get_summary(&self) -> ServiceSummary {
        self.summary.clone()
    }

    /// Reports the progress of `job`'s bootstrap until it has finished.
    pub fn report_progress(&self, job: String, sender: ReportSender) {
        let socket = self.socket.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(PROGRESS_POLL_INTERVAL).await;
                let request = StatusRequest { job: job.clone(), ..StatusRequest::default() };
                let Ok(status) = service_client::fetch_status(&socket, request).await else {
                    continue;
                };
                // A program may compute for long before its first rank joins.
                let Some(job) = status.jobs.into_iter().next() else { continue };
                let is_waiting = job.phase == "gathering";
                let progress = Progress { joined: job.joined, missing_ranks: job.missing_ranks };
                sender.send(&Report::Progress(is_waiting.then_some(progress))).await;
                if !is_waiting {
                    return;
                }
            }
        });
    }

    /// Sets the CPU affinity of a private service's threads to `cores`.
    pub fn set_affinity(&self, cores: &rustix::thread::CpuSet) -> anyhow::Result<()> {
        let Some(process) = &self.process else { return Ok(()) };
        for task in std::fs::read_dir(format!("/proc/{}/task", process.id()))? {
            let thread = Pid::from_raw(task?.file_name().to_string_lossy().parse()?);
            match rustix::thread::sched_setaffinity(thread, cores) {
                Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                Err(error) => {
                    return Err(error)
                        .context("cannot set the CPU affinity of its private service");
                }
            }
        }
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn stop(&mut self) {
        self.process.iter_mut().for_each(|process| process.stdin = None);
    }

    /// Fails if the private service is among the processes in `exit_statuses`.
    pub fn handle_exits(&mut self, exit_statuses: &[(Pid, ExitStatus)]) -> anyhow::Result<()> {
        let service_pid = self.process.as_ref().map(Pid::from_child);
        let Some((_, status)) = exit_statuses.iter().find(|(pid, _)| Some(*pid) == service_pid)
        else {
            return Ok(());
        };
        self.process = None;
        bail!("its private service {}", signals::describe_exit(*status).0)
    }
}

/// Creates a temporary directory with mode 0700.
fn create_private_directory() -> anyhow::Result<TempDir> {
    let parent = std::path::absolute(std::env::temp_dir())?;
    let mut builder = tempfile::Builder::new();
    builder.prefix("trunkline-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let context = || format!("cannot create a directory in {}; set TMPDIR", parent.display());
    builder.tempdir_in(&parent).with_context(context)
}
