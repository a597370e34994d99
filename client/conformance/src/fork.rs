//! A safe wrapper for `fork(2)`, which no dependency provides.
#![allow(unsafe_code)]

use rustix::process::Pid;

/// Forks a process that has started no thread itself. Returns the child's PID in the parent, and `None` in the child.
pub fn fork() -> Option<Pid> {
    let tasks = std::fs::read_dir("/proc/self/task").expect("cannot list threads").flatten();
    // In a PID namespace, `/proc` may number threads differently from `gettid`.
    let own_path = std::fs::read_link("/proc/thread-self").expect("cannot identify this thread");
    let other_tasks = tasks.filter(|task| own_path.file_name() != Some(&task.file_name()));
    let names =
        other_tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    assert_eq!(names.filter(|name| name != "trunkline\n").count(), 0);
    // SAFETY: the library's threads hold no lock that a child takes, and there is no other thread.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    Pid::from_raw(pid)
}
