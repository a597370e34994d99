//! Sends from the arena of `trunkline exec` that end for their caller before their receiver reads.

use std::cell::Cell;

use super::cluster::Locality::SameNode;
use super::cluster::MemoryKind::{Heap, Region};
use super::cluster::{Cluster, LARGE_BYTES, LOCALITIES, Operation, generate_bytes, read_bytes};
use crate::memory::{ArenaInterface, ArenaRegion, RecvBuffer};

thread_local! {
    /// The offset of a region that stands for the exported buffer's pages in the memfd.
    static EXPORTED_OFFSET: Cell<u64> = const { Cell::new(0) };
    static LEASE_COUNT: Cell<usize> = const { Cell::new(0) };
}

static FAKE_ARENA: ArenaInterface = {
    extern "C" fn open_descriptor() -> i32 {
        -1
    }
    extern "C" fn share_source(_address: usize, _len: usize) {}
    extern "C" fn refuse_buffer(_address: usize, _len: usize) -> bool {
        false
    }
    extern "C" fn export_buffer(_address: usize, _len: usize) -> u64 {
        EXPORTED_OFFSET.get()
    }
    extern "C" fn get_retired_extent(_cursor: &mut u64, _bounds: &mut [u64; 2]) -> bool {
        false
    }
    extern "C" fn detach_buffer(_address: usize, _len: usize) -> u64 {
        LEASE_COUNT.set(LEASE_COUNT.get() + 1);
        1
    }
    extern "C" fn release_lease(_id: u64) {
        LEASE_COUNT.set(LEASE_COUNT.get() - 1);
    }
    ArenaInterface {
        open_descriptor,
        share_source,
        share_destination: refuse_buffer,
        export_buffer,
        import_buffer: refuse_buffer,
        get_retired_extent,
        detach_buffer,
        release_lease,
    }
};

/// Starts to send `bytes` from the arena of rank 0 to rank 1. Returns the send and its buffer.
fn start_arena_send(cluster: &mut Cluster, bytes: &[u8]) -> (Operation, RecvBuffer) {
    let [data, pages] = [Heap, Region].map(|kind| cluster.create_buffer(0, kind, bytes));
    EXPORTED_OFFSET.set(cluster.stack(0).regions().find_offset(pages.into()).unwrap());
    LEASE_COUNT.set(0);
    cluster.stack(0).set_arena(Some(ArenaRegion::new(&FAKE_ARENA, 0)));
    (cluster.start_send(0, 1, 0, data), data)
}

#[test]
fn detached_send_has_a_lease_until_it_is_received() {
    for locality in LOCALITIES {
        let (mut cluster, bytes) = (Cluster::new(2, locality), generate_bytes(LARGE_BYTES, 0));
        let (send, data) = start_arena_send(&mut cluster, &bytes);
        assert!(cluster.detach_send(&send));
        data.bytes().write(0, &vec![0; LARGE_BYTES]);
        cluster.run_until_idle();
        assert_eq!(LEASE_COUNT.get(), 1);
        assert!(cluster.receive_bytes(1, 0, 0) == bytes);
        assert_eq!(LEASE_COUNT.get(), 0);
        cluster.assert_quiescent(0);
    }
}

#[test]
fn detached_send_leaves_its_shared_copy() {
    let (mut cluster, bytes) = (Cluster::new(2, SameNode), generate_bytes(LARGE_BYTES, 0));
    let (send, data) = start_arena_send(&mut cluster, &bytes);
    let buffer = cluster.create_buffer(1, Region, &vec![0; LARGE_BYTES]);
    let receive = cluster.start_receive(1, 0, 0, buffer);
    // The receiver handles the RTS, and the sender the `CopyRequest`.
    assert!(cluster.deliver_message(1) && cluster.deliver_message(0));
    assert!(cluster.detach_send(&send));
    data.bytes().write(0, &vec![0; LARGE_BYTES]);
    cluster.wait(receive).unwrap();
    assert!(read_bytes(buffer) == bytes);
    cluster.assert_quiescent(0);
}

#[test]
fn discarded_send_keeps_its_lease() {
    for is_detached in [false, true] {
        let mut cluster = Cluster::new(2, SameNode);
        let (send, _) = start_arena_send(&mut cluster, &generate_bytes(LARGE_BYTES, 0));
        assert!(!is_detached || cluster.detach_send(&send));
        cluster.stack(0).discard_operations();
        drop(cluster);
        assert_eq!(LEASE_COUNT.get(), 1);
    }
}
