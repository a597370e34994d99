//! A node with the wrong cluster key, and replacing the key under a running job.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::process::Signal;
use trunkline::Source;
use trunkline_server::ClusterKey;
use trunkline_tests::mpi::HOSTS;
use trunkline_tests::{Cluster, Traffic, find_program, run_command, wait_until, write_script};

use super::{ALL_HOSTS, find_row, run_cli, start_hosts};

fn get_key_path(cluster: &Cluster, name: &str) -> String {
    cluster.directory().join(format!("{name}.key")).to_str().unwrap().into()
}

fn read_fingerprint(path: &str) -> String {
    ClusterKey::read(path.as_ref()).unwrap().list_fingerprints().remove(0)
}

#[test]
fn key_is_rotated_under_a_running_job_with_no_restart() {
    let (_network, cluster) = start_hosts(&[]);
    let mut job = Traffic::start(&cluster, "job", &[1, 1, 1]);
    let new_path = get_key_path(&cluster, "new");
    ClusterKey::generate().write(new_path.as_ref()).unwrap();
    let [old_key, new_key] =
        [get_key_path(&cluster, "alpha"), new_path.clone()].map(|path| read_fingerprint(&path));
    std::fs::set_permissions(get_key_path(&cluster, "alpha"), PermissionsExt::from_mode(0o640))
        .unwrap();
    let run_step = |node: usize, step: [&str; 2]| {
        let mut command =
            cluster.nodes[node].build_cli_command(&["key", step[0], step[1], "--file"]);
        run_command(command.arg(get_key_path(&cluster, HOSTS[node])))
    };
    assert!(run_step(0, ["activate", &new_key]).expect_failure().contains("it has no key"));
    assert!(run_step(0, ["remove", &old_key]).expect_failure().contains("is the active key"));
    for step in [["add", &new_path], ["activate", &new_key], ["remove", &old_key]] {
        for node in 0..HOSTS.len() {
            // Repeating a step changes nothing.
            assert_eq!(
                run_step(node, step).expect_success(),
                run_step(node, step).expect_success()
            );
            let text =
                run_cli(&cluster.nodes[node], &["status", "--hosts", ALL_HOSTS, "--timeout=20s"]);
            assert!(text.ends_with("All answered.\n"), "{text}");
        }
        if step[0] != "remove" {
            assert!(run_step(0, ["remove", "mistyped"]).expect_failure().contains("it has no key"));
        }
        cluster.nodes[0].break_lane();
        job.ranks.0.iter_mut().for_each(|rank| assert!(rank.is_running()));
    }
    job.finish();
    let text = run_cli(&cluster.nodes[1], &["key", "show", "--hosts", ALL_HOSTS, "--timeout=20s"]);
    assert_eq!(find_row(&text, &new_key)[1..], ["3", "alpha, beta, gamma"], "{text}");
    assert_eq!(run_cli(&cluster.nodes[0], &["key", "show"]), format!("{new_key} active\n"));
    assert_eq!(
        Path::new(&get_key_path(&cluster, "alpha")).metadata().unwrap().mode() & 0o777,
        0o640
    );
}

#[test]
fn wrong_key_fails_only_its_own_health_check_and_jobs_say_why() {
    let (_network, mut cluster) = start_hosts(&["link_timeout=1h"]);
    let (directory, path) = (cluster.directory().to_owned(), get_key_path(&cluster, "gamma"));
    ClusterKey::generate().replace_file(path.as_ref()).unwrap();
    cluster.nodes[2].process.send_signal(Signal::HUP);
    let fingerprint = read_fingerprint(&path);
    wait_until("the service has read the key", || {
        run_cli(&cluster.nodes[2], &["status"]).contains(&fingerprint)
    });

    let nodes = "idle alpha\nmix beta\nalloc gamma\ndrain delta";
    write_script(
        &directory.join("sinfo"),
        &format!("case $* in *%E*) echo none;; *) echo '{nodes}';; esac"),
    );
    write_script(&directory.join("scontrol"), r#"echo "$*""#);
    std::os::unix::fs::symlink(find_program("trunkline"), directory.join("trunkline")).unwrap();
    let [alpha, gamma] = [0, 2].map(|node| {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/slurm/health-check");
        let mut command = cluster.nodes[node].build_command(script);
        command.env("PATH", format!("{}:/usr/bin:/bin", directory.display()));
        run_command(command.env("SLURMD_NODENAME", HOSTS[node])).expect_success()
    });
    assert_eq!(alpha, "");
    assert!(
        gamma.contains("State=DRAIN Reason=trunkline: its cluster key is not that of"),
        "{gamma}"
    );

    // An MPI program's endpoints are like these.
    let [mut sender, receiver] = [0, 2].map(|node| cluster.open_endpoint(node, "job"));
    let peer = sender.connect(&receiver.address()).unwrap();
    let error = sender.recv(Source::Peer(peer), 0, &mut [0u8]).unwrap_err().to_string();
    assert!(error.contains("it has another cluster key"), "{error}");
}
