//! The state that a restarted service recovers from the journal while its clients make no calls.

mod journal;

use std::time::Duration;

use rustix::process::Signal;
use trunkline::{Ending, Endpoint, Error, Source};
use trunkline_proto::grpc::DrainRequest;
use trunkline_tests::users::{OWNER_UID, allow_all_users, rerun_as_root, run_as_user};
use trunkline_tests::{Cluster, Process, WAIT_TIMEOUT, run_command, wait_until};

use crate::open_jobs::exchange_messages;
use crate::peers::{start_idle_rank, start_joining};

/// A service in its own PID namespace cannot see this process.
const OWN_PID_NAMESPACE: [&str; 5] =
    ["unshare", "--map-current-user", "--pid", "--fork", "--kill-child"];

#[test]
fn published_name_and_pending_message_survive_restart() {
    let mut cluster = Cluster::start(2, &[]);
    let [mut server, mut client] = [0, 1].map(|node| cluster.open_endpoint(node, "j"));
    server.publish("store").unwrap();
    cluster.nodes[0].restart();
    cluster.nodes[0].stop(Signal::TERM);
    cluster.nodes[0].restart();
    let address = client.resolve(&cluster.get_root_address().to_string(), "store");
    let peer = client.connect(&address.unwrap()).unwrap();
    client.send(peer, 0, &[7u8]).unwrap();
    wait_until("the message is queued at the service", || {
        cluster.nodes[1].get_status()["jobs"][0]["held_back"]["receiver"] == 1
    });
    let mut received = [0u8];
    server.recv(Source::Any, 0, &mut received).unwrap();
    assert_eq!(received, [7]);
}

#[test]
fn bootstrap_survives_restart_of_both_nodes() {
    let mut cluster = Cluster::start(2, &[]);
    let early_ranks = [start_idle_rank(&cluster, 0, 0, 4), start_idle_rank(&cluster, 1, 1, 4)];
    wait_until("two have joined", || cluster.nodes[0].get_status()["jobs"][0]["joined"] == 2);
    cluster.nodes.iter_mut().for_each(|node| node.restart());
    let late_joiner = [start_joining(&cluster, 0, 2, 4), start_joining(&cluster, 1, 3, 4)];
    let late_joiner = late_joiner.map(|rank| rank.wait().unwrap());
    assert_eq!(late_joiner.each_ref().map(|job| job.rank()), [2, 3]);
    drop(early_ranks);
}

#[test]
fn rank_that_dies_before_resume_is_reported_on_every_node() {
    for is_service_down in [false, true] {
        let mut cluster = Cluster::start(2, &[]);
        let mut idle_rank = start_idle_rank(&cluster, 1, 0, 3);
        let other_ranks = [start_joining(&cluster, 0, 1, 3), start_joining(&cluster, 1, 2, 3)];
        let other_ranks = other_ranks.map(|rank| rank.wait().unwrap());
        cluster.nodes[0].restart();
        cluster.nodes[1].stop(Signal::KILL);
        if !is_service_down {
            cluster.nodes[1].restart();
        }
        idle_rank.send_signal(Signal::KILL);
        idle_rank.wait().expect_failure();
        if is_service_down {
            cluster.nodes[1].restart();
        }
        for mut job in other_ranks {
            let error = job.recv(Source::Any, 0, &mut [0u8]).unwrap_err().to_string();
            assert!(error.contains("rank 0"), "{error}");
        }
        for node in &cluster.nodes {
            let journal = node.socket.with_extension("sock.journal");
            wait_until("the job is removed", || {
                node.get_status()["job_count"] == 0 && !journal.exists()
            });
        }
    }
}

#[test]
fn death_is_reported_after_two_restarts_without_a_resume() {
    let mut cluster = Cluster::start(1, &[]);
    let mut idle_rank = start_idle_rank(&cluster, 0, 0, 2);
    let mut survivor = start_joining(&cluster, 0, 1, 2).wait().unwrap();
    cluster.nodes[0].stop(Signal::KILL);
    idle_rank.send_signal(Signal::KILL);
    idle_rank.wait().expect_failure();
    cluster.nodes[0].restart();
    wait_until("the service has removed rank 0", || {
        cluster.nodes[0].get_status()["endpoint_count"] == 1
    });
    cluster.nodes[0].restart();
    let receive = survivor.irecv(Source::Any, 0, vec![0u8]);
    assert!(survivor.wait_timeout(&receive, trunkline_tests::WAIT_TIMEOUT));
    let error = survivor.wait(receive).0.unwrap_err().to_string();
    assert!(error.contains("rank 0"), "{error}");
}

