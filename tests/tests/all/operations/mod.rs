//! An administrator's commands on three hosts: `alpha`, `beta` and `gamma`.

mod cluster;
mod drain;
mod incidents;
mod keys;

use trunkline_tests::mpi::HOSTS;
use trunkline_tests::{Cluster, Network, Node, WAIT_TIMEOUT, poll_until, run_command};

const ALL_HOSTS: &str = "alpha,beta,gamma";

/// A service on each of three bridged hosts that resolve each other's names. Each has its own copy
/// of the key, `HOST.key` in the cluster's directory.
fn start_hosts(settings: &[&str]) -> (Network, Cluster) {
    let (network, mut cluster) = (Network::create_bridged_network(&HOSTS), Cluster::start(0, &[]));
    let entries = HOSTS.iter().enumerate();
    let entries =
        entries.map(|(index, host)| format!("{} {host}\n", Network::get_bridged_address(index)));
    let entries: String = entries.collect();
    for (index, host) in network.hosts.iter().enumerate() {
        host.set_host_entries(&entries);
        let key_file = cluster.directory().join(format!("{}.key", host.name));
        std::fs::copy(cluster.directory().join("cluster.key"), &key_file).unwrap();
        let key_setting = format!("key_file={}", key_file.display());
        let listen = format!("peer_listen={}:7470", Network::get_bridged_address(index));
        let defaults = [&listen, "transport=tcp", &key_setting];
        cluster.add_node(&host.get_command_prefix(), &[&defaults, settings].concat());
    }
    (network, cluster)
}

/// The output of a command that must succeed.
#[track_caller]
fn run_cli(node: &Node, arguments: &[&str]) -> String {
    run_command(&mut node.build_cli_command(arguments)).expect_success()
}

/// Repeats a command until its output satisfies `is_expected`, and returns that.
#[track_caller]
fn wait_for_output(node: &Node, arguments: &[&str], is_expected: impl Fn(&str) -> bool) -> String {
    let mut output = None;
    let text = poll_until(WAIT_TIMEOUT, || {
        let output = output.insert(run_command(&mut node.build_cli_command(arguments)));
        is_expected(&output.stdout).then(|| output.stdout.clone())
    });
    let output = output.unwrap();
    text.unwrap_or_else(|| panic!("{arguments:?} printed:\n{}{}", output.stdout, output.stderr))
}

/// The cells of the first table row whose first cell is `name`. Empty cells are left out.
fn find_row<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let split_row = |line: &'a str| {
        Vec::from_iter(line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()))
    };
    text.lines().map(split_row).find(|cells| cells.first() == Some(&name)).unwrap_or_default()
}

/// A scrape of the service on host `index`, from within that host.
fn scrape_metrics(network: &Network, cluster: &Cluster, index: usize) -> String {
    let (node, port) =
        (&cluster.nodes[index], cluster.nodes[index].metrics_address.unwrap().port());
    let header = format!("Authorization: Bearer {}", node.get_metrics_token());
    let script = format!(
        "exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'GET /metrics HTTP/1.0\\r\\n{header}\\r\\n\\r\\n' >&3 && cat <&3"
    );
    run_command(network.hosts[index].build_command("bash").args(["-c", &script])).expect_success()
}

/// The value of the first series in `scrape` that contains each of `parts`.
#[track_caller]
fn find_sample(scrape: &str, parts: &[&str]) -> f64 {
    let mut series = scrape.lines().filter(|line| !line.starts_with('#'));
    let line = series.find(|line| parts.iter().all(|part| line.contains(part)));
    let line = line.unwrap_or_else(|| panic!("no series with {parts:?} in:\n{scrape}"));
    line.rsplit(' ').next().unwrap().parse().unwrap()
}
