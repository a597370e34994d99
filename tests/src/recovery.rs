//! Faults in combination that apply to every transport. The lab runs them on verbs.
//!
//! Each takes the settings that choose the transport.

use std::ops::DerefMut;
use std::thread::{scope, sleep};
use std::time::Duration;

use rustix::process::{Signal, getuid};
use trunkline::{Ending, Endpoint, Error, Job, Readable, Result, Source};
use trunkline_proto::grpc::{CallNodesRequest, EvictRequest, NodeCall, node_call};

use crate::{Cluster, WAIT_TIMEOUT, pattern, wait_until};

const MESSAGE_BYTES: usize = 256 << 10;
/// Long enough for a running service to act on a command. If it is not, a test only covers less.
const SETTLE_DELAY: Duration = Duration::from_millis(300);

/// Receives a message with the pattern for seed 1, unless its sender is reported as lost.
fn check_payload_or_loss((result, buffer): (Result<trunkline::Status>, Vec<u8>)) {
    match result {
        Ok(_) => pattern::assert_matches(&buffer, 1),
        Err(Error::Gone(departure)) => assert_eq!(departure.ending, Ending::Lost),
        Err(other) => panic!("expected the payload or a loss, got: {other}"),
    }
}

fn reuse_memory_of_failed_send<B: Readable + DerefMut<Target = [u8]>>(
    settings: &[&str],
    is_read_in_flight: bool,
    allocate_buffer: impl Fn(&mut Endpoint) -> B,
) {
    let mut cluster = Cluster::start(0, &[]);
    cluster.add_node(&[], &[settings, &["link_timeout=3s"]].concat());
    cluster.add_node(&[], settings);
    let [mut sender, mut receiver] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    let other_receiver = cluster.open_endpoint(0, "other");
    let peer = sender.connect(&receiver.address()).unwrap();
    let mut buffer = allocate_buffer(&mut sender);
    pattern::fill(&mut buffer, 1);
    let send = sender.isend(peer, 1, buffer);
    sender.flush().unwrap();
    receiver.probe(Source::Any, 1).unwrap();

    let mut start_receive = || receiver.irecv(Source::Any, 1, vec![0u8; MESSAGE_BYTES]);
    let early_receive = is_read_in_flight.then(|| {
        // The payload is written only once the receiver's service has stopped reading.
        cluster.nodes[0].process.send_signal(Signal::STOP);
        let receive = start_receive();
        sleep(SETTLE_DELAY);
        receive
    });
    cluster.nodes[1].process.send_signal(Signal::STOP);
    cluster.nodes[0].process.send_signal(Signal::CONT);
    let (result, mut buffer) = sender.wait(send);
    assert!(
        matches!(&result, Err(Error::Gone(departure)) if departure.ending == Ending::Lost),
        "{result:?}"
    );

    pattern::fill(&mut buffer, 2);
    let other_peer = sender.connect(&other_receiver.address()).unwrap();
    let second_send = sender.isend(other_peer, 2, buffer);
    let receive = early_receive.unwrap_or_else(start_receive);
    cluster.nodes[1].process.send_signal(Signal::CONT);
    // The receiver polls only after the transfer has ended, so that the loss event cannot abort it.
    wait_until("the nodes have a link again", || {
        ["tcp", "rdma"].iter().any(|transport| {
            cluster.nodes[0].get_metric("trunkline_trunks", &[("transport", transport)]) > 0.0
        })
    });
    sleep(3 * SETTLE_DELAY);
    check_payload_or_loss(receiver.wait(receive));
    drop(other_receiver);
    sender.wait(second_send).0.unwrap_err();
}

/// A send fails as its receiver is lost, its staging is used again, and the receiver returns.
pub fn check_reuse_of_staging(settings: &[&str], is_read_in_flight: bool) {
    reuse_memory_of_failed_send(settings, is_read_in_flight, |_| vec![0u8; MESSAGE_BYTES]);
}

/// The same with a region, which its owner overwrites.
pub fn check_reuse_of_region(settings: &[&str], is_read_in_flight: bool) {
    reuse_memory_of_failed_send(settings, is_read_in_flight, |endpoint| {
        endpoint.alloc(MESSAGE_BYTES).unwrap()
    });
}