#[test]
fn close_that_the_service_never_saw_is_reported_as_left() {
    if rerun_as_root() {
        return;
    }
    for signal in [Signal::STOP, Signal::KILL] {
        let mut cluster = Cluster::start(2, &[]);
        allow_all_users(&cluster);
        let [mut survivor, departing_rank] = run_as_user(OWNER_UID, || {
            let ranks = [0, 1].map(|node| start_joining(&cluster, node, node as u32, 2));
            ranks.map(|rank| rank.wait().unwrap())
        });
        cluster.nodes[1].process.send_signal(signal);
        run_as_user(OWNER_UID, || departing_rank.close().unwrap());
        cluster.nodes[1].restart();
        let error = survivor.recv(Source::Any, 0, &mut [0u8]).unwrap_err();
        assert!(matches!(error, Error::Alone), "{signal:?}: {error}");
    }
}

#[test]
fn rank_that_closed_and_exited_before_a_restart_is_reported_as_left() {
    for signal in [Signal::STOP, Signal::KILL] {
        let mut cluster = Cluster::start(2, &[]);
        let departing_rank = start_idle_rank(&cluster, 1, 1, 3);
        // Rank 2 makes no call, so the next service never gets the segment.
        let other_ranks = [start_joining(&cluster, 0, 0, 3), start_joining(&cluster, 1, 2, 3)];
        let [mut survivor, _idle_rank] = other_ranks.map(|rank| rank.wait().unwrap());
        survivor.send(1, 0, b"word").unwrap();
        survivor.flush().unwrap();
        cluster.nodes[1].process.send_signal(signal);
        std::fs::write(cluster.directory().join("idle/continue"), "").unwrap();
        departing_rank.wait().expect_success();
        cluster.nodes[1].restart();
        let error = survivor.recv(1, 0, &mut [0u8]).unwrap_err();
        let has_left = matches!(&error, Error::Gone(departure) if departure.ending == Ending::Left);
        assert!(has_left, "{signal:?}: {error}");
    }
}

#[test]
fn endpoint_in_another_pid_namespace_resumes_after_restart_timeout() {
    let mut cluster = Cluster::start(0, &[]);
    cluster.add_node(&OWN_PID_NAMESPACE, &["restart_timeout=500ms"]);
    let mut late_joiner = cluster.open_endpoint(0, "j");
    let mut region = late_joiner.alloc::<u8>(1 << 20).unwrap();
    region.fill(7);
    let mut killed_rank = start_idle_rank(&cluster, 0, 0, 1);
    let node = &mut cluster.nodes[0];
    wait_until("both have attached", || node.get_status()["endpoint_count"] == 2);
    node.process.close_stdin();
    wait_until("the service has stopped", || !node.process.is_running());
    node.restart();
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(node.get_status()["endpoint_count"], 2);
    killed_rank.send_signal(Signal::KILL);
    wait_until("the killed endpoint is removed", || node.get_status()["endpoint_count"] == 1);
    exchange_messages(&mut late_joiner, &mut cluster.open_endpoint(0, "other"));
    assert!(region.iter().all(|byte| *byte == 7));
}

#[test]
fn endpoint_closed_during_outage_is_not_awaited() {
    let mut cluster = Cluster::start(1, &[]);
    let endpoint = cluster.open_endpoint(0, "j");
    cluster.nodes[0].stop(Signal::KILL);
    endpoint.close().unwrap();
    cluster.nodes[0].restart();
    wait_until("the job has ended", || cluster.nodes[0].get_status()["job_count"] == 0);
}

