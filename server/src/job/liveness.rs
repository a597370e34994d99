//! The locks by which a service learns whether an endpoint of a previous service still exists.
//!
//! Each endpoint receives a locked file at its first attach, and keeps it open until it ends. That
//! works for a process in any PID namespace, and for one that outlives its endpoint.
//!
//! An endpoint that closes updates the file's modification time. That tells a service that missed
//! the close, even after the process has exited. The update needs write permission, so the file is
//! a FIFO, through which an endpoint cannot fill the file system.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::{Duration, Instant, UNIX_EPOCH};

use rustix::fs::{CWD, FlockOperation, Mode, OFlags, flock, mkfifoat};
use rustix::pipe::fcntl_setpipe_size;
use trunkline_proto::ids::{EndpointNumber, JobInstance};

const POLL_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct LivenessLocks {
    /// It exists only while it holds a file.
    directory: PathBuf,
    failure_warning: Once,
}

/// Why [`LivenessLocks::wait_for_release`] returned.
pub(super) enum WaitOutcome {
    LockReleased,
    /// It has no lock file, and the timeout has passed.
    TimedOut,
}

impl LivenessLocks {
    pub(super) fn new(directory: PathBuf) -> Self {
        Self { directory, failure_warning: Once::new() }
    }

    fn get_path(&self, job: JobInstance, number: EndpointNumber) -> PathBuf {
        self.directory.join(format!("{job}.{number}"))
    }

    /// The locked file to pass to a new endpoint.
    pub(super) fn create(&self, job: JobInstance, number: EndpointNumber) -> io::Result<File> {
        let create_lock_file = || {
            let path = self.get_path(job, number);
            DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
            mkfifoat(CWD, &path, Mode::RUSR)?;
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
            // The capacity of a pipe counts against `fs.pipe-user-pages-soft`.
            fcntl_setpipe_size(&file, 1)?;
            file.set_permissions(Permissions::from_mode(0o622))?;
            file.set_modified(UNIX_EPOCH)?;
            flock(&file, FlockOperation::NonBlockingLockShared)?;
            Ok(file)
        };
        create_lock_file().inspect_err(|error| {
            self.remove(job, number);
            self.failure_warning.call_once(|| {
                tracing::warn!(
                    "cannot create a FIFO in {}: {error}; after a restart, an endpoint that has \
                     closed may be reported as dead",
                    self.directory.display()
                );
            });
        })
    }

    pub(super) fn remove(&self, job: JobInstance, number: EndpointNumber) {
        let _ = fs::remove_file(self.get_path(job, number));
        let _ = fs::remove_dir(&self.directory);
    }

    /// Removes the files that a previous service left, except those of `endpoints`.
    pub(super) fn retain(&self, endpoints: &[(JobInstance, EndpointNumber)]) {
        let retained_paths: HashSet<_> =
            endpoints.iter().map(|&(job, number)| self.get_path(job, number)).collect();
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if !retained_paths.contains(&entry.path()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let _ = fs::remove_dir(&self.directory);
    }

    pub(super) fn is_released(&self, job: JobInstance, number: EndpointNumber) -> bool {
        try_lock(&self.get_path(job, number)).is_ok()
    }

    /// Whether the endpoint has recorded in its file that it closed.
    pub(super) fn has_closed(&self, job: JobInstance, number: EndpointNumber) -> bool {
        is_modified(&self.get_path(job, number))
    }

    /// Waits until the endpoint has closed or released its lock, or has had no lock file for `timeout`.
    pub(super) fn wait_for_release(
        &self,
        job: JobInstance,
        number: EndpointNumber,
        timeout: Duration,
    ) -> impl Future<Output = WaitOutcome> + use<> {
        let (path, start) = (self.get_path(job, number), Instant::now());
        async move {
            loop {
                // A forked child may hold the lock of an endpoint that has closed.
                let outcome = if is_modified(&path) { Ok(()) } else { try_lock(&path) };
                // After a release, this lets the exit of the process be noticed first.
                tokio::time::sleep(POLL_PERIOD).await;
                match outcome.map_err(|error| error.kind()) {
                    Ok(()) => return WaitOutcome::LockReleased,
                    Err(io::ErrorKind::NotFound) if start.elapsed() >= timeout => {
                        return WaitOutcome::TimedOut;
                    }
                    Err(_) => {}
                }
            }
        }
    }
}

fn is_modified(path: &Path) -> bool {
    fs::metadata(path).and_then(|metadata| metadata.modified()).is_ok_and(|time| time != UNIX_EPOCH)
}

fn try_lock(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    Ok(flock(file, FlockOperation::NonBlockingLockExclusive)?)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[tokio::test]
    async fn close_ends_the_wait_while_a_child_holds_the_lock() {
        let directory = tempfile::tempdir().unwrap();
        let locks = LivenessLocks::new(directory.path().join("endpoints"));
        let (job, number) = (JobInstance(1), EndpointNumber(0));
        let file = locks.create(job, number).unwrap();
        assert!(!locks.has_closed(job, number));
        file.set_modified(SystemTime::now()).unwrap();
        let wait = locks.wait_for_release(job, number, Duration::MAX);
        let outcome = tokio::time::timeout(20 * POLL_PERIOD, wait).await;
        assert!(
            matches!(outcome, Ok(WaitOutcome::LockReleased)) && !locks.is_released(job, number)
        );
    }
}
