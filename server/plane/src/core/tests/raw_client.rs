//! A scripted client for unit tests. It writes commands to one engine's port, valid or not, and
//! checks the order and the bytes of the messages that arrive.

use std::collections::{HashMap, VecDeque};

use trunkline_proto::address::{ADDRESS_BYTES, Address, Contact};
use trunkline_proto::ids::{
    AreaId, EndpointId, EndpointNumber, FlowId, NodeId, OperationId, SequenceNumber, Slot,
};
use trunkline_proto::limits::{MAX_SUBMITTED, REGIONS_START, SEND_POOL_BYTES};
use trunkline_proto::message::{HEADER_BYTES, Header, filter_duplicates, packed_len};
use trunkline_proto::shm::{
    AreaTable, Bytes, Command, Ending, Event, OperationStatus, QueueReader, QueueWriter,
    RING_CELLS, RemoteTarget, RingReader, Shared, Transfer, WindowScale,
};
use zerocopy::IntoBytes;

use crate::core::{NewJob, NewPort};

/// The size of its one region, which starts at [`REGIONS_START`].
pub(crate) const REGION_BYTES: usize = 4 << 20;

/// Bytes that depend on their index and on `seed`.
pub(crate) fn generate_pattern(seed: u64, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 ^ seed as u8).collect()
}

#[derive(Default)]
pub(crate) struct FlowState {
    pub(crate) sent_count: u32,
    pub(crate) acked_count: u32,
    /// That of its last `WindowScaled` event.
    pub(crate) window_scale: Option<WindowScale>,
    /// The ending and the reason of its `FlowClosed` event.
    pub(crate) close_status: Option<(Ending, String)>,
}

pub(crate) struct RawClient {
    pub(crate) address: Address,
    pub(crate) job: NewJob,
    pub(crate) port: NewPort,
    pub(crate) region: Shared<Bytes>,
    signal_doorbell: Box<dyn Fn()>,
    commands: QueueWriter,
    /// Commands that wait for space in the queue.
    backlog: VecDeque<Command>,
    events: QueueReader,
    inbox: RingReader,
    send_pool_offset: usize,
    pub(crate) flows: Vec<FlowState>,
    /// The next sequence number of each sender, and the number of its messages that have arrived.
    senders: HashMap<EndpointId, (SequenceNumber, u32)>,
    pub(crate) duplicate_count: u32,
    pub(crate) completions: HashMap<OperationId, (OperationStatus, u64)>,
    operation_count: u32,
    /// Whether it reads its inbox.
    pub(crate) is_receiving: bool,
}

impl RawClient {
    /// Creates endpoint 0 of `job`.
    pub(crate) fn new(node: NodeId, job: &NewJob, signal_doorbell: Box<dyn Fn()>) -> Self {
        let (area, number) = (AreaId(0), EndpointNumber(0));
        job.segment
            .areas()
            .add_file(area, AreaTable::create_file(1 << 32).unwrap().into())
            .unwrap();
        let memory = job.segment.areas().map_area(area).unwrap();
        Self {
            address: Address::new(EndpointId { node, job: job.job, number }, Contact::default()),
            job: job.clone(),
            region: job.segment.areas().map(area, REGIONS_START, REGION_BYTES).unwrap(),
            signal_doorbell,
            commands: QueueWriter::default(),
            backlog: VecDeque::new(),
            events: QueueReader::default(),
            inbox: RingReader::new(&memory.ports[0].inbox, RING_CELLS),
            port: NewPort { job: job.job, number, slot: Slot(0), area, memory, lost_peers: 0 },
            send_pool_offset: 0,
            flows: Vec::new(),
            senders: HashMap::new(),
            duplicate_count: 0,
            completions: HashMap::new(),
            operation_count: 0,
            is_receiving: true,
        }
    }

    /// Allocates the first `len` bytes of its region. An engine accesses only allocated pages.
    pub(crate) fn allocate_pages(&self, len: usize) {
        self.job.segment.areas().allocate(self.port.area, REGIONS_START, len as u64).unwrap();
    }

    /// Empties the port for a new engine. It replays no command.
    pub(crate) fn reset_port(&mut self) {
        self.poll_port();
        let port = &self.port.memory.ports[0];
        self.inbox.publish(&port.inbox);
        port.commands.clear();
        port.events.clear();
        port.poll_flag.set(false);
        self.inbox = RingReader::new(&port.inbox, RING_CELLS);
        (self.commands, self.events, self.backlog) = Default::default();
    }

    pub(crate) fn notify_engine(&self) {
        if self.job.segment.header().ready_bitmaps[0].mark(self.port.slot, &mut 0) {
            (self.signal_doorbell)();
        }
    }

    pub(crate) fn submit_command(&mut self, command: Command) {
        self.backlog.push_back(command);
        self.flush_backlog();
    }

    fn flush_backlog(&mut self) {
        let port = &self.port.memory.ports[0];
        while let Some(command) = self.backlog.front()
            && self.commands.push(&port.commands, command)
        {
            self.backlog.pop_front();
            if !port.poll_flag.is_set() {
                self.notify_engine();
            }
        }
    }