/// A receiver is evicted while the sender's service holds a grant for its buffer. That service is
/// stopped; or with `is_restarted`, it answers keepalives and waits for the sender to resume.
pub fn check_eviction_during_receive(settings: &[&str], is_restarted: bool) {
    let mut cluster = Cluster::start(2, settings);
    let mut receiver = cluster.open_endpoint(0, "evicted");
    let mut sender = cluster.open_endpoint(1, "other");
    let peer = sender.connect(&receiver.address()).unwrap();
    let mut payload = sender.alloc(MESSAGE_BYTES).unwrap();
    pattern::fill(&mut payload, 1);
    // The first transfer registers both buffers.
    let send = sender.isend(peer, 1, payload);
    sender.flush().unwrap();
    let buffer = receiver.alloc::<u8>(MESSAGE_BYTES).unwrap();
    let receive = receiver.irecv(Source::Any, 1, buffer);
    let (buffer, payload) = (receiver.wait(receive).1, sender.wait(send).1);
    pattern::assert_matches(&buffer, 1);

    let _send = sender.isend(peer, 1, payload);
    sender.flush().unwrap();
    receiver.probe(Source::Any, 1).unwrap();
    if is_restarted {
        cluster.nodes[1].restart();
    } else {
        cluster.nodes[1].process.send_signal(Signal::STOP);
    }
    let receive = receiver.irecv(Source::Any, 1, buffer);
    assert!(!receiver.wait_timeout(&receive, 3 * SETTLE_DELAY));
    // The `evict` command would wait for the stopped service.
    let evict = EvictRequest { job: "evicted".into(), uid: getuid().as_raw() };
    let call = Some(NodeCall { request: Some(node_call::Request::Evict(evict)) });
    let request = CallNodesRequest { hosts: vec![String::new()], call, timeout_ms: 25_000 };
    let reply = cluster.nodes[0].call_grpc(async |mut node| node.call_nodes(request).await);
    assert_eq!(reply.unwrap().results[0].evicted_endpoints, 1);

    assert!(receiver.wait_timeout(&receive, WAIT_TIMEOUT), "the receive has not failed");
    let (result, mut buffer) = receiver.wait(receive);
    pattern::fill(&mut buffer, 2);
    cluster.nodes[1].process.send_signal(Signal::CONT);
    sleep(3 * SETTLE_DELAY);
    sender.abort("the test has ended");
    pattern::assert_matches(&buffer, 2);
    let error = result.unwrap_err().to_string();
    assert!(error.contains("has evicted job"), "{error}");
}

/// A rank is sent a message before it has returned from its join, and its service restarts.
pub fn check_restart_during_join(settings: &[&str], new_engine_count: usize) {
    let mut cluster = Cluster::start(2, settings);
    let [sender, receiver] = [0, 1].map(|rank| {
        let placement = cluster.build_placement("job", rank, 2);
        Job::start_joining(&cluster.nodes[rank as usize].socket, &placement).unwrap()
    });
    let mut sender = sender.wait().unwrap();
    sender.send(1, 1, &[1u8]).unwrap();
    sender.flush().unwrap();
    cluster.nodes[1].settings.push(format!("engines={new_engine_count}"));
    cluster.nodes[1].restart();
    let mut receiver = receiver.wait().unwrap();
    for number in [2u8, 3] {
        sender.send(1, 1, &[number]).unwrap();
    }
    sender.flush().unwrap();
    for expected in 1..=3u8 {
        let receive = receiver.irecv(0, 1, vec![0u8]);
        assert!(receiver.wait_timeout(&receive, WAIT_TIMEOUT), "message {expected} is lost");
        let (result, buffer) = receiver.wait(receive);
        assert_eq!((result.unwrap().len, buffer), (1, vec![expected]));
    }
}

/// An atomic's reply is lost, and its target's service restarts with another engine for the trunk.
pub fn check_atomic_across_engines(settings: &[&str]) {
    let mut cluster = Cluster::start(2, &[settings, &["engines=1"]].concat());
    let [mut origin, mut target] = [0, 1].map(|node| cluster.open_endpoint(node, "job"));
    let origin_node = origin.address().id().node;
    let engine_count = (2..=8).find(|&count| origin_node.engine(count) != 0).unwrap_or(2);
    let counter = target.alloc::<u64>(1).unwrap();
    let window = target.expose_mut(counter).unwrap();
    let handle = window.handle();
    assert_eq!(origin.fetch_add(&handle, 0, 1u64).unwrap(), 0);

    cluster.nodes[1].process.send_signal(Signal::STOP);
    scope(|scope| {
        let atomics_thread =
            scope.spawn(|| [(); 2].map(|()| origin.fetch_add(&handle, 0, 1u64).unwrap()));
        sleep(SETTLE_DELAY);
        cluster.nodes[0].process.send_signal(Signal::STOP);
        cluster.nodes[1].process.send_signal(Signal::CONT);
        sleep(SETTLE_DELAY);
        cluster.nodes[0].stop(Signal::KILL);
        cluster.nodes[1].stop(Signal::TERM);
        cluster.nodes[1].settings.push(format!("engines={engine_count}"));
        cluster.nodes.iter_mut().for_each(|node| node.restart());
        wait_until("the additions have ended", || {
            target.progress();
            atomics_thread.is_finished()
        });
        assert_eq!(atomics_thread.join().unwrap(), [1, 2]);
    });
    assert_eq!(target.revoke(window).unwrap()[0], 3);
}
