//! Puts, gets and atomics, with notifications and revocation.

use trunkline_proto::atomic::{Atomic, AtomicKind, Width};

use super::cluster::MemoryKind::{Heap, Region};
use super::cluster::{
    Cluster, LARGE_BYTES, LOCALITIES, Locality, generate_bytes, list_variants, read_bytes,
};
use crate::memory::{RecvBuffer, WindowBuffer};
use crate::protocol::{Handle, LocalBuffer};
use crate::{AccessError, Error, Result, SendTag, Status};

/// The offset and length of ranges of every protocol, with gaps between them.
const RANGES: [(usize, usize); 5] = [(1, 8), (10, 0), (100, 1500), (2000, 9000), (20_000, 150_000)];

pub(super) fn build_put(offset: usize, data: RecvBuffer) -> (u64, LocalBuffer) {
    (offset as u64, LocalBuffer::Source(data.into()))
}

pub(super) fn build_get(offset: usize, buffer: RecvBuffer) -> (u64, LocalBuffer) {
    (offset as u64, LocalBuffer::Destination(buffer))
}

pub(super) fn build_atomic(kind: AtomicKind, operand: u64, expected: u64) -> Atomic {
    Atomic { kind, width: Width::Eight, operand, expected }
}

/// `bytes`, with zeros outside `RANGES`.
fn select_ranges(bytes: &[u8]) -> Vec<u8> {
    let mut selected = vec![0; bytes.len()];
    for (offset, len) in RANGES {
        selected[offset..][..len].copy_from_slice(&bytes[offset..][..len]);
    }
    selected
}

#[track_caller]
fn assert_access_error(result: Result<Status>, expected: AccessError) {
    assert!(matches!(result, Err(Error::Access(error)) if error == expected), "{result:?}");
}

#[test]
fn put_notification_follows_all_ranges() {
    for (locality, local_kind, window_kind) in list_variants() {
        let (mut cluster, bytes) = (Cluster::new(2, locality), generate_bytes(LARGE_BYTES, 0));
        let data = cluster.create_buffer(0, local_kind, &bytes);
        let window = cluster.create_buffer(1, window_kind, &vec![0; LARGE_BYTES]);
        let (_, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(window));
        let notification = cluster.start_receive(1, 0, 5, RecvBuffer::EMPTY);
        let ranges = RANGES.map(|(offset, len)| build_put(offset, data.slice(offset, len)));
        let put = cluster.start_access(0, &handle, &ranges, Some(SendTag::new(5).immediate(6)));
        while !cluster.is_complete(&notification) {
            assert!((0..2).any(|rank| cluster.run_step(1 - rank) | cluster.execute_work(1 - rank)));
        }
        assert!(read_bytes(window) == select_ranges(&bytes));
        assert_eq!(cluster.take_result(notification).unwrap().immediate, Some(6));
        assert_eq!(cluster.wait(put).unwrap().len, RANGES.iter().map(|range| range.1).sum());
        cluster.assert_quiescent(0);
    }
}

#[test]
fn get_reads_exactly_its_ranges() {
    for (locality, local_kind, window_kind) in list_variants() {
        let (mut cluster, bytes) = (Cluster::new(2, locality), generate_bytes(LARGE_BYTES, 0));
        let buffer = cluster.create_buffer(0, local_kind, &vec![0; LARGE_BYTES]);
        let window = cluster.create_buffer(1, window_kind, &bytes);
        let (_, handle) = cluster.expose_buffer(1, WindowBuffer::ReadOnly(window.into()));
        let ranges = RANGES.map(|(offset, len)| build_get(offset, buffer.slice(offset, len)));
        let get = cluster.start_access(0, &handle, &ranges, Some(5.into()));
        cluster.wait(get).unwrap();
        assert!(read_bytes(buffer) == select_ranges(&bytes));
        assert!(cluster.receive_bytes(1, 0, 5).is_empty());
        cluster.assert_quiescent(0);
    }
}

