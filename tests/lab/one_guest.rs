//! Several services in one guest, which share its adapter.

use trunkline_proto::ids::NodeId;
use trunkline_tests::{Cluster, Node, build_cli_command, find_program, run_command};

use crate::guest_node::wait_for_rounds;
use crate::kernel::build_memlock_prefix;
use crate::test_list::{SingleGuestTests, list_tests};

pub const TESTS: SingleGuestTests = list_tests![
    run_starts_two_private_services_on_rdma,
    additions_from_local_tcp_and_rdma_peers_sum_exactly,
    trunks_on_two_engines_recover_from_lane_failure,
    low_memlock_limit_is_reported_with_fix,
    rdma_only_node_rejects_peer_without_rdma,
    missing_device_node_is_named,
];

fn run_starts_two_private_services_on_rdma() {
    let mut command =
        build_cli_command(&["run", "-n", "2", "--nodes", "2", "--transport", "rdma", "--"]);
    command.arg(find_program("trunkline")).args(["bench", "stream", "8"]);
    assert!(run_command(&mut command).expect_success().contains("stream 8 B, 2 ranks"));
}

fn additions_from_local_tcp_and_rdma_peers_sum_exactly() {
    let mut cluster = Cluster::start(2, &[]);
    cluster.add_node(&[], &["exclude_devices=rxe0"]);
    cluster
        .launch_job("sum", &[2, 1, 1], find_program("conformance"), &["--light", "atomics"])
        .expect_success();
    let status = cluster.nodes[0].get_status();
    let trunks = status["trunks"].as_array().unwrap();
    let find_trunk = |transport: &str| trunks.iter().find(|trunk| trunk["transport"] == transport);
    assert!(find_trunk("rdma").is_some(), "{status}");
    let reason = find_trunk("tcp").unwrap()["reason"].as_str().unwrap();
    assert!(reason.contains("rxe0: the settings exclude it"), "{reason}");
}

fn trunks_on_two_engines_recover_from_lane_failure() {
    let settings = ["transport=rdma", "engines=2"];
    let mut cluster = Cluster::start(3, &settings);
    // A trunk's engine follows from the remote node's id, and that from its socket's path.
    let engine = |node: &Node| {
        NodeId(u64::from_str_radix(node.get_status()["node"].as_str().unwrap(), 16).unwrap())
            .engine(2)
    };
    let first = engine(&cluster.nodes[1]);
    for attempt in 0.. {
        if engine(&cluster.nodes[2]) != first {
            break;
        }
        cluster.nodes[2] =
            Node::start(&cluster.directory().join(format!("{attempt}.sock")), &settings);
    }
    let workload = ["region", "8", "5000", "600000"];
    let mut ranks = cluster.launch_job("engines", &[1, 1, 1], find_program("lab-tests"), &workload);
    wait_for_rounds(&mut ranks, 1);
    let node = &cluster.nodes[0];
    assert_eq!(node.break_lane(), 2);
    wait_for_rounds(&mut ranks, 2);
    ranks.expect_success();
    assert_eq!(node.get_metric("trunkline_trunks", &[("transport", "rdma")]), 2.0);
    assert!(node.get_metric("trunkline_link_breaks_total", &[]) >= 2.0);
}

fn low_memlock_limit_is_reported_with_fix() {
    let mut cluster = Cluster::start(0, &[]);
    cluster.add_node(&build_memlock_prefix("--memlock=65536"), &[]);
    let status = cluster.nodes[0].get_status();
    for part in ["RLIMIT_MEMLOCK", "64.0 KiB", "needs at least", "LimitMEMLOCK=infinity"] {
        assert!(status["no_rdma_reason"].as_str().unwrap().contains(part), "{status}");
    }
    let report = run_command(&mut cluster.nodes[0].build_cli_command(&["check"])).expect_success();
    assert!(
        report.contains("fix: set LimitMEMLOCK") && report.contains("Warnings: 1."),
        "{report}"
    );
}

fn rdma_only_node_rejects_peer_without_rdma() {
    let mut cluster = Cluster::start(1, &["transport=rdma", "link_timeout=5s"]);
    cluster.add_node(&[], &["devices=rxe0:1", "gid_index=200", "link_timeout=5s"]);
    let ranks =
        cluster.launch_job("pair", &[1, 1], find_program("trunkline"), &["bench", "latency"]);
    let errors: String = ranks.0.into_iter().map(|rank| rank.wait().expect_failure()).collect();
    assert!(errors.contains("no GID at index 200"), "{errors}");
}

fn missing_device_node_is_named() {
    let mut cluster = Cluster::start(0, &[]);
    let script = r#"mount -t tmpfs none /dev/infiniband && exec "$@""#;
    cluster.add_node(&["unshare", "--mount", "sh", "-c", script, "sh"], &[]);
    let reason = cluster.nodes[0].get_status()["no_rdma_reason"].to_string();
    assert!(reason.contains("rxe0: /dev/infiniband/uverbs0 is missing"), "{reason}");
}
