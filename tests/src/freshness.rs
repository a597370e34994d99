//! Keeps tests from running a program that is older than its source.
//!
//! Cargo builds only the programs of a test's own package, so `trunkline`, the provider library and
//! the examples in `target/` may be from an earlier build. A process that Cargo or nextest started
//! therefore builds them first. Any other process, such as one in a lab guest, has no Cargo: it
//! compares modification times with Cargo's dep-info files and rejects a stale program.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};
use std::{env, fs};

/// Set for a child of the harness. Its programs are those that its parent checked, even if a source
/// file is edited while the test runs.
const SKIP_CHECK_VARIABLE: &str = "TEST_PROGRAMS_CHECKED";
/// Holds the id of the last nextest run that built the programs, which has a process for each test.
const RUN_ID_FILE: &str = ".test-programs-run-id";
/// The command selects the libraries beside it, so they are checked together.
const LIBRARIES: [&str; 2] = ["libtrunkline_fi.so", "libtrunkline_preload.so"];
const BUILD_ARGUMENTS: [&str; 5] = ["build", "--workspace", "--lib", "--bins", "--examples"];
/// Cargo sets these for a test. Build scripts that track them would run again in a nested build.
const PACKAGE_VARIABLE_PREFIXES: [&str; 3] = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];

static BUILD_RESULT: OnceLock<Result<(), String>> = OnceLock::new();
static CHECKED_PROGRAMS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// The path of the binary or example `name` in `profile_directory`, such as `target/debug`.
pub(crate) fn find_fresh_program(profile_directory: &Path, name: &str) -> Result<PathBuf, String> {
    // Programs that were copied out of Cargo's directory have no source to be compared with.
    let is_exempt =
        env::var_os(SKIP_CHECK_VARIABLE).is_some() || !profile_directory.join("deps").is_dir();
    let cargo = env::var_os("CARGO").map(PathBuf::from);
    if !is_exempt && let Some(cargo) = &cargo {
        BUILD_RESULT.get_or_init(|| build_programs(cargo, profile_directory)).clone()?;
    }
    let candidates = [profile_directory.join(name), profile_directory.join("examples").join(name)];
    let program = candidates.into_iter().find(|path| path.is_file()).ok_or_else(|| {
        format!("{name} is not in {}; {}", profile_directory.display(), format_build_hint())
    })?;
    let mut checked_programs = CHECKED_PROGRAMS.lock().expect("no holder panics");
    if !is_exempt && cargo.is_none() && !checked_programs.contains(&program) {
        check_modification_times(&program)?;
        for library in LIBRARIES.map(|library| profile_directory.join(library)) {
            if name == "trunkline" && library.exists() {
                check_modification_times(&library)?;
            }
        }
    }
    checked_programs.insert(program.clone());
    Ok(program)
}

/// Exempts a child from the check, once this process has made it.
pub(crate) fn skip_check_in_child(command: &mut Command) {
    if !CHECKED_PROGRAMS.lock().expect("no holder panics").is_empty() {
        command.env(SKIP_CHECK_VARIABLE, "1");
    }
}

fn build_programs(cargo: &Path, profile_directory: &Path) -> Result<(), String> {
    let run_id = env::var("NEXTEST_RUN_ID").ok();
    let run_id_path = profile_directory.join(RUN_ID_FILE);
    if run_id.is_some() && run_id == fs::read_to_string(&run_id_path).ok() {
        return Ok(());
    }
    let directory_name = profile_directory.file_name().expect("the directory of a profile");
    let mut command = Command::new(cargo);
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(BUILD_ARGUMENTS);
    command.arg("--target-dir").arg(profile_directory.parent().expect("a target directory"));
    if directory_name != "debug" {
        command.arg("--profile").arg(directory_name);
    }
    for (name, _) in env::vars_os() {
        let has_prefix = |prefix| name.to_string_lossy().starts_with(prefix);
        if PACKAGE_VARIABLE_PREFIXES.into_iter().any(has_prefix) {
            command.env_remove(name);
        }
    }
    let output = command.output().map_err(|error| format!("cannot start {command:?}: {error}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(format!("cannot build the programs under test: {}\n{stderr}", output.status));
    }
    run_id.map_or(Ok(()), |run_id| {
        fs::write(&run_id_path, run_id)
            .map_err(|error| format!("cannot write {}: {error}", run_id_path.display()))
    })
}

/// Fails if a source that the dep-info file of `artifact` lists is newer than `artifact`.
fn check_modification_times(artifact: &Path) -> Result<(), String> {
    let get_modification_time = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    let dep_info_path = artifact.with_extension("d");
    let dep_info = fs::read_to_string(&dep_info_path).map_err(|error| {
        format!("cannot read {}: {error}; {}", dep_info_path.display(), format_build_hint())
    })?;
    let build_time = get_modification_time(artifact);
    // A deleted source has no time, but the file that declared its module has changed too.
    match parse_dep_info(&dep_info).iter().find(|path| get_modification_time(path) > build_time) {
        None => Ok(()),
        Some(source) => Err(format!(
            "{} is older than {}; {}",
            artifact.display(),
            source.display(),
            format_build_hint()
        )),
    }
}

/// The prerequisites of a Makefile rule, in which a backslash escapes a space.
fn parse_dep_info(rule: &str) -> Vec<PathBuf> {
    let rule = rule.replace("\\ ", "\0");
    rule.split_whitespace().skip(1).map(|path| path.replace('\0', " ").into()).collect()
}

fn format_build_hint() -> String {
    format!("run `cargo {}` for that profile", BUILD_ARGUMENTS.join(" "))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn program_older_than_a_source_is_rejected() {
        let directory = tempfile::tempdir().unwrap();
        let create_file = |name: &str, age_seconds| {
            let path = directory.path().join(name);
            let time = SystemTime::now() - Duration::from_secs(age_seconds);
            fs::File::create(&path).unwrap().set_modified(time).unwrap();
            path
        };
        let program = create_file("program", 10);
        create_file("main.rs", 20);
        create_file("with space.rs", 20);
        assert!(check_modification_times(&program).unwrap_err().contains("program.d"));

        let root = directory.path().display();
        let rule = format!("{root}/program: {root}/main.rs {root}/with\\ space.rs\n");
        fs::write(program.with_extension("d"), rule).unwrap();
        assert_eq!(check_modification_times(&program), Ok(()));

        let source = create_file("with space.rs", 5);
        let error = check_modification_times(&program).unwrap_err();
        assert!(error.contains(&format!("is older than {}", source.display())), "{error}");
    }
}
