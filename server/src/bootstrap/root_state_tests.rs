use trunkline_proto::address::Contact;
use trunkline_proto::grpc::NodeRanks;
use trunkline_proto::ids::{EndpointId, EndpointNumber};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Node `node` of a job of six ranks. Its instance has the same number.
fn build_report(node: u64, ranks: &[u32]) -> NodeReport {
    let id = EndpointId { node: NodeId(node), job: JobInstance(node), number: EndpointNumber(0) };
    let ranks = crate::rank_set::encode_ranks(&ranks.iter().map(|rank| *rank..rank + 1).collect());
    let address = Address::new(id, Contact::default()).to_bytes().into();
    NodeReport {
        size: 6,
        node_ranks: Some(NodeRanks { address, ranks }),
        host: format!("n{node}"),
        link_timeout_ms: TIMEOUT.as_millis() as u64,
        ..Default::default()
    }
}

fn build_root_state(now: Instant, reports: impl IntoIterator<Item = NodeReport>) -> RootState {
    let mut root_state = RootState::new(NodeId(0), 6);
    reports.into_iter().for_each(|node_report| {
        root_state.apply_report(ValidatedReport::from_node_report(node_report, now).unwrap())
    });
    root_state
}

fn build_all_reports() -> Vec<NodeReport> {
    vec![
        build_report(2, &[1]),
        build_report(0, &[2, 5]),
        build_report(1, &[0, 3]),
        build_report(2, &[1, 4]),
    ]
}

#[test]
fn last_rank_starts_job_with_nodes_in_rank_order() {
    let status =
        build_root_state(Instant::now(), build_all_reports().drain(..3)).get_status(JobInstance(1));
    assert_eq!((status.joined_count, &*status.missing_ranks, status.placement), (5, "4", None));
    let status = build_root_state(Instant::now(), build_all_reports()).get_status(JobInstance(1));
    let nodes = [2, 3, 1].map(|index| build_all_reports()[index].node_ranks.clone().unwrap());
    assert_eq!(status.placement.unwrap().nodes, nodes);
    assert_eq!((status.node_count, status.root_rank, status.others_ended), (3, Some(2), false));
}

#[test]
fn each_bootstrap_failure_reports_its_reason() {
    for (second_report, reason) in [
        (NodeReport { size: 7, ..build_report(1, &[2]) }, "size is 7 on n1, but 6"),
        (build_report(1, &[1, 2]), "rank 1 joined on n1 and on another node"),
        (
            NodeReport {
                first_failure: Some(RankFailure { rank: 3, loss_reason: None }),
                ..build_report(1, &[2, 3, 4, 5])
            },
            "rank 3 on n1 ended",
        ),
        (
            NodeReport { is_overdue: true, ..build_report(1, &[3]) },
            "2, 4-5; nodes that have reported: n0, n1",
        ),
    ] {
        let status = build_root_state(Instant::now(), [build_report(0, &[0, 1]), second_report])
            .get_status(JobInstance(0));
        assert!(status.failure.as_ref().unwrap().contains(reason), "{status:?}");
        assert_eq!(status.placement, None);
    }
}

#[test]
fn join_timeout_reported_after_start_is_ignored() {
    let overdue_report = NodeReport { is_overdue: true, ..build_report(1, &[0, 3]) };
    let status =
        build_root_state(Instant::now(), build_all_reports().into_iter().chain([overdue_report]))
            .get_status(JobInstance(1));
    assert!(status.failure.is_none() && status.placement.is_some());
}

#[test]
fn silent_node_is_reported_as_lost_and_not_as_ended() {
    let start = Instant::now();
    let mut root_state = build_root_state(start, build_all_reports());
    let final_report = NodeReport { has_ended: true, ..build_report(1, &[0, 3]) };
    root_state.apply_report(
        ValidatedReport::from_node_report(final_report, start + TIMEOUT / 2).unwrap(),
    );
    assert_eq!(root_state.expire_silent_nodes(start + TIMEOUT / 2), []);
    assert!(!root_state.get_status(JobInstance(0)).others_ended);
    assert_eq!(root_state.expire_silent_nodes(start + TIMEOUT), [JobInstance(2)]);
    let status = root_state.get_status(JobInstance(0));
    let RankFailure { rank, loss_reason } = status.first_failure.unwrap();
    assert_eq!((rank, status.others_ended), (1, false));
    assert!(loss_reason.unwrap().contains("n2 has not reported to the job's root for 1m"));
    assert_eq!(root_state.get_next_deadline(), None);
}
