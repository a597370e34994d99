//! Asks Slurm which jobs are running on this node.

use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::Command;
use trunkline_proto::grpc::SlurmJob;

const SQUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns no jobs if Slurm is not installed. A job that this process is part of is left out.
pub(super) async fn list_running_jobs() -> anyhow::Result<Vec<SlurmJob>> {
    // Slurm reads `localhost` as the node with this host name.
    let node = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| "localhost".into());
    let mut command = Command::new("squeue");
    command.args([
        "--noheader",
        "--all",
        "--states=RUNNING,SUSPENDED,CONFIGURING",
        "--format=%A %U",
    ]);
    command.arg(format!("--nodelist={node}")).stdin(Stdio::null()).kill_on_drop(true);
    // These variables would hide jobs.
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_"))
    {
        command.env_remove(name);
    }
    let output = tokio::time::timeout(SQUEUE_TIMEOUT, command.output()).await;
    let output =
        match output.with_context(|| format!("squeue did not answer in {SQUEUE_TIMEOUT:?}"))? {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            output => output.context("cannot run squeue")?,
        };
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "squeue failed: {}",
        stderr.lines().last().unwrap_or_default()
    );
    let own_job = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
    let parse_line = |line: &str| {
        let (id, uid) = line.trim().split_once(' ')?;
        Some(SlurmJob { id: id.parse().ok()?, uid: uid.parse().ok()? })
    };
    let text = String::from_utf8_lossy(&output.stdout);
    let jobs = text
        .lines()
        .map(|line| parse_line(line).with_context(|| format!("squeue printed {line:?}")));
    let mut jobs = jobs.collect::<anyhow::Result<Vec<_>>>()?;
    jobs.retain(|job| Some(job.id) != own_job);
    Ok(jobs)
}
