//! The driver composes one endpoint's components, and runs them within its caller's calls.
//!
//! This file has its construction and start; `operations` starts operations and collects their
//! results; `progress` polls and waits; and `recovery` handles departures, restarts of the service,
//! failure and close. `reconnect` holds the attempts to start again with a lost peer.

mod cpus;
mod departures;
mod dropped;
mod foreign;
mod node_barrier;
mod operations;
mod progress;
mod progress_thread;
mod reconnect;
mod recovery;
mod stats;
mod wait_descriptor;
mod wait_reporter;
mod waiter;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use trunkline_proto::address::{Address, Contact};
use trunkline_proto::limits::{MAX_EAGER_BYTES, MAX_FAST_RINGS, REGIONS_START};
use trunkline_proto::shm::{Bytes, ContributionHeader, Ending, Phase, Port, Segment, Shared};

use self::departures::DepartureTracker;
use self::dropped::DroppedHandles;
use self::node_barrier::NodeBarrier;
use self::reconnect::ReconnectTable;
use self::wait_reporter::WaitReporter;
use self::waiter::Waiter;
pub(crate) use self::{
    departures::Epoch,
    dropped::{DroppedHandle, OwnerId},
    node_barrier::BarrierWait,
    waiter::read_wait_mode,
};
pub use self::{
    foreign::ForeignProgress,
    operations::{AccessRange, CANCEL_GRACE_PERIOD},
    progress_thread::{ProgressStep, ProgressThread},
    reconnect::{ReconnectExchange, ReconnectReply, Reconnection},
    stats::{Stats, Traffic},
    wait_reporter::GetBlockingCall,
    waiter::Sleeper,
};
use crate::memory::{
    ArenaRegion, Buffer, Element, RegionAllocator, SendBuffer, SharedMemory, StagingPool,
};
use crate::protocol::{ProtocolSettings, ProtocolStack};
use crate::session::Session;
use crate::sys::ProcessMark;
use crate::transport::{FastRingSettings, PeerIndex, ReceiveQueues, Router, Transport};
use crate::{Error, Peer, Result};

/// How often a rank that waits for the others checks its service.
const START_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The same, while the service is being restarted.
const OUTAGE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// An endpoint without its safe wrapper. Its operations take a
/// [`SendBuffer`](crate::raw::SendBuffer) or a [`RecvBuffer`](crate::raw::RecvBuffer).
pub struct Driver {
    process: ProcessMark,
    stack: ProtocolStack<Router>,
    receive_queues: ReceiveQueues,
    departures: DepartureTracker,
    reconnects: ReconnectTable,
    barrier: NodeBarrier,
    waiter: Waiter,
    wait_reporter: WaitReporter,
    session: Session,
    /// The range of the area that the staging pools take, without their extensions.
    staging_offsets: Range<u64>,
    /// Whether its job is running. Until then it only receives.
    has_started: bool,
    /// Set when it fails, as the service then reuses or discards the memory of its counters.
    final_stats: Option<Box<Stats>>,
    /// Last, as it keeps buffers that the other components refer to.
    dropped: DroppedHandles,
}

impl Driver {
    /// Creates an endpoint that has just attached. Call [`poll_start`](Self::poll_start) next.
    pub(crate) fn new(session: Session) -> Result<Box<Self>> {
        let process = ProcessMark::new().map_err(Error::system("prepare for fork"))?;
        let node_settings = session.settings();
        let settings = ProtocolSettings {
            eager_bytes: MAX_EAGER_BYTES.min(node_settings.eager_limit as usize),
            inline_bytes: MAX_EAGER_BYTES.min(2 * node_settings.eager_limit as usize),
            chunk_bytes: node_settings.chunk_size as usize,
            unexpected_limit: node_settings.unexpected_limit as usize,
        };
        let fast_rings = FastRingSettings {
            threshold: node_settings.fast_ring_threshold,
            cell_count: node_settings.fast_ring_slots,
            mask: ((1u64 << node_settings.fast_ring_peers.min(MAX_FAST_RINGS as u32)) - 1) as u32,
        };
        let engine_count = if session.is_job_on_one_node() {
            0
        } else {
            session.connection().get_doorbells().len().max(1)
        };
        let router = Router::new(&session, fast_rings, engine_count)?;
        let pool_bytes = settings.chunk_bytes * node_settings.chunks_in_flight as usize;
        let staging = StagingPool::create_pair(session.segment(), session.area(), pool_bytes);
        let staging_bytes = staging.iter().map(StagingPool::len).sum::<usize>() as u64;
        let (segment, quota) = (session.segment().clone(), session.create_region_quota());
        let regions = RegionAllocator::new(segment, session.area(), staging_bytes, quota, process);
        Ok(Box::new(Self {
            process,
            receive_queues: ReceiveQueues::new(&session, &router),
            stack: ProtocolStack::new(router, settings, Arc::new(regions), staging),
            departures: DepartureTracker::new(&session),
            reconnects: ReconnectTable::default(),
            barrier: NodeBarrier::new(&session),
            waiter: Waiter::new(&session, read_wait_mode()?),
            wait_reporter: WaitReporter::new(session.member()),
            session,
            staging_offsets: REGIONS_START..REGIONS_START + staging_bytes,
            has_started: false,
            final_stats: None,
            dropped: DroppedHandles::new(process),
        }))
    }

