//! The state of one port, and the operations that involve no other port.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use trunkline_proto::Malformed;
use trunkline_proto::address::{ADDRESS_BYTES, Address};
use trunkline_proto::ids::{AreaId, EndpointId, EndpointNumber, FlowId, SequenceNumber, Slot};
use trunkline_proto::limits::MAX_OPERATIONS;
use trunkline_proto::message::Header;
use trunkline_proto::shm::{
    self, Area, BatchCheck, Bytes, Command, Ending, Event, OperationStatus, QueueReader,
    QueueWriter, RING_CELLS, RemoteTarget, ReplayLog, RingWriter, Shared, prefetch,
};
use zerocopy::IntoBytes;

use super::fence::FenceTracker;
use super::rejected::RejectedPeers;
use super::submitted::{MessageList, SubmittedMessages};
use crate::core::common::command::NewPort;
use crate::core::common::context::Context;
use crate::core::common::keys::{FlowKey, JobKey, PortKey};
use crate::core::common::settings::Settings;
use crate::core::common::timers::Timer;
use crate::core::job::JobTable;
use crate::transport::{Chunk, Route};

/// A batch that its endpoint does not write is sent after one or two of these. Each check takes
/// some microseconds from an endpoint on the same CPU.
const BATCH_CHECK_INTERVAL: Duration = Duration::from_micros(400);

/// A port's membership in the poll set.
pub(super) struct PollState {
    pub is_in_poll_set: bool,
    /// Whether the shared poll flag is set, so that the endpoint does not mark the ready bitmap.
    pub is_flag_set: bool,
    pub has_recheck_timer: bool,
    /// The time of the last activity, or of clearing the poll flag.
    pub updated_at: Instant,
}

/// A port's membership in the drain check queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CheckState {
    NotQueued,
    Ready,
    /// A transport has not finished a deregistration. It is retried after each poll.
    Blocked,
}

/// The `pub(super)` fields are maintained by `PortTable` together with its lists.
pub(crate) struct Port {
    job: JobKey,
    address: Address,
    slot: Slot,
    area: AreaId,
    memory: Shared<Area>,
    /// This engine's part of `memory`.
    shared: Shared<shm::Port>,
    commands: QueueReader,
    events: QueueWriter,
    /// Events that did not fit the event queue. No command is read meanwhile, which bounds them.
    event_backlog: VecDeque<Event>,
    inbox: RingWriter,
    submitted: SubmittedMessages,
    flows: FxHashMap<FlowId, FlowKey>,
    /// Caches the last lookup in `flows`.
    last_flow: Option<(FlowId, FlowKey)>,
    ending: Option<Ending>,
    /// While a `Timer::CheckBatches` is set: the change count of the batch watch at the last check.
    batch_change_count: Option<u32>,
    pub(super) rejected_peers: RejectedPeers,
    pub(super) fences: FenceTracker,
    /// The operations that have no completion event yet, including fences.
    pub(super) operation_count: usize,
    /// Whether the control plane has sent `EndPort`, and so waits for `PortDrained`.
    pub(super) is_released: bool,
    /// Whether `AccessesEnded` has been reported.
    pub(super) have_accesses_ended: bool,
    pub(super) is_wake_pending: bool,
    pub(super) poll_state: PollState,
    pub(super) check_state: CheckState,
}

impl Port {
    pub(super) fn new(
        new_port: NewPort,
        job: JobKey,
        engine_start: Instant,
        context: &Context,
    ) -> Self {
        let NewPort { job: instance, number, slot, area, memory, lost_peers } = new_port;
        let shared = memory.project(|area| &area.ports[context.engine_index()]);
        // An earlier service may have left the flag set.
        shared.poll_flag.set(false);
        let id = EndpointId { node: context.settings().node, job: instance, number };
        Self {
            job,
            address: Address::new(id, context.settings().contact),
            slot,
            area,
            memory,
            inbox: RingWriter::new(&shared.inbox, RING_CELLS),
            shared,
            commands: QueueReader::default(),
            events: QueueWriter::default(),
            event_backlog: VecDeque::new(),
            submitted: SubmittedMessages::new(),
            flows: FxHashMap::default(),
            last_flow: None,
            ending: None,
            batch_change_count: None,
            rejected_peers: RejectedPeers::new(lost_peers),
            fences: FenceTracker::new(engine_start),
            operation_count: 0,
            is_released: false,
            have_accesses_ended: false,
            is_wake_pending: false,
            poll_state: PollState {
                is_in_poll_set: false,
                is_flag_set: false,
                has_recheck_timer: false,
                updated_at: context.now(),
            },
            check_state: CheckState::NotQueued,
        }
    }

