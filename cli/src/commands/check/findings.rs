//! Evaluates node and link results, and produces findings with fixes.

use std::collections::BTreeMap;

use Severity::{Error, Warning};
use trunkline_server::KEY_MISMATCH_REASON;

use super::baseline::Baseline;
use super::results::{LinkResult, NodeResult, PeerKeys};
use crate::format::{abbreviate_list, format_size};
use crate::protocol::check::{LARGE_MESSAGE_FAILURE, NodeError, NodeInfo};

/// Four for each endpoint of a large node, and the lanes of a few hundred TCP trunks.
const RECOMMENDED_DESCRIPTOR_LIMIT: u64 = 8192;
/// Settings that depend on a node's hardware, addresses and directories, and so may differ.
const NODE_SPECIFIC_SETTINGS: [&str; 7] = [
    "socket",
    "key_file",
    "peer_listen",
    "metrics_listen",
    "engine_cpus",
    "advertise_addresses",
    "advertise_port",
];
const CLUSTER_KEY_FIX: &str = "give every node the same /etc/trunkline/cluster.key, with owner trunkline \
    and mode 600, and restart the services whose key changed; `trunkline key show` prints a \
    fingerprint, and `trunkline keygen FILE` makes a key";
const MEMLOCK_FIX: &str =
    "set LimitMEMLOCK=infinity in its systemd unit, or raise `ulimit -l`, and restart it";
/// Part of `no_rdma_reason` if the locked-memory limit is too low for RDMA.
const MEMLOCK_REASON: &str = "RLIMIT_MEMLOCK";
const MTU_FIX: &str = "give the interfaces of all nodes, and the switches between them, one MTU \
    (`ip link set DEVICE mtu BYTES`)";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Jobs fail.
    Error,
    /// Jobs run with reduced performance or fault tolerance.
    Warning,
}

#[derive(Debug)]
pub struct Finding {
    pub severity: Severity,
    /// The affected nodes or links.
    pub locations: Vec<String>,
    pub message: String,
    pub fix: &'static str,
}

