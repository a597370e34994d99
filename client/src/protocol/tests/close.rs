//! Closing an endpoint, with and without completing its operations.

use trunkline_proto::shm::Ending;

use super::cluster::MemoryKind::Heap;
use super::cluster::{
    Cluster, LARGE_BYTES, LOCALITIES, Locality, generate_bytes, list_variants, read_bytes,
};
use crate::memory::{RecvBuffer, WindowBuffer};
use crate::protocol::Pattern;
use crate::{Error, Source};

#[test]
fn close_declines_unexpected_claimed_and_later_messages() {
    let (mut cluster, bytes) = (Cluster::new(2, Locality::SameNode), vec![1; LARGE_BYTES]);
    let [claimed, unexpected] = [0, 1].map(|tag| cluster.send_bytes(0, 1, tag, &bytes));
    cluster.run_until_idle();
    cluster.stack(1).claim_message(Pattern::new(Source::Any, 0.into())).unwrap();
    cluster.stack(1).start_close();
    for send in [claimed, unexpected, cluster.send_bytes(0, 1, 2, &bytes)] {
        let result = cluster.wait(send);
        assert!(matches!(result, Err(Error::Gone(departure)) if departure.ending == Ending::Left));
    }
    assert_eq!(cluster.stack(1).flow_control().unexpected_bytes(), 0);
}

#[test]
fn close_cancels_posted_receives_and_completes_matched_transfers() {
    for (locality, source_kind, target_kind) in list_variants() {
        let (mut cluster, bytes) = (Cluster::new(2, locality), generate_bytes(LARGE_BYTES, 0));
        let data = cluster.create_buffer(0, source_kind, &bytes);
        let buffer = cluster.create_buffer(1, target_kind, &vec![0; LARGE_BYTES]);
        cluster.expose_buffer(0, WindowBuffer::ReadOnly(data.into()));
        let posted = cluster.start_receive(1, 0, 1, RecvBuffer::EMPTY);
        let matched = [cluster.start_send(0, 1, 0, data), cluster.start_receive(1, 0, 0, buffer)];
        cluster.deliver_message(1);
        (0..2).for_each(|rank| cluster.stack(rank).start_close());
        assert!(matches!(cluster.take_result(posted), Err(Error::Cancelled)));
        assert!(matched.into_iter().all(|operation| cluster.wait(operation).is_ok()));
        assert!(read_bytes(buffer) == bytes);
        (0..2).for_each(|rank| cluster.assert_quiescent(rank));
    }
}

#[test]
fn discarded_receive_does_not_write_its_buffer() {
    for locality in LOCALITIES {
        let mut cluster = Cluster::new(2, locality);
        let buffer = cluster.create_buffer(1, Heap, &vec![0; LARGE_BYTES]);
        cluster.send_bytes(0, 1, 0, &vec![1; LARGE_BYTES]);
        for tag in [0, 1] {
            cluster.start_receive(1, 0, tag, buffer);
        }
        cluster.deliver_message(1);
        cluster.stack(1).discard_operations();
        // As the driver does.
        cluster.state(1).pending_work.clear();
        let expected = read_bytes(buffer);
        cluster.send_bytes(0, 1, 1, &[2]);
        cluster.run_until_idle();
        assert!(read_bytes(buffer) == expected);
        cluster.assert_quiescent(1);
    }
}