    #[inline]
    pub fn job(&self) -> JobKey {
        self.job
    }

    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }

    #[inline]
    pub(super) fn slot(&self) -> Slot {
        self.slot
    }

    pub(super) fn area(&self) -> AreaId {
        self.area
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    #[inline]
    pub fn rejected_peers(&self) -> &RejectedPeers {
        &self.rejected_peers
    }

    pub fn operation_count(&self) -> usize {
        self.operation_count
    }

    #[inline]
    pub fn submitted(&self) -> &SubmittedMessages {
        &self.submitted
    }

    #[inline]
    pub fn submitted_mut(&mut self) -> &mut SubmittedMessages {
        &mut self.submitted
    }

    #[inline]
    pub fn send_pool(&self) -> &Bytes {
        &self.memory.send_pool
    }

    /// Stops polling commands and writing events. The first ending is kept.
    pub fn mark_ended(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.event_backlog = VecDeque::new();
    }

    pub(super) fn set_poll_flag(&mut self, is_set: bool) {
        self.poll_state.is_flag_set = is_set;
        self.shared.poll_flag.set(is_set);
    }

    /// Whether a command is queued that the engine may read now.
    #[inline]
    pub(super) fn has_commands(&mut self) -> bool {
        self.ending.is_none()
            && self.event_backlog.is_empty()
            && self.commands.is_ready(&self.shared.commands)
    }

    #[inline]
    pub fn pop_command(&mut self) -> Result<Option<Command>, Malformed> {
        self.commands.pop(&self.shared.commands)
    }

    /// Publishes the space of the commands read. Returns whether the endpoint waits for it.
    #[inline]
    pub(super) fn release_command_space(&mut self) -> bool {
        self.commands.release_space(&self.shared.commands)
    }

    /// Counts an operation until its completion event.
    pub fn begin_operation(&mut self) -> Result<(), Malformed> {
        if self.operation_count == MAX_OPERATIONS {
            return Err(Malformed::new("the number of operations in progress", MAX_OPERATIONS + 1));
        }
        self.operation_count += 1;
        Ok(())
    }

    /// Writes `event` to the event queue and returns true, or else appends it to the backlog.
    #[inline]
    pub(super) fn push_event(&mut self, event: Event) -> bool {
        if self.event_backlog.is_empty() && self.events.push(&self.shared.events, &event) {
            return true;
        }
        self.event_backlog.push_back(event);
        false
    }

    /// Moves backlog events to the event queue, and requests space if some remain. Returns whether
    /// it moved any.
    pub(super) fn flush_event_backlog(&mut self) -> bool {
        let (initial_len, mut has_requested_space) = (self.event_backlog.len(), false);
        while let Some(event) = self.event_backlog.front() {
            if self.events.push(&self.shared.events, event) {
                self.event_backlog.pop_front();
                has_requested_space = false;
            } else if has_requested_space {
                break;
            } else {
                self.shared.events.request_space();
                has_requested_space = true;
            }
        }
        self.event_backlog.len() < initial_len
    }

    #[inline]
    pub fn find_flow(&mut self, id: FlowId) -> Option<FlowKey> {
        match self.last_flow {
            Some((last_id, key)) if last_id == id => Some(key),
            _ => {
                let key = *self.flows.get(&id)?;
                self.last_flow = Some((id, key));
                Some(key)
            }
        }
    }

    pub(super) fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    pub fn list_flows(&self) -> Vec<FlowKey> {
        self.flows.values().copied().collect()
    }

    pub fn add_flow(&mut self, id: FlowId, key: FlowKey) {
        self.flows.insert(id, key);
    }

    /// Removes flow `id`, and frees its unacknowledged `messages`.
    pub fn remove_flow(&mut self, id: FlowId, messages: MessageList) {
        self.submitted.free_list(messages);
        self.flows.remove(&id);
        self.last_flow = None;
    }

    /// Appends the `len` bytes at `offset` in the send pool to `messages`.
    #[inline]
    pub fn submit_message(
        &mut self,
        messages: &mut MessageList,
        offset: u32,
        len: u16,
    ) -> Result<(), Malformed> {
        prefetch::for_reading(self.memory.send_pool.slice(offset as usize, 0).as_ptr());
        self.submitted.push(messages, offset, len)
    }

    /// Updates the counters that the endpoint reads for its own report.
    #[inline]
    pub fn count_sent_messages(&self, route: Route, message_count: u32, bytes: usize) {
        let counter = match route {
            Route::Loopback => return,
            Route::Tcp => &self.shared.by_tcp,
            Route::ReceiveQueue => &self.shared.by_receive_queue,
            Route::EagerRdma => &self.shared.by_eager_rdma,
        };
        counter.add(message_count.into(), bytes as u64);
    }

    /// Copies a batch of `messages` from `sender` to the inbox. Returns whether it was accepted.
    /// The inbox grows to the sender's `window_scale`, as a longer window arrives in longer bursts.
    #[inline]
    pub fn push_batch(
        &mut self,
        sender: &Address,
        header: Header,
        messages: &[u8],
        window_scale: u8,
    ) -> bool {
        self.inbox.raise_scale(&self.shared.inbox, window_scale);
        let len = ADDRESS_BYTES + messages.len();
        self.ending.is_none()
            && self.rejected_peers.is_complete()
            && self.inbox.push_with(&self.shared.inbox, EndpointNumber(0), header, len, |buffer| {
                buffer.write(0, sender.as_bytes());
                buffer.write(ADDRESS_BYTES, messages);
            })
    }

    /// Asks the endpoint to report when it frees inbox space. Returns the free records and bytes.
    pub fn request_inbox_space(&mut self) -> (u32, usize) {
        self.shared.inbox.request_space();
        self.inbox.get_free_space(&self.shared.inbox)
    }

    /// Executes `Command::WatchBatches` for this port, whose key is `key`.
    pub fn watch_batches(&mut self, key: PortKey, context: &mut Context) {
        if self.batch_change_count.is_none() {
            self.batch_change_count = Some(self.shared.batch_watch.read_change_count());
            context.set_timer(context.now() + BATCH_CHECK_INTERVAL, Timer::CheckBatches(key));
        }
    }

    /// Handles `Timer::CheckBatches`. Returns whether the port's logs must be adopted.
    pub fn check_batches(&mut self, key: PortKey, context: &mut Context) -> bool {
        let change_count = self.batch_change_count.take().filter(|_| !self.has_ended());
        let Some(mut change_count) = change_count else { return false };
        let check = self.shared.batch_watch.check_batches(&mut change_count);
        if check == BatchCheck::Repeat {
            self.batch_change_count = Some(change_count);
            context.set_timer(context.now() + BATCH_CHECK_INTERVAL, Timer::CheckBatches(key));
        }
        check == BatchCheck::AdoptLogs
    }

    pub fn get_replay_log(&self, index: usize) -> ReplayLog<'_> {
        self.shared.get_replay_log(index)
    }

    /// The first message of `sender` that the endpoint has not received, if they have had a direct
    /// connection.
    #[inline]
    pub fn find_delivery_mark(&self, sender: EndpointId) -> Option<SequenceNumber> {
        self.shared.delivery_marks.find_mark(sender)
    }

    /// This engine's table of applied atomics.
    pub fn get_atomic_table(&self) -> &[AtomicU64] {
        &self.shared.atomics
    }

    /// The tables of applied atomics of all engines.
    pub fn iter_atomic_tables(&self) -> impl Iterator<Item = &[AtomicU64]> {
        self.memory.ports.iter().map(|port| &port.atomics[..])
    }

    /// Checks an access of `len` bytes at `target` against its window. Returns the area offset.
    pub fn resolve_target(
        &self,
        target: RemoteTarget,
        len: u64,
        is_write: bool,
    ) -> Result<u64, OperationStatus> {
        self.memory.tables.windows.locate(target, len, is_write)
    }

    /// Whether the memory that the endpoint has offered to `reader` is still unchanged.
    pub fn is_readable_by(&self, reader: EndpointId, jobs: &JobTable) -> bool {
        // An endpoint records its failure in shared memory before this engine gets `EndPort`.
        self.ending.is_none()
            && !jobs[self.job].segment().member(self.slot).has_failed(self.address.id().number)
            && !self.rejected_peers.contains(reader)
    }

    /// Maps the `len` bytes at `offset` in the endpoint's area, which lie within one chunk.
    pub fn map_range(
        &self,
        offset: u64,
        len: u64,
        jobs: &mut JobTable,
        settings: &Settings,
    ) -> io::Result<Shared<Bytes>> {
        jobs.map_range(self.job, (self.area, offset, len), settings)
    }

    /// Like `map_range`, with what a transport needs to register the bytes.
    pub fn map_chunk(
        &self,
        offset: u64,
        len: u64,
        jobs: &mut JobTable,
        settings: &Settings,
    ) -> io::Result<Chunk> {
        let bytes = self.map_range(offset, len, jobs, settings)?;
        let job = &jobs[self.job];
        let segment = job.segment().clone();
        Ok(Chunk { job: job.instance(), uid: job.uid(), area: self.area, offset, bytes, segment })
    }
}
