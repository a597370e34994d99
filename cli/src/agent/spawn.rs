//! Spawns a rank's process with its arguments, environment, working directory, limits and CPU
//! affinity.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use trunkline::launcher::{OUTER_LAUNCHER_VARIABLES, mark_outer_launchers};

use crate::protocol::messages::Start;

pub struct Spawner {
    command: Vec<OsString>,
    environment: BTreeMap<OsString, OsString>,
    descriptor_limit: Rlimit,
    /// The cores that the next ranks get. Empty if they are not pinned.
    cores: std::iter::Cycle<std::vec::IntoIter<usize>>,
}

impl Spawner {
    /// Changes to the job's working directory. The launcher's environment overrides the login's.
    pub fn new(start: &Start, socket: &Path) -> anyhow::Result<Self> {
        let program = &start.program;
        std::env::set_current_dir(&program.working_directory).with_context(|| {
            format!("cannot enter the working directory {}", program.working_directory.display())
        })?;
        let mut cores = Vec::new();
        if let Some(first) = start.first_core {
            cores = list_allowed_cores()?;
            let first = first as usize % cores.len();
            cores.rotate_left(first);
        }
        let mut environment: BTreeMap<_, _> = std::env::vars_os().collect();
        environment.extend(program.environment.iter().cloned());
        environment
            .retain(|name, _| OUTER_LAUNCHER_VARIABLES.iter().all(|outer_name| name != outer_name));
        let (outer_variable, outer_launchers) = mark_outer_launchers(|name| {
            Some(environment.get(OsStr::new(name))?.to_string_lossy().into_owned())
        });
        environment.extend([
            (outer_variable.into(), outer_launchers.into()),
            ("TRUNKLINE_SOCKET".into(), socket.into()),
            ("TRUNKLINE_JOB".into(), program.job.clone().into()),
            ("TRUNKLINE_SIZE".into(), program.size.to_string().into()),
            ("TRUNKLINE_ROOT".into(), start.root.clone().into()),
        ]);
        if program.preconnect {
            environment.insert("TRUNKLINE_PRECONNECT".into(), "1".into());
        }
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        let soft_limit = program.descriptor_limit.into_iter().chain(maximum).min();
        Ok(Self {
            command: program.command.clone(),
            environment,
            descriptor_limit: Rlimit { current: soft_limit, maximum },
            cores: cores.into_iter().cycle(),
        })
    }

    /// The cores left after pinning the next `count` ranks. `None` if ranks are not pinned, or use
    /// all cores.
    pub fn get_unused_cores(&self, count: usize) -> Option<CpuSet> {
        let (mut cores, mut assigned_cores) =
            (sched_getaffinity(None).ok()?, self.cores.clone().peekable());
        assigned_cores.peek()?;
        assigned_cores.take(count).for_each(|core| cores.unset(core));
        (cores.count() > 0).then_some(cores)
    }

    /// The rank stays in the agent's session: the kernel schedules sessions as groups, and a
    /// yield does not cross them.
    pub fn spawn(&mut self, rank: u32) -> io::Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_clear().envs(&self.environment);
        command.env("TRUNKLINE_RANK", rank.to_string());
        command.stdin(if rank == 0 { Stdio::piped() } else { Stdio::null() });
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let (descriptor_limit, core) = (self.descriptor_limit, self.cores.next());
        let prepare_child = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            process::setrlimit(Resource::Nofile, descriptor_limit)?;
            if let Some(core) = core {
                let mut cores = CpuSet::new();
                cores.set(core);
                sched_setaffinity(None, &cores)?;
            }
            Ok(())
        };
        // SAFETY: between fork and exec, `prepare_child` makes only system calls, and does not allocate.
        unsafe { command.pre_exec(prepare_child) }.spawn()
    }

    /// The message for a spawn `error`, and the exit code that a shell would report.
    pub fn describe_error(&self, error: &io::Error) -> (String, u8) {
        let (hint, exit_code) = match error.raw_os_error() {
            Some(libc::ENOENT) => ("", 127),
            Some(libc::EMFILE) => ("; each rank uses two descriptors, so raise `ulimit -Hn`", 126),
            Some(libc::EAGAIN) => ("; raise `ulimit -u`, or start fewer ranks", 126),
            _ => ("", 126),
        };
        (format!("cannot start {:?}: {error}{hint}", self.command[0]), exit_code)
    }
}

/// The processors that this process may use, with each core's first thread before any second.
fn list_allowed_cores() -> io::Result<Vec<usize>> {
    let allowed_cores = sched_getaffinity(None)?;
    let mut cores: Vec<_> =
        (0..CpuSet::MAX_CPU).filter(|core| allowed_cores.is_set(*core)).collect();
    let mut sibling_counts = BTreeMap::new();
    cores.sort_by_cached_key(|core| {
        let siblings = format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
        let sibling_count =
            sibling_counts.entry(std::fs::read(siblings).unwrap_or_default()).or_insert(0);
        *sibling_count += 1;
        *sibling_count
    });
    Ok(cores)
}
