//! The transport to other nodes, through the engines of this node's service.
//!
//! Everything that an engine is given stays here until it is acknowledged or complete, so a
//! restarted service is simply given it again.

mod flow;
mod flow_table;
mod port;
mod replay;
mod send_pool;
mod work_queue;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use trunkline_proto::address::Address;
use trunkline_proto::backoff::Backoff;
use trunkline_proto::ids::{FlowId, OperationId, SequenceNumber, Slot};
use trunkline_proto::message::{Header, packed_len};
use trunkline_proto::shm::{
    Area, Command, Ending, Event, JobHeader, OperationStatus, Port, Shared, prefetch,
};

use self::flow::Flow;
pub use self::flow::Receipt;
use self::flow_table::FlowTable;
use self::port::EnginePort;
pub(super) use self::replay::{LogRefusal, LoggedMessage};
use self::send_pool::SendPool;
use self::work_queue::WorkQueue;
use super::interface::{Payload, WorkCompletion, WorkRequest};
use super::peer_map::PeerIndex;
use crate::Peer;
use crate::session::Session;

/// The end of a peer, as its transport reports it.
pub(crate) struct PeerEnding {
    pub(crate) peer: PeerIndex,
    pub(crate) ending: Ending,
    pub(crate) reason: String,
}

pub(crate) struct ServiceTransport {
    area: Shared<Area>,
    job_header: Shared<JobHeader>,
    slot: Slot,
    /// One for each engine; none if the whole job is on this node.
    ports: Vec<EnginePort>,
    flows: FlowTable,
    /// The peers whose flows have a replay log.
    logging_peers: Vec<PeerIndex>,
    send_pool: SendPool,
    work: WorkQueue,
    closed_flows: Vec<PeerEnding>,
    /// The peers for which `Command::Disconnect` has not been answered.
    disconnecting_peers: Vec<PeerIndex>,
    /// Whether this endpoint has failed, so that no engine executes its work.
    is_shut_down: bool,
    /// Whether a message or an event has arrived since the last empty poll.
    has_received: bool,
}

impl ServiceTransport {
    pub(super) fn new(session: &Session, area: Shared<Area>, engine_count: usize) -> Self {
        let mut transport = Self {
            area,
            job_header: session.segment().header().clone(),
            slot: session.slot(),
            ports: Vec::new(),
            flows: FlowTable::default(),
            logging_peers: Vec::new(),
            send_pool: SendPool::default(),
            work: WorkQueue::default(),
            closed_flows: Vec::new(),
            disconnecting_peers: Vec::new(),
            is_shut_down: false,
            has_received: false,
        };
        transport.reset_ports(engine_count, Some(session.connection().get_doorbells()));
        transport
    }

    #[inline]
    pub(crate) fn engine_count(&self) -> usize {
        self.ports.len()
    }