#[test]
fn open_job_accepts_endpoints_before_resume_despite_drain_and_quota() {
    // A service that cannot see the old endpoint's process has to make a second segment.
    for (prefix, expected_job_count) in [(&[][..], 1), (&OWN_PID_NAMESPACE[..], 2)] {
        let mut cluster = Cluster::start(0, &[]);
        cluster.add_node(prefix, &["max_jobs_per_user=1"]);
        let mut old_endpoint = cluster.open_endpoint(0, "j");
        let node = &mut cluster.nodes[0];
        node.call_grpc(async |mut node| node.drain(DrainRequest::default()).await).unwrap();
        node.process.close_stdin();
        wait_until("the service has stopped", || !node.process.is_running());
        node.restart();
        let mut new = cluster.open_endpoint(0, "j");
        assert_eq!(cluster.nodes[0].get_status()["job_count"], expected_job_count);
        exchange_messages(&mut new, &mut old_endpoint);
    }
}

#[test]
fn peer_declared_lost_is_rejected_after_restart() {
    let mut cluster = Cluster::start(0, &[]);
    cluster.add_node(&[], &["link_timeout=500ms"]);
    cluster.add_node(&[], &[]);
    let [mut short_timeout, mut lost_endpoint, mut other] =
        [0, 1, 1].map(|node| cluster.open_endpoint(node, "j"));
    cluster.nodes[1].process.send_signal(Signal::STOP);
    let peer = short_timeout.connect(&lost_endpoint.address()).unwrap();
    short_timeout.send(peer, 0, &[1u8]).unwrap();
    assert_eq!(
        short_timeout.departure(WAIT_TIMEOUT).expect("no departure was reported").ending,
        Ending::Lost
    );
    cluster.nodes[0].settings.extend(["link_timeout=60s".into(), "engines=2".into()]);
    cluster.nodes[0].restart();
    cluster.nodes[1].process.send_signal(Signal::CONT);

    // The message waits at the new service, and so races with the endpoint's resume.
    let peer = lost_endpoint.connect(&short_timeout.address()).unwrap();
    lost_endpoint.send(peer, 0, &[2u8]).unwrap();
    wait_until("the message is queued at the service", || {
        cluster.nodes[1].get_status()["jobs"][0]["held_back"]["receiver"] == 1
    });
    exchange_messages(&mut other, &mut short_timeout);
    let error = lost_endpoint.flush().unwrap_err().to_string();
    assert!(error.contains("gave it up in an outage"), "{error}");
}

#[test]
fn drain_state_persists_across_restart() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    let old_endpoint = Endpoint::open_at(&node.socket, "old").unwrap();
    let drain = Process::start(&mut node.build_cli_command(&["drain", "--ignore-slurm"]));
    wait_until("the drain waits", || drain.stderr().contains("Still running: old"));
    node.restart();
    old_endpoint.close().unwrap();
    drain.wait().expect_success();
    for signal in [Signal::KILL, Signal::TERM] {
        node.stop(signal);
        node.restart();
        let refusal = Endpoint::open_at(&node.socket, "new").expect_err("a refusal").to_string();
        assert!(refusal.contains("is draining"), "{refusal}");
    }
    run_command(&mut node.build_cli_command(&["drain", "--cancel"])).expect_success();
    node.restart();
    Endpoint::open_at(&node.socket, "new").unwrap();
}

#[test]
fn departure_on_idle_trunk_is_reported_promptly_after_restart() {
    let mut cluster = Cluster::start(2, &["trunk_idle_timeout=200ms", "link_timeout=1h"]);
    let [mut survivor, departing_endpoint] = [0, 1].map(|node| cluster.open_endpoint(node, "j"));
    // Nothing is sent, so the peer has no flow of its own to reopen.
    let peer = survivor.connect(&departing_endpoint.address()).unwrap();
    let _pending_receive = survivor.irecv(peer, 0, vec![0u8]);
    wait_until("the link is closed", || {
        cluster.nodes.iter().all(|node| node.get_status()["trunks"][0]["reason"] == "it was idle")
    });
    cluster.nodes[1].restart();
    departing_endpoint.close().unwrap();
    assert_eq!(
        survivor.departure(WAIT_TIMEOUT).expect("no departure was reported").ending,
        Ending::Left
    );
}
