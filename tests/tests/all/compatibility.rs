//! Programs, configuration files and key files of format version 1, from `tests/compatibility/`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tonic::Code;
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::grpc::{AttachRequest, Ranked};
use trunkline_server::ClusterKey;
use trunkline_tests::{Cluster, Process, build_cli_command, find_program, run_command};

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("compatibility").join(name)
}

/// Runs a version 1 example with two ranks on each of two nodes, and returns its output.
#[track_caller]
fn run_example(name: &str, arguments: &[&str]) -> String {
    let cluster = Cluster::start(2, &[]);
    cluster.launch_job(name, &[2, 2], find_program(name), arguments).expect_success()
}

#[test]
fn fixtures_match_their_checksums() {
    let mut command = Command::new("sha256sum");
    command.args(["--check", "--strict", "SHA256SUMS"]).current_dir(get_fixture_path(""));
    run_command(&mut command).expect_success();
}

#[test]
fn v1_all_pairs_example_runs() {
    let output = run_example("v1_all_pairs", &[]);
    assert!(output.contains("4 ranks checked"), "{output}");
}

#[test]
fn v1_ep_example_computes_the_reference_result() {
    let output = run_example("v1_ep", &["S"]);
    assert!(output.contains("Gaussian pairs: 13176389 "), "{output}");
}

#[test]
fn v1_halo_example_runs() {
    let output = run_example("v1_halo", &["9", "50"]);
    assert!(output.contains("after 50 steps: mean temperature 2"), "{output}");
}

#[test]
fn v1_readme_example_runs() {
    let output = run_example("v1_readme", &[]);
    assert!(output.contains("rank 0 heard from 3 and summed 4\n"), "{output}");
}

#[test]
fn v1_block_store_example_serves_local_and_remote_clients() {
    let cluster = Cluster::start(2, &[]);
    let program = find_program("v1_block_store");
    let mut server = Process::start(cluster.nodes[0].build_command(&program).arg("serve"));
    server.wait_for_output("serving", 1);
    let host = cluster.get_root_address().to_string();
    for node in &cluster.nodes {
        let output =
            run_command(node.build_command(&program).args(["read", "40", &host])).expect_success();
        assert!(output.contains("read and checked 640 blocks"), "{output}");
    }
}

#[test]
fn v1_configuration_loads_with_the_same_values() {
    let mut command = build_cli_command(&["config"]);
    let actual_output =
        run_command(command.arg(get_fixture_path("trunkline.toml"))).expect_success();
    let expected = fs::read_to_string(get_fixture_path("effective.toml")).unwrap();
    for setting in expected.lines().filter(|line| line.contains(" = ")) {
        assert!(
            actual_output.lines().any(|line| line == setting),
            "expected {setting} in:\n{actual_output}"
        );
    }
}

#[test]
fn v1_key_file_loads_and_authenticates_two_nodes() {
    let mut cluster = Cluster::start(0, &[]);
    let key_path = cluster.directory().join("cluster.key");
    let text = fs::read_to_string(get_fixture_path("cluster.key")).unwrap();
    fs::write(&key_path, &text).unwrap();
    fs::set_permissions(&key_path, Permissions::from_mode(0o600)).unwrap();
    assert_eq!(ClusterKey::read(&key_path).unwrap().to_text(), text);

    (0..2).for_each(|_| cluster.add_node(&[], &[]));
    cluster.launch_job("job", &[1, 1], find_program("ring"), &["payload"]).expect_success();
}

#[test]
fn v1_client_is_rejected_with_both_versions() {
    let cluster = Cluster::start(1, &[]);
    for rank_options in [None, Some(Ranked { rank: 0, size: 1, ..Default::default() })] {
        // Every field that version 1 lacks has its default, which protobuf does not encode.
        #[allow(clippy::needless_update)]
        let request = AttachRequest {
            format_version: 1,
            job: "job".into(),
            ranked: rank_options,
            resume: None,
            ..Default::default()
        };
        let status =
            cluster.nodes[0].call_grpc(async |mut node| node.attach(request).await).unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition, "{status}");
        let words = status.message().split([' ', ',', ';', ':', '(', ')']);
        let versions: Vec<u8> = words.filter_map(|word| word.parse().ok()).collect();
        assert!(status.message().contains("format version"), "{status}");
        assert!(versions.contains(&1) && versions.contains(&FORMAT_VERSION), "{status}");
    }
}
