//! Packed transfers: many small ranges of a window, whose data travels in frames.
//!
//! A bulk transfer costs a grant, a write and an ACK for each range. Here the engines copy instead,
//! and each copy ends within the call that begins it, so no access is ever in flight.
//!
//! ```text
//! put   Scatter (ranges with data) ->   <- Completion, for each record
//! get   Gather (ranges) ->              <- GatherData ..., or a Completion with an error
//! ```

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use slotmap::SlotMap;
use smallvec::SmallVec;
use trunkline_proto::Malformed;
use trunkline_proto::ids::WindowKey;
use trunkline_proto::shm::{
    Bytes, OperationStatus, PackedRange, PackedTransfer, RemoteTarget, SPAN_BYTES, Shared,
};
use trunkline_proto::wire::{EndpointRef, Record, Token};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::core::common::context::Context;
use crate::core::common::keys::{GatherKey, JobKey, PortKey, TrunkKey};
use crate::core::connection::FrameBuilder;
use crate::core::job::JobTable;
use crate::core::port::{Port, PortTable};

/// Bounds the payload of one record.
const MAX_RECORD_BYTES: usize = 48 << 10;
/// The ranges that may wait for their replies. Further gathers are not packed.
const MAX_QUEUED_RANGES: usize = 1 << 18;
/// Mapping memory checks it for unallocated pages, by a system call. For ranges at most this far
/// apart on average, one check of all the pages between them costs less than one for each,
/// as a large region consists of huge pages.
const MAX_DENSE_STRIDE: u64 = 8 << 20;
/// Bounds the time of that check if the pages are small.
const MAX_HULL_BYTES: u64 = 512 << 20;

/// A range in the payload of a `Scatter` or a `Gather`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct WireRange {
    offset: u64,
    len: u16,
}

const RANGE_BYTES: usize = size_of::<WireRange>();

fn read_range(payload: &mut &[u8]) -> Result<(u64, usize), Malformed> {
    let (range, remainder) = WireRange::read_from_prefix(payload)
        .map_err(|_| Malformed::new("the length of a truncated range", payload.len()))?;
    *payload = remainder;
    Ok((range.offset, range.len.into()))
}

/// What is needed to map an endpoint's memory.
pub(crate) struct MemoryTables<'a> {
    pub ports: &'a PortTable,
    pub jobs: &'a mut JobTable,
    pub context: &'a mut Context,
}

/// The result of packing a record.
pub(crate) struct PackedRecord {
    /// The job and the length of its data, if it has any.
    pub data: Option<(JobKey, usize)>,
    /// Whether its item has nothing more to send.
    pub is_last: bool,
}

impl PackedRecord {
    pub const NONE: Self = Self { data: None, is_last: true };
}

/// The initiator's side of a packed transfer.
#[derive(Clone, Copy)]
pub(crate) struct PackedOperation {
    transfer: PackedTransfer,
    /// The next range to request, and its bytes that have been requested already.
    range_index: u32,
    range_position: u32,
    requested_bytes: u32,
    completed_bytes: u32,
}

impl PackedOperation {
    pub fn new(transfer: PackedTransfer) -> Self {
        Self { transfer, range_index: 0, range_position: 0, requested_bytes: 0, completed_bytes: 0 }
    }

    /// Starts again, for a new connection.
    pub fn rewind(&mut self) {
        *self = Self::new(self.transfer);
    }

    pub fn is_write(&self) -> bool {
        self.transfer.is_write
    }

    /// Maps the table of ranges and the data that follows it.
    fn map_buffer(
        &self,
        port: PortKey,
        tables: &mut MemoryTables<'_>,
    ) -> Result<Shared<Bytes>, OperationStatus> {
        let (port, len) = (get_live_port(tables.ports, port)?, self.transfer.get_buffer_len());
        let buffer = port
            .map_range(self.transfer.local, len, tables.jobs, tables.context.settings())
            .map_err(|error| report_error(port, &error, tables.jobs, tables.context))?;
        // It is shorter if it crosses the end of a mapping.
        if buffer.len() as u64 == len { Ok(buffer) } else { Err(OperationStatus::NotPacked) }
    }