    pub(crate) fn iterate_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().map(EnginePort::shared)
    }

    pub(super) fn add_peer(&mut self, peer: PeerIndex, address: Address) {
        self.flows.insert(peer, Flow::new(address));
    }

    /// Asks the engine to report the peer as lost.
    pub(super) fn disconnect_peer(&mut self, peer: PeerIndex) {
        if !self.disconnecting_peers.contains(&peer)
            && let Some(engine) = self.open_flow(peer)
        {
            self.disconnecting_peers.push(peer);
            self.ports[engine].submit([Command::Disconnect { flow: FlowId(peer.0) }]);
        }
    }

    /// Lets a lost `peer` start again from its first sequence number.
    pub(super) fn accept_peer(&mut self, peer: Address) {
        for port in &mut self.ports {
            port.shared().delivery_marks.remove_mark(peer.id());
            port.submit([Command::AcceptPeer { peer }]);
        }
    }

    /// Returns whether messages to the peer were unacknowledged.
    pub(super) fn fail_peer(&mut self, peer: PeerIndex) -> bool {
        self.disconnecting_peers.retain(|&other| other != peer);
        self.logging_peers.retain(|&other| other != peer);
        let Some(flow) = self.flows.remove(peer) else { return false };
        let has_unacked_messages = flow.has_unacked_messages();
        flow.into_unacked_descriptors()
            .into_iter()
            .for_each(|descriptor| self.send_pool.free(descriptor));
        has_unacked_messages
    }

    #[inline]
    pub(super) fn is_paused_by(&self, peer: PeerIndex) -> bool {
        self.flows.get_expanded(peer).is_some_and(|flow| flow.is_paused())
    }

    pub(super) fn set_paused_by(&mut self, peer: PeerIndex, is_paused: bool) {
        if let Some(flow) = self.flows.get_mut(peer) {
            flow.set_paused(is_paused);
        }
    }

    /// Copies a message into the send pool and submits it. Returns false if there is no space.
    #[inline(always)]
    pub(super) fn try_send(
        &mut self,
        peer: PeerIndex,
        header: Header,
        payload: Payload<'_>,
    ) -> bool {
        let Some(engine) = self.open_flow(peer) else { return false };
        if self.flows.get_expanded(peer).is_some_and(|flow| flow.has_log()) {
            self.resync_flow(peer);
        }
        let Some(flow) = self.flows.get_mut(peer) else { return false };
        let (port, len) = (&mut self.ports[engine], packed_len(payload.len()));
        if !flow.has_window_space(0) || !port.can_submit_sends(1) {
            return false;
        }
        let Some((descriptor, is_pool_low)) = flow.allocate_slot(&mut self.send_pool, len) else {
            self.resync_all();
            return false;
        };
        flow.write_message(&self.area, descriptor, header, payload);
        port.submit_send(&flow.push(FlowId(peer.0), descriptor, is_pool_low));
        true
    }

    pub(super) fn get_bulk_window_scale(&self, peer: PeerIndex) -> usize {
        self.flows.get_expanded(peer).map_or(1, |flow| flow.window_scale().bulk.into())
    }

    /// Whether consecutive calls of `try_send` with `payload_lens` will all succeed.
    pub(super) fn has_space_for(
        &mut self,
        peer: PeerIndex,
        payload_lens: impl Iterator<Item = usize> + Clone,
    ) -> bool {
        let Some(engine) = self.open_flow(peer) else { return false };
        let (mut lens, count) = (payload_lens.clone().map(packed_len), payload_lens.count());
        let flow = self.flows.get_expanded(peer).filter(|flow| flow.has_log_space(count));
        // Each message that leaves a direct connection for the trunk is preceded by a `Resync`.
        flow.is_some_and(|flow| flow.has_window_space(lens.clone().sum()))
            && self.ports[engine].can_submit_sends(2 * count)
            && lens.all(|len| self.send_pool.has_slots(len, count))
    }

    /// Ensures that an engine knows the peer's flow, and so reports its end. Returns that engine,
    /// or `None` if the peer has no flow.
    #[inline]
    pub(crate) fn open_flow(&mut self, peer: PeerIndex) -> Option<usize> {
        self.flows.get_mut(peer)?.engine().or_else(|| self.replay_flow(peer))
    }

    #[cold]
    fn replay_flow(&mut self, peer: PeerIndex) -> Option<usize> {
        let (engine, commands) = self.flows.get_mut(peer)?.open(FlowId(peer.0), self.ports.len());
        self.ports[engine].submit(commands);
        Some(engine)
    }

    /// Those messages of a batch from `peer` that are next in sequence.
    #[inline]
    pub(super) fn accept_batch<'a>(
        &mut self,
        peer: PeerIndex,
        header: &Header,
        batch: &'a [u8],
    ) -> Option<impl Iterator<Item = (Header, &'a [u8])> + use<'a>> {
        self.has_received = true;
        let flow = self.flows.get_mut(peer)?;
        flow.accept_batch(header, batch).inspect(|_| flow.update_mark(&self.area))
    }

    pub(crate) fn has_unacked_messages(&self) -> bool {
        !self.send_pool.is_empty()
    }

    /// A receipt for the message that follows `queued_count` unsent ones, if the peer has a flow.
    pub(crate) fn request_receipt(
        &mut self,
        index: PeerIndex,
        peer: Peer,
        queued_count: usize,
    ) -> Option<Receipt> {
        Some(self.flows.get_mut(index)?.request_receipt(peer, queued_count))
    }

    pub(super) fn is_acknowledged(&self, peer: PeerIndex, receipt: Receipt) -> bool {
        self.flows.get_expanded(peer).is_none_or(|flow| flow.is_acknowledged(receipt))
    }

    /// Reads the engines' events and writes waiting commands. Returns whether there were any.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        let mut has_progressed = false;
        for engine in 0..self.ports.len() {
            if self.ports[engine].needs_poll() {
                has_progressed |= self.poll_port(engine);
            }
        }
        has_progressed
    }

    #[inline(never)]
    fn poll_port(&mut self, engine: usize) -> bool {
        // The service discards the ports of an endpoint that has ended.
        if self.is_shut_down {
            return false;
        }
        let mut has_events = false;
        while let Some(event) = self.ports[engine].pop_event() {
            has_events = true;
            match event {
                Event::Acked { flow, next } => self.handle_trunk_ack(PeerIndex(flow.0), next),
                Event::WindowScaled { flow, scale } => {
                    if let Some(flow) = self.flows.get_mut(PeerIndex(flow.0)) {
                        flow.set_window_scale(scale);
                    }
                }
                Event::FlowClosed { flow, ending, reason } => {
                    self.ports[engine].release_logs(flow);
                    self.flows.get_mut(PeerIndex(flow.0)).into_iter().for_each(Flow::record_close);
                    self.closed_flows.push(PeerEnding { peer: PeerIndex(flow.0), ending, reason });
                }
                Event::Completed { operation, status, value } => {
                    self.work.record_report(operation, status, value);
                }
            }
        }
        self.has_received |= has_events;
        has_events | self.ports[engine].flush_backlog()
    }

    fn handle_ack(&mut self, peer: PeerIndex, next: SequenceNumber) {
        let Some(flow) = self.flows.get_mut(peer) else { return };
        flow.acknowledge(next, |descriptor| {
            // The engine has read the slot, and the next message will be written there.
            prefetch::for_writing(
                self.area.send_pool.slice(descriptor.offset as usize, 0).as_ptr(),
            );
            self.send_pool.free(descriptor);
        });
    }

    #[inline]
    pub(super) fn has_closed_flows(&self) -> bool {
        !self.closed_flows.is_empty()
    }

    pub(super) fn take_closed_flows(&mut self) -> Vec<PeerEnding> {
        std::mem::take(&mut self.closed_flows)
    }

    pub(super) fn notify_engine(&mut self, engine: usize) {
        self.ports[engine].notify_engine();
    }

    /// Lets the engines take the next step after an empty poll. `thread_count` is the job's threads
    /// for each CPU. Returns whether an engine has had this thread's CPU.
    #[inline]
    pub(crate) fn yield_to_engines(
        &mut self,
        backoff: &mut Backoff,
        thread_count: u32,
        is_only_thread: bool,
    ) -> bool {
        if std::mem::take(&mut self.has_received) {
            backoff.record_engine_traffic();
        }
        // An engine polls only its own trunks, and the awaited message may come through another.
        let is_only_thread = is_only_thread && self.ports.len() == 1;
        self.ports
            .iter_mut()
            .any(|port| port.yield_to_engine(backoff, thread_count, is_only_thread))
    }

    /// Lets the engines on this thread's CPU execute the new commands now.
    pub(crate) fn flush_commands(&mut self, backoff: &mut Backoff) {
        self.ports.iter_mut().for_each(|port| port.flush_commands(backoff));
    }

    /// Asks the engines to wake this endpoint when they free space that it waits for.
    pub(crate) fn request_space(&self, has_queued_messages: bool) {
        self.ports.iter().for_each(|port| port.request_space(has_queued_messages));
    }

    pub(super) fn post_work(&mut self, request: WorkRequest) {
        self.work.push(request);
        self.issue_waiting_work();
    }

    pub(super) fn next_work_completion(&mut self) -> Option<WorkCompletion> {
        self.issue_waiting_work();
        self.work.pop_completion()
    }

    #[inline]
    pub(super) fn has_ready_work(&self) -> bool {
        self.work.is_ready()
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    pub(crate) fn has_work_for(&self, peer: PeerIndex) -> bool {
        self.work.has_work_for(peer)
    }

    /// Whether an engine may access a region before the work requests complete. The transfers that
    /// are not in a region are at `staging_offsets` in the area.
    pub(crate) fn has_region_work(&self, staging_offsets: &Range<u64>) -> bool {
        self.work.has_region_work(staging_offsets)
    }

    /// Drops all work requests. None has a completion.
    pub(crate) fn discard_work(&mut self) {
        self.work = WorkQueue::default();
    }

    fn issue_waiting_work(&mut self) {
        while let Some(operation) = self.work.issue_next_request() {
            self.submit_work(operation, false);
        }
    }

    /// Submits a request to its engines, or completes it if it has none.
    fn submit_work(&mut self, operation: OperationId, is_replay: bool) {
        let engines = match self.work.get_peer(operation) {
            _ if self.is_shut_down || self.ports.is_empty() => None,
            Some(peer) => self.open_flow(peer).map(|engine| engine..engine + 1),
            None => Some(0..self.ports.len()),
        };
        let Some(engines) = engines else {
            return self.work.complete(operation, OperationStatus::PeerUnavailable, 0);
        };
        let command = self.work.prepare_command(operation, engines.len(), is_replay);
        self.ports[engines].iter_mut().for_each(|port| port.submit([command]));
    }

    fn replay_work(&mut self) {
        for operation in self.work.list_issued_operations() {
            self.submit_work(operation, true);
        }
    }

    /// Stops writing commands, as the service has ended.
    pub(crate) fn suspend(&mut self) {
        self.ports.iter_mut().for_each(EnginePort::suspend);
    }

    /// Empties the ports for a new service. The old engines' events must have been polled.
    pub(crate) fn clear_ports(&mut self) {
        self.reset_ports(self.ports.len(), None);
        self.ports.iter().for_each(EnginePort::clear_queues);
    }

    /// Drops the ports, as the whole job is on this node.
    pub(crate) fn remove_ports(&mut self) {
        self.ports.clear();
    }

    fn reset_ports(&mut self, engine_count: usize, doorbells: Option<Arc<[OwnedFd]>>) {
        let open_port = |engine: usize| {
            let shared = self.area.project(|area| &area.ports[engine]);
            EnginePort::new(shared, self.job_header.clone(), self.slot, engine, doorbells.clone())
        };
        self.ports = (0..engine_count).map(open_port).collect();
    }

    /// Gives a new service the `lost_peers` to reject, every open flow with its unacknowledged
    /// messages, and every incomplete work request.
    #[cold]
    pub(crate) fn replay(&mut self, doorbells: Arc<[OwnedFd]>, lost_peers: &[Address]) {
        self.logging_peers.clear();
        let engine_count = if self.ports.is_empty() { 0 } else { doorbells.len() };
        self.reset_ports(engine_count, Some(doorbells));
        for port in &mut self.ports {
            port.submit(lost_peers.iter().map(|&peer| Command::RejectPeer { peer }));
            // The engine may be waiting for space that was freed before this side had its doorbell.
            port.notify_engine();
        }
        for peer in self.flows.list_open_peers() {
            self.replay_flow(peer);
        }
        self.replay_work();
        for peer in std::mem::take(&mut self.disconnecting_peers) {
            self.disconnect_peer(peer);
        }
    }

    /// Completes all work, now and later, without an engine. No engine may still access a region.
    pub(crate) fn shut_down(&mut self) {
        self.is_shut_down = true;
        self.suspend();
        self.replay_work();
        self.ports.iter_mut().for_each(EnginePort::clear_backlog);
    }
}
