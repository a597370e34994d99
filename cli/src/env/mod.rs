//! `trunkline env`: the shell commands that make Open MPI, MPICH and Intel MPI use the libfabric provider.

mod settings;
mod undo;
pub mod wrapper;

use std::collections::BTreeMap;
use std::env::VarError;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use trunkline::raw::Driver;

use self::undo::UndoLog;

const PROVIDER_NAME: &str = "libtrunkline_fi.so";
/// The directories that may hold a library, relative to this executable's: as built, and as installed.
const LIBRARY_DIRECTORIES: [&str; 2] = [".", "../lib/trunkline"];

#[derive(clap::Args)]
pub struct Arguments {
    /// Restore the variables' earlier values, for `eval "$(trunkline env --undo)"`
    #[arg(long)]
    undo: bool,
}

/// The new values of variables, by name. `None` unsets one.
type Assignments = BTreeMap<String, Option<String>>;

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let undo_log = UndoLog::read()?;
    let assignments =
        if arguments.undo { undo_log.revert_changes()? } else { apply_settings(&undo_log)? };
    let mut script = String::new();
    for (name, value) in assignments {
        script += &match value {
            Some(value) => format!("export {name}={}\n", shlex::try_quote(&value)?),
            None => format!("unset {name}\n"),
        };
    }
    crate::process::print(&script)
}

/// The variables of a rank that the launcher has already started, for `trunkline exec`.
pub fn choose_rank_values() -> anyhow::Result<settings::Values> {
    let provider_directory = find_library_directory(PROVIDER_NAME)?;
    settings::choose_rank_values(to_utf8(&provider_directory)?, &UndoLog::read()?)
}

fn apply_settings(undo_log: &UndoLog) -> anyhow::Result<Assignments> {
    let (program, provider_directory) = (find_program()?, find_library_directory(PROVIDER_NAME)?);
    let mut values = settings::choose_rank_values(to_utf8(&provider_directory)?, undo_log)?;
    settings::add_forwarding(&mut values, to_utf8(&program)?, undo_log)?;
    for (name, value) in settings::REQUIRED_SETTINGS {
        if let Some(current_value) =
            read_variable(name)?.filter(|current_value| current_value != value)
        {
            eprintln!(
                "trunkline: replacing {name}={current_value} with {value}; \
                 `eval \"$(trunkline env --undo)\"` restores it"
            );
        }
    }
    // Only a warning: a login node may have no service, and one may be started later.
    if let Err(error) = Driver::check_service_running() {
        eprintln!("trunkline: {error}");
    }
    undo_log.replace_changes(values)
}

fn to_utf8(path: &Path) -> anyhow::Result<&str> {
    path.to_str().with_context(|| format!("{path:?} is not UTF-8; install under a path that is"))
}

fn read_variable(name: &str) -> anyhow::Result<Option<String>> {
    match std::env::var(name) {
        Ok(value) => Ok(Some(value)),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(value)) => bail!("{name} is {value:?}, which is not UTF-8"),
    }
}

fn find_program() -> anyhow::Result<PathBuf> {
    std::env::current_exe().context("cannot find the path of this executable")
}

/// Returns the directory that holds the library `name`, which is installed with this executable.
pub fn find_library_directory(name: &str) -> anyhow::Result<PathBuf> {
    let program = find_program()?;
    let executable_directory = program.parent().unwrap_or(Path::new("/"));
    let mut directories = LIBRARY_DIRECTORIES
        .iter()
        .filter_map(|directory| executable_directory.join(directory).canonicalize().ok());
    directories.find(|directory| directory.join(name).is_file()).with_context(|| {
        let directory = executable_directory.display();
        format!(
            "{name} is neither in {directory} nor in {directory}/{}; `make build` makes it",
            LIBRARY_DIRECTORIES[1]
        )
    })
}