    /// Packs the next ranges, up to about `target_bytes`. Returns `None` if `frame` is full.
    pub fn pack_request(
        &mut self,
        (operation, to): (Token, EndpointRef),
        port: PortKey,
        frame: &mut FrameBuilder<'_>,
        target_bytes: usize,
        tables: &mut MemoryTables<'_>,
    ) -> Result<Option<PackedRecord>, OperationStatus> {
        let PackedTransfer { window, range_count, len: total_bytes, is_write, .. } = self.transfer;
        let position = self.requested_bytes;
        let build_record = |len| match is_write {
            true => Record::Scatter { operation, to, window, len },
            false => Record::Gather { operation, to, window, position, len },
        };
        let payload = frame.get_payload_space(&build_record(0), MAX_RECORD_BYTES);
        if payload.len() <= RANGE_BYTES {
            return Ok(None);
        }
        let buffer = self.map_buffer(port, tables)?;
        let mut len = 0;
        while self.range_index < range_count
            && len + RANGE_BYTES < payload.len()
            && (len == 0 || len < target_bytes)
        {
            // The endpoint can change its table at any time, so the copy is validated.
            let mut range = PackedRange::default();
            buffer.read(self.range_index as usize * size_of::<PackedRange>(), range.as_mut_bytes());
            let remaining_bytes = range.len.saturating_sub(self.range_position.into());
            if !(1..=u64::from(total_bytes - self.requested_bytes)).contains(&remaining_bytes) {
                return Err(OperationStatus::OutOfRange);
            }
            let (header, data) = payload[len..].split_at_mut(RANGE_BYTES);
            let part_bytes =
                (remaining_bytes as usize).min(if is_write { data.len() } else { u16::MAX.into() });
            let offset = range.offset.saturating_add(self.range_position.into());
            header.copy_from_slice(WireRange { offset, len: part_bytes as u16 }.as_bytes());
            len += RANGE_BYTES;
            if is_write {
                let source = self.transfer.get_data_offset() + self.requested_bytes as usize;
                buffer.read(source, &mut data[..part_bytes]);
                len += part_bytes;
            }
            self.requested_bytes += part_bytes as u32;
            self.range_position += part_bytes as u32;
            if part_bytes as u64 == remaining_bytes {
                (self.range_index, self.range_position) = (self.range_index + 1, 0);
            }
        }
        let is_last = self.range_index == range_count;
        if is_last && self.requested_bytes < total_bytes {
            return Err(OperationStatus::OutOfRange);
        }
        frame.add_record_with_payload(&build_record(len as u16), len);
        let data = (tables.ports[port].job(), (self.requested_bytes - position) as usize);
        Ok(Some(PackedRecord { data: is_write.then_some(data), is_last }))
    }

    /// Counts `len` bytes as transferred. Returns whether all are.
    pub fn complete_bytes(&mut self, len: u64) -> bool {
        self.completed_bytes = self.completed_bytes.saturating_add(len as u32);
        self.completed_bytes >= self.transfer.len
    }

    /// Stores the payload of a `GatherData`. Returns whether the transfer is complete.
    pub fn store_data(
        &mut self,
        port: PortKey,
        position: u32,
        data: &[u8],
        tables: &mut MemoryTables<'_>,
    ) -> Result<bool, OperationStatus> {
        let buffer = self.map_buffer(port, tables)?;
        let target = buffer.get(self.transfer.get_data_offset() + position as usize, data.len());
        target.ok_or(OperationStatus::OutOfRange)?.write(0, data);
        Ok(self.complete_bytes(data.len() as u64))
    }
}

fn get_live_port(ports: &PortTable, key: PortKey) -> Result<&Port, OperationStatus> {
    ports.get(key).filter(|port| !port.has_ended()).ok_or(OperationStatus::PeerUnavailable)
}

fn report_error(
    port: &Port,
    error: &std::io::Error,
    jobs: &mut JobTable,
    context: &mut Context,
) -> OperationStatus {
    jobs[port.job()].report_memory_error(error.to_string(), context)
}

/// Copies to or from one window, for the length of one record.
struct WindowAccess<'a, 'b> {
    port: &'a Port,
    window: WindowKey,
    is_write: bool,
    tables: &'a mut MemoryTables<'b>,
    /// The offsets from the first to the last byte of all ranges, if they are dense.
    hull: Option<Range<u64>>,
    /// The mappings of the hull so far, each with its offset in the window.
    mappings: SmallVec<[(u64, Shared<Bytes>); 2]>,
}

impl<'a, 'b> WindowAccess<'a, 'b> {
    fn new(
        (port, window): (PortKey, WindowKey),
        is_write: bool,
        ranges: impl Iterator<Item = (u64, usize)>,
        tables: &'a mut MemoryTables<'b>,
    ) -> Result<Self, OperationStatus> {
        // Only a bulk transfer checks that its reader may still access the area.
        if window == RemoteTarget::AREA {
            return Err(OperationStatus::NoWindow);
        }
        let (mut start, mut end, mut max_len) = (u64::MAX, 0, 0);
        for (offset, len) in ranges {
            (start, end) = (start.min(offset), end.max(offset.saturating_add(len as u64)));
            max_len += MAX_DENSE_STRIDE;
        }
        let hull = (end.saturating_sub(start) <= max_len.min(MAX_HULL_BYTES)).then_some(start..end);
        let port = get_live_port(tables.ports, port)?;
        Ok(Self { port, window, is_write, tables, hull, mappings: SmallVec::new() })
    }

