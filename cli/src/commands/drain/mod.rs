//! `trunkline drain`: makes the service refuse new jobs, and waits for the running ones.
//!
//! Between two steps, a Slurm job has no job in the service. So the Slurm jobs that are running when
//! the drain begins may start further steps, and the drain waits for them too.

mod slurm;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use trunkline_proto::grpc::{DrainRequest, JobStatus, SlurmJob, StatusRequest};

use crate::format::{abbreviate_list, escape_control_characters};
use crate::process::print;
use crate::service_client;
use crate::status_summary::get_user_name;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Slurm's controller is asked after a tenth of the time so far, within these bounds.
const MIN_SLURM_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SLURM_INTERVAL: Duration = Duration::from_secs(30);
/// How long the service may be unreachable. The drain state persists across a restart.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct DrainArguments {
    /// Accept new jobs again
    #[arg(long, conflicts_with_all = ["timeout", "ignore_slurm"])]
    cancel: bool,
    /// Fail if jobs are still running after this time; the node keeps refusing new ones
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Do not ask Slurm for its running jobs, and refuse their further steps too
    #[arg(long)]
    ignore_slurm: bool,
    #[command(flatten)]
    socket: service_client::SocketOption,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(arguments: DrainArguments) -> anyhow::Result<ExitCode> {
    let socket = arguments.socket.resolve_path();
    if arguments.cancel {
        send_request(&socket, DrainRequest { cancel: true, ..Default::default() }).await?;
        return print("The node accepts new jobs.\n");
    }
    let mut slurm_jobs = Vec::new();
    if !arguments.ignore_slurm {
        match slurm::list_running_jobs().await {
            Ok(jobs) => slurm_jobs = jobs,
            Err(error) => {
                eprintln!("warning: further steps of Slurm jobs will be refused: {error:#}")
            }
        }
    }
    let request = DrainRequest { slurm_jobs: slurm_jobs.clone(), ..Default::default() };
    send_request(&socket, request).await?;
    wait_for_jobs(&socket, slurm_jobs, arguments.timeout).await?;
    print("The node has no jobs, and accepts none until `drain --cancel`.\n")
}

async fn send_request(socket: &Path, request: DrainRequest) -> anyhow::Result<()> {
    let reply = service_client::connect_client(socket).await?.drain(request).await;
    reply.map(drop).map_err(service_client::convert_rpc_error)
}

async fn wait_for_jobs(
    socket: &Path,
    mut slurm_jobs: Vec<SlurmJob>,
    timeout: Option<Duration>,
) -> anyhow::Result<()> {
    let start_time = Instant::now();
    let (mut last_reply_time, mut last_slurm_time) = (start_time, start_time);
    let (mut printed_jobs, mut ended_jobs) = (String::new(), Vec::new());
    loop {
        let slurm_interval =
            (start_time.elapsed() / 10).clamp(MIN_SLURM_INTERVAL, MAX_SLURM_INTERVAL);
        if !slurm_jobs.is_empty() && last_slurm_time.elapsed() >= slurm_interval {
            // While Slurm does not answer, its jobs count as running.
            if let Ok(running_jobs) = slurm::list_running_jobs().await {
                ended_jobs.extend(slurm_jobs.extract_if(.., |job| !running_jobs.contains(job)));
            }
            last_slurm_time = Instant::now();
        }
        let is_overdue = timeout.is_some_and(|timeout| start_time.elapsed() >= timeout);
        let status = match service_client::fetch_status(socket, StatusRequest::default()).await {
            Err(_) if last_reply_time.elapsed() < RESTART_TIMEOUT && !is_overdue => {
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
            result => result?,
        };
        last_reply_time = Instant::now();
        ensure!(status.draining, "the drain was cancelled");
        if !ended_jobs.is_empty() {
            let ended_slurm_jobs = std::mem::take(&mut ended_jobs);
            send_request(socket, DrainRequest { ended_slurm_jobs, ..Default::default() }).await?;
            // A job may have been admitted since that status, so it is read again.
            continue;
        }
        if status.job_count == 0 && slurm_jobs.is_empty() {
            return Ok(());
        }
        let jobs = describe_jobs(&status.jobs, &slurm_jobs);
        if is_overdue {
            bail!(
                "the node still refuses new jobs, but these have not ended: {jobs}; \
                 `trunkline evict JOB` ends one"
            );
        }
        if jobs != printed_jobs {
            eprintln!("New jobs are refused. Still running: {jobs}");
            printed_jobs = jobs;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn describe_jobs(jobs: &[JobStatus], slurm_jobs: &[SlurmJob]) -> String {
    let slurm_jobs = slurm_jobs.iter().map(|job| format!("Slurm job {}", job.id));
    let jobs = jobs.iter().map(|job| format!("{} of {}", job.name, get_user_name(job)));
    escape_control_characters(&abbreviate_list(&Vec::from_iter(slurm_jobs.chain(jobs))))
}
