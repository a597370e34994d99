//! Launches on networks with inconsistent names, containers and NAT, and those that cannot succeed.

use std::path::Path;
use std::process::Command;

use trunkline_tests::{Cluster, Host, Network, Node, Process, Ranks, find_program, run_command};

use super::{TestCluster, check_job_isolation, list_ranks};

/// A socket that each host has for itself, at the same path.
const SOCKET: &str = "/run/trunkline.sock";

fn build_rank(host: &Host, root: &str, (rank, size): (usize, usize), program: &str) -> Command {
    let mut command = host.build_command(find_program(program));
    command.envs([("TRUNKLINE_JOB", "job"), ("TRUNKLINE_ROOT", root)]);
    command.env("TRUNKLINE_RANK", rank.to_string()).env("TRUNKLINE_SIZE", size.to_string());
    command
}

fn start_service(cluster: &Cluster, host: &Host, settings: &[&str]) -> Node {
    let key = format!("key_file={}/cluster.key", cluster.directory().display());
    let settings = [&[&key, "peer_listen=[::]:7470"], settings].concat();
    Node::start_with_prefix(&host.get_command_prefix(), Path::new(SOCKET), &settings)
}

#[track_caller]
fn check_all_pairs(hosts: [&Host; 2], root: &str) {
    let start_rank = |rank: usize| {
        let mut command = build_rank(hosts[rank], root, (rank, 2), "all_pairs");
        Process::start(command.env("TRUNKLINE_SOCKET", SOCKET))
    };
    assert!(Ranks((0..2).map(start_rank).collect()).expect_success().contains("2 ranks checked"));
}

#[test]
fn torch_jobs_meet_by_master_and_not_by_its_spelling() {
    let test_cluster = TestCluster::start();
    let spellings =
        [["localhost", "alpha", "alpha", "10.7.0.1"], ["10.7.0.2", "beta", "0.0.0.0", "10.7.0.2"]];
    // Both jobs have the same port and size, and ranks on both hosts.
    let start_rank = |(job, rank): (usize, usize)| {
        let mut command = test_cluster.network.hosts[rank / 2].build_command(find_program("ring"));
        command.envs([("MASTER_ADDR", spellings[job][rank]), ("MASTER_PORT", "29500")]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "4");
        Process::start(command.arg(["first", "second"][job]))
    };
    let ranks = (0..4).flat_map(|rank| [(0, rank), (1, rank)]).map(start_rank);
    let output = Ranks(ranks.collect()).expect_success();
    assert_eq!(list_ranks(&output), "0/4 0/4 1/4 1/4 2/4 2/4 3/4 3/4");
}

#[test]
fn containers_with_one_host_name_and_socket_path_are_two_nodes() {
    let (network, cluster) =
        (Network::create_bridged_network(&["box", "box"]), Cluster::start(0, &[]));
    let _services = [0, 1].map(|host| start_service(&cluster, &network.hosts[host], &[]));
    check_all_pairs([&network.hosts[0], &network.hosts[1]], "10.7.0.1");
}

#[test]
fn service_behind_nat_is_reached_at_its_advertised_address() {
    let (network, cluster) =
        (Network::new(&["outside", "router", "inside"]), Cluster::start(0, &[]));
    let [outside, router, inside] = &network.hosts[..] else { unreachable!() };
    network.add_link("wan", [(0, "10.7.0.1/24"), (1, "10.7.0.2/24")]);
    network.add_link("lan", [(1, "10.8.0.1/24"), (2, "10.8.0.2/24")]);
    inside.run_shell("ip route add default via 10.8.0.1");
    router.run_shell(
        "sysctl -q net.ipv4.ip_forward=1 && nft 'table ip nat {
            chain inbound { type nat hook prerouting priority -100; iifname wan tcp dport 17470 dnat to 10.8.0.2:7470; }
            chain outbound { type nat hook postrouting priority 100; oifname wan masquerade; }
        }'",
    );
    let _services = [
        start_service(&cluster, outside, &[]),
        start_service(&cluster, inside, &["advertise_addresses=10.7.0.2", "advertise_port=17470"]),
    ];
    check_all_pairs([inside, outside], "10.7.0.2:17470");
    check_all_pairs([outside, inside], "10.7.0.1");
}

#[test]
fn launch_that_cannot_start_says_why_before_join_timeout() {
    let test_cluster = TestCluster::start();
    let start_rank = |job: &str, root: &str, rank: usize| {
        let mut command = build_rank(&test_cluster.network.hosts[rank], root, (rank, 3), "ring");
        Process::start(command.env("TRUNKLINE_JOB", job).arg("word"))
    };
    let unknown_root = start_rank("unknown", "gamma", 1);
    let waiting_ranks = [
        (start_rank("refused", "alpha:7471", 1), "10.7.0.1:7471: Connection refused"),
        (start_rank("incomplete", "alpha", 0), "missing ranks: 1-2; each must join with"),
    ];
    let error = unknown_root.wait().expect_failure();
    assert!(error.contains("cannot look up \"gamma\" on beta"), "{error}");
    // The service and the ranks that they wait for may still start.
    for (mut rank, reason) in waiting_ranks {
        trunkline_tests::wait_until(reason, || rank.stderr().contains(reason));
        assert!(rank.is_running());
    }
}

#[test]
fn mpich_jobs_with_a_pmi_port_are_isolated() {
    let (host, cluster) = (Host::create_isolated_network(), Cluster::start(1, &[]));
    let build_launcher = || {
        let mut command = host.build_command(trunkline_tests::find_tool("mpich", "bin/mpiexec"));
        command.env("TRUNKLINE_SOCKET", &cluster.nodes[0].socket).args(["-pmi-port", "-n", "3"]);
        command
    };
    check_job_isolation(3, |_, arguments| super::start_launcher(&mut build_launcher(), arguments));

    let mut launcher = build_launcher();
    let library = trunkline_tests::find_tool("mpich", "lib/libmpi.so");
    launcher.arg("env").arg(format!("LD_PRELOAD={}", library.display()));
    let error = run_command(launcher.arg(find_program("ring")).arg("word")).expect_failure();
    assert!(error.contains("omit -pmi-port"), "{error}");
}
