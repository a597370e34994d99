//! A child process with captured output and timeouts on all waits. Dropping it terminates it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::{WAIT_TIMEOUT, freshness, poll_until};

/// How long a dropped process has to terminate its children before it gets `SIGKILL`.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(5);
/// Removed from a child's environment, as they would attach it to the caller's job or service.
const INHERITED_VARIABLE_PREFIXES: [&str; 4] = ["TRUNKLINE_", "SLURM_", "PMI", "OMPI_COMM_"];

pub struct Process {
    command_line: String,
    child: Child,
    stdout: File,
    stderr: File,
}

/// The exit status and the captured output of a process.
#[derive(Debug)]
pub struct ProcessOutput {
    pub command_line: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` until it exits, with an empty standard input.
#[track_caller]
pub fn run_command(command: &mut Command) -> ProcessOutput {
    Process::start(command).wait()
}

impl Process {
    /// Its standard input is a pipe that stays open until it is taken or waited for.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let command_line = format!("{command:?}");
        for (name, _) in std::env::vars_os() {
            let has_prefix = |prefix| name.to_string_lossy().starts_with(prefix);
            let is_set_explicitly = command.get_envs().any(|(key, _)| key == name);
            if INHERITED_VARIABLE_PREFIXES.into_iter().any(has_prefix) && !is_set_explicitly {
                command.env_remove(name);
            }
        }
        freshness::skip_check_in_child(command);
        let create_file = || tempfile::tempfile().expect("cannot create a temporary file");
        let duplicate_file = |file: &File| file.try_clone().expect("cannot duplicate a descriptor");
        let (stdout, stderr) = (create_file(), create_file());
        let child = command
            .stdin(Stdio::piped())
            .stdout(duplicate_file(&stdout))
            .stderr(duplicate_file(&stderr))
            .spawn();
        let child = child.unwrap_or_else(|error| {
            panic!("cannot start {command_line}: {error}; `make test` installs what the tests need")
        });
        Self { command_line, child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("stdin is still open")
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        read_contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read_contents(&self.stderr)
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("the process is a child of this one").is_none()
    }

    /// After `SIGSTOP`, it waits until all of the process's threads have stopped.
    pub fn send_signal(&mut self, signal: Signal) {
        // The PID of a reaped child may have been reused.
        if !self.is_running() {
            return;
        }
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).expect("the process is a child of this one");
        if signal == Signal::STOP {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            retry_on_intr(|| waitid(WaitId::Pid(pid), options)).expect("the child is not reaped");
        }
    }

    /// Waits until its standard output holds `text` `count` times, and returns all of it.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str, count: usize) -> String {
        let has_printed = |process: &Self| process.stdout().matches(text).count() >= count;
        poll_until(WAIT_TIMEOUT, || (has_printed(self) || !self.is_running()).then_some(()));
        assert!(
            has_printed(self),
            "{text:?} did not appear {count} times: {}",
            self.format_output()
        );
        self.stdout()
    }

    /// Closes standard input and waits for the process to exit.
    #[track_caller]
    pub fn wait(self) -> ProcessOutput {
        self.wait_with_timeout(WAIT_TIMEOUT)
    }

    #[track_caller]
    pub fn wait_with_timeout(mut self, timeout: Duration) -> ProcessOutput {
        self.close_stdin();
        let Some(status) = self.wait_for_exit(timeout) else {
            panic!("still running after {timeout:?}: {}", self.format_output());
        };
        ProcessOutput {
            command_line: self.command_line.clone(),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Its exit status, unless it is still running after `timeout`.
    pub fn wait_for_exit(&mut self, timeout: Duration) -> Option<ExitStatus> {
        poll_until(timeout, || self.child.try_wait().expect("the process is a child of this one"))
    }

    fn format_output(&self) -> String {
        format!("{}\n{}{}", self.command_line, self.stdout(), self.stderr())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.stderr().is_empty() {
            eprintln!("--- {}\n{}", self.command_line, self.stderr());
        }
        for signal in [Signal::TERM, Signal::KILL] {
            self.send_signal(signal);
            self.send_signal(Signal::CONT);
            self.wait_for_exit(TERMINATION_TIMEOUT);
        }
    }
}

impl ProcessOutput {
    /// Its standard output, if it succeeded.
    #[track_caller]
    pub fn expect_success(self) -> String {
        let Self { command_line, status, stdout, stderr } = self;
        assert!(status.success(), "{command_line}: {status}\n{stdout}{stderr}");
        stdout
    }

    /// Its standard error, if it failed.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        let Self { command_line, status, stdout, stderr } = self;
        assert!(!status.success(), "{command_line} should have failed\n{stdout}{stderr}");
        stderr
    }
}

/// Reads without moving the offset, which the writer shares.
fn read_contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().expect("cannot stat the output file").len() as usize];
    file.read_exact_at(&mut bytes, 0).expect("the output file never shrinks");
    String::from_utf8_lossy(&bytes).into_owned()
}
