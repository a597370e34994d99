//! Calls on an endpoint that has ended, while its service reclaims the endpoint's memory.

use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use trunkline::{Endpoint, Source};
use trunkline_proto::ids::Slot;
use trunkline_proto::shm::{JobKind, MemoryFile, Segment};
use trunkline_tests::{Cluster, procfs, recovery, run_command, wait_until};

use super::TCP;
use crate::open_jobs::exchange_messages;

/// The service discards the pages on a thread of its own, and reports that nowhere.
const DISCARD_DELAY: Duration = Duration::from_millis(200);

fn evict_job(cluster: &Cluster) {
    run_command(&mut cluster.nodes[0].build_cli_command(&["evict", "job"])).expect_success();
}

/// The segment of the only job on node 0.
fn map_segment(cluster: &Cluster) -> Segment {
    let path = procfs::find_memfd(cluster.nodes[0].process.id(), "trunkline-job");
    let file = File::options().read(true).write(true).open(path).unwrap();
    Segment::open(MemoryFile::from_descriptor(file.into()).unwrap(), JobKind::Open).unwrap()
}

/// Ends an endpoint that has used its ports, beside another of its job, and then calls it.
fn check_calls_after_end(end_endpoint: impl FnOnce(&Cluster, &mut Endpoint), expected_text: &str) {
    let cluster = Cluster::start(2, &[TCP]);
    let [mut endpoint, _neighbour, mut remote_peer] =
        [0, 0, 1].map(|node| cluster.open_endpoint(node, "job"));
    let region = endpoint.alloc::<u8>(1 << 20).unwrap();
    let mut windows = (endpoint.expose_mut(region).unwrap(), endpoint.expose(vec![7u8]).unwrap());
    windows.0.write(0, &[7u8]).unwrap();
    exchange_messages(&mut endpoint, &mut remote_peer);
    end_endpoint(&cluster, &mut endpoint);
    wait_until("the service has removed the endpoint", || {
        cluster.nodes[0].get_status()["endpoint_count"].as_u64().unwrap() < 2
    });
    std::thread::sleep(DISCARD_DELAY);
    endpoint.progress();
    let error = endpoint.recv(Source::Any, 0, &mut [0u8]).unwrap_err().to_string();
    assert!(error.contains(expected_text), "{error}");
    // It does not check the service on behalf of its neighbours.
    let last_sleep = (0..20).filter_map(|_| endpoint.prepare_wait()).last();
    assert_eq!(last_sleep, Some(Duration::from_millis(500)));
    assert_eq!(endpoint.revoke(windows.0).unwrap()[0], 7);
    assert_eq!(endpoint.revoke(windows.1).unwrap(), [7]);
}

#[test]
fn aborted_endpoint_returns_errors_and_its_buffers() {
    check_calls_after_end(|_, endpoint| endpoint.abort("a test"), "a test");
}

#[test]
fn evicted_endpoint_returns_errors_and_its_buffers() {
    check_calls_after_end(|cluster, _| evict_job(cluster), "evicted");
}

#[test]
fn evicted_endpoint_keeps_its_buffers_while_a_neighbour_writes_them() {
    /// What a member publishes while it copies into a receive buffer of the endpoint in slot 0.
    const COPY_KEY: u64 = 1;
    let cluster = Cluster::start(1, &[]);
    let [mut endpoint, neighbour] = [0, 0].map(|node| cluster.open_endpoint(node, "job"));
    let peer = endpoint.connect(&neighbour.address()).unwrap();
    let segment = map_segment(&cluster);
    segment.member(Slot(1)).accessed_key.store(COPY_KEY, SeqCst);
    // It returns the endpoint, whose drop would wait too.
    let receiver = std::thread::spawn(move || (endpoint.recv(peer, 0, &mut [0u8]), endpoint));
    evict_job(&cluster);
    std::thread::sleep(Duration::from_millis(500));
    assert!(!receiver.is_finished());
    segment.member(Slot(1)).accessed_key.store(0, SeqCst);
    receiver.join().unwrap().0.unwrap_err();
}

#[test]
fn no_copy_to_a_neighbour_starts_once_an_eviction_has_begun() {
    let cluster = Cluster::start(1, &[]);
    let [mut endpoint, mut neighbour] = [0, 0].map(|node| cluster.open_endpoint(node, "job"));
    let region = neighbour.alloc::<u8>(1).unwrap();
    let window = neighbour.expose_mut(region).unwrap();
    let handle = window.handle();
    endpoint.put(&handle, 0, &[1u8]).unwrap();
    map_segment(&cluster).header().mark_evicted();
    let writer = std::thread::spawn(move || endpoint.put(&handle, 0, &[2u8]));
    std::thread::sleep(DISCARD_DELAY);
    evict_job(&cluster);
    writer.join().unwrap().unwrap_err();
    assert_eq!(neighbour.revoke(window).unwrap()[0], 1);
}

#[test]
fn evicted_endpoint_keeps_its_buffers_while_another_node_may_write_them() {
    recovery::check_eviction_during_receive(&[TCP, "engines=2"], false);
}

#[test]
fn eviction_does_not_wait_for_a_sender_to_resume() {
    recovery::check_eviction_during_receive(&[TCP], true);
}

#[test]
fn aborted_endpoint_leaves_its_slot_to_its_successor() {
    let cluster = Cluster::start(1, &[]);
    let [mut endpoint, mut neighbour] = [0, 0].map(|node| cluster.open_endpoint(node, "job"));
    let send_unexpected_message = |sender: &mut Endpoint, receiver: &mut Endpoint| {
        let peer = sender.connect(&receiver.address()).unwrap();
        sender.send(peer, 0, &[0u8; 100]).unwrap();
        receiver.probe(Source::Any, 0).unwrap();
    };
    exchange_messages(&mut endpoint, &mut neighbour);
    send_unexpected_message(&mut neighbour, &mut endpoint);
    let descriptor = endpoint.wait_descriptor().unwrap().try_clone_to_owned().unwrap();
    endpoint.abort("a test");
    let stats = endpoint.stats();
    let segment = map_segment(&cluster);
    let mut successors = Vec::new();
    wait_until("an endpoint has taken the slot", || {
        successors.push(cluster.open_endpoint(0, "job"));
        segment.member(Slot(0)).get_active_endpoint().is_some()
    });
    let successor = successors.last_mut().unwrap();
    send_unexpected_message(&mut neighbour, successor);
    assert_eq!(endpoint.stats(), stats);

    wait_until("the endpoint sleeps", || endpoint.prepare_wait().is_some());
    wait_until("the successor sleeps", || successor.prepare_wait().is_some());
    let peer = neighbour.connect(&successor.address()).unwrap();
    neighbour.send(peer, 1, &[0u8]).unwrap();
    let timeout = Timespec::try_from(DISCARD_DELAY).unwrap();
    assert_eq!(poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)), Ok(0));

    let get_unexpected_bytes = || segment.member(Slot(0)).unexpected_bytes.load(SeqCst);
    let unexpected_bytes = get_unexpected_bytes();
    drop(endpoint);
    assert!(unexpected_bytes > 0 && get_unexpected_bytes() == unexpected_bytes);
}
