//! Protocol stacks on one fake fabric, and the calls that a driver makes on each.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use trunkline_proto::address::{Address, Contact};
use trunkline_proto::atomic::Atomic;
use trunkline_proto::ids::AreaId;
use trunkline_proto::shm::{AreaTable, Ending, JobKind, Segment};

use super::fake_transport::{EndpointState, Fabric, FakeTransport, get_endpoint_id};
use crate::memory::{
    Buffer, InFlightBuffer, RecvBuffer, RegionAllocator, SendBuffer, StagingPool, WindowBuffer,
    Writable,
};
use crate::protocol::{
    Handle, LocalBuffer, Pattern, ProtocolSettings, ProtocolStack, Started, WindowId,
};
use crate::session::RegionQuota;
use crate::sys::ProcessMark;
use crate::transport::{PeerIndex, Transport};
use crate::{Error, RecvTag, Result, SendTag, Source, Status, clock};

pub(super) const EAGER_BYTES: usize = 1024;
pub(super) const CHUNK_BYTES: usize = 16 << 10;
pub(super) const UNEXPECTED_LIMIT: usize = 16 << 10;
/// It is several times the staging pool, and no multiple of a chunk.
pub(super) const LARGE_BYTES: usize = 200_001;
const POOL_BYTES: usize = 4 * CHUNK_BYTES;
const MAX_STEP_COUNT: usize = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Locality {
    /// Peers map each other's memory.
    SameNode,
    /// Peers post work requests.
    OtherNode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MemoryKind {
    Heap,
    Region,
}

pub(super) const LOCALITIES: [Locality; 2] = [Locality::SameNode, Locality::OtherNode];

/// Each locality, with each kind of memory for rank 0 and for rank 1.
pub(super) fn list_variants() -> impl Iterator<Item = (Locality, MemoryKind, MemoryKind)> {
    use MemoryKind::{Heap, Region};
    let kinds = [(Heap, Heap), (Heap, Region), (Region, Heap), (Region, Region)];
    let variants =
        LOCALITIES.map(|locality| kinds.map(|(first, second)| (locality, first, second)));
    // A failed test's output shows the variant.
    variants.into_iter().flatten().inspect(|variant| println!("{variant:?}"))
}

/// Bytes that are never zero, and whose period divides no chunk size.
pub(super) fn generate_bytes(len: usize, seed: usize) -> Vec<u8> {
    (seed..seed + len).map(|index| (index % 251) as u8 + 1).collect()
}

pub(super) fn read_bytes(buffer: RecvBuffer) -> Vec<u8> {
    SendBuffer::from(buffer).to_vec()
}

#[derive(Debug, Clone)]
pub(super) struct Operation {
    rank: usize,
    started: Result<Started>,
}

pub(super) struct Cluster {
    stacks: Vec<ProtocolStack<FakeTransport>>,
    fabric: Rc<RefCell<Fabric>>,
    buffers: Vec<Box<dyn Send>>,
}

fn get_address(rank: usize) -> Address {
    Address::new(get_endpoint_id(rank), Contact::default())
}

pub(super) fn get_index(rank: usize) -> PeerIndex {
    PeerIndex(rank as u32)
}

impl Cluster {
    pub(super) fn new(rank_count: usize, locality: Locality) -> Self {
        clock::set_virtual_time(Some(Duration::ZERO));
        let segment = Arc::new(Segment::create(JobKind::Ranked(rank_count as u32)).unwrap());
        let fabric = Rc::new(RefCell::new(Fabric::new(segment.clone(), rank_count)));
        let settings = ProtocolSettings {
            eager_bytes: EAGER_BYTES,
            inline_bytes: 2 * EAGER_BYTES,
            chunk_bytes: CHUNK_BYTES,
            unexpected_limit: UNEXPECTED_LIMIT,
        };
        let create_stack = |rank| {
            let (area, process) = (AreaId(rank as u32), ProcessMark::new().unwrap());
            segment.areas().add_file(area, AreaTable::create_file(0).unwrap().into()).unwrap();
            let quota = RegionQuota::new(u64::MAX, None, get_address(rank));
            let regions =
                RegionAllocator::new(segment.clone(), area, 2 * POOL_BYTES as u64, quota, process);
            let staging = StagingPool::create_pair(&segment, area, POOL_BYTES);
            let transport =
                FakeTransport::new(rank, fabric.clone(), locality == Locality::SameNode);
            ProtocolStack::new(transport, settings, Arc::new(regions), staging)
        };
        Self { stacks: (0..rank_count).map(create_stack).collect(), fabric, buffers: Vec::new() }
    }

    pub(super) fn stack(&mut self, rank: usize) -> &mut ProtocolStack<FakeTransport> {
        &mut self.stacks[rank]
    }

    pub(super) fn state(&self, rank: usize) -> RefMut<'_, EndpointState> {
        RefMut::map(self.fabric.borrow_mut(), |fabric| &mut fabric.endpoints[rank])
    }

    /// A copy of `bytes` that lives as long as the cluster.
    pub(super) fn create_buffer(
        &mut self,
        rank: usize,
        kind: MemoryKind,
        bytes: &[u8],
    ) -> RecvBuffer {
        if kind == MemoryKind::Heap {
            return self.retain_buffer(bytes.to_vec());
        }
        let mut buffer = Buffer::new(self.stacks[rank].regions().clone(), bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        self.retain_buffer(buffer)
    }

    fn retain_buffer(&mut self, owner: impl Writable) -> RecvBuffer {
        let (owner, buffer) = InFlightBuffer::new_mut(owner);
        self.buffers.push(Box::new(owner.into_inner()));
        buffer
    }

    pub(super) fn start_send(
        &mut self,
        rank: usize,
        receiver: usize,
        tag: impl Into<SendTag>,
        data: RecvBuffer,
    ) -> Operation {
        let (stack, tag, peer) = (&mut self.stacks[rank], tag.into(), get_index(receiver));
        let started = if stack.try_send(peer, tag, data.into()) {
            Ok(Started::Done(Status::for_send(receiver.into(), tag, data.len())))
        } else {
            stack.start_pending_send(peer, tag, data.into()).map(Started::Pending)
        };
        Operation { rank, started }
    }

    /// Starts to send a copy of `bytes` from the heap.
    pub(super) fn send_bytes(
        &mut self,
        rank: usize,
        receiver: usize,
        tag: impl Into<SendTag>,
        bytes: &[u8],
    ) -> Operation {
        let data = self.create_buffer(rank, MemoryKind::Heap, bytes);
        self.start_send(rank, receiver, tag, data)
    }

    pub(super) fn start_receive(
        &mut self,
        rank: usize,
        source: impl Into<Source>,
        tag: impl Into<RecvTag>,
        buffer: RecvBuffer,
    ) -> Operation {
        let (stack, pattern) = (&mut self.stacks[rank], Pattern::new(source.into(), tag.into()));
        let started = match stack.find_unexpected_message(pattern) {
            Some(position) => stack.receive_unexpected_message(position, buffer),
            None => Ok(Started::Pending(stack.post_receive(pattern, buffer))),
        };
        Operation { rank, started }
    }

    /// Receives into the heap, and returns the payload.
    #[track_caller]
    pub(super) fn receive_bytes(
        &mut self,
        rank: usize,
        source: impl Into<Source>,
        tag: impl Into<RecvTag>,
    ) -> Vec<u8> {
        let buffer = self.create_buffer(rank, MemoryKind::Heap, &vec![0; LARGE_BYTES]);
        let receive = self.start_receive(rank, source, tag, buffer);
        read_bytes(buffer.slice(0, self.wait(receive).unwrap().len))
    }

    pub(super) fn expose_buffer(
        &mut self,
        rank: usize,
        buffer: WindowBuffer,
    ) -> (WindowId, Handle) {
        self.stacks[rank].expose_buffer(buffer, get_address(rank), 0).unwrap()
    }

    pub(super) fn start_access(
        &mut self,
        rank: usize,
        handle: &Handle,
        ranges: &[(u64, LocalBuffer)],
        notification: Option<SendTag>,
    ) -> Operation {
        let (owner, ranges) = (PeerIndex(handle.owner().id().number.0), ranges.iter().copied());
        let started = self.stacks[rank].start_access(owner, handle, ranges, notification);
        Operation { rank, started }
    }

    pub(super) fn start_atomic(
        &mut self,
        rank: usize,
        handle: &Handle,
        offset: u64,
        atomic: Atomic,
    ) -> Operation {
        let owner = PeerIndex(handle.owner().id().number.0);
        Operation { rank, started: self.stacks[rank].start_atomic(owner, handle, offset, atomic) }
    }

    pub(super) fn start_revoke(&mut self, rank: usize, window: WindowId) -> Operation {
        Operation { rank, started: Ok(Started::Pending(self.stacks[rank].start_revoke(window))) }
    }

    pub(super) fn cancel(&mut self, operation: &Operation) {
        if let Ok(Started::Pending(id)) = operation.started {
            self.stacks[operation.rank].cancel_request(id);
        }
    }

    pub(super) fn detach_send(&mut self, send: &Operation) -> bool {
        matches!(send.started, Ok(Started::Pending(id)) if self.stacks[send.rank].detach_send(id))
    }

    pub(super) fn is_complete(&self, operation: &Operation) -> bool {
        match operation.started {
            Ok(Started::Pending(id)) => self.stacks[operation.rank].requests().is_complete(id),
            _ => true,
        }
    }

    /// The result of an operation that must be complete.
    #[track_caller]
    pub(super) fn take_result(&mut self, operation: Operation) -> Result<Status> {
        match operation.started? {
            Started::Done(status) => Ok(status),
            Started::Pending(id) => {
                let result = self.stacks[operation.rank].requests_mut().take_result(id);
                result.expect("the operation is incomplete")
            }
        }
    }

    #[track_caller]
    pub(super) fn wait(&mut self, operation: Operation) -> Result<Status> {
        self.run_until_idle();
        self.take_result(operation)
    }

    /// Dispatches the oldest message of `rank`. Returns false if it has none.
    pub(super) fn deliver_message(&mut self, rank: usize) -> bool {
        let Some((sender, header, payload)) = self.state(rank).inbox.pop_front() else {
            return false;
        };
        self.stacks[rank].dispatch_message(get_index(sender), &header, &payload);
        true
    }

    /// One step of the progress loop, with at most one message. Returns whether anything happened.
    pub(super) fn run_step(&mut self, rank: usize) -> bool {
        if self.state(rank).has_ended {
            return false;
        }
        let (has_message, rank_count) = (self.deliver_message(rank), self.stacks.len());
        let stack = &mut self.stacks[rank];
        let has_probes = stack.detector_mut().has_unsent_probes();
        if has_probes {
            stack.send_probes(rank_count, None);
        }
        has_message | has_probes | (!stack.is_idle() && stack.make_progress())
    }

    pub(super) fn execute_work(&mut self, rank: usize) -> bool {
        self.fabric.borrow_mut().execute_work(rank)
    }

    /// Runs `ranks` and their work requests until nothing happens. Other ranks make no call.
    pub(super) fn run_ranks(&mut self, ranks: &[usize]) {
        let mut run_round = || {
            let run_rank = |&rank: &usize| self.run_step(rank) | self.execute_work(rank);
            ranks.iter().map(run_rank).filter(|&has_progress| has_progress).count() > 0
        };
        assert!((0..MAX_STEP_COUNT).any(|_| !run_round()), "ranks {ranks:?} never become idle");
    }

    pub(super) fn run_until_idle(&mut self) {
        self.run_ranks(&Vec::from_iter(0..self.stacks.len()));
    }

    /// Reports the end of `peer` to `rank`, after its messages. Returns whether any to it were
    /// lost.
    pub(super) fn fail_peer(&mut self, rank: usize, peer: usize, ending: Ending) -> bool {
        self.state(peer).has_ended = true;
        while self.deliver_message(rank) {}
        let (stack, peer) = (&mut self.stacks[rank], get_index(peer));
        let departure = Arc::new(stack.transport().build_departure(peer, ending, String::new()));
        stack.fail_peer(peer, &departure, &Error::Gone(departure.clone()))
    }

    /// Asserts that `rank` has no request, transfer, window or queued message left.
    #[track_caller]
    pub(super) fn assert_quiescent(&self, rank: usize) {
        let stack = &self.stacks[rank];
        assert_eq!(stack.requests().pending_count(), 0, "pending requests of rank {rank}");
        assert!(stack.is_idle() && !stack.has_exposed_memory(), "rank {rank} has state left");
    }
}
