//! Transfers that need no call by the endpoint at their other end.

use trunkline::Source;
use trunkline_tests::{Cluster, WAIT_TIMEOUT, pattern};

#[test]
fn heap_send_on_one_node_arrives_while_its_sender_makes_no_call() {
    let cluster = Cluster::start(1, &[]);
    let [mut sender, mut receiver] = [(); 2].map(|()| cluster.open_endpoint(0, "overlap"));
    let peer = sender.connect(&receiver.address()).unwrap();
    for len in [100_000, 5_000_001] {
        let sends = [1, 2].map(|seed| sender.isend(peer, 0, pattern::generate(len, seed)));
        let into_heap = receiver.irecv(Source::Any, 0, vec![0u8; len]);
        let region = receiver.alloc::<u8>(len).unwrap();
        let into_region = receiver.irecv(Source::Any, 0, region);
        assert!(receiver.wait_timeout(&into_heap, WAIT_TIMEOUT));
        assert!(receiver.wait_timeout(&into_region, WAIT_TIMEOUT));
        pattern::assert_matches(&receiver.wait(into_heap).1, 1);
        pattern::assert_matches(&receiver.wait(into_region).1, 2);
        assert!(sends.into_iter().all(|send| sender.wait(send).0.is_ok()));
    }
}

#[test]
fn batch_of_small_ranges_reaches_a_region_on_another_node() {
    const RANGE_COUNT: usize = 100_000;
    const RANGE_BYTES: usize = 24;
    // The window spans several of an engine's mappings.
    const STRIDE: usize = 700;
    let cluster = Cluster::start(2, &["transport=tcp"]);
    let [mut client, mut owner] = [0, 1].map(|node| cluster.open_endpoint(node, "store"));
    let region = owner.alloc::<u8>(RANGE_COUNT * STRIDE).unwrap();
    let window = owner.expose_mut(region).unwrap();
    let (handle, data) = (window.handle(), pattern::generate(RANGE_COUNT * RANGE_BYTES, 1));
    let offsets = (0..RANGE_COUNT).map(|index| index * 7919 % RANGE_COUNT * STRIDE);
    let ranges = offsets.clone().zip(data.chunks(RANGE_BYTES));
    client.scope(|scope| scope.put(&handle, ranges.clone(), None).map(drop)).unwrap();
    let mut copy = vec![0u8; data.len()];
    let targets = offsets.zip(copy.chunks_mut(RANGE_BYTES));
    client.scope(|scope| scope.get(&handle, targets, None).map(drop)).unwrap();
    assert!(copy == data);
    // Two ranges that are too far apart to be mapped together.
    let (mut first, mut last) = ([0u8; RANGE_BYTES], [0u8; RANGE_BYTES]);
    let last_offset = (RANGE_COUNT - 1) * STRIDE;
    let targets = [(0, &mut first[..]), (last_offset, &mut last[..])];
    client.scope(|scope| scope.get(&handle, targets, None).map(drop)).unwrap();
    let mut expected = vec![0; RANGE_COUNT * STRIDE];
    ranges.for_each(|(offset, part)| expected[offset..][..RANGE_BYTES].copy_from_slice(part));
    assert_eq!([first, last], [0, last_offset].map(|offset| &expected[offset..][..RANGE_BYTES]));
    assert!(owner.revoke(window).unwrap()[..] == expected);
}