/// The locations of each finding, so that a problem common to many nodes is reported once.
#[derive(Default)]
struct Findings(BTreeMap<(Severity, String, &'static str), Vec<String>>);

/// Returns the findings, with errors before warnings.
pub fn collect_findings(nodes: &[NodeResult], links: &[LinkResult]) -> Vec<Finding> {
    let (mut findings, mut reachable_nodes) = (Findings::default(), Vec::new());
    for NodeResult { name, info } in nodes {
        match info {
            Ok(info) => reachable_nodes.push((name.as_str(), info)),
            Err(error) => findings.add_node_error(name, error),
        }
    }
    for (name, info) in &reachable_nodes {
        findings.check_service(name, info, nodes.len() > 1);
        findings.check_rdma(name, info);
    }
    findings.check_consistency(&reachable_nodes);
    let baseline = Baseline::from_links(links);
    links.iter().for_each(|link| findings.check_link(link, &baseline));
    let finding =
        |((severity, message, fix), locations)| Finding { severity, locations, message, fix };
    findings.0.into_iter().map(finding).collect()
}

/// The node `name` is at fault only if most of the peers that answered have another key, so that one
/// wrong node does not fail the check of every other.
pub fn evaluate_peer_keys(name: &str, keys: &PeerKeys) -> Option<Finding> {
    let hosts = Some(&keys.differing_hosts).filter(|hosts| !hosts.is_empty())?;
    Some(Finding {
        severity: if hosts.len() > keys.matching_hosts.len() { Error } else { Warning },
        locations: vec![name.into()],
        message: format!("its cluster key is not that of {}", abbreviate_list(hosts)),
        fix: CLUSTER_KEY_FIX,
    })
}

impl Findings {
    fn add(
        &mut self,
        severity: Severity,
        location: &str,
        message: impl Into<String>,
        fix: &'static str,
    ) {
        self.0.entry((severity, message.into(), fix)).or_default().push(location.into());
    }

    fn add_node_error(&mut self, name: &str, error: &NodeError) {
        let (message, fix) = match error {
            NodeError::Login(message) => {
                (message, "check that the node is up, and that `ssh NODE true` works")
            }
            NodeError::NotRunning(message) => (
                message,
                "run `systemctl start trunkline` there; `journalctl -u trunkline` shows why it exited",
            ),
            NodeError::Unreachable(message) if message.contains(KEY_MISMATCH_REASON) => {
                (message, CLUSTER_KEY_FIX)
            }
            NodeError::Unreachable(message) => (
                message,
                "check that the node is up, that its service runs with a cluster key, and that its \
                 firewall lets the peer port through; `--rsh ssh` checks it from within",
            ),
            NodeError::Service(message) => (
                message,
                "check your access to the socket directory; if the service hangs, run \
                 `systemctl restart trunkline` there, which jobs survive",
            ),
        };
        self.add(Error, name, message, fix);
    }

    fn check_service(&mut self, name: &str, info: &NodeInfo, has_peers: bool) {
        if info.is_draining {
            self.add(Error, name, "it refuses new jobs", "run `trunkline drain --cancel` there");
        } else if let Err(message) = &info.address {
            let fix = "raise the limit in this message; `trunkline status` shows the current usage";
            self.add(Error, name, message, fix);
        }
        if !info.journal_problem.is_empty() {
            let fix = "make the socket's directory writable, or free space there; do not restart \
                the service before that, as jobs would not survive it";
            self.add(Warning, name, &info.journal_problem, fix);
        }
        for (link, problem) in &info.degraded_links {
            let fix = "look at the cable, the switch port and the port counters; `trunkline status` \
                shows the figures";
            self.add(Warning, name, format!("{link} is degraded: {problem}"), fix);
        }
        if info.peer_address.is_none() {
            let message = "it has no cluster key, and so reaches no other node";
            self.add(if has_peers { Error } else { Warning }, name, message, CLUSTER_KEY_FIX);
        }
        if let Some(limit) =
            info.descriptor_limit.filter(|limit| *limit < RECOMMENDED_DESCRIPTOR_LIMIT)
        {
            let message = format!("the service may open only {limit} descriptors");
            let fix = "set LimitNOFILE=1048576 in its systemd unit, or raise `ulimit -Hn`";
            self.add(Warning, name, message, fix);
        }
    }

    fn check_rdma(&mut self, name: &str, info: &NodeInfo) {
        let transport = info.settings.get("transport").map_or("", |value| value.trim_matches('"'));
        if transport == "tcp" || info.peer_address.is_none() {
            return;
        }
        let reason = &info.no_rdma_reason;
        let is_low = |limit: &u64| *limit < info.budget_bytes && !reason.contains(MEMLOCK_REASON);
        if let Some(limit) = info.locked_limit_bytes.filter(is_low) {
            let message = format!(
                "the service's locked-memory limit is {}, so RDMA cannot use all of memory_budget",
                format_size(limit)
            );
            self.add(Warning, name, message, MEMLOCK_FIX);
        }
        if info.ports.is_empty() {
            // A node whose ports have never worked may be meant to use TCP.
            let severity = if info.is_rdma_expected { Error } else { Warning };
            self.add(severity, name, format!("no RDMA: {reason}"), select_rdma_fix(info));
        }
    }

    fn check_consistency(&mut self, nodes: &[(&str, &NodeInfo)]) {
        let mut compare_nodes =
            |severity, subject: &str, fix, value: &dyn Fn(&NodeInfo) -> Option<String>| {
                let mut names = BTreeMap::<String, Vec<&str>>::new();
                for (name, info) in nodes {
                    value(info)
                        .into_iter()
                        .for_each(|value| names.entry(value).or_default().push(name));
                }
                let Some((majority_value, majority_nodes)) =
                    names.iter().max_by_key(|(_, names)| names.len())
                else {
                    return;
                };
                for (value, outliers) in names.iter().filter(|(value, _)| *value != majority_value)
                {
                    let message = format!(
                        "{subject} is {value}, but {majority_value} on {}",
                        abbreviate_list(majority_nodes)
                    );
                    outliers.iter().for_each(|name| self.add(severity, name, &message, fix));
                }
            };
        let fix = "install one release on all nodes, and restart their services";
        compare_nodes(Warning, "the service's version", fix, &|info| Some(info.version.clone()));
        let fix =
            "give each user the same id on all nodes, as messages pass only between equal ids";
        compare_nodes(Error, "your user id", fix, &|info| Some(info.uid.to_string()));
        let fix =
            "finish the rotation of the key; `trunkline key show --hosts LIST` shows its state";
        let keys = |info: &NodeInfo| {
            info.peer_address.as_ref().map(|_| info.key_fingerprints.join(" and "))
        };
        compare_nodes(Warning, "the cluster key", fix, &keys);
        let mtu = |info: &NodeInfo| info.rdma_mtu_bytes.map(|bytes| bytes.to_string());
        compare_nodes(Warning, "the RDMA MTU", MTU_FIX, &mtu);
        let fix =
            "unless that is intended, give all nodes one trunkline.toml and restart their services";
        let keys = nodes.first().into_iter().flat_map(|(_, info)| info.settings.keys());
        for key in keys.filter(|key| !NODE_SPECIFIC_SETTINGS.contains(&key.as_str())) {
            compare_nodes(Warning, key, fix, &|info| info.settings.get(key).cloned());
        }
    }

    fn check_link(&mut self, link: &LinkResult, baseline: &Baseline) {
        let location = &link.node_names.join(" to ");
        if let [Some(local_mtu), Some(remote_mtu)] = link.mtu_bytes
            && local_mtu != remote_mtu
        {
            let message =
                format!("the MTU is {local_mtu} at the first end and {remote_mtu} at the other");
            self.add(Warning, location, message, MTU_FIX);
        }
        for (index, error) in link.probe_errors.iter().enumerate() {
            if let Some(error) = error {
                let message = format!(
                    "cannot connect to the peer port of {}: {error}",
                    link.node_names[1 - index]
                );
                self.add(Error, &link.node_names[index], message, select_link_fix(error));
            }
        }
        match &link.result {
            None => {}
            Some(Err(message)) => self.add(Error, location, message, select_link_fix(message)),
            Some(Ok(measurement)) => {
                if link.is_rdma_capable && measurement.transport == "tcp" {
                    let message = format!("it fell back to TCP: {}", measurement.reason);
                    self.add(Warning, location, message, select_link_fix(&measurement.reason));
                }
                if baseline.is_slow(measurement) {
                    let message = "it is less than half as fast as the median link";
                    let fix = "if a node is in all of these, look at its load, cable and port \
                        counters; `--all-pairs` tests every link";
                    self.add(Warning, location, message, fix);
                }
            }
        }
    }
}

fn select_rdma_fix(NodeInfo { no_rdma_reason: reason, skipped, .. }: &NodeInfo) -> &'static str {
    if reason.contains(MEMLOCK_REASON) {
        MEMLOCK_FIX
    } else if !skipped.is_empty() {
        "bring a port up: it needs a cable, and a subnet manager on InfiniBand or an interface \
         that is up and has an address on RoCE; the service then uses it by itself"
    } else if *reason == trunkline_server::transport::verbs::Error::NoAdapter.to_string() {
        "install rdma-core and the adapter's driver, see that `ibv_devinfo` shows an active port, \
         and restart the service; or set transport = \"tcp\""
    } else {
        "correct the setting or the device in this message, and restart the service; \
         `ibv_devinfo` must work for the service's user"
    }
}

fn select_link_fix(message: &str) -> &'static str {
    if message.contains(KEY_MISMATCH_REASON) {
        CLUSTER_KEY_FIX
    } else if message.contains("MTU") || message.contains(LARGE_MESSAGE_FAILURE) {
        MTU_FIX
    } else {
        "check the cables and routes, let the peer port through the firewall, and name the right \
         network in `interfaces` or `devices`"
    }
}
