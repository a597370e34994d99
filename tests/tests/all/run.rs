//! `trunkline run` as a process manager: the ranks' environment, output and termination.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use rustix::process::Signal;
use trunkline_tests::{Process, build_cli_command, find_program, run_command, wait_until};

/// Prints its own process id and that of a child that has left its session, then waits.
pub const TWO_PROCESS_SCRIPT: &str = "setsid sleep 600 & echo $! $$; exec sleep 600";

/// Runs `script` as every rank.
fn build_run_command(options: &str, script: &str) -> Command {
    let mut command = build_cli_command(&["run"]);
    command.args(options.split_whitespace()).args(["--", "sh", "-c", script]);
    command
}

pub fn sort_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// Whether none of the processes whose ids are in `text` still runs.
pub fn have_exited(text: &str) -> bool {
    let stat = |pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).ok();
    text.split_whitespace().filter_map(stat).all(|stat| stat.contains(") Z "))
}

/// Checks that `launcher` passes special characters in arguments, variables and the working
/// directory to two ranks unchanged.
pub fn check_bytes_are_preserved(launcher: &mut Command) {
    let special_bytes = b"a b\t'\"$HOME`id`;*\\\n\xff\xfe-".as_slice();
    let parent_directory = tempfile::tempdir().unwrap();
    let directory =
        parent_directory.path().canonicalize().unwrap().join(OsStr::from_bytes(special_bytes));
    std::fs::create_dir(&directory).unwrap();
    let script = r#"printf '%s|' "$@" "$SPECIAL" "$(pwd -P)" >"$TRUNKLINE_RANK""#;
    launcher
        .args(["--", "sh", "-c", script, "sh", "", "--label"])
        .arg(OsStr::from_bytes(special_bytes));
    run_command(launcher.env("SPECIAL", OsStr::from_bytes(special_bytes)).current_dir(&directory))
        .expect_success();
    let fields = [
        b"",
        b"--label".as_slice(),
        special_bytes,
        special_bytes,
        directory.as_os_str().as_bytes(),
        b"",
    ];
    for rank in ["0", "1"] {
        assert_eq!(std::fs::read(directory.join(rank)).unwrap(), fields.join(&b'|'));
    }
}

#[test]
fn ranks_are_block_distributed_over_private_nodes() {
    let script = "echo $TRUNKLINE_RANK $TRUNKLINE_SOCKET $TRUNKLINE_SIZE $TRUNKLINE_JOB \
                  $TRUNKLINE_ROOT $TRUNKLINE_PRECONNECT; test -S $TRUNKLINE_SOCKET";
    let output =
        run_command(&mut build_run_command("-n 5 --nodes 2 --job five --preconnect", script))
            .expect_success();
    let ranks: Vec<Vec<_>> =
        sort_lines(&output).iter().map(|line| line.split(' ').collect()).collect();
    let shares_first_node: Vec<_> = ranks.iter().map(|rank| rank[1] == ranks[0][1]).collect();
    assert_eq!(shares_first_node, [true, true, true, false, false]);
    for (rank, fields) in ranks.iter().enumerate() {
        assert_eq!(fields[0], rank.to_string());
        assert_eq!(fields[2..], ["5", "five", ranks[0][4], "1"]);
        assert!(!std::path::Path::new(fields[1]).parent().unwrap().exists());
    }
}

#[test]
fn dry_run_prints_placement_or_the_invalid_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let dry_run = |text: &str| {
        std::fs::write(&file, text).unwrap();
        run_command(build_cli_command(&["run", "--dry-run", "--hostfile"]).arg(file.path()))
    };
    assert_eq!(dry_run("a slots=2\r\nme@b").expect_success(), "0 a\n1 a\n2 b\n");
    let error = dry_run("a\nb slots=x\n").expect_failure();
    assert!(error.contains(&format!("{}:2: slots", file.path().display())), "{error}");
}

#[test]
fn arguments_environment_and_directory_are_preserved() {
    check_bytes_are_preserved(&mut build_cli_command(&["run", "--nodes", "2"]));
}

#[test]
fn stdin_goes_to_rank_0_only() {
    let mut launcher = Process::start(&mut build_run_command("-n 3 --nodes 2 --label", "wc -c"));
    launcher.take_stdin().write_all(&vec![7; 1_000_000]).unwrap();
    assert_eq!(sort_lines(&launcher.wait().expect_success()), ["[0] 1000000", "[1] 0", "[2] 0"]);
}

#[test]
fn output_lines_are_not_interleaved() {
    let script = r#"for _ in $(seq 20); do
            printf "$TRUNKLINE_RANK:"; printf %0100000d 0; echo ":$TRUNKLINE_RANK"
        done; printf "last $TRUNKLINE_RANK" >&2"#;
    let result = run_command(&mut build_run_command("-n 4 --nodes 2 --label", script));
    assert_eq!(sort_lines(&result.stderr), [0, 1, 2, 3].map(|n| format!("[{n}] last {n}")));
    let line = |rank| format!("[{rank}] {rank}:{}:{rank}", "0".repeat(100_000));
    let expected = (0..4).flat_map(|rank| vec![line(rank); 20]);
    assert!(sort_lines(&result.expect_success()).into_iter().eq(expected));
}

