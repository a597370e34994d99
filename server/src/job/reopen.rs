//! Recovers an open job's segment after a restart, when a new endpoint requests the job before any
//! restored endpoint has resumed.

use std::time::Duration;
use std::{fs, io};

use trunkline_proto::shm::MemoryFile;

use super::lifecycle::Job;
use super::registry::JobRegistry;
use super::spec::JobKey;
use crate::limits::BlockingCalls;

/// Enough for an endpoint that is blocked in a call to detect the new service and resume.
const RESUME_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(5);

/// Makes the open job with `key` joinable again, if that is possible within [`RESUME_TIMEOUT`].
pub(crate) async fn reopen_job(jobs: &JobRegistry, key: &JobKey) {
    let is_joinable = || jobs.find_joinable_job(key).is_some();
    if is_joinable() {
        return;
    }
    let Some(job) = jobs.find_without_segment(key) else { return };
    let recovery = async {
        if let Ok(file) = fetch_segment(&job, jobs.blocking_calls()).await {
            let _ = job.restore_segment(Some(file));
        }
        while !is_joinable() && job.lock_state().endpoints().has_pending_resume() {
            tokio::time::sleep(POLL_PERIOD).await;
        }
    };
    let _ = tokio::time::timeout(RESUME_TIMEOUT, recovery).await;
}

/// Opens the segment through `/proc`, which works if the service is root or the job's user.
async fn fetch_segment(job: &Job, blocking_calls: &BlockingCalls) -> io::Result<MemoryFile> {
    let (inode, pids): (u64, Vec<u32>) = {
        let state = job.lock_state();
        let pids = state.endpoints().iter().map(|(_, endpoint)| endpoint.process().pid);
        (state.segment_inode(), pids.collect())
    };
    let find_segment_file = move || {
        let directories =
            pids.iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
        let mut symlinks = directories.flatten().flatten();
        let file = symlinks.find_map(|symlink| MemoryFile::open_proc_link(&symlink.path(), inode));
        file.ok_or(io::ErrorKind::NotFound.into())
    };
    blocking_calls.run_on_segment(job.key().uid, find_segment_file).await
}
