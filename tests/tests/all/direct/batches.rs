//! Puts and gets of many ranges on a direct connection, and payloads that are written by reference.

use std::time::Duration;

use trunkline::{AccessError, Endpoint, Error, Request, Source, TransferRange};
use trunkline_tests::{Cluster, pattern, wait_until};

use super::delivery::crash_endpoint;
use super::{EndpointPair, TCP, get_closed_count, get_connection_count};

/// More than the socket buffers hold.
const LARGE_BYTES: usize = 24 << 20;
const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

/// Covers `len` bytes with ranges of `range_bytes`, in reverse order.
fn split_into_ranges(len: usize, range_bytes: usize) -> Vec<TransferRange> {
    let build_range = |start| (start, start, range_bytes.min(len - start)).into();
    (0..len).step_by(range_bytes).rev().map(build_range).collect()
}

impl EndpointPair {
    /// Completes a request of the sender, while the receiver serves it.
    #[track_caller]
    fn finish_access(&mut self, request: Request<Vec<u8>>) -> (trunkline::Result<()>, Vec<u8>) {
        wait_until("the access has ended", || {
            (0..1000).any(|_| {
                self.receiver.progress();
                self.sender.test(&request)
            })
        });
        let (result, buffer) = self.sender.wait(request);
        (result.map(drop), buffer)
    }

    /// Has the receiver handle all that the sender has sent, with no poll by the sender.
    fn serve_requests(&mut self) {
        self.sender.send(self.to, 0, &[0u8]).unwrap();
        self.receiver.recv(Source::Any, 0, &mut [0u8]).unwrap();
        while self.receiver.progress() {}
    }
}

#[test]
fn batch_on_the_heap_is_one_payload_for_each_512_ranges() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let window = pair.receiver.expose_mut(vec![0u8; LARGE_BYTES]).unwrap();
    let shapes = [(16, 1), (100_001, 7), (300_000, 4096), (LARGE_BYTES, 33_333)];
    for (seed, (len, range_bytes)) in (1..).zip(shapes) {
        let (ranges, initial) = (split_into_ranges(len, range_bytes), pair.receiver.stats());
        let put = pair.sender.iput(&window.handle(), &ranges, pattern::generate(len, seed), None);
        pair.finish_access(put).0.unwrap();
        let mut contents = vec![0u8; len];
        window.read(0, &mut contents).unwrap();
        pattern::assert_matches(&contents, seed);

        let get = pair.sender.iget(&window.handle(), &ranges, vec![0u8; len], None);
        let (result, contents) = pair.finish_access(get);
        result.unwrap();
        pattern::assert_matches(&contents, seed);
        wait_until("the owner has counted the payloads", || {
            pair.receiver.progress();
            pair.sender.progress();
            pair.receiver.stats().direct.bytes - initial.direct.bytes == len as u64
        });
        let payload_count = pair.receiver.stats().direct.messages - initial.direct.messages;
        assert_eq!(payload_count, ranges.len().div_ceil(512) as u64);
    }
}

#[test]
fn batch_continues_through_the_trunk_after_a_reset() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open(&cluster, "job");
    let window = pair.receiver.expose_mut(vec![0u8; LARGE_BYTES]).unwrap();
    let (handle, ranges) = (window.handle(), split_into_ranges(LARGE_BYTES, 100_000));
    for (is_put, node) in [true, false].into_iter().zip(&cluster.nodes) {
        pair.wait_for_direct();
        let request = match is_put {
            true => pair.sender.iput(&handle, &ranges, pattern::generate(LARGE_BYTES, 1), None),
            false => pair.sender.iget(&handle, &ranges, vec![0u8; LARGE_BYTES], None),
        };
        pair.serve_requests();
        pair.sender.progress();
        assert!(!pair.sender.test(&request), "the payload has arrived before the fault");
        node.break_lane();
        wait_until("the connection is reset", || get_connection_count(node) == 0);
        let (result, buffer) = pair.finish_access(request);
        result.unwrap();
        pattern::assert_matches(&buffer, 1);
    }
    assert!(cluster.nodes.iter().any(|node| get_closed_count(node, "trunk") > 0));
}

#[test]
fn get_that_starts_on_a_reset_connection_continues_through_the_trunk() {
    // Three payloads. The flush needs all requests to fit the inbox, also if each range has one.
    const WINDOW_BYTES: usize = 1100;
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open(&cluster, "job");
    let window = pair.receiver.expose_mut(pattern::generate(WINDOW_BYTES, 1)).unwrap();
    pair.wait_for_direct();
    cluster.nodes[0].break_lane();
    wait_until("the connection is reset", || get_connection_count(&cluster.nodes[0]) == 0);
    // The first of its payloads' requests finds the failure.
    let ranges = split_into_ranges(WINDOW_BYTES, 1);
    let get = pair.sender.iget(&window.handle(), &ranges, vec![0u8; WINDOW_BYTES], None);
    pair.sender.flush().unwrap();
    let (result, contents) = pair.finish_access(get);
    result.unwrap();
    pattern::assert_matches(&contents, 1);
}