#[test]
fn single_rank_output_is_unbuffered() {
    let mut launcher =
        Process::start(&mut build_run_command("", r#"printf 'name? '; read -r n; echo "hi $n""#));
    launcher.wait_for_output("name? ", 1);
    launcher.take_stdin().write_all(b"Ada\n").unwrap();
    assert_eq!(launcher.wait().expect_success(), "name? hi Ada\n");
}

#[test]
fn first_failure_terminates_the_job_and_is_reported() {
    for (exit_command, code, description) in
        [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by signal 9")]
    {
        let script =
            format!("[ $TRUNKLINE_RANK = 2 ] || exec sleep 600; echo why >&2; {exit_command}");
        let result = run_command(&mut build_run_command("-n 4 --nodes 2", &script));
        assert_eq!(result.status.code(), Some(code));
        let expected = format!("why\ntrunkline: rank 2 on node1 {description}");
        assert!(result.stderr.starts_with(&expected), "{}", result.stderr);
    }
    let result = run_command(&mut build_cli_command(&["run", "-n", "3", "no-such-program"]));
    assert_eq!(result.status.code(), Some(127));
    assert!(result.stderr.contains("cannot start \"no-such-program\""), "{}", result.stderr);
}

#[test]
fn sigint_is_forwarded_and_leaves_no_process() {
    let script = "setsid sleep 600 &
        if [ $TRUNKLINE_RANK = 0 ]; then trap 'echo interrupted >&2; exit' INT; else trap '' INT TERM; fi
        echo $! $$; while :; do sleep 1; done";
    let mut launcher = Process::start(&mut build_run_command("--nodes 2", script));
    let pids = launcher.wait_for_output("\n", 2);
    launcher.send_signal(Signal::INT);
    let result = launcher.wait();
    assert_eq!((result.status.code(), &*result.stderr), (Some(130), "interrupted\n"));
    assert!(have_exited(&pids));
}

#[test]
fn killed_launcher_leaves_no_process_or_file() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = build_run_command("-n 4 --nodes 2", TWO_PROCESS_SCRIPT);
    let mut launcher = Process::start(command.env("TMPDIR", directory.path()));
    let pids = launcher.wait_for_output("\n", 4);
    assert_eq!(directory.path().read_dir().unwrap().count(), 2);
    launcher.send_signal(Signal::KILL);
    wait_until("the ranks have exited", || have_exited(&pids));
    wait_until("the services have exited", || directory.path().read_dir().unwrap().count() == 0);
}

#[test]
fn closed_output_pipe_terminates_the_job() {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#""$0" run -n 2 yes | head -n 1"#]).arg(find_program("trunkline"));
    assert_eq!(run_command(&mut shell).expect_success(), "y\n");
}

#[test]
fn bind_assigns_cores_round_robin() {
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let options = format!("--bind -n {}", 2 * cores);
    let output =
        run_command(&mut build_run_command(&options, "grep Cpus_allowed_list /proc/self/status"))
            .expect_success();
    let lines = sort_lines(&output);
    let pairs: Vec<_> = lines.chunk_by(|line, other| line == other).map(<[_]>::len).collect();
    assert_eq!(pairs, vec![2; cores]);
    assert!(!output.contains(['-', ',']), "{output}");
}

#[test]
fn rank_count_may_exceed_the_inherited_descriptor_limit() {
    let mut command = Command::new("prlimit");
    command.arg("--nofile=128:").arg(find_program("trunkline"));
    let output = run_command(command.args(["run", "-n", "200", "sh", "-c", "ulimit -n; sleep 1"]))
        .expect_success();
    assert_eq!(output, "128\n".repeat(200));
}

#[test]
fn options_may_be_spelled_as_for_mpirun() {
    for (options, expected) in [
        ("-np 3 -host a:2,b", "0 a\n1 a\n2 b\n"),
        ("--np=2 -H a,b -ppn 2", "0 a\n1 a\n"),
        ("-n2 -hosts a,b,c", "0 a\n1 b\n"),
        ("-n 2 -npernode 1 -hosts a:4,b:4", "0 a\n1 b\n"),
    ] {
        let output = run_command(build_cli_command(&["run", "--dry-run"]).args(options.split(' ')));
        assert_eq!(output.expect_success(), expected);
    }
    let mut command = build_cli_command(&["run", "-np", "1", "-label", "echo", "-np", "-label"]);
    assert_eq!(run_command(&mut command).expect_success(), "[0] -np -label\n");
}

#[test]
fn launcher_message_starts_its_own_line() {
    let message = "trunkline: rank 0 on localhost exited with status 3\n";
    let output = run_command(&mut build_run_command("", "printf out; printf error >&2; exit 3"));
    assert_eq!((&*output.stdout, output.stderr), ("out", format!("error\n{message}")));
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#""$0" run sh -c 'printf out; exit 3' 2>&1"#])
        .arg(find_program("trunkline"));
    assert_eq!(run_command(&mut shell).stdout, format!("out\n{message}"));
}