    /// Maps the start of `range`, which is not empty.
    fn map_range(&mut self, range: Range<u64>) -> Result<Shared<Bytes>, OperationStatus> {
        let MemoryTables { jobs, context, .. } = self.tables;
        let (target, len) =
            (RemoteTarget { window: self.window, offset: range.start }, range.end - range.start);
        let offset = self.port.resolve_target(target, len, self.is_write)?;
        let len = len.min(SPAN_BYTES - offset % SPAN_BYTES);
        let bytes = self.port.map_range(offset, len, jobs, context.settings());
        bytes.map_err(|error| report_error(self.port, &error, jobs, context))
    }

    /// Calls `copy` with the bytes copied so far and each mapped part of the range.
    fn copy_range(
        &mut self,
        start: u64,
        len: usize,
        mut copy: impl FnMut(usize, &Bytes),
    ) -> Result<(), OperationStatus> {
        let end = start.checked_add(len as u64).ok_or(OperationStatus::OutOfRange)?;
        let mut offset = start;
        while offset < end {
            let Some((mapped_offset, bytes)) =
                self.mappings.iter().find(|(mapped_offset, bytes)| {
                    offset.wrapping_sub(*mapped_offset) < bytes.len() as u64
                })
            else {
                let range = match &self.hull {
                    Some(hull) => hull.clone(),
                    None => {
                        self.mappings.clear();
                        offset..end
                    }
                };
                let bytes = self.map_range(range.clone())?;
                if let Some(hull) = &mut self.hull {
                    hull.start += bytes.len() as u64;
                }
                self.mappings.push((range.start, bytes));
                continue;
            };
            let skipped_bytes = (offset - mapped_offset) as usize;
            let part_bytes = ((end - offset) as usize).min(bytes.len() - skipped_bytes);
            copy((offset - start) as usize, bytes.slice(skipped_bytes, part_bytes));
            offset += part_bytes as u64;
        }
        Ok(())
    }

    /// An endpoint that has lost its service revokes its windows without waiting for this engine.
    fn confirm_window(&self) -> Result<(), OperationStatus> {
        fence(Acquire);
        self.port
            .resolve_target(RemoteTarget { window: self.window, offset: 0 }, 0, false)
            .map(drop)
    }
}

/// A peer's `Gather` whose reply is incomplete.
struct QueuedGather {
    trunk: TrunkKey,
    port: PortKey,
    window: WindowKey,
    operation: Token,
    position: u32,
    ranges: VecDeque<(u64, usize)>,
}

/// The target's side of packed transfers.
#[derive(Default)]
pub(crate) struct PackedTarget {
    gathers: SlotMap<GatherKey, QueuedGather>,
    /// The capacity of all `QueuedGather::ranges`.
    queued_range_count: usize,
    /// The ranges of the current `Scatter`, kept for its allocation.
    scatter_ranges: Vec<(u64, usize)>,
}

impl PackedTarget {
    pub fn memory_bytes(&self) -> usize {
        self.gathers.capacity() * size_of::<QueuedGather>()
            + self.queued_range_count * size_of::<(u64, usize)>()
    }

    /// Writes the `payload` of a `Scatter` to a window. Returns the length of its data.
    pub fn apply_scatter(
        &mut self,
        target: (PortKey, WindowKey),
        payload: &[u8],
        tables: &mut MemoryTables<'_>,
    ) -> Result<Result<usize, OperationStatus>, Malformed> {
        self.scatter_ranges.clear();
        let mut remainder = payload;
        while !remainder.is_empty() {
            let (offset, len) = read_range(&mut remainder)?;
            let data = remainder.split_off(..len);
            data.ok_or(Malformed::new("the length of a range that exceeds its record", len))?;
            self.scatter_ranges.push((offset, len));
        }
        Ok(write_ranges(target, &self.scatter_ranges, payload, tables))
    }

