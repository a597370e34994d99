//! The logic of the data plane. The caller supplies the time and the transports, and every system
//! call on a job's memory goes through [`JobMemory`].
//!
//! [`Core`] composes components with private state. Each directory imports only those above it in
//! this list, and reports to the others by return values and `CoreEvent`s:
//!
//! | Directory | Owns |
//! |---|---|
//! | `common` | The time, settings, timers and event queues |
//! | `job` | `JobTable`: limits, rate caps, mappings, ready bitmaps; the scheduler |
//! | `port` | `PortTable`: each endpoint's queues, memory accesses and fences |
//! | `bulk` | `BulkSource` and `BulkTarget` |
//! | `connection` | `ConnectionTable`: send window, ACK state, credits, reordering |
//! | `trunk` | `TrunkTable`: connecting, keepalive, timeouts |
//! | `protocol` | Outbound and inbound flows, operations, atomics; packing and dispatch of frames |
//!
//! A message passes through `dispatch`, `protocol/outbound` and `protocol/transmitter`, and on the
//! receiving node through `protocol/receiver` and `protocol/inbound`. A bulk transfer passes
//! through `protocol/operation` and `bulk/target`, and on the source node through `bulk/source`.
//!
//! A caller repeats [`Core::poll`], [`Core::handle_command`] for each queued command, and
//! [`Core::run_round`], in that order. It may sleep when [`Core::prepare_sleep`] returns true.

mod bulk;
mod common;
mod connection;
mod dispatch;
mod job;
mod port;
mod protocol;
mod snapshot;
#[cfg(test)]
pub(crate) mod tests;
mod trunk;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use trunkline_proto::ids::JobInstance;
use trunkline_proto::shm::SharedCpu;

pub use self::common::command::{EngineCommand, NewConnection, NewJob, NewPort, Share};
use self::common::context::Context;
pub use self::common::event::EngineEvent;
pub use self::common::rate_cap::RateCap;
pub use self::common::report::{
    BlockedCounts, ConnectionReport, Histogram, JobCounts, JobReport, LinkReport, Memory,
    ResourceCounts, Snapshot, Traffic, TrunkCounts, TrunkReport, TrunkSender,
};
pub use self::common::settings::Settings;
use self::connection::ConnectionTable;
pub use self::connection::compute_credit_grant;
use self::job::JobTable;
pub use self::job::{JobMemory, JobMemoryFactory, SegmentMemory};
use self::port::PortTable;
use self::protocol::{
    FrameReceiver, InboundFlowTable, OperationTable, OutboundFlowTable, Tables, Transmitter,
};
use self::trunk::TrunkTable;
use crate::transport::set::TransportSet;
use crate::transport::{Transport, TransportKind};

/// The state of one engine.
pub struct Core {
    transports: TransportSet,
    tables: Tables,
    outbound: OutboundFlowTable,
    inbound: InboundFlowTable,
    operations: OperationTable,
    transmitter: Transmitter,
}

impl Core {
    /// The core of engine number `index`, with at most one of each kind of `transports`.
    pub fn new(
        index: usize,
        settings: Settings,
        transports: impl IntoIterator<Item = Box<dyn Transport>>,
        now: Instant,
    ) -> Self {
        Self {
            transports: TransportSet::new(transports),
            tables: Tables {
                context: Context::new(index, settings, now),
                jobs: JobTable::new(),
                ports: PortTable::new(now),
                connections: ConnectionTable::new(now),
                trunks: TrunkTable::default(),
            },
            outbound: OutboundFlowTable::default(),
            inbound: InboundFlowTable::default(),
            operations: OperationTable::default(),
            transmitter: Transmitter::default(),
        }
    }

    /// Replaces [`SegmentMemory`] for the jobs that are added from now on.
    pub fn set_job_memory_factory(&mut self, factory: JobMemoryFactory) {
        self.tables.jobs.set_memory_factory(factory);
    }

    /// The settings that it was created with.
    pub fn settings(&self) -> &Settings {
        self.tables.context.settings()
    }

    /// The transport of `kind`, for a caller that has no descriptor to wait on.
    pub fn get_transport_mut(&mut self, kind: TransportKind) -> Option<&mut dyn Transport> {
        self.transports.get_mut(kind)
    }

    /// Polls every transport. Returns whether any had events.
    pub fn poll(&mut self, now: Instant) -> bool {
        let Self { transports, tables, outbound, inbound, operations, .. } = self;
        tables.context.set_time(now);
        let mut receiver = FrameReceiver::new(outbound, inbound, operations, tables);
        let mut has_events = false;
        for transport in transports.iter_mut() {
            has_events |= transport.poll(now, &mut receiver);
        }
        // A stream transport moves a chunk over many polls, and reports only its end.
        if has_events && self.has_bulk_in_flight() {
            self.tables.context.mark_progress();
        }
        self.broadcast_events();
        has_events
    }

