//! `trunkline top`, as text and on a terminal.

use std::io::Write;

use rustix::process::Signal;
use trunkline::{Endpoint, Source};
use trunkline_tests::{Cluster, Process, find_program, run_command, wait_until};

#[test]
fn top_shows_job_rate_and_blocking_cause() {
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let [mut sender, mut receiver] = [0, 1].map(|node| cluster.open_endpoint(node, "so\u{1b}lver"));
    let peer = sender.connect(&receiver.address()).unwrap();
    let build_top_command = |count| {
        cluster.nodes[0].build_cli_command(&["top", "--interval", "100ms", "--count", count])
    };
    let top_process = Process::start(&mut build_top_command("100000"));
    wait_until("a view has a rate for the job and its trunk", || {
        sender.send(peer, 0, &[0u8; 8192]).unwrap();
        receiver.recv(Source::Any, 0, &mut [0u8; 8192]).unwrap();
        let text = top_process.stdout();
        let has_rate = |word| text.lines().any(|row| row.contains(word) && row.contains("KiB"));
        has_rate("so\\u{1b}lver") && has_rate(" tcp ")
    });

    (0..28).for_each(|_| sender.send(peer, 0, &[0u8; 8192]).unwrap());
    wait_until("the full inbox is shown", || {
        let text = run_command(&mut build_top_command("1")).expect_success();
        assert!(text.contains("Memory") && !text.contains('\u{1b}'), "{text}");
        text.contains("wait for the receiver")
    });
    (0..28).for_each(|_| _ = receiver.recv(Source::Any, 0, &mut [0u8; 8192]).unwrap());
}

#[test]
fn top_survives_restart_and_restores_the_terminal() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    let mut script = node.build_command("script");
    script.args(["-qefc", r#"stty -g && "$TOP" top --interval 100ms && stty -g"#, "/dev/null"]);
    let mut top_process =
        Process::start(script.env("TOP", find_program("trunkline")).env("SHELL", "/bin/sh"));
    top_process.wait_for_output("Jobs: 0", 1);
    node.stop(Signal::TERM);
    top_process.wait_for_output("no service is running", 1);
    node.restart();
    let _endpoint = Endpoint::open_at(&node.socket, "job").unwrap();
    top_process.wait_for_output("Jobs: 1", 1);
    let mut stdin = top_process.take_stdin();
    stdin.write_all(b"q").unwrap();
    let text = top_process.wait().expect_success();
    let (initial_modes, final_modes) =
        (text.lines().next().unwrap(), text.split_once("\u{1b}[?1049l").unwrap().1);
    assert_eq!(final_modes.trim(), initial_modes.trim());
}