#[test]
fn small_ranges_are_packed_unless_the_engines_refuse() {
    for (is_put, refuses_packing) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut cluster = Cluster::new(2, Locality::OtherNode);
        cluster.state(0).refuses_packing = refuses_packing;
        let mut bytes = [vec![0; 200_000], generate_bytes(200_000, 0)];
        let expected = bytes[1].rchunks(100).flatten().copied().collect::<Vec<_>>();
        bytes.rotate_left(is_put.into());
        let buffers = [0, 1].map(|rank| cluster.create_buffer(rank, Region, &bytes[rank]));
        let (_, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(buffers[1]));
        let build_range = if is_put { build_put } else { build_get };
        let ranges = (0..2000)
            .map(|index| build_range(index * 100, buffers[0].slice((1999 - index) * 100, 100)));
        let access = cluster.start_access(0, &handle, &Vec::from_iter(ranges), None);
        let mut work_count = 0;
        while cluster.run_step(0) || cluster.execute_work(0).then(|| work_count += 1).is_some() {}
        cluster.take_result(access).unwrap();
        assert_eq!(work_count < 20, !refuses_packing, "{work_count} work requests");
        assert!(read_bytes(buffers[usize::from(is_put)]) == expected);
        cluster.assert_quiescent(0);
    }
}

#[test]
fn batch_with_an_invalid_range_changes_nothing() {
    for (locality, local_kind, window_kind) in list_variants() {
        let mut cluster = Cluster::new(2, locality);
        let data = cluster.create_buffer(0, local_kind, &[1; 8]);
        let window = cluster.create_buffer(1, window_kind, &[0; 16]);
        let (_, writable) = cluster.expose_buffer(1, WindowBuffer::Writable(window));
        let (_, read_only) = cluster.expose_buffer(1, WindowBuffer::ReadOnly(window.into()));
        let ranges = [build_put(0, data), build_put(9, data)];
        let put = cluster.start_access(0, &writable, &ranges, None);
        assert_access_error(cluster.wait(put), AccessError::OutOfRange);
        let put = cluster.start_access(0, &read_only, &ranges[..1], None);
        assert_access_error(cluster.wait(put), AccessError::ReadOnly);
        assert_eq!(read_bytes(window), [0; 16]);
    }
}

#[test]
fn owner_checks_accesses_to_a_keyed_window() {
    let mut cluster = Cluster::new(2, Locality::OtherNode);
    let [buffer, window] = [0, 1].map(|rank| cluster.create_buffer(rank, Heap, &[rank as u8; 8]));
    let owner = cluster.expose_buffer(1, WindowBuffer::Writable(RecvBuffer::EMPTY)).1.owner();
    cluster.stack(1).windows_mut().expose_with_key(42, 0, WindowBuffer::ReadOnly(window.into()));
    for (key, range, expected) in [
        (42, build_get(1, buffer), AccessError::OutOfRange),
        (42, build_put(0, buffer), AccessError::ReadOnly),
        (43, build_get(0, buffer), AccessError::Revoked),
    ] {
        let access = cluster.start_access(0, &Handle::for_key(owner, 0, key), &[range], None);
        assert_access_error(cluster.wait(access), expected);
    }
    assert_eq!([buffer, window].map(read_bytes), [[0; 8], [1; 8]]);
}

#[test]
fn atomics_apply_in_order_and_return_the_previous_value() {
    for (locality, _, window_kind) in list_variants().filter(|variant| variant.1 == Heap) {
        let mut cluster = Cluster::new(2, locality);
        let window = cluster.create_buffer(1, window_kind, &[0; 16]);
        let (_, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(window));
        let atomics = [
            build_atomic(AtomicKind::FetchAdd, 5, 0),
            build_atomic(AtomicKind::CompareSwap, 7, 4),
            build_atomic(AtomicKind::CompareSwap, 8, 5),
            build_atomic(AtomicKind::Swap, 9, 0),
        ];
        let operations = atomics.map(|atomic| cluster.start_atomic(0, &handle, 8, atomic));
        let values = operations.map(|operation| cluster.wait(operation).unwrap().immediate);
        assert_eq!(values, [0, 5, 5, 8].map(Some));
        let misaligned = cluster.start_atomic(0, &handle, 1, atomics[0]);
        assert_access_error(cluster.wait(misaligned), AccessError::Misaligned);
        assert_eq!(read_bytes(window), [0, 9].map(u64::to_ne_bytes).concat());
    }
}