    /// Handles a write to the doorbell of `job`.
    pub fn handle_doorbell(&mut self, job: JobInstance) {
        if let Some(key) = self.tables.jobs.find_job(job) {
            self.tables.jobs.start_polling(key, &self.tables.context);
        }
    }

    /// Reads the commands of endpoints without sending. Returns whether they included a message.
    pub fn collect_messages(&mut self) -> bool {
        // A pending wake-up must not be delayed by batching.
        !self.tables.ports.has_pending_wakeups() && self.poll_ports()
    }

    /// Runs expired timers, reads the commands of endpoints, and sends. Returns whether any work
    /// was done for a job since the last call. If [`has_bulk_in_flight`](Self::has_bulk_in_flight),
    /// `now` must have been read after the last poll returned.
    pub fn run_round(&mut self, now: Instant) -> bool {
        let Self { tables, outbound, inbound, operations, .. } = self;
        tables.context.set_time(now);
        tables.connections.acknowledge_chunks(&mut tables.ports, &mut tables.context);
        if tables.ports.take_lookup_retry() {
            FrameReceiver::new(outbound, inbound, operations, tables).retry_deferred_requests();
        }
        while let Some(timer) = self.tables.context.pop_expired_timer() {
            self.handle_timer(timer);
        }
        self.poll_ports();
        self.tables.ports.wake_endpoints(&self.tables.jobs);
        for _ in 0..self.tables.ports.drain_check_count() {
            self.check_next_drain();
        }
        if let Some(loopback) = self.tables.trunks.take_loopback_request(&self.tables.context) {
            self.add_connection(loopback);
        }
        let Self { transports, tables, outbound, operations, transmitter, .. } = self;
        transmitter.transmit_scheduled_frames(outbound, operations, tables, transports);
        tables.connections.close_dropped_connections(transports);
        self.broadcast_events();
        self.tables.ports.wake_endpoints(&self.tables.jobs);
        self.tables.context.take_progress()
    }

    /// Returns whether the caller may sleep. The sleep must end at
    /// [`get_next_deadline`](Self::get_next_deadline), on a command, on a job's doorbell, or when
    /// one of [`iter_descriptors`](Self::iter_descriptors) is readable.
    pub fn prepare_sleep(&mut self) -> bool {
        self.prepare_sleep_except(None)
    }

    /// Like [`prepare_sleep`](Self::prepare_sleep), but the ports of `polled_job` stay in the poll
    /// set, so their commands do not ring the doorbell. The caller must then bound the sleep.
    pub fn prepare_sleep_except(&mut self, polled_job: Option<JobInstance>) -> bool {
        let Tables { context, jobs, ports, connections, .. } = &mut self.tables;
        let polled_job = polled_job.and_then(|job| jobs.find_job(job));
        !ports.has_ready_work()
            && !connections.has_ready_work()
            && (ports.prepare_sleep(polled_job, context) & jobs.prepare_sleep(context))
            && self.transports.iter_mut().all(|transport| transport.prepare_sleep())
    }

    /// Tells the transports that the caller has slept, or has seen a descriptor readable.
    pub fn finish_sleep(&mut self) {
        self.transports.iter_mut().for_each(|transport| transport.finish_sleep());
    }

    /// The scheduling state that is shared with each job whose ready bitmap is polled.
    pub fn iter_shared_cpus(&self) -> impl Iterator<Item = (JobInstance, &SharedCpu)> {
        let index = self.tables.context.engine_index();
        let jobs = self.tables.jobs.iter_polled_jobs();
        jobs.map(move |job| (job.instance(), &job.segment().header().shared_cpus[index]))
    }

    /// The scheduling state that is shared with `job`, unless that has been removed.
    pub fn get_shared_cpu(&self, job: JobInstance) -> Option<&SharedCpu> {
        let Tables { context, jobs, .. } = &self.tables;
        Some(&jobs[jobs.find_job(job)?].segment().header().shared_cpus[context.engine_index()])
    }

    /// Returns whether an endpoint got an event or a message since the last call.
    pub fn take_notified_flag(&mut self) -> bool {
        self.tables.ports.take_notified_flag()
    }

    /// Whether a transport holds a chunk of a bulk transfer, which takes many rounds.
    pub fn has_bulk_in_flight(&self) -> bool {
        self.tables.ports.access_count() > 0
    }

    /// The deadline of the earliest timer.
    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.tables.context.get_next_deadline()
    }

    /// The descriptors that signal the readiness of the transports.
    pub fn iter_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.transports.iter().filter_map(Transport::descriptor)
    }

    /// Removes the oldest event for the control plane.
    pub fn pop_event(&mut self) -> Option<EngineEvent> {
        self.tables.context.pop_engine_event()
    }
}
