//! Tests of the conclusion of `status --job`, on synthetic jobs with one rank on each node.

use trunkline_proto::grpc::{
    AwaitedEndpoint, EndpointStatus, JobStatus, LinkHealth, PeerContact, TrunkStatus,
};

use super::job::JobReport;
use crate::cluster::jobs::ClusterJob;

#[derive(Clone, Copy)]
enum State {
    WaitsFor(&'static [u32]),
    WaitsForAny,
    Idle,
    Running,
}
use State::{Idle, Running, WaitsFor, WaitsForAny};

/// In an MPI job every endpoint has the number 0, as the first on each node does.
fn build_parts(kind: &str, states: &[State]) -> Vec<JobStatus> {
    let is_ranked = kind == "ranked";
    let get_number = |rank| if is_ranked { rank } else { 0 };
    let build_part = |(rank, state): (u32, &State)| {
        let (idle_ms, wait_ms, peers) = match *state {
            WaitsFor(peers) => (10, 5000, peers),
            WaitsForAny => (10, 5000, &[][..]),
            Idle => (9000 + 1000 * rank, 0, &[][..]),
            Running => (10, 0, &[][..]),
        };
        let awaited = peers.iter().map(|&peer| AwaitedEndpoint {
            job_tag: peer,
            number: get_number(peer),
            is_receiver: false,
        });
        let endpoint = EndpointStatus {
            number: get_number(rank),
            job_tag: rank,
            rank: Some(rank),
            pid: 100 + rank,
            state: "attached".into(),
            is_ranked,
            is_blocked: true,
            idle_ms,
            wait_ms,
            awaited: awaited.collect(),
            awaits_others: matches!(state, WaitsForAny),
            ..Default::default()
        };
        JobStatus {
            kind: kind.into(),
            phase: "running".into(),
            host: format!("n{rank}"),
            contact: Some(PeerContact { node: rank.to_string(), addresses: Vec::new() }),
            size: states.len() as u32,
            rank_count: 1,
            endpoints: vec![endpoint],
            ..Default::default()
        }
    };
    (0..).zip(states).map(build_part).collect()
}

fn find_conclusion(parts: &[JobStatus]) -> String {
    JobReport::new(ClusterJob::group_parts(parts).remove(0)).find_conclusion()
}

#[track_caller]
fn assert_conclusion(parts: &[JobStatus], expected_start: &str) {
    let conclusion = find_conclusion(parts);
    assert!(conclusion.starts_with(expected_start), "{conclusion}");
}

fn add_trunk(part: &mut JobStatus, peer: u32, state: &str, problem: &str) {
    part.trunks.push(TrunkStatus {
        node: peer.to_string(),
        host: format!("n{peer}"),
        state: state.into(),
        reason: problem.into(),
        health: Some(LinkHealth { problem: problem.into(), ..Default::default() }),
        ..Default::default()
    });
}

#[test]
fn chain_of_waits_ends_at_the_idle_rank_that_is_awaited() {
    for kind in ["ranked", "mpi"] {
        let parts = build_parts(kind, &[WaitsFor(&[1]), WaitsFor(&[2]), Idle, Idle]);
        assert_conclusion(&parts, "ranks 0-1 wait for rank 2 (n2, pid 102), which has not waited");
    }
}

#[test]
fn unknown_waits_are_for_the_idle_ranks() {
    let parts = build_parts("mpi", &[WaitsForAny, Idle, WaitsForAny, Idle]);
    assert_conclusion(&parts, "ranks 0, 2 wait for ranks 1, 3, of which rank 3 (n3, pid 103)");
}

#[test]
fn closed_cycle_is_a_deadlock_even_beside_an_idle_rank() {
    let mut parts = build_parts("ranked", &[WaitsFor(&[1]), WaitsFor(&[2]), WaitsFor(&[1]), Idle]);
    assert_eq!(
        find_conclusion(&parts),
        "deadlock: rank 1 waits for rank 2, which waits for rank 1"
    );
    parts[1].in_flight = 1;
    assert!(!find_conclusion(&parts).contains("deadlock"));
}

#[test]
fn cycle_that_another_rank_can_release_is_no_deadlock() {
    let parts = build_parts("ranked", &[WaitsFor(&[1]), WaitsFor(&[0, 2]), Idle]);
    assert_conclusion(&parts, "ranks 0-1 wait for rank 2");
    let parts = build_parts("ranked", &[WaitsFor(&[1]), WaitsFor(&[0, 2]), Running]);
    assert_conclusion(&parts, "ranks 0-1 wait, but the job makes progress in rank 2");
    // An MPI rank may have posted that receive in advance.
    let parts = build_parts("mpi", &[WaitsFor(&[1]), WaitsFor(&[0]), Idle]);
    assert_conclusion(&parts, "ranks 0-1 wait for rank 2");
}

#[test]
fn mpi_job_whose_ranks_all_wait_is_a_probable_deadlock() {
    let parts = build_parts("mpi", &[WaitsFor(&[1, 2]), WaitsForAny, WaitsFor(&[0])]);
    assert_eq!(
        find_conclusion(&parts),
        "probable deadlock: every rank has been waiting for at least 5s; \
         rank 0 waits for rank 2, which waits for rank 0"
    );
}

#[test]
fn ranks_that_were_not_found_are_named() {
    let parts = build_parts("mpi", &[WaitsForAny, WaitsForAny, Idle]);
    assert_conclusion(&parts[..2], "ranks 0-1 wait for rank 2, on none of the nodes");
}

#[test]
fn link_that_is_down_explains_a_cycle() {
    let mut parts = build_parts("ranked", &[WaitsFor(&[1]), WaitsFor(&[0])]);
    add_trunk(&mut parts[0], 9, "connecting", "a node of another job");
    assert_conclusion(&parts, "deadlock");
    add_trunk(&mut parts[0], 1, "connecting", "timed out");
    assert_conclusion(&parts, "the link between n0 and n1 is down (at n0: timed out)");
}

#[test]
fn degraded_links_are_named_once_or_by_their_common_node() {
    let mut parts = build_parts("mpi", &[Running; 3]);
    add_trunk(&mut parts[0], 2, "up", "loss");
    add_trunk(&mut parts[2], 0, "up", "loss");
    assert_conclusion(&parts, "the link between n0 and n2 is degraded (at n0: loss; at n2: loss)");
    add_trunk(&mut parts[1], 2, "up", "loss");
    assert_conclusion(&parts, "2 links are degraded, and all end at n2");
}
