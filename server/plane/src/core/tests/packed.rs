//! Packed transfers of small ranges.

use trunkline_proto::ids::{FlowId, OperationId, WindowKey};
use trunkline_proto::limits::REGIONS_START;
use trunkline_proto::shm::{Command, OperationStatus, PackedRange, PackedTransfer, RemoteTarget};
use zerocopy::IntoBytes;

use super::bulk::{
    READABLE, WRITABLE, create_exposed_pair, wait_for_status, wait_with_lane_failures,
};
use super::raw_client::{REGION_BYTES, RawClient, generate_pattern};

/// Writes the table at the start of the client's region. `len` is the length of the data.
fn start_packed(
    client: &mut RawClient,
    (flow, window, is_write): (FlowId, WindowKey, bool),
    table: &[PackedRange],
    len: usize,
) -> OperationId {
    client.region.write(0, table.as_bytes());
    let (local, range_count, len) = (REGIONS_START, table.len() as u32, len as u32);
    client.start_operation(|operation| {
        Command::Packed(PackedTransfer {
            operation,
            flow,
            local,
            window,
            range_count,
            len,
            is_write,
        })
    })
}

#[test]
fn ranges_that_span_frames_survive_lane_failures() {
    // Many short ranges, distant ones, and ranges that are longer than a record.
    for (count, stride, len) in [(3000, 100, 33), (3, 1 << 20, 8), (2, 100_000, 70_001)] {
        for (seed, period) in (0..).zip([u64::MAX, 7, 41]) {
            let (mut cluster, flow) = create_exposed_pair(seed);
            let offsets = (0..count).rev().map(|index| 5 + index * stride);
            let build_range = |offset| PackedRange { offset: offset as u64, len: len as u64 };
            let table = Vec::from_iter(offsets.clone().map(build_range));
            let (data_offset, data) = (table.as_bytes().len(), generate_pattern(2, count * len));
            for is_write in [true, false] {
                let client = &mut cluster.clients[0];
                let initial_data = if is_write { data.clone() } else { vec![0; data.len()] };
                client.region.write(data_offset, &initial_data);
                let operation =
                    start_packed(client, (flow, WRITABLE, is_write), &table, data.len());
                let status = wait_with_lane_failures(&mut cluster, operation, period).0;
                assert_eq!(status, OperationStatus::Success);
            }
            let mut expected = generate_pattern(1, REGION_BYTES);
            for (offset, part) in offsets.zip(data.chunks(len)) {
                expected[offset..][..len].copy_from_slice(part);
            }
            assert!(cluster.clients[1].read_region(0, REGION_BYTES) == expected);
            assert!(cluster.clients[0].read_region(data_offset, data.len()) == data);
        }
    }
}

#[test]
fn invalid_table_or_window_fails_only_its_transfer() {
    use OperationStatus::{NoWindow, OutOfRange, ReadOnly};
    let (mut cluster, flow) = create_exposed_pair(0);
    for is_write in [false, true] {
        let cases = [
            (WindowKey(3), 0, 8, NoWindow),
            (RemoteTarget::AREA, REGIONS_START, 8, NoWindow),
            (WRITABLE, REGION_BYTES as u64 - 7, 8, OutOfRange),
            (WRITABLE, u64::MAX - 3, 8, OutOfRange),
            // The table disagrees with the length of the data.
            (WRITABLE, 0, 0, OutOfRange),
            (WRITABLE, 0, 7, OutOfRange),
            (WRITABLE, 0, u64::MAX, OutOfRange),
        ];
        for (window, offset, len, expected) in
            cases.into_iter().chain(is_write.then_some((READABLE, 0, 8, ReadOnly)))
        {
            let (client, table) = (&mut cluster.clients[0], [PackedRange { offset, len }]);
            let operation = start_packed(client, (flow, window, is_write), &table, 8);
            assert_eq!(wait_for_status(&mut cluster, operation), expected, "{table:?}");
        }
    }
    assert!(cluster.clients[1].read_region(0, REGION_BYTES) == generate_pattern(1, REGION_BYTES));
    assert_eq!(cluster.get_trunk_totals(0).failure_count, 0);
}
