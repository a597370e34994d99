//! Waiting for an endpoint with `poll`, beside another descriptor.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use trunkline::Source;
use trunkline_tests::{Cluster, WAIT_TIMEOUT, pattern};

/// Sends to an endpoint on node 0 from one on `sender_node`, only while the receiver is prepared
/// to wait.
fn check_wakeups(sender_node: usize) {
    let cluster = Cluster::start(sender_node + 1, &["transport=tcp"]);
    let mut receiver = cluster.open_endpoint(0, "events");
    let mut sender = cluster.open_endpoint(sender_node, "events");
    let peer = sender.connect(&receiver.address()).unwrap();
    let descriptor = receiver.wait_descriptor().unwrap().try_clone_to_owned().unwrap();
    let (socket, mut socket_writer) = UnixStream::pair().unwrap();
    // It ignores the timeout of `prepare_wait`, which would hide a missing wake-up.
    let wait_for_readable = || {
        let mut entries =
            [PollFd::new(&descriptor, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
        let ready_count = poll(&mut entries, Some(&WAIT_TIMEOUT.try_into().unwrap())).unwrap();
        assert_ne!(ready_count, 0, "poll timed out after {WAIT_TIMEOUT:?}");
        entries.map(|entry| !entry.revents().is_empty())
    };
    for tag in 0..4 {
        let receive = receiver.irecv(Source::Any, tag, vec![0u8; 100]);
        // The other descriptor alone ends a wait. A spurious wake-up is allowed, but not for ever.
        socket_writer.write_all(&[1]).unwrap();
        let is_socket_alone_readable =
            |_| receiver.prepare_wait().is_some() && wait_for_readable() == [false, true];
        assert!((0..1000).any(is_socket_alone_readable), "the idle descriptor stays readable");
        (&socket).read_exact(&mut [0]).unwrap();

        sender.send(peer, tag, &pattern::generate(100, 3)).unwrap();
        assert_eq!(wait_for_readable(), [true, false]);
        while !receiver.test(&receive) {
            if receiver.prepare_wait().is_some() {
                assert_eq!(wait_for_readable(), [true, false]);
            }
        }
        pattern::assert_matches(&receiver.wait(receive).1, 3);
    }
}

#[test]
fn message_from_the_same_node_makes_the_descriptor_readable() {
    check_wakeups(0);
}

#[test]
fn message_from_another_node_makes_the_descriptor_readable() {
    check_wakeups(1);
}
