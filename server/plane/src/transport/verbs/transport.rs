//! One engine's verbs transport. It owns the components, and dispatches the core's calls to them.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use trunkline_proto::ids::{AreaId, JobInstance};

use super::adapters::EngineResources;
use super::bulk::BulkTransfers;
use super::closing::{ClosingLanes, DRAIN_TIMEOUT};
use super::command_handler::CommandHandler;
use super::command_queue::VerbsCommand;
use super::completion_handler::CompletionHandler;
use super::connection::RdmaState;
use super::connection_table::ConnectionTable;
use super::counters::VerbsCounters;
use super::frame_sender::FrameSender;
use super::messages::SendKind;
use super::pools::PoolTable;
use super::ring_table::RingTable;
use super::sys::CompletionBatch;
use super::worker::Worker;
use super::{Lanes, Settings, Sizing};
use crate::transport::{
    Chunk, ChunkId, ConnectionId, EventSink, Grant, Lane, PinError, ReceiveBuffers, Route,
    Transport, TransportKind,
};

/// The reason of a failure that an administrator has asked for.
pub const INJECTED_FAILURE: &str = "a queue pair was stopped on request";

/// How often the lanes of connections that have several are checked for stalled writes.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// The verbs transport of one engine. Its connections are added as [`Lanes`]. Of its calls, only
/// dropping it makes control verbs.
pub struct Verbs {
    /// Declared before the pools and the cache, so that queue pairs are dropped before their
    /// memory.
    connections: ConnectionTable,
    pools: PoolTable,
    sender: FrameSender,
    rings: RingTable,
    bulk: BulkTransfers,
    counters: Arc<VerbsCounters>,
    /// `None` before the first poll, and while a poll uses it.
    completion_batch: Option<Box<CompletionBatch>>,
    commands: CommandHandler,
    /// Set while a connection with several bulk lanes may have writes outstanding.
    next_stall_check: Option<Instant>,
    /// Whether any event has occurred since the start of the last poll.
    is_busy: bool,
}

impl Verbs {
    pub(super) fn new(
        resources: &EngineResources,
        commands: mpsc::Receiver<VerbsCommand>,
        settings: &Settings,
        sizing: &Sizing,
    ) -> io::Result<Self> {
        let counters = &resources.counters;
        let registrar = Worker::spawn("rdma-registrar", resources)?;
        let closing = ClosingLanes::new(Worker::spawn("rdma-closer", resources)?);
        Ok(Self {
            connections: ConnectionTable::new(closing),
            pools: PoolTable::new(registrar.clone(), counters.clone()),
            sender: FrameSender::new(counters.clone()),
            rings: RingTable::new(sizing, settings.eager_rdma_slots, counters.clone()),
            bulk: BulkTransfers::new(settings, sizing, registrar, counters.clone()),
            counters: counters.clone(),
            completion_batch: None,
            commands: CommandHandler::new(resources, commands, settings, sizing)?,
            next_stall_check: None,
            is_busy: false,
        })
    }

    #[inline]
    fn process_commands(&mut self) {
        let Self { connections, pools, bulk, commands, .. } = self;
        self.is_busy |= commands.process_commands(connections, pools, bulk);
    }

    #[inline]
    fn create_completion_handler(&mut self) -> CompletionHandler<'_> {
        let Self { connections, pools, rings, bulk, commands, counters, .. } = self;
        CompletionHandler { connections, pools, rings, bulk, commands, counters }
    }
}

impl Transport for Verbs {
    fn kind(&self) -> TransportKind {
        TransportKind::Rdma
    }

    fn add_connection(
        &mut self,
        id: ConnectionId,
        lanes: Box<dyn Any + Send>,
    ) -> Result<(), String> {
        let mut lanes = lanes.downcast::<Lanes>().map_err(|_| "the lanes are not RDMA lanes")?;
        self.process_commands();
        self.connections.assign_id(lanes.rails.serial, id, lanes.peer_accepts_ring)?;
        // Dropping `lanes` must no longer cancel the connection.
        lanes.command_sender = None;
        Ok(())
    }

    fn close(&mut self, id: ConnectionId) {
        let key = self.connections.get_key(id);
        if let RdmaState::Added(..) | RdmaState::Open(_) | RdmaState::Failed =
            self.connections[key].state
        {
            self.connections.close_connection(key, Some(id), &mut self.pools);
        }
    }

    fn inject_failure(&mut self, id: ConnectionId) {
        let key = self.connections.get_key(id);
        self.connections.fail_connection(key, INJECTED_FAILURE.into());
    }