    /// Starts the endpoint if its job is running, and returns whether it has started.
    pub(crate) fn poll_start(&mut self) -> Result<bool> {
        self.check_service();
        self.check_usable()?;
        match self.session.job_header().phase() {
            Phase::Failed(reason) => return Err(Error::NotStarted(reason)),
            // Engines need the service, so a job does not start during an outage.
            Phase::Running if !self.has_started && !self.session.is_in_outage() => self.start()?,
            _ => {}
        }
        Ok(self.has_started)
    }

    pub(crate) fn start(&mut self) -> Result<()> {
        if self.session.is_job_on_one_node() {
            self.stack.transport_mut().service_mut().remove_ports();
            self.receive_queues.reset_ports(0);
        } else if self.address().contact() != Contact::default() {
            for offset in (0..self.engine_count()).map(|engine| engine * size_of::<Port>()) {
                // An engine writes there first, and its service should not be charged for the pages.
                self.segment()
                    .areas()
                    .allocate(self.session.area(), offset as u64, Port::BUSY_BYTES as u64)
                    .map_err(Error::system("allocate the endpoint's rings"))?;
            }
        }
        self.stack.set_arena(ArenaRegion::register(&self.session));
        self.has_started = true;
        Ok(())
    }

    /// Waits until the endpoint has started.
    pub(crate) fn wait_for_start(&mut self) -> Result<()> {
        let member = self.session.member().clone();
        let mut warning_time = Some(crate::clock::now() + crate::session::JOIN_WARNING_DELAY);
        loop {
            if warning_time.take_if(|time| crate::clock::now() >= *time).is_some() {
                crate::session::print_join_warning(&self.session);
            }
            member.wake_flag.arm();
            if self.poll_start()? {
                member.wake_flag.disarm();
                return Ok(());
            }
            let is_in_outage = self.session.is_in_outage();
            member.wake_flag.sleep(if is_in_outage {
                OUTAGE_POLL_INTERVAL
            } else {
                START_POLL_INTERVAL
            });
        }
    }

    /// Fails unless a service listens where endpoints would attach.
    pub fn check_service_running() -> Result<()> {
        crate::session::retry_during_restart(&trunkline_proto::socket::find_socket(), |_| Ok(()))
    }

    /// This endpoint's address.
    pub fn address(&self) -> Address {
        self.session.address()
    }

    /// The longest message that is sent without waiting for its receiver.
    #[inline]
    pub fn eager_limit(&self) -> usize {
        self.stack.settings().eager_bytes
    }

    /// The bytes of unexpected messages above which the endpoint pauses their senders.
    pub fn unexpected_limit(&self) -> usize {
        self.stack.settings().unexpected_limit
    }

    /// This endpoint as a peer of a ranked job.
    pub(crate) fn rank(&self) -> Peer {
        Peer(self.address().id().number.0)
    }

    pub(crate) fn segment(&self) -> &Arc<Segment> {
        self.session.segment()
    }

    #[inline]
    fn engine_count(&self) -> usize {
        self.stack.transport().service().engine_count()
    }

