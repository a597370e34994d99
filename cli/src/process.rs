//! This process and its host: limits, name, runtime and standard output.

use std::process::ExitCode;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A service holds descriptors for each endpoint, a launcher for each node, an agent for each rank.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Writes `text` to standard output. EPIPE, as from `head`, is not an error.
pub fn print(text: &str) -> anyhow::Result<ExitCode> {
    match std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

pub fn build_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

pub fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The value of the field `name` in /proc/self/status.
pub fn read_process_status(name: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix(name)).map(|value| value.trim().to_owned())
}

/// Runs the blocking `task` on a detached thread, and waits for it. Unlike tokio's blocking pool,
/// that thread does not delay the runtime's shutdown, so `task` may read standard input.
pub async fn run_detached(task: impl FnOnce() + Send + 'static) {
    let (exit_guard, exit_receiver) = tokio::sync::oneshot::channel::<()>();
    std::thread::spawn(move || {
        task();
        drop(exit_guard);
    });
    exit_receiver.await.ok();
}
