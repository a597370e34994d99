//! One-sided access and atomics, on one window on the heap and one in a region.
//!
//! A window holds a counter for each rank, then a slot for each rank's puts, then constant bytes.

use std::ops::RangeInclusive;

use rand::RngExt;
use trunkline::{Buffer, Handle, Request, Window};
use trunkline_tests::pattern;

use super::buffers::{Memory, choose_length, verify_bytes, verify_pattern};
use super::session::Session;
use crate::history::{Event, MemoryKind, Operation, record_event};
use crate::plan::JobPlan;

/// Outside the tags of the message streams.
const HANDLES_TAG: u64 = 1 << 40;
const WINDOW_KINDS: [MemoryKind; 2] = [MemoryKind::Heap, MemoryKind::Region];
const WORD_BYTES: usize = 8;
const MAX_RANKS: usize = 4;
const SLOT_BYTES: usize = 72 << 10;
const CONSTANT_OFFSET: usize = get_slot_offset(MAX_RANKS);
/// Successive puts to a slot cycle through this many patterns.
const PUT_VERSIONS: u64 = 3;

const fn get_slot_offset(origin: usize) -> usize {
    MAX_RANKS * WORD_BYTES + origin * SLOT_BYTES
}

/// With `origin == owner`, the seed of the window's constant bytes.
fn derive_seed(
    plan: &JobPlan,
    owner: usize,
    window: MemoryKind,
    origin: usize,
    version: u64,
) -> u64 {
    plan.derive_random(&[owner as u64, window as u64, origin as u64, version]).random()
}

pub struct Windows {
    heap: Window<Vec<u8>>,
    region: Window<Buffer<u8>>,
    /// The sends and receives of handles that have not completed.
    exchanges: Vec<(Operation, Request<Vec<Handle>>)>,
    targets: Vec<Target>,
}

/// A window of another rank.
struct Target {
    peer: usize,
    window: MemoryKind,
    handle: Handle,
    put_count: u64,
    /// The values that this rank's counter may have. Each atomic that fails adds one.
    counter: RangeInclusive<u64>,
}

impl Windows {
    /// Exposes both windows, and starts to exchange handles with every peer.
    pub fn expose(session: &mut Session) -> Option<Self> {
        let (plan, rank, len) = (session.plan, session.rank, CONSTANT_OFFSET + SLOT_BYTES);
        assert!(plan.nodes.len() <= MAX_RANKS);
        let (heap, region) = session.call(Operation::LocalCall, |endpoint| {
            let (mut heap, mut region) = (vec![0; len], endpoint.alloc(len)?);
            for (bytes, window) in [&mut heap[..], &mut region[..]].into_iter().zip(WINDOW_KINDS) {
                let seed = derive_seed(plan, rank, window, rank, 0);
                pattern::fill(&mut bytes[CONSTANT_OFFSET..], seed);
            }
            Ok((endpoint.expose_mut(heap)?, endpoint.expose_mut(region)?))
        })?;
        let handles = vec![heap.handle(), region.handle()];
        let mut exchanges = Vec::new();
        for peer in session.list_peers() {
            let (send, receive) =
                (Operation::SendHandles { peer }, Operation::ReceiveHandles { peer });
            record_event(Event::Started(send));
            record_event(Event::Started(receive));
            let (peer, endpoint) = (session.get_peer(peer), session.get_endpoint());
            exchanges.push((send, endpoint.isend(peer, HANDLES_TAG, handles.clone())));
            exchanges.push((receive, endpoint.irecv(peer, HANDLES_TAG, handles.clone())));
        }
        Some(Self { heap, region, exchanges, targets: Vec::new() })
    }

    pub fn is_done(&self) -> bool {
        self.exchanges.is_empty()
    }

    pub fn advance(&mut self, session: &mut Session, is_finishing: bool) {
        while let Some(index) =
            self.exchanges.iter().position(|(_, request)| session.get_endpoint().test(request))
        {
            let (operation, request) = self.exchanges.swap_remove(index);
            let (result, handles) = session.get_endpoint().wait(request);
            if session.complete(operation, result).is_some()
                && let Operation::ReceiveHandles { peer } = operation
            {
                let create_target = |(window, handle)| Target {
                    peer,
                    window,
                    handle,
                    put_count: 0,
                    counter: 0..=0,
                };
                self.targets.extend(WINDOW_KINDS.into_iter().zip(handles).map(create_target));
            }
        }
        // A peer revokes its windows once it has the last message, so none may be accessed then.
        if is_finishing || self.targets.is_empty() {
            return;
        }
        let index = session.random.random_range(0..self.targets.len());
        let target = &mut self.targets[index];
        match session.random.random_range(0..10) {
            0 => target.put_and_get(session),
            1 => target.get_constant(session),
            2..6 => target.increment_counter(session),
            _ => {}
        }
    }

