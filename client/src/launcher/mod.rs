//! Reads a process's job name, rank, job size and root node from its launcher's variables.
//!
//! ```
//! let placement = trunkline::launcher::Placement::from_env()?;
//! println!("rank {} of {} in {}", placement.rank, placement.size, placement.job);
//! # Ok::<(), trunkline::launcher::LaunchError>(())
//! ```

mod address;
mod launch;
mod nesting;
pub mod node_list;
mod pmi;
mod process;
mod slurm;
#[cfg(test)]
mod tests;
mod variables;

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use trunkline_proto::ids::is_name_scoped_by_root;
use trunkline_proto::limits::MAX_NAME_BYTES;

pub use address::is_local_address;
pub(crate) use launch::describe_launch;
use nesting::{choose_launcher, guess_launcher};
use slurm::SlurmTask;
pub use variables::bracket_ipv6_host;
use variables::{Launcher, Variables};

/// The variables that identify launchers that take precedence over `trunkline run`.
///
/// A launcher started by one of those removes these variables from its ranks' environment.
pub const OUTER_LAUNCHER_VARIABLES: [&str; 3] =
    [variables::TORCHRUN_VARIABLE, variables::OPEN_MPI_VARIABLE, variables::MPICH_VARIABLE];

/// Returns the variable and value that a launcher which sets `TRUNKLINE_RANK` passes to its ranks,
/// to mark the launchers already in the environment as outer ones.
pub fn mark_outer_launchers(
    get_variable: impl Fn(&str) -> Option<String>,
) -> (&'static str, String) {
    (nesting::OUTER_LAUNCHERS, nesting::describe_launchers(Variables(&get_variable)))
}

/// Whether a launcher started this process, or one of its ancestors, as a rank.
pub fn has_launcher() -> bool {
    guess_launcher(Variables(&build_process_lookup())) != Launcher::Absent
}

/// One endpoint's position in a ranked job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// The job's name: the same on all ranks, and unlike that of the user's other running jobs.
    pub job: String,
    /// This endpoint's number, below `size`.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// `HOST` or `HOST:PORT` of the service that coordinates the job's bootstrap. Empty for this node's.
    pub root: String,
    /// Whether to establish the trunks to all of the job's nodes before it starts.
    pub preconnect: bool,
}

/// The environment does not determine this process's placement.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// A variable that the detected launcher must set is missing.
    #[error("{variable} is not set, although the launcher's other variables are")]
    Missing {
        /// The variable's name.
        variable: &'static str,
    },
    /// A variable has an invalid value.
    #[error("{variable} is {value:?}, but must be {expected}")]
    Invalid {
        /// The variable's name.
        variable: &'static str,
        /// Its value.
        value: String,
        /// A description of the valid values.
        expected: String,
    },
    /// The launcher may have started several ranks, and its variables do not specify how many.
    #[error(
        "{launcher} set {rank_variable} but does not say how many ranks it started; use mpirun, \
         srun or `trunkline run`, or set TRUNKLINE_RANK, TRUNKLINE_SIZE, TRUNKLINE_JOB and \
         TRUNKLINE_ROOT; TRUNKLINE_LAUNCHER=none runs each process alone"
    )]
    NoSize {
        /// The launcher's name.
        launcher: &'static str,
        /// The variable that holds its rank.
        rank_variable: &'static str,
    },
    /// The proxy of `mpiexec -pmi-port` did not give the rank and the size.
    #[error("cannot ask mpiexec for the rank and size at PMI_PORT={address}: {reason}")]
    PmiPort {
        /// The proxy's address.
        address: String,
        /// Why the request failed.
        reason: String,
    },
    /// One launcher reports that this is the only rank, and another that there may be more.
    #[error(
        "the launcher {single} says that this is the only rank, but {parallel} that there may be \
         more; set TRUNKLINE_LAUNCHER to the name of the one to follow"
    )]
    Ambiguous {
        /// The first launcher's name, and the variable that reports it.
        single: String,
        /// The same for the other.
        parallel: String,
    },
    /// No variable distinguishes this job from the user's other jobs.
    #[error(
        "{launcher} gave this job no unique name; set TRUNKLINE_JOB to one, the same on all ranks"
    )]
    NoName {
        /// What started the process.
        launcher: &'static str,
    },
    /// The job may span nodes, and no variable names its root node.
    #[error(
        "{launcher} does not name this job's root node; \
         set TRUNKLINE_ROOT to the name of one of its nodes, the same on all ranks"
    )]
    NoRoot {
        /// What started the process.
        launcher: &'static str,
    },
}

impl Placement {
    /// Reads the variables of `trunkline run`, `srun`, `mpirun`, `mpiexec` or `torchrun`.
    ///
    /// `TRUNKLINE_JOB` and `TRUNKLINE_ROOT` override the launcher's variables. With no launcher,
    /// the process is the only rank of a new job.
    pub fn from_env() -> Result<Self, LaunchError> {
        let get_variable = build_process_lookup();
        let pmi_reply = query_pmi_port(Variables(&get_variable))?;
        let get_variable = |name: &str| match (name, &pmi_reply) {
            ("PMI_RANK", Some([value, _])) | ("PMI_SIZE", Some([_, value])) => Some(value.clone()),
            _ => get_variable(name),
        };
        let variables = Variables(&get_variable);
        let mut placement = Self::read(variables, pmi::read_job_name)?;
        if is_name_scoped_by_root(&placement.job)
            && !placement.root.is_empty()
            && !variables.has_variable("TRUNKLINE_ROOT")
        {
            placement.root = address::canonicalize_root(placement.root);
        }
        Ok(placement)
    }

