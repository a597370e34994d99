//! Acting as several users in one test.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::{Uid, getuid};

use crate::{Cluster, run_command};

pub const OWNER_UID: u32 = 1001;
pub const OTHER_UID: u32 = 1002;

/// Runs `action` on a thread with another user id, which the service reads from the socket's credentials.
pub fn run_as_user<T: Send>(uid: u32, action: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
            action()
        });
        thread.join().unwrap()
    })
}

/// Only root has several user ids. For any other user, this runs the calling test again as the root
/// of that user's subordinate ids, checks that it passes, and returns true.
pub fn rerun_as_root() -> bool {
    if getuid().is_root() {
        return false;
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--map-auto"]).arg(std::env::current_exe().unwrap());
    let output = run_command(command.args(["--exact", std::thread::current().name().unwrap()]));
    assert!(output.expect_success().contains("1 passed"));
    true
}

pub fn allow_all_users(cluster: &Cluster) {
    fs::set_permissions(cluster.directory(), Permissions::from_mode(0o755)).unwrap();
}
