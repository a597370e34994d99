//! Isolation between users, and communication across namespaces.

mod resources;
mod visibility;

use std::fs;

use tonic::Code;
use trunkline::{Error, Job, RecvTag, Source};
use trunkline_proto::grpc::{BreakLaneRequest, DrainRequest, StatusRequest};
use trunkline_tests::users::{OTHER_UID, OWNER_UID, allow_all_users, rerun_as_root, run_as_user};
use trunkline_tests::{Cluster, Process, Ranks, WAIT_TIMEOUT, find_program};

use super::TCP;

#[test]
fn other_user_cannot_join_list_or_reach_a_job() {
    if rerun_as_root() {
        return;
    }
    let cluster = Cluster::start(2, &[TCP]);
    allow_all_users(&cluster);
    let root = cluster.get_root_address().to_string();
    let join = |node: usize, rank| {
        let placement = cluster.build_placement("ranked", rank, 2);
        Job::start_joining(&cluster.nodes[node].socket, &placement).unwrap()
    };
    let (mut private_endpoint, mut waiting_rank) = run_as_user(OWNER_UID, || {
        let mut private_endpoint = cluster.open_endpoint(0, "private");
        private_endpoint.publish("store").unwrap();
        (private_endpoint, join(0, 0))
    });
    let address = private_endpoint.address();

    for (index, node) in cluster.nodes.iter().enumerate() {
        run_as_user(OTHER_UID, || {
            for (job, all_nodes) in [("", false), ("private", false), ("ranked", true)] {
                let request = StatusRequest { job: job.into(), all_nodes, is_summary: false };
                let reply = node.call_grpc(async |mut node| node.status(request).await).unwrap();
                assert!(reply.jobs.iter().all(|job| job.uid == OTHER_UID), "{reply:?}");
            }
            let drain = node.call_grpc(async |mut node| node.drain(DrainRequest::default()).await);
            let break_result =
                node.call_grpc(async |mut node| node.break_lane(BreakLaneRequest::default()).await);
            assert_eq!(drain.unwrap_err().code(), Code::PermissionDenied);
            assert_eq!(break_result.unwrap_err().code(), Code::PermissionDenied);

            let mut other_endpoint = cluster.open_endpoint(index, "private");
            assert_ne!(other_endpoint.address().id().job, address.id().job);
            assert!(matches!(other_endpoint.resolve(&root, "store"), Err(Error::NotFound(_))));
            let peer = other_endpoint.connect(&address).unwrap();
            other_endpoint.send(peer, 0, &[1u8]).unwrap();
            let departure =
                other_endpoint.departure(WAIT_TIMEOUT).expect("no departure was reported");
            assert!(departure.peer == peer && departure.is_other_user(), "{departure}");
            let error = other_endpoint.send(peer, 0, &[1u8]).unwrap_err();
            assert!(error.to_string().contains("another user") && !error.is_retryable(), "{error}");
        });
    }
    assert_eq!(private_endpoint.try_probe(Source::Any, RecvTag::ANY).unwrap(), None);

    // The same name and root make a separate job for the other user.
    let other_user_ranks =
        run_as_user(OTHER_UID, || [join(1, 1), join(0, 0)].map(|rank| rank.wait().unwrap()));
    assert!(!waiting_rank.is_ready().unwrap());
    let second_rank = run_as_user(OWNER_UID, || join(1, 1).wait().unwrap());
    let _ranks = (waiting_rank.wait().unwrap(), second_rank, other_user_ranks);
    let status = cluster.nodes[0].get_status();
    let ranked_jobs =
        status["jobs"].as_array().unwrap().iter().filter(|job| job["name"] == "ranked");
    assert_eq!(ranked_jobs.count(), 2, "root sees every job: {status}");
}

#[test]
fn ranks_in_own_namespaces_resume_after_restart() {
    let mut cluster = Cluster::start(2, &[TCP]);
    let stop_file = cluster.directory().join("stop");
    let ranks = [0, 0, 1].into_iter().enumerate().map(|(rank, node)| {
        let mut command = cluster.build_rank_command(node, "contained", (rank, 3), "unshare");
        command.args(["--map-root-user", "--pid", "--ipc", "--net", "--uts", "--kill-child"]);
        Process::start(command.arg(find_program("traffic")).arg(&stop_file))
    });
    let mut ranks = Ranks(ranks.collect());
    ranks.0[0].wait_for_output("running", 1);
    cluster.nodes[0].restart();
    fs::write(stop_file, "").unwrap();
    assert!(ranks.expect_success().contains("rounds checked"));
}
