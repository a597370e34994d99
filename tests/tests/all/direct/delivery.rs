//! What a complete send, a flush and an exit mean for messages on a direct connection.

use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use trunkline::{Ending, Endpoint, Error, RecvTag, Source};
use trunkline_tests::{Cluster, WAIT_TIMEOUT, pattern, wait_until};

use super::{EndpointPair, TCP, expect_number};

/// Ends `endpoint` as a crash does, without a flush.
pub(super) fn crash_endpoint(endpoint: Endpoint) {
    let drop_in_panic = AssertUnwindSafe(move || {
        let _endpoint = endpoint;
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(std::panic::catch_unwind(drop_in_panic).is_err());
}

#[test]
fn flood_is_delivered_in_order_without_a_further_call() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let initial_count = pair.sender.stats().tcp.messages;
    for count in [1, 3, 400, 2, 1, 9, 300, 1] {
        (0..count).for_each(|number| pair.sender.send(pair.to, 1, &[number]).unwrap());
        (0..count).for_each(|number| expect_number(&mut pair.receiver, pair.from, number));
        pair.exchange_pings();
    }
    assert!(pair.sender.stats().tcp.messages > initial_count, "the engine has sent no batch");
    pair.wait_for_direct();
}

#[test]
fn sends_and_flush_complete_while_the_receiver_makes_no_call() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    // More than a replay log holds, and too slowly to be a flood.
    for number in 0..300 {
        pair.sender.send(pair.to, 1, &[number as u64]).unwrap();
        std::thread::sleep(Duration::from_micros(50));
    }
    pair.sender.flush().unwrap();
    pair.sender.close().unwrap();
    (0..300).for_each(|number| expect_number(&mut pair.receiver, pair.from, number));
    assert_eq!(pair.receiver.departure(WAIT_TIMEOUT).unwrap().ending, Ending::Left);
}

#[test]
fn repeated_messages_leave_the_inbox_of_an_idle_receiver_empty() {
    const MESSAGE_BYTES: usize = 16_000;
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let count_trunk_messages =
        || cluster.nodes[1].get_status()["jobs"][0]["received"]["tcp"]["count"].clone();
    pair.sender.flush().unwrap();
    let initial_count = count_trunk_messages();
    pair.run_transfer(MESSAGE_BYTES, 1);
    pair.sender.flush().unwrap();
    assert_eq!(count_trunk_messages(), initial_count);
}

#[test]
fn death_of_the_sender_follows_its_messages() {
    let cluster = Cluster::start(2, &[TCP]);
    let EndpointPair { mut sender, mut receiver, to, from } =
        EndpointPair::open_direct(&cluster, "job");
    (0..5).for_each(|number| sender.send(to, 1, &[number as u64]).unwrap());
    crash_endpoint(sender);
    wait_until("both ends are reset", || {
        cluster.nodes.iter().all(|node| super::get_connection_count(node) == 0)
    });
    (0..5).for_each(|number| expect_number(&mut receiver, from, number));
    let result = receiver.recv::<u8>(from, RecvTag::ANY, &mut []);
    assert!(matches!(&result, Err(Error::Gone(gone)) if gone.ending == Ending::Died), "{result:?}");
}

#[test]
fn flush_fails_only_if_a_dead_receiver_had_not_read_every_message() {
    let cluster = Cluster::start(2, &[TCP]);
    for is_read in [true, false] {
        let EndpointPair { mut sender, mut receiver, to, from } =
            EndpointPair::open_direct(&cluster, "job");
        if is_read {
            sender.send(to, 1, &[7u64]).unwrap();
            expect_number(&mut receiver, from, 7);
        }
        crash_endpoint(receiver);
        wait_until("the service has ended the receiver", || {
            cluster.nodes[1].get_status()["job_count"] == 0
        });
        if !is_read {
            sender.send(to, 1, &[7u64]).unwrap();
        }
        assert_eq!(sender.departure(WAIT_TIMEOUT).unwrap().ending, Ending::Died);
        assert_eq!(sender.flush().is_ok(), is_read);
    }
}

#[test]
fn socket_wakes_a_sleeping_endpoint() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let descriptor = pair.receiver.wait_descriptor().unwrap().try_clone_to_owned().unwrap();
    for number in 0..3 {
        while pair.receiver.prepare_wait().is_none() {}
        pair.sender.send(pair.to, 1, &[number]).unwrap();
        let mut descriptors =
            [rustix::event::PollFd::new(&descriptor, rustix::event::PollFlags::IN)];
        // It is well below the time after which the service closes an idle connection.
        let timeout = Duration::from_secs(5).try_into().unwrap();
        assert_eq!(rustix::event::poll(&mut descriptors, Some(&timeout)), Ok(1));
        expect_number(&mut pair.receiver, pair.from, number);
    }
}

#[test]
fn unexpected_limit_bounds_the_receiver() {
    const MESSAGE_BYTES: usize = 8000;
    const MESSAGE_COUNT: u64 = 1000;
    let cluster = Cluster::start(2, &[TCP, "unexpected_limit=256KiB"]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let start_send = |seed| {
        let send = pair.sender.isend(pair.to, 1, pattern::generate(MESSAGE_BYTES, seed));
        pair.receiver.try_probe(Source::Any, 2).unwrap();
        send
    };
    let sends: Vec<_> = (0..MESSAGE_COUNT).map(start_send).collect();
    let end = Instant::now() + Duration::from_millis(200);
    while Instant::now() < end {
        pair.sender.progress();
        pair.receiver.try_probe(Source::Any, 2).unwrap();
    }
    let unexpected_bytes = cluster.nodes[1].get_status()["jobs"][0]["unexpected_bytes"].as_u64();
    assert!(unexpected_bytes.unwrap() < 2 << 20, "{unexpected_bytes:?}");
    for (seed, send) in (0..).zip(sends) {
        let receive = pair.receiver.irecv(pair.from, 1, vec![0u8; MESSAGE_BYTES]);
        pair.finish_transfer([send, receive], seed);
    }
}

#[test]
fn executed_child_has_no_socket() {
    let cluster = Cluster::start(2, &[TCP]);
    let _pair = EndpointPair::open_direct(&cluster, "job");
    let mut command = std::process::Command::new("ls");
    let descriptors =
        trunkline_tests::run_command(command.args(["-l", "/proc/self/fd"])).expect_success();
    assert!(!descriptors.contains("socket:"), "{descriptors}");
}