    fn poll(&mut self, now: Instant, sink: &mut dyn EventSink) -> bool {
        self.is_busy = false;
        self.bulk.start_round(now);
        self.process_commands();
        if self.connections.closing.has_work() {
            self.connections.closing.advance_drains(now, &mut self.pools);
            while let Some(group) = self.connections.closing.pop_destroyed_group() {
                self.create_completion_handler().finish_group(group, sink);
                self.is_busy = true;
            }
        }
        if self.commands.have_devices_changed() {
            self.commands.update_devices(&mut self.connections, &mut self.pools, &mut self.bulk);
        }
        if self.connections.has_reports() {
            self.connections.report_events(sink);
            self.is_busy = true;
        }
        self.is_busy |= self.rings.poll_rings(&mut self.connections, sink);
        let mut batch = self.completion_batch.take().unwrap_or_default();
        for index in 0..self.pools.ids().len() {
            let device = self.pools.ids()[index];
            if self.pools[device].is_in_use() {
                self.is_busy |=
                    self.create_completion_handler().poll_device(device, &mut batch, now, sink);
            }
        }
        self.completion_batch = Some(batch);
        // With no completion left unread, so that a pause of this thread is not taken for a stall.
        if self.next_stall_check.is_some_and(|time| now >= time)
            && self.pools.iter().all(|pools| !pools.has_backlog)
        {
            let has_writes = self.connections.fail_stalled_lanes(now, &mut self.pools);
            self.next_stall_check = has_writes.then(|| now + STALL_CHECK_INTERVAL);
        }
        self.sender.flush_control(&mut self.connections, &mut self.pools);
        self.is_busy
    }

    fn get_receive_buffers(&self, id: ConnectionId, lane: Lane) -> ReceiveBuffers {
        let lane = &self.connections[self.connections.get_key(id)].frame_lanes[lane.0];
        match (&lane.private_queue, lane.class) {
            (None, Some(class)) => {
                ReceiveBuffers::Shared(self.pools[lane.device].receive[class].buffers.count())
            }
            (queue, _) => {
                ReceiveBuffers::Own(queue.as_ref().map_or(0, |queue| queue.buffers.count()))
            }
        }
    }

    fn reserve(&mut self, id: ConnectionId, len: usize) -> Option<&mut [u8]> {
        let connection = &self.connections[self.connections.get_key(id)];
        self.sender.reserve_buffer(connection, &mut self.pools, len)
    }

    fn send(&mut self, id: ConnectionId, lane: Lane, len: usize) -> Route {
        let (key, kind) = (self.connections.get_key(id), SendKind::Frame);
        self.sender.post_reserved_buffer(
            &mut self.connections,
            key,
            &mut self.pools,
            lane.0,
            kind,
            len,
        )
    }

    fn grant(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        target: &Chunk,
    ) -> Result<Grant, PinError> {
        let key = self.connections.get_healthy_key(id).ok_or(PinError::Retry)?;
        self.bulk.grant_chunk(&mut self.connections[key], &self.pools, chunk_id, target)
    }

    fn revoke_grant(&mut self, id: ConnectionId, chunk_id: ChunkId) {
        if let Some(key) = self.connections.get_healthy_key(id) {
            self.bulk.end_grant(&mut self.connections[key], chunk_id);
        }
    }

    fn write(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        grant: Grant,
        source: &[Chunk],
    ) -> Result<(), PinError> {
        let key = self.connections.get_healthy_key(id).ok_or(PinError::Retry)?;
        if self.next_stall_check.is_none() && self.connections[key].bulk_lanes.len() > 1 {
            self.next_stall_check = Some(Instant::now() + STALL_CHECK_INTERVAL);
        }
        self.bulk.write_chunk(&mut self.connections, key, &mut self.pools, chunk_id, grant, source)
    }

    fn prepare(&mut self, id: ConnectionId, chunk: &Chunk, grant: Option<Grant>) {
        if let Some(key) = self.connections.get_healthy_key(id) {
            self.bulk.prepare_chunk(&mut self.connections[key], &self.pools, chunk, grant);
        }
    }

    fn deregister(&mut self, job: JobInstance, area: AreaId, range: Range<u64>) -> bool {
        self.bulk.deregister_range(job, area, range)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.commands.descriptor())
    }

    fn prepare_sleep(&mut self) -> bool {
        self.rings.revoke_all(&mut self.connections);
        self.sender.flush_control(&mut self.connections, &mut self.pools);
        // A completion that arrived before its queue was armed raises no event, so poll once more.
        for index in 0..self.pools.ids().len() {
            let device = self.pools.ids()[index];
            let pools = &mut self.pools[device];
            if pools.is_in_use() && !pools.is_armed {
                pools.is_armed = pools.queues.completions.arm().is_ok();
                self.is_busy |= pools.is_armed;
            }
        }
        let closing = &self.connections.closing;
        let timeout = match closing.has_work() {
            true => Some(DRAIN_TIMEOUT),
            false => self.next_stall_check.map(|_| STALL_CHECK_INTERVAL),
        };
        let has_work = self.is_busy
            || self.commands.have_devices_changed()
            || self.connections.has_reports()
            || self.bulk.needs_next_round();
        !has_work
            && closing.can_sleep()
            && timeout.is_none_or(|timeout| self.commands.start_timer(timeout))
    }

    fn finish_sleep(&mut self) {
        self.is_busy = true;
        self.commands.consume_events(&mut self.pools);
    }
}