#[test]
fn access_to_a_revoked_window_fails_without_a_notification() {
    for (locality, local_kind, window_kind) in list_variants() {
        let mut cluster = Cluster::new(2, locality);
        let buffer = cluster.create_buffer(0, local_kind, &[1; 8]);
        let memory = cluster.create_buffer(1, window_kind, &[0; 8]);
        let (window, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(memory));
        let revocation = cluster.start_revoke(1, window);
        cluster.wait(revocation).unwrap();
        // The new window has the index of the revoked one.
        cluster.expose_buffer(1, WindowBuffer::Writable(memory));
        for access in [
            cluster.start_access(0, &handle, &[build_put(0, buffer)], Some(5.into())),
            cluster.start_access(0, &handle, &[build_get(0, buffer)], Some(5.into())),
            cluster.start_atomic(0, &handle, 0, build_atomic(AtomicKind::Swap, 1, 0)),
        ] {
            assert_access_error(cluster.wait(access), AccessError::Revoked);
        }
        assert_eq!([buffer, memory].map(read_bytes), [[1; 8], [0; 8]]);
        assert_eq!(cluster.stack(1).flow_control().unexpected_bytes(), 0);
    }
}

#[test]
fn revocation_of_a_region_waits_for_engines_and_peers() {
    let mut cluster = Cluster::new(2, Locality::SameNode);
    let memory = cluster.create_buffer(1, Region, &[0; 8]);
    for is_accessed in [false, true] {
        let (window, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(memory));
        cluster.state(1).accessed_window = is_accessed.then(|| handle.get_target(0).window);
        let revocation = cluster.start_revoke(1, window);
        cluster.run_step(1);
        assert!(!cluster.is_complete(&revocation));
        cluster.run_until_idle();
        assert_eq!(cluster.is_complete(&revocation), !is_accessed);
        cluster.state(1).accessed_window = None;
        cluster.wait(revocation).unwrap();
    }
}

#[test]
fn revocation_on_the_heap_waits_for_accesses_unless_they_are_detached() {
    for locality in LOCALITIES {
        for (is_put, is_detached) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut cluster = Cluster::new(2, locality);
            let bytes = [0, 1].map(|rank| generate_bytes(LARGE_BYTES, rank));
            let [buffer, memory] =
                [0, 1].map(|rank| cluster.create_buffer(rank, Heap, &bytes[rank]));
            let (window, handle) = cluster.expose_buffer(1, WindowBuffer::Writable(memory));
            let range = if is_put { build_put(0, buffer) } else { build_get(0, buffer) };
            let access = cluster.start_access(0, &handle, &[range], None);
            for rank in [1, 0, 1] {
                cluster.run_step(rank);
            }
            let revocation = cluster.start_revoke(1, window);
            if is_detached {
                cluster.stack(1).detach_revoked_windows(|_| true);
                memory.bytes().write(0, &vec![0; LARGE_BYTES]);
            }
            cluster.run_ranks(&[1]);
            assert_eq!(cluster.is_complete(&revocation), is_detached);
            let result = cluster.wait(access);
            if is_put && is_detached {
                assert_access_error(result, AccessError::Revoked);
                assert!(read_bytes(memory) == vec![0; LARGE_BYTES]);
            } else {
                result.unwrap();
                let (target, source_rank) = if is_put { (memory, 0) } else { (buffer, 1) };
                assert!(read_bytes(target) == bytes[source_rank]);
            }
            (0..2).for_each(|rank| cluster.assert_quiescent(rank));
        }
    }
}