    /// Revokes both windows, and records what the other ranks have left in them.
    pub fn revoke(self, session: &mut Session) {
        let heap = session.call(Operation::Revoke, |endpoint| endpoint.revoke(self.heap));
        let region = session.call(Operation::Revoke, |endpoint| endpoint.revoke(self.region));
        let memories = [heap.map(Memory::Heap), region.map(Memory::Region)];
        for (memory, window) in memories.into_iter().zip(WINDOW_KINDS) {
            let Some(memory) = memory else { continue };
            for origin in session.list_peers() {
                let value = u64::from_ne_bytes(memory.as_chunks().0[origin]);
                record_event(Event::Counter { origin, window, value });
                inspect_slot(
                    session,
                    &memory[get_slot_offset(origin)..][..SLOT_BYTES],
                    window,
                    origin,
                );
            }
            session.quarantine.add(memory, Operation::Revoke, false);
        }
    }
}

/// Records any byte in `slot` that none of the puts of `origin` holds at its offset.
fn inspect_slot(session: &Session, slot: &[u8], window: MemoryKind, origin: usize) {
    let seeds = (0..PUT_VERSIONS)
        .map(|version| derive_seed(session.plan, session.rank, window, origin, version));
    let mut versions: Vec<_> = seeds.map(|seed| pattern::generate(SLOT_BYTES, seed)).collect();
    versions.push(vec![0; SLOT_BYTES]);
    let is_foreign = |&offset: &usize| versions.iter().all(|bytes| bytes[offset] != slot[offset]);
    if let Some(offset) = (0..SLOT_BYTES).find(is_foreign) {
        record_event(Event::ForeignByte { origin, window, offset });
    }
}

impl Target {
    fn get_range(
        &self,
        session: &mut Session,
        offset: usize,
        len: usize,
        verify_data: impl FnOnce(&[u8], Operation),
    ) {
        let operation = Operation::Get { peer: self.peer, window: self.window };
        let mut memory = session.allocate(len);
        let result =
            session.call(operation, |endpoint| endpoint.get(&self.handle, offset, &mut memory));
        if result.is_some() {
            verify_data(&memory, operation);
        }
        session.quarantine.add(memory, operation, result.is_some());
    }

    fn get_constant(&self, session: &mut Session) {
        let len = choose_length(&mut session.random).min(SLOT_BYTES);
        let start = session.random.random_range(0..=SLOT_BYTES - len);
        let seed = derive_seed(session.plan, self.peer, self.window, self.peer, 0);
        self.get_range(session, CONSTANT_OFFSET + start, len, |bytes, operation| {
            verify_bytes(bytes, &pattern::generate(start + len, seed)[start..], operation);
        });
    }

    fn put_and_get(&mut self, session: &mut Session) {
        let operation = Operation::Put { peer: self.peer, window: self.window };
        let (offset, version) = (get_slot_offset(session.rank), self.put_count % PUT_VERSIONS);
        let seed = derive_seed(session.plan, self.peer, self.window, session.rank, version);
        let len = choose_length(&mut session.random).min(SLOT_BYTES);
        let mut memory = session.allocate(len);
        pattern::fill(&mut memory, seed);
        self.put_count += 1;
        let result =
            session.call(operation, |endpoint| endpoint.put(&self.handle, offset, &memory));
        session.quarantine.add(memory, operation, result.is_some());
        if result.is_some() {
            self.get_range(session, offset, len, |bytes, operation| {
                verify_pattern(bytes, len, seed, operation)
            });
        }
    }

    fn increment_counter(&mut self, session: &mut Session) {
        let operation = Operation::Atomic { peer: self.peer, window: self.window };
        let (offset, (low, high)) = (session.rank * WORD_BYTES, self.counter.clone().into_inner());
        // The other atomics increment it too, provided that its value is known.
        let choice = if low == high { session.random.random_range(0..3) } else { 0 };
        let previous = session.call(operation, |endpoint| match choice {
            0 => endpoint.fetch_add(&self.handle, offset, 1),
            1 => endpoint.swap(&self.handle, offset, low + 1),
            _ => endpoint.compare_swap(&self.handle, offset, low, low + 1),
        });
        self.counter = previous.map_or(low..=high + 1, |previous| {
            assert!(
                self.counter.contains(&previous),
                "wrong value from {operation:?}: {previous}, expected {:?}",
                self.counter
            );
            previous + 1..=previous + 1
        });
    }
}