    /// Queues the reply to a `Gather` with `payload`. Returns `None` if too many are queued.
    pub fn queue_gather(
        &mut self,
        trunk: TrunkKey,
        (port, window): (PortKey, WindowKey),
        (operation, position): (Token, u32),
        mut payload: &[u8],
    ) -> Result<Option<GatherKey>, Malformed> {
        if self.queued_range_count >= MAX_QUEUED_RANGES {
            return Ok(None);
        }
        let mut ranges = VecDeque::with_capacity(payload.len() / RANGE_BYTES);
        while ranges.is_empty() || !payload.is_empty() {
            ranges.push_back(read_range(&mut payload)?);
        }
        self.queued_range_count += ranges.capacity();
        let gather = QueuedGather { trunk, port, window, operation, position, ranges };
        Ok(Some(self.gathers.insert(gather)))
    }

    /// Packs about `target_bytes` of a gather's reply. Returns `None` if `frame` is full.
    pub fn pack_reply(
        &mut self,
        key: GatherKey,
        frame: &mut FrameBuilder<'_>,
        target_bytes: usize,
        tables: &mut MemoryTables<'_>,
    ) -> Option<PackedRecord> {
        let Some(gather) = self.gathers.get_mut(key) else { return Some(PackedRecord::NONE) };
        let QueuedGather { operation, position, .. } = *gather;
        let build_failure = |outcome| Record::Completion { operation, outcome, value: 0 };
        // A `Completion` is longer than a `GatherData` with one byte.
        if frame.free_bytes() < build_failure(OperationStatus::NoWindow).encoded_len() {
            return None;
        }
        let build_record = |len| Record::GatherData { operation, position, len };
        let payload = frame.get_payload_space(&build_record(0), MAX_RECORD_BYTES);
        let packed = match read_ranges(gather, payload, target_bytes, tables) {
            Ok(len) => {
                frame.add_record_with_payload(&build_record(len as u16), len);
                gather.position = position.wrapping_add(len as u32);
                PackedRecord {
                    data: Some((tables.ports[gather.port].job(), len)),
                    is_last: gather.ranges.is_empty(),
                }
            }
            Err(status) => {
                frame.add_record(&build_failure(status));
                PackedRecord::NONE
            }
        };
        if packed.is_last {
            self.queued_range_count -= gather.ranges.capacity();
            self.gathers.remove(key);
        }
        Some(packed)
    }

    /// Drops the gathers of a dropped connection. Their initiators repeat them on the next.
    pub fn remove_gathers(&mut self, trunk: TrunkKey) {
        self.gathers.retain(|_, gather| {
            if gather.trunk == trunk {
                self.queued_range_count -= gather.ranges.capacity();
            }
            gather.trunk != trunk
        });
    }
}

/// Writes `ranges`, which have been decoded from the `payload` of a `Scatter`.
fn write_ranges(
    target: (PortKey, WindowKey),
    ranges: &[(u64, usize)],
    mut payload: &[u8],
    tables: &mut MemoryTables<'_>,
) -> Result<usize, OperationStatus> {
    let mut access = WindowAccess::new(target, true, ranges.iter().copied(), tables)?;
    let mut copied_bytes = 0;
    for &(offset, len) in ranges {
        let data;
        (data, payload) = payload[RANGE_BYTES..].split_at(len);
        access.copy_range(offset, len, |start, bytes| {
            bytes.write(0, &data[start..][..bytes.len()])
        })?;
        copied_bytes += len;
    }
    access.confirm_window().map(|()| copied_bytes)
}

/// Copies the next ranges of `gather` to `payload`, up to about `target_bytes`.
fn read_ranges(
    gather: &mut QueuedGather,
    payload: &mut [u8],
    target_bytes: usize,
    tables: &mut MemoryTables<'_>,
) -> Result<usize, OperationStatus> {
    let (max_bytes, mut total_bytes) = (payload.len().min(target_bytes.max(1)), 0);
    let ranges = gather.ranges.iter().copied().take_while(|(_, len)| {
        total_bytes += len;
        total_bytes - len < max_bytes
    });
    let mut access = WindowAccess::new((gather.port, gather.window), false, ranges, tables)?;
    let mut copied_bytes = 0;
    while let Some((offset, len)) = gather.ranges.front_mut()
        && copied_bytes < max_bytes
    {
        let target = &mut payload[copied_bytes..];
        let part_bytes = target.len().min(*len);
        access.copy_range(*offset, part_bytes, |start, bytes| {
            bytes.read(0, &mut target[start..][..bytes.len()]);
        })?;
        (*offset, *len) = (*offset + part_bytes as u64, *len - part_bytes);
        copied_bytes += part_bytes;
        if *len == 0 {
            gather.ranges.pop_front();
        }
    }
    access.confirm_window().map(|()| copied_bytes)
}
