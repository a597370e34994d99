//! The programs that tests run: built by Cargo, installed by `scripts/install-packages`, or scripts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{freshness, run_command};

/// The path of a binary or an example of this workspace, in the caller's Cargo profile. It is never
/// older than its source: see the `freshness` module.
#[track_caller]
pub fn find_program(name: &str) -> PathBuf {
    let executable = std::env::current_exe().expect("cannot read /proc/self/exe");
    let mut profile_directory = executable.parent().expect("an executable is in a directory");
    if profile_directory.ends_with("deps") {
        profile_directory = profile_directory.parent().expect("deps is in a profile directory");
    }
    freshness::find_fresh_program(profile_directory, name).unwrap_or_else(|error| panic!("{error}"))
}

/// The built `trunkline` with `arguments`.
pub fn build_cli_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(find_program("trunkline"));
    command.args(arguments);
    command
}

/// A file of a tool that Debian lacks, such as `tool("mpich", "bin/mpiexec")`.
#[track_caller]
pub fn find_tool(name: &str, file: &str) -> PathBuf {
    let read_variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let cache = read_variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .unwrap_or_else(|| Path::new(&read_variable("HOME").expect("HOME is set")).join(".cache"));
    let path = cache.join("trunkline/tools").join(name).join(file);
    assert!(path.exists(), "{} is missing; run `scripts/install-packages test`", path.display());
    path
}

/// Makes `path` a shell script.
#[track_caller]
pub fn write_script(path: &Path, lines: &str) {
    // A child writes the file: `execve` fails with `ETXTBSY` while a fork of this process has it
    // open.
    let mut write = Command::new("sh");
    run_command(write.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" >"$0""#]).arg(path).arg(lines))
        .expect_success();
    fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}