    pub(crate) fn open_flow(&mut self, to: Address) -> FlowId {
        let flow = FlowId(self.flows.len() as u32);
        self.flows.push(FlowState::default());
        self.submit_command(Command::Open { flow, to, next: SequenceNumber::FIRST });
        flow
    }

    pub(crate) fn get_flow(&self, flow: FlowId) -> &FlowState {
        &self.flows[flow.0 as usize]
    }

    pub(crate) fn count_unacked_messages(&self) -> usize {
        let open_flows = self.flows.iter().filter(|flow| flow.close_status.is_none());
        open_flows.map(|flow| (flow.sent_count - flow.acked_count) as usize).sum()
    }

    /// Submits a message of `len` bytes. The send pool is used as a ring, which must not overflow.
    pub(crate) fn send_message(&mut self, flow: FlowId, len: usize) {
        assert!(self.count_unacked_messages() < MAX_SUBMITTED);
        let tag = self.get_flow(flow).sent_count.into();
        self.flows[flow.0 as usize].sent_count += 1;
        let packed_bytes = packed_len(len);
        let fits = self.send_pool_offset + packed_bytes <= SEND_POOL_BYTES;
        let offset = if fits { self.send_pool_offset } else { 0 };
        self.send_pool_offset = offset + packed_bytes;
        let send_pool = &self.port.memory.send_pool;
        send_pool.write(offset, Header { len: len as u16, tag, ..Header::default() }.as_bytes());
        send_pool.write(offset + HEADER_BYTES, &generate_pattern(tag, len));
        let (offset, len) = (offset as u32, packed_bytes as u16);
        self.submit_command(Command::Send { flow, offset, len, urgent: false });
    }

    /// Submits the command that `build_command` returns for a new operation id.
    pub(crate) fn start_operation(
        &mut self,
        build_command: impl FnOnce(OperationId) -> Command,
    ) -> OperationId {
        self.operation_count += 1;
        let operation = OperationId(self.operation_count);
        self.submit_command(build_command(operation));
        operation
    }

    /// Submits a `Command::Pull` or `Push` of `len` bytes at `local_offset` in its region.
    pub(crate) fn start_transfer(
        &mut self,
        kind: fn(Transfer) -> Command,
        flow: FlowId,
        local_offset: usize,
        remote: RemoteTarget,
        len: usize,
    ) -> OperationId {
        let (local, len) = (REGIONS_START + local_offset as u64, len as u64);
        self.start_operation(|operation| kind(Transfer { operation, flow, local, remote, len }))
    }

    pub(crate) fn read_region(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.read(offset, &mut bytes);
        bytes
    }

    pub(crate) fn count_received_from(&self, sender: Address) -> u32 {
        self.senders.get(&sender.id()).map_or(0, |(_, count)| *count)
    }

    /// Reads its events, and then its inbox.
    pub(crate) fn poll_port(&mut self) {
        self.flush_backlog();
        let port = &self.port.memory.ports[0];
        while let Some(event) = self.events.pop(&port.events).unwrap() {
            match event {
                Event::Acked { flow, next } => {
                    let flow = &mut self.flows[flow.0 as usize];
                    let count = next.distance_from(SequenceNumber::FIRST) as u32;
                    assert!(flow.close_status.is_none());
                    assert!((flow.acked_count + 1..=flow.sent_count).contains(&count));
                    flow.acked_count = count;
                }
                Event::WindowScaled { flow, scale } => {
                    self.flows[flow.0 as usize].window_scale = Some(scale);
                }
                Event::FlowClosed { flow, ending, reason } => {
                    let close_status = &mut self.flows[flow.0 as usize].close_status;
                    assert!(close_status.replace((ending, reason)).is_none());
                }
                Event::Completed { operation, status, value } => {
                    assert!(self.completions.insert(operation, (status, value)).is_none());
                }
            }
        }
        while self.is_receiving
            && let Some(duplicate_count) = self.inbox.pop(&port.inbox, |record| {
                let (sender, batch) = record.payload.split_at(ADDRESS_BYTES);
                let sender = Address::from_bytes(sender).unwrap().id();
                let (expected, received_count) =
                    self.senders.entry(sender).or_insert((SequenceNumber::FIRST, 0));
                let ((first, count), old_count) =
                    (record.header.get_batch_range(), *received_count);
                assert!(expected.distance_from(first) >= 0, "got {first:?}, expected {expected:?}");
                let messages = filter_duplicates(expected, &record.header, batch);
                for (Header { tag, .. }, payload) in messages.into_iter().flatten() {
                    assert_eq!(tag, u64::from(*received_count), "a message was repeated or lost");
                    let is_intact = payload == generate_pattern(tag, payload.len());
                    assert!(is_intact, "message {tag} has wrong bytes");
                    *received_count += 1;
                }
                count - (*received_count - old_count)
            })
        {
            self.duplicate_count += duplicate_count;
        }
        if self.events.release_space(&port.events) | self.inbox.release_space(&port.inbox) {
            self.notify_engine();
        }
    }
}