    /// The only rank of a new job.
    pub fn alone() -> Self {
        Self {
            job: generate_unique_name(),
            rank: 0,
            size: 1,
            root: String::new(),
            preconnect: false,
        }
    }

    fn read(
        variables: Variables,
        read_pmi_name: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, LaunchError> {
        let detected_launcher = choose_launcher(variables)?;
        let launcher = detected_launcher.get_display_name();
        let (rank, size) = detected_launcher.get_rank_and_size(variables)?;
        let job = resolve_job_name(variables, &read_pmi_name)
            .or_else(|| (size == 1).then(generate_unique_name))
            .ok_or(LaunchError::NoName { launcher })?;
        if job.len() > MAX_NAME_BYTES {
            return Err(build_invalid_error(
                "TRUNKLINE_JOB",
                job,
                format!("at most {MAX_NAME_BYTES} bytes"),
            ));
        }
        let pmi_name = detected_launcher
            .get_pmi_channel(variables)
            .and_then(|channel| read_pmi_name(&channel));
        let root = match variables.get("TRUNKLINE_ROOT") {
            Some(root) => root,
            None if pmi_name.is_some_and(|name| name.starts_with(pmi::GFORKER_PREFIX)) => {
                String::new()
            }
            None => detected_launcher
                .get_root(variables, size)?
                .ok_or(LaunchError::NoRoot { launcher })?,
        };
        Ok(Self {
            job,
            rank,
            size,
            root,
            preconnect: variables.parse_flag("TRUNKLINE_PRECONNECT")?,
        })
    }
}

/// A name for an open job that the processes of one launch share, and no others do.
///
/// It sends nothing to the launcher, whose channel belongs to the MPI library.
pub fn get_job_label() -> String {
    static PROCESS_JOB_NAME: LazyLock<String> = LazyLock::new(generate_unique_name);
    let name = resolve_job_name(Variables(&build_process_lookup()), pmi::read_job_name);
    let mut label = name.unwrap_or_else(|| PROCESS_JOB_NAME.clone());
    while label.len() > MAX_NAME_BYTES {
        label.pop();
    }
    label
}

fn resolve_job_name(
    variables: Variables,
    read_pmi_name: impl FnOnce(&str) -> Option<String>,
) -> Option<String> {
    let detected_launcher = guess_launcher(variables);
    let get_launcher_name = || {
        detected_launcher
            .get_job_name(variables)
            .or_else(|| read_pmi_name(&detected_launcher.get_pmi_channel(variables)?))
    };
    match variables.get("TRUNKLINE_JOB") {
        // Under `trunkline run`, every launcher that the command starts inherits the same name.
        Some(outer) if variables.has_variable(variables::TRUNKLINE_VARIABLE) => {
            match get_launcher_name() {
                Some(inner) => Some(format!("{outer}/{inner}")),
                None => Some(outer),
            }
        }
        Some(chosen) => Some(chosen),
        None => get_launcher_name(),
    }
}

/// The rank and the size under `mpiexec -pmi-port`, which puts neither in the environment.
fn query_pmi_port(variables: Variables) -> Result<Option<[String; 2]>, LaunchError> {
    let (Launcher::Mpich, Some(address), Some(id)) =
        (guess_launcher(variables), variables.get("PMI_PORT"), variables.get("PMI_ID"))
    else {
        return Ok(None);
    };
    let reply = pmi::query_rank_and_size(&address, &id);
    reply.map(Some).map_err(|reason| LaunchError::PmiPort { address, reason })
}

/// This process's variables, with the stale launchers of its Slurm task marked as outer ones.
fn build_process_lookup() -> impl Fn(&str) -> Option<String> {
    let task = SlurmTask::read(Variables(&read_process_variable)).unwrap_or_default();
    hide_stale_launchers(read_process_variable, &task, pmi::read_job_name)
}

fn hide_stale_launchers<Lookup: Fn(&str) -> Option<String>>(
    get_variable: Lookup,
    task: &SlurmTask,
    read_pmi_name: fn(&str) -> Option<String>,
) -> impl Fn(&str) -> Option<String> + use<Lookup> {
    let variables = Variables(&get_variable);
    let stale_launchers = slurm::list_stale_launchers(variables, task, read_pmi_name);
    let fingerprints = stale_launchers.iter().map(|launcher| launcher.get_fingerprint(variables));
    let outer_launchers: Vec<_> =
        fingerprints.chain(variables.get(nesting::OUTER_LAUNCHERS)).collect();
    move |name| match name {
        nesting::OUTER_LAUNCHERS => Some(outer_launchers.join(" ")),
        _ => get_variable(name),
    }
}

fn generate_unique_name() -> String {
    let process = std::process::id();
    format!("process-{process}-{:08x}", RandomState::new().hash_one(process) as u32)
}

fn read_process_variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn build_invalid_error(
    variable: &'static str,
    value: String,
    expected: impl Into<String>,
) -> LaunchError {
    LaunchError::Invalid { variable, value, expected: expected.into() }
}