#[test]
fn cancelled_put_never_writes_later_contents_of_its_buffer() {
    let cluster = Cluster::start(2, &[TCP]);
    for len in [256 << 10, 1 << 20] {
        let mut pair = EndpointPair::open_direct(&cluster, "job");
        let window = pair.receiver.expose_mut(vec![0u8; len]).unwrap();
        let ranges = split_into_ranges(len, 16 << 10);
        let put = pair.sender.iput(&window.handle(), &ranges, vec![1u8; len], None);
        pair.serve_requests();
        let (result, mut buffer) = pair.sender.wait_or_cancel(put, SHORT_TIMEOUT);
        assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
        buffer.fill(7);
        pair.serve_requests();
        let EndpointPair { sender, receiver, .. } = &mut pair;
        let contents = sender.progress_during(|| receiver.revoke(window)).unwrap().unwrap();
        assert!(!contents.contains(&7), "{len} bytes");
    }
}

#[test]
fn batch_on_a_revoked_window_fails_and_keeps_the_connection() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let window = pair.receiver.expose_mut(vec![0u8; 100]).unwrap();
    let (handle, ranges) = (window.handle(), split_into_ranges(100, 5));
    pair.receiver.revoke(window).unwrap();
    for start in [Endpoint::iput, Endpoint::iget] {
        let request = start(&mut pair.sender, &handle, &ranges, vec![0u8; 100], None);
        let result = pair.finish_access(request).0;
        assert!(matches!(result, Err(Error::Access(AccessError::Revoked))), "{result:?}");
    }
    pair.wait_for_direct();
    assert!(cluster.nodes.iter().all(|node| get_closed_count(node, "ended") == 0));
}

#[test]
fn cancelled_batch_returns_its_buffer_and_keeps_the_peer() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open(&cluster, "job");
    let window = pair.receiver.expose_mut(pattern::generate(LARGE_BYTES, 1)).unwrap();
    let (handle, ranges) = (window.handle(), split_into_ranges(LARGE_BYTES, 100_000));
    let mut buffers = Vec::new();
    for (start, is_served) in [Endpoint::iput, Endpoint::iget]
        .into_iter()
        .flat_map(|start| [(start, false), (start, true)])
    {
        pair.wait_for_direct();
        let buffer = pattern::generate(LARGE_BYTES, 1);
        let request = start(&mut pair.sender, &handle, &ranges, buffer, None);
        if is_served {
            pair.serve_requests();
        }
        let (result, mut buffer) = pair.sender.wait_or_cancel(request, SHORT_TIMEOUT);
        assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
        buffer.fill(7);
        buffers.push(buffer);
    }
    // No byte of a cancelled put arrives after those of this one.
    let put = pair.sender.iput(&handle, &ranges, pattern::generate(LARGE_BYTES, 2), None);
    pair.finish_access(put).0.unwrap();
    let get = pair.sender.iget(&handle, &ranges, vec![0u8; LARGE_BYTES], None);
    let (result, contents) = pair.finish_access(get);
    result.unwrap();
    pattern::assert_matches(&contents, 2);
    assert!(buffers.iter().flatten().all(|&byte| byte == 7));
    let EndpointPair { sender, receiver, .. } = &mut pair;
    sender.progress_during(|| receiver.revoke(window)).unwrap().unwrap();
}

#[test]
fn get_never_returns_what_the_owner_wrote_after_a_revocation() {
    let cluster = Cluster::start(2, &[TCP]);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    // The first fits in the socket buffers.
    for (len, range_bytes) in
        [(256 << 10, 32 << 10), (4 << 20, 32 << 10), (LARGE_BYTES, LARGE_BYTES)]
    {
        let mut pair = EndpointPair::open_direct(&cluster, "job");
        let window = pair.receiver.expose_mut(pattern::generate(len, 1)).unwrap();
        let ranges = split_into_ranges(len, range_bytes);
        let get = pair.sender.iget(&window.handle(), &ranges, vec![0u8; len], None);
        pair.serve_requests();
        let owner = pair.receiver.into_async().unwrap().with_timeout(SHORT_TIMEOUT);
        let mut memory = runtime.block_on(owner.revoke(window)).unwrap();
        memory.fill(7);
        match pair.sender.wait(get) {
            (Ok(_), contents) => pattern::assert_matches(&contents, 1),
            (Err(Error::Access(AccessError::Revoked)), _) if ranges.len() > 1 => {}
            (Err(error), _) => panic!("{error}"),
        }
    }
}

#[test]
fn batch_fails_when_the_owner_dies() {
    let cluster = Cluster::start(2, &[TCP]);
    let mut pair = EndpointPair::open_direct(&cluster, "job");
    let window = pair.receiver.expose_mut(vec![0u8; LARGE_BYTES]).unwrap();
    let (handle, ranges) = (window.handle(), split_into_ranges(LARGE_BYTES, 100_000));
    let requests = [Endpoint::iput, Endpoint::iget]
        .map(|start| start(&mut pair.sender, &handle, &ranges, vec![0u8; LARGE_BYTES], None));
    pair.serve_requests();
    crash_endpoint(pair.receiver);
    for request in requests {
        let result = pair.sender.wait(request).0;
        assert!(matches!(result, Err(Error::Gone(_))), "{result:?}");
    }
}

#[test]
fn blocking_send_of_a_long_message_arrives_whole() {
    let cluster = Cluster::start(2, &[TCP]);
    let EndpointPair { mut sender, mut receiver, to, from } =
        EndpointPair::open_direct(&cluster, "job");
    let mut contents = vec![0u8; 2 * LARGE_BYTES];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut data = pattern::generate(2 * LARGE_BYTES, 1);
            sender.send(to, 0, &data).unwrap();
            data.fill(7);
        });
        receiver.recv(from, 0, &mut contents).unwrap();
    });
    pattern::assert_matches(&contents, 1);
    assert_eq!(sender.stats().staged.messages, 0);
}
