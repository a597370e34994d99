//! `trunkline exec`: runs one rank of an MPI program with the provider's settings and the preloaded
//! library.
//!
//! One environment serves every MPI library. The preloaded library identifies the one in use when
//! the program initializes it, which also covers wrapper scripts and libraries loaded by `dlopen`.

mod program;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::ensure;

use crate::env;

const PRELOAD_NAME: &str = "libtrunkline_preload.so";
/// The variables that turn parts of the preloaded library off.
const SWITCHES: [&str; 2] = ["TRUNKLINE_ALLOCATOR", "TRUNKLINE_COLLECTIVES"];
/// AddressSanitizer otherwise aborts a program in which a library precedes its own.
const SANITIZER_OPTION: &str = "verify_asan_link_order=0";
/// The exit codes of `env` and of shells.
const NOT_EXECUTABLE_CODE: u8 = 126;
const NOT_FOUND_CODE: u8 = 127;

#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(Arguments { command }: Arguments) -> anyhow::Result<ExitCode> {
    check_switches()?;
    let name = Path::new(&command[0]);
    let mut process = Command::new(name);
    process.args(&command[1..]);
    match program::find_preload_incompatibility(name) {
        Some(incompatibility) => {
            eprintln!("trunkline: {} {incompatibility}, so it runs unchanged", name.display());
        }
        None => {
            process.envs(env::choose_rank_values()?);
            process.env("LD_PRELOAD", extend_preload_list()?);
            // The library starts spawned processes through it.
            process.env("TRUNKLINE_COMMAND", std::env::current_exe()?);
            process.env("ASAN_OPTIONS", extend_list("ASAN_OPTIONS", SANITIZER_OPTION.as_ref()));
        }
    }
    let error = process.exec();
    eprintln!("trunkline: cannot execute {}: {error}", name.display());
    let is_missing = error.kind() == std::io::ErrorKind::NotFound;
    Ok(if is_missing { NOT_FOUND_CODE } else { NOT_EXECUTABLE_CODE }.into())
}

fn check_switches() -> anyhow::Result<()> {
    for name in SWITCHES {
        let value = std::env::var_os(name).unwrap_or_default();
        ensure!(
            value.is_empty() || value == "0" || value == "1",
            "{name} is {value:?}; use 0 or 1"
        );
    }
    Ok(())
}

/// The user's libraries come first, so that a profiler sees each MPI call before Trunkline does.
fn extend_preload_list() -> anyhow::Result<OsString> {
    let library = env::find_library_directory(PRELOAD_NAME)?.join(PRELOAD_NAME);
    ensure!(
        !library.as_os_str().as_bytes().iter().any(|byte| b": ".contains(byte)),
        "LD_PRELOAD cannot hold {library:?}; install under a path without a colon or a space"
    );
    Ok(extend_list("LD_PRELOAD", library.as_os_str()))
}

/// Returns the colon-separated list in the variable `name`, with `element` appended if it is absent.
fn extend_list(name: &str, element: &OsStr) -> OsString {
    let mut list = std::env::var_os(name).unwrap_or_default();
    if !list.as_bytes().split(|&byte| byte == b':').any(|item| item == element.as_bytes()) {
        if !list.is_empty() {
            list.push(":");
        }
        list.push(element);
    }
    list
}