    #[inline]
    fn is_ranked(&self) -> bool {
        self.stack.transport().peers().is_ranked()
    }

    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        self.process.is_inherited()
    }

    /// Fails in a forked child, and once the endpoint has failed.
    #[inline(always)]
    pub fn check_usable(&self) -> Result<()> {
        if self.is_forked() {
            return Err(Error::Forked);
        }
        self.stack.failure().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    #[inline]
    pub(crate) fn owner_id(&self) -> OwnerId {
        self.dropped.owner_id()
    }

    /// Its name in a report.
    pub(crate) fn format_name(&self) -> String {
        let kind = if self.is_ranked() { "rank" } else { "endpoint" };
        format!("{kind} {} of job {:?}", self.rank(), self.session.job_name())
    }

    pub(crate) fn get_stats(&self) -> Stats {
        self.final_stats.as_deref().copied().unwrap_or_else(|| {
            let ports: Vec<_> = self.stack.transport().service().iterate_ports().collect();
            Stats::read_counters(self.session.member(), &ports)
        })
    }

    /// The service's socket.
    pub fn get_socket(&self) -> Result<&Path> {
        self.check_usable().map(|()| self.session.connection().socket())
    }

    /// Gives this endpoint a name. If the service ends meanwhile, the next one is asked.
    pub(crate) fn publish_name(&mut self, name: &str) -> Result<()> {
        loop {
            self.check_usable()?;
            let result = self.session.connection_mut().publish_name(name);
            if result.is_ok() || self.session.connection().is_connected() {
                return result;
            }
            self.check_service();
            self.wait_until(None, |driver| !driver.session.is_in_outage());
        }
    }

    pub(crate) fn get_region_allocator(&mut self) -> Result<Arc<RegionAllocator>> {
        self.check_usable()?;
        self.stack.deregister_retired_regions();
        Ok(self.stack.regions().clone())
    }

    /// Makes `memory` a region of this endpoint.
    pub(crate) fn register_memory<T: Element>(
        &mut self,
        memory: SharedMemory<T>,
    ) -> Result<Buffer<T>> {
        memory.into_buffer(self.get_region_allocator()?, |file| self.session.register_memory(file))
    }

    /// Maps the scratch buffer of `peer`, which must be on this node and may be this rank.
    pub(crate) fn map_scratch(&mut self, peer: Peer) -> Result<Shared<Bytes>> {
        let index = self.resolve_local_peer(peer)?;
        let scratch = self.stack.transport_mut().shm_mut().map_scratch_buffer(index);
        scratch.or_else(|error| {
            self.check_peer_attached(peer)?;
            Err(Error::system("map a collective scratch buffer")(error))
        })
    }

    /// Maps `len` bytes at `offset` in the regions of local `peer`, or a nonempty prefix of them.
    pub(crate) fn map_peer_range(
        &mut self,
        peer: Peer,
        offset: u64,
        len: usize,
    ) -> Result<Shared<Bytes>> {
        let index = self.resolve_local_peer(peer)?;
        let mapping =
            self.stack.transport_mut().shm_mut().map_region_range(index, offset, len as u64);
        mapping.or_else(|error| {
            self.check_peer_attached(peer)?;
            Err(Error::system("map another rank's buffer")(error))
        })
    }

    pub(crate) fn get_arena(&self) -> Option<&ArenaRegion> {
        self.stack.arena()
    }

    /// Returns the offset in the area of the current bytes of `buffer`, if a region or the arena has them.
    pub(crate) fn export_buffer(&self, buffer: SendBuffer) -> Option<u64> {
        self.stack.regions().find_offset(buffer).or_else(|| self.get_arena()?.export_buffer(buffer))
    }

    /// Fails if local rank `peer` has detached, which invalidates data read from its scratch buffer.
    pub(crate) fn check_peer_attached(&mut self, peer: Peer) -> Result<()> {
        let index = self.resolve_local_peer(peer)?;
        if !self.stack.transport_mut().shm_mut().confirm_alive(index) {
            self.check_departures();
        }
        self.stack.transport().check_peer(index)
    }

    fn resolve_local_peer(&mut self, peer: Peer) -> Result<PeerIndex> {
        let router = self.stack.transport_mut();
        let index = router.resolve_peer(peer)?;
        router.check_peer(index)?;
        if router.can_map(index) { Ok(index) } else { Err(Error::NoSuchPeer(peer)) }
    }

    /// If `error` is a departure, returns the first known rank failure, which may have caused it.
    pub(crate) fn find_root_failure(&mut self, error: &Error) -> Option<Error> {
        let Error::Gone(departure) = error else { return None };
        if departure.ending != Ending::Left {
            self.departures.record_death(departure);
        }
        self.departures.get_first_death()
    }

    /// Marks the start or end of a collective's data phase.
    pub(crate) fn set_data_phase(&mut self, is_data_phase: bool) {
        self.waiter.set_data_phase(is_data_phase);
    }

    /// Arrives at the next round of `count` ranks. Returns whether this rank is the last to arrive,
    /// or `None` if the barrier is disabled or the endpoint has failed.
    #[inline]
    pub(crate) fn arrive_at_barrier(
        &mut self,
        count: u32,
        header: ContributionHeader,
        contribution: &[u8],
    ) -> Option<bool> {
        self.stack.failure().is_none().then(|| self.barrier.arrive(count, header, contribution))?
    }

    /// Resolves to true once `condition` holds, or to false on all ranks if it never can.
    #[inline]
    pub(crate) fn poll_barrier(&mut self, condition: BarrierWait) -> Poll<Result<bool>> {
        if self.barrier.test_condition(condition) {
            return Poll::Ready(Ok(true));
        }
        self.check_usable()?;
        self.check_job()?;
        if self.barrier.start_wait(condition) { Poll::Pending } else { Poll::Ready(Ok(false)) }
    }

    /// Publishes the round's result, and wakes sleeping ranks.
    #[inline]
    pub(crate) fn publish_barrier_result(&self, header: ContributionHeader, contribution: &[u8]) {
        self.barrier.publish_result(header, contribution);
    }
}
