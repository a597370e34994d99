//! Tests of the round schedule, and of findings on synthetic RDMA results.

use std::collections::BTreeSet;

use trunkline_proto::grpc::{RdmaPortStatus, RdmaStatus, StatusReply};

use super::rounds::schedule_rounds;
use super::*;
use crate::protocol::check::{LinkMeasurement, NodeInfo};

#[test]
fn rounds_cover_all_nodes_with_disjoint_pairs() {
    for (count, all_pairs) in (0..40).flat_map(|count| [(count, false), (count, true)]) {
        let rounds: Vec<_> = schedule_rounds(count, all_pairs).collect();
        for round in &rounds {
            assert_eq!(BTreeSet::from_iter(round.concat()).len(), 2 * round.len());
        }
        let pairs = rounds.concat();
        assert_eq!(BTreeSet::from_iter(&pairs).len(), pairs.len());
        for node in 0..count {
            let peer_count = pairs.iter().filter(|pair| pair.contains(&node)).count();
            assert!(peer_count >= if all_pairs { count - 1 } else { (count - 1).min(2) });
        }
        assert!(all_pairs || rounds.len() <= 3);
    }
}

fn build_node(index: usize, mtu_bytes: u32) -> NodeResult {
    let ports = vec![RdmaPortStatus { mtu_bytes, ..Default::default() }];
    let status = StatusReply {
        peer_addresses: vec!["10.0.0.1:7470".into()],
        rdma: Some(RdmaStatus { ports, ..Default::default() }),
        ..Default::default()
    };
    NodeResult { name: format!("n{index}"), info: Ok(NodeInfo::new(status, Ok(Vec::new()))) }
}

fn build_link(
    remote_name: &str,
    transport: &str,
    bytes_per_second: f64,
    reason: &str,
) -> LinkResult {
    let (transport, reason) = (transport.into(), reason.into());
    let result = Ok(LinkMeasurement { transport, reason, latency_seconds: 1e-6, bytes_per_second });
    LinkResult {
        node_names: ["n0".into(), remote_name.into()],
        is_rdma_capable: true,
        mtu_bytes: [None; 2],
        probe_errors: [None, None],
        result: Some(result),
    }
}

fn format_findings(nodes: &[NodeResult], links: &[LinkResult]) -> String {
    findings::collect_findings(nodes, links).iter().map(format_finding).collect()
}

#[test]
fn outlier_node_is_named_and_long_lists_are_abbreviated() {
    let mut nodes: Vec<_> = (0..12).map(|index| build_node(index, 4096)).collect();
    assert_eq!(format_findings(&nodes, &[]), "");
    nodes[0] = build_node(0, 1024);
    let text = format_findings(&nodes, &[]);
    assert!(text.starts_with("warning: n0: the RDMA MTU is 1024, but 4096 on n1, "), "{text}");
    assert!(text.contains("n8 and 3 more\n  fix: ") && text.lines().count() == 2, "{text}");
}

#[test]
fn slow_links_are_detected_per_transport_and_tcp_fallback_is_reported() {
    let links = [
        build_link("n1", "rdma", 10e9, ""),
        build_link("n2", "rdma", 4e9, ""),
        build_link("n3", "rdma", 11e9, ""),
        build_link("n4", "tcp", 1e9, "it drops packets of the MTU"),
    ];
    let table = format_link_table(&links);
    let marked_lines: Vec<_> = table.lines().filter(|line| line.ends_with("SLOW")).collect();
    assert!(marked_lines.len() == 1 && marked_lines[0].contains("n2"), "{table}");
    let text = format_findings(&[], &links);
    assert!(text.contains("n0 to n2: it is less than half as fast"), "{text}");
    assert!(text.contains("n0 to n4: it fell back to TCP: it drops") && text.contains("one MTU"));
}
