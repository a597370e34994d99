//! Address selection between nodes, on hosts in network namespaces.

use trunkline_tests::{Cluster, Network, Process, ProcessOutput, find_program};

const PEER_LISTEN: &str = "peer_listen=[::]:7470";

/// A service on each host, with that host's `settings`.
fn start_services(network: &Network, settings: &[&[&str]]) -> Cluster {
    let mut cluster = Cluster::start(0, &[]);
    for (host, settings) in network.hosts.iter().zip(settings) {
        let common_settings = [PEER_LISTEN, "metrics_listen=off", "transport=tcp"];
        cluster.add_node(&host.get_command_prefix(), &[&common_settings, *settings].concat());
    }
    cluster
}

/// Runs a rank on every node.
fn run_job(cluster: &Cluster, root: &str) -> Vec<ProcessOutput> {
    let size = cluster.nodes.len();
    let start = |rank| {
        let mut command =
            cluster.build_rank_command(rank, "job", (rank, size), find_program("all_pairs"));
        Process::start(command.env("TRUNKLINE_ROOT", root))
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    ranks.into_iter().map(Process::wait).collect()
}

/// Checks that a job runs, and that its megabyte each way crossed `interface` of the last host.
#[track_caller]
fn assert_job_uses_interface(network: &Network, cluster: &Cluster, root: &str, interface: &str) {
    run_job(cluster, root).into_iter().for_each(|rank| drop(rank.expect_success()));
    let link = network.hosts.last().unwrap().run_shell(&format!("ip -j -s link show {interface}"));
    let link: serde_json::Value = serde_json::from_str(&link).unwrap();
    for direction in ["rx", "tx"] {
        assert!(link[0]["stats64"][direction]["bytes"].as_u64() > Some(1 << 20), "{link}");
    }
}

/// Gives every host a bridge called `name`, all with one address.
fn add_duplicate_bridge(network: &Network, name: &str) {
    for host in &network.hosts {
        host.run_shell(&format!(
            "ip link add {name} type veth peer container && ip link set container up && \
             ip address add 172.17.0.1/16 dev {name} && ip link set {name} up"
        ));
    }
}

#[test]
fn container_bridge_and_loopback_hostname_are_skipped() {
    let network = Network::pair();
    add_duplicate_bridge(&network, "docker0");
    network.hosts[0].set_host_entries("127.0.1.1 alpha\n10.7.0.2 beta");
    network.hosts[1].set_host_entries("127.0.1.1 beta\n10.7.0.1 alpha");
    assert_job_uses_interface(&network, &start_services(&network, &[&[], &[]]), "alpha", "eth0");
}

#[test]
fn self_connection_falls_back_to_the_next_address() {
    let network = Network::pair();
    add_duplicate_bridge(&network, "same0");
    let order: &[&str] = &["interfaces=same0,eth0"];
    assert_job_uses_interface(
        &network,
        &start_services(&network, &[order, order]),
        "alpha",
        "eth0",
    );
}

#[test]
fn multihomed_node_is_reached_on_the_routable_network() {
    let network = Network::new(&["head", "outside", "worker"]);
    network.add_link("eno1", [(0, "10.1.0.1/24"), (1, "10.1.0.2/24")]);
    network.add_link("eno2", [(0, "10.2.0.1/24"), (2, "10.2.0.2/24")]);
    let mut cluster = start_services(&network, &[&[]]);
    cluster.add_node(&network.hosts[2].get_command_prefix(), &[PEER_LISTEN, "metrics_listen=off"]);
    assert_job_uses_interface(&network, &cluster, "10.2.0.1", "eno2");
}

#[test]
fn interfaces_are_included_or_excluded_by_name_or_subnet() {
    for setting in [
        "interfaces=eth1",
        "interfaces=10.8.0.0/24",
        "exclude_interfaces=eth0",
        "exclude_interfaces=10.7.0.0/16",
    ] {
        let network = Network::pair();
        network.add_link("eth1", [(0, "10.8.0.1/24"), (1, "10.8.0.2/24")]);
        assert_job_uses_interface(
            &network,
            &start_services(&network, &[&[setting], &[setting]]),
            "alpha",
            "eth1",
        );
    }
}

#[test]
fn ipv6_only_cluster_connects() {
    let network = Network::new(&["alpha", "beta"]);
    network.add_link("eth0", [(0, "fd07::1/64"), (1, "fd07::2/64")]);
    network.hosts.iter().for_each(|host| host.set_host_entries("fd07::1 alpha\nfd07::2 beta"));
    let cluster = start_services(&network, &[&[], &[]]);
    for root in ["alpha", "[fd07::1]", "[fd07::1]:7470"] {
        assert_job_uses_interface(&network, &cluster, root, "eth0");
    }
}

#[test]
fn dual_stack_hostname_connects_on_either_family() {
    for listen_setting in ["peer_listen=10.7.0.1:7470", "peer_listen=[fd07::1]:7470"] {
        let network = Network::pair();
        for (host, address) in network.hosts.iter().zip(["fd07::1", "fd07::2"]) {
            host.run_shell(&format!("ip address add {address}/64 dev eth0 nodad"));
            host.set_host_entries("10.7.0.1 alpha\nfd07::1 alpha");
        }
        assert_job_uses_interface(
            &network,
            &start_services(&network, &[&[listen_setting], &[]]),
            "alpha",
            "eth0",
        );
    }
}
