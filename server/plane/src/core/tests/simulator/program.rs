//! The program of one simulated process: it starts its script's actions on the production client,
//! and passes every result to the job's oracle.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rand::RngExt;
use rand::rngs::SmallRng;
use trunkline::simulation::{AnyBuffer, SimulatedEndpoint};
use trunkline::{
    Address, Collective, Error, Peer, RecvTag, Request, Running, SendTag, Source, Status, Sum,
    TransferRange,
};

use super::oracle::{
    CONSTANT_OFFSET, COUNTER_OFFSET, JobOracle, MemberPhase, POISON_BYTE, get_put_offset,
    get_window_constant,
};
use super::script::{Action, CollectiveKind, MAX_TRANSFER_BYTES, MessageStream, get_payload};
use super::trace::trace;

/// Set in the tags of wildcard streams. The low 32 bits of a tag are the sequence number.
const WILDCARD_TAG: u64 = 1 << 32;
const UNMATCHED_TAG: u64 = 2 << 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum OperationKind {
    Send {
        receiver: usize,
    },
    CancelledSend {
        target: usize,
    },
    /// `sender` is `None` for a receive from any source.
    Receive {
        sender: Option<usize>,
    },
    Put {
        target: usize,
        payload_key: u64,
    },
    Get {
        target: usize,
        offset: usize,
    },
    FetchAdd {
        target: usize,
    },
    Revoke,
}

pub(super) struct Program {
    /// First, so that its drop, which is the process's death, precedes those of the requests.
    endpoint: SimulatedEndpoint,
    /// Its index in the job.
    member: usize,
    /// By member index, once the job has started.
    peers: Vec<Peer>,
    random: SmallRng,
    /// Whether it closes without waiting for the other members to become idle.
    closes_early: bool,
    /// In the order in which they were started.
    operations: Vec<(OperationKind, Request<AnyBuffer>)>,
    /// Each with its expected result.
    collectives: VecDeque<(Running<Vec<u64>>, Vec<u64>)>,
    /// The messages that it has sent, or the receives that it has posted, on each stream.
    started_counts: BTreeMap<MessageStream, usize>,
    /// The targets to which a put is in flight or has failed, so that its range may change.
    unsettled_put_targets: BTreeSet<usize>,
    has_cancelled_wildcards: bool,
}

impl Program {
    pub(super) fn new(endpoint: SimulatedEndpoint, member: usize, mut random: SmallRng) -> Self {
        Self {
            endpoint,
            member,
            peers: Vec::new(),
            closes_early: random.random_bool(0.3),
            random,
            operations: Vec::new(),
            collectives: VecDeque::new(),
            started_counts: BTreeMap::new(),
            unsettled_put_targets: BTreeSet::new(),
            has_cancelled_wildcards: false,
        }
    }

    pub(super) fn endpoint_mut(&mut self) -> &mut SimulatedEndpoint {
        &mut self.endpoint
    }

    pub(super) fn describe_pending_operations(&self) -> String {
        let kinds: Vec<_> = self.operations.iter().map(|(kind, _)| kind).collect();
        format!("{} collectives and {kinds:?}", self.collectives.len())
    }

    /// A zeroed buffer on the heap or in a region.
    fn allocate_buffer(&mut self, len: usize) -> AnyBuffer {
        // A failed endpoint cannot allocate regions.
        let region = self.random.random_bool(0.5).then(|| self.endpoint.alloc(len).ok());
        region.flatten().map_or_else(|| AnyBuffer::Heap(vec![0; len]), AnyBuffer::Region)
    }

    fn copy_to_buffer(&mut self, bytes: &[u8]) -> AnyBuffer {
        let mut buffer = self.allocate_buffer(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    /// Continues to join. Once the job runs, connects to its members and exposes a window.
    pub(super) fn poll_join(&mut self, oracle: &mut JobOracle) {
        match self.endpoint.poll_start() {
            Ok(false) => return,
            Ok(true) => {}
            Err(error) => {
                oracle.check_error(self.member, &error, None);
                return oracle.set_phase(self.member, MemberPhase::Killed);
            }
        }
        let addresses = oracle.list_addresses();
        self.peers =
            addresses.iter().map(|address| self.endpoint.connect(address).unwrap()).collect();
        let mut buffer = self.allocate_buffer(get_put_offset(addresses.len()));
        buffer[CONSTANT_OFFSET..get_put_offset(0)]
            .copy_from_slice(get_window_constant(self.member));
        buffer[get_put_offset(0)..].fill(POISON_BYTE);
        oracle.add_window(self.member, self.endpoint.expose_mut(buffer).unwrap());
        oracle.set_phase(self.member, MemberPhase::Running);
    }

    /// `foreign_rank` is a rank of another job, if there is one.
    pub(super) fn start_action(
        &mut self,
        action: Action,
        oracle: &mut JobOracle,
        foreign_rank: Option<Address>,
    ) {
        match action {
            Action::Send { stream, count } => {
                (0..count).for_each(|_| self.start_send(stream, oracle))
            }
            Action::Receive { stream, count } => {
                (0..count).for_each(|_| self.start_receive(stream, oracle));
            }
            Action::Put { target, len } => self.start_put(target, len, oracle),
            Action::Get { target, len } => self.start_get(target, len, oracle),
            Action::FetchAdd { target } => self.start_fetch_add(target, oracle),
            Action::SendAndCancel { target, len } => {
                let (tag, data) =
                    (SendTag::new(UNMATCHED_TAG).synchronous(), self.allocate_buffer(len));
                let request = self.endpoint.isend(self.peers[target], tag, data);
                self.endpoint.cancel(&request);
                self.operations.push((OperationKind::CancelledSend { target }, request));
            }
            Action::Collective { kind, element_count } => {
                self.start_collective(kind, element_count)
            }
            Action::ConnectToForeignRank => {
                if let Some(address) = foreign_rank {
                    let result = self.endpoint.connect(&address);
                    assert!(result.is_err(), "{address} of another job is peer {result:?}");
                }
            }
        }
    }

    fn start_collective(&mut self, kind: CollectiveKind, element_count: usize) {
        let (world, rank, size) = (self.endpoint.world(), self.member, self.peers.len());
        // Block `block` of the input of rank `source`.
        let get_block = |source: usize, block: usize| {
            (0..element_count)
                .map(move |index| (index + (1 << (16 + source)) + (block << 32)) as u64)
        };
        let input = get_block(rank, 0).collect();
        let (collective, expected) = match kind {
            CollectiveKind::Allreduce => {
                let sums = (0..element_count)
                    .map(|index| (index * size + (((1 << size) - 1) << 16)) as u64);
                (Collective::allreduce(&world, input, Sum), sums.collect())
            }
            CollectiveKind::Broadcast { root } => {
                (Collective::broadcast(&world, root, input), get_block(root, 0).collect())
            }
            CollectiveKind::Alltoall => {
                let input: Vec<_> = (0..size).flat_map(|block| get_block(rank, block)).collect();
                let expected = (0..size).flat_map(|source| get_block(source, rank)).collect();
                (Collective::alltoall(&world, input, vec![0; size * element_count]), expected)
            }
        };
        self.collectives.push_back((self.endpoint.start(collective), expected));
    }

    fn take_sequence(&mut self, stream: MessageStream) -> usize {
        let count = self.started_counts.entry(stream).or_default();
        std::mem::replace(count, *count + 1)
    }

    fn start_send(&mut self, stream: MessageStream, oracle: &JobOracle) {
        let sequence = self.take_sequence(stream);
        let data = self.copy_to_buffer(oracle.get_message(stream, sequence));
        let tag = SendTag::new(u64::from(stream.is_wildcard) * WILDCARD_TAG + sequence as u64);
        let tag = if self.random.random_bool(0.1) { tag.synchronous() } else { tag };
        let request = self.endpoint.isend(self.peers[stream.receiver], tag, data);
        // A send whose request is dropped must still be delivered.
        if self.random.random_bool(0.95) {
            self.operations.push((OperationKind::Send { receiver: stream.receiver }, request));
        }
    }

    fn start_receive(&mut self, stream: MessageStream, oracle: &JobOracle) {
        let sequence = self.take_sequence(stream);
        let sender = (!stream.is_wildcard).then_some(stream.sender);
        let (source, tag, len) = match sender {
            Some(sender) => {
                (Source::Peer(self.peers[sender]), 0, oracle.get_message_len(stream, sequence))
            }
            None => (Source::Any, WILDCARD_TAG, MAX_TRANSFER_BYTES),
        };
        let (tag, buffer) =
            (RecvTag::new(tag).ignoring(u32::MAX.into()), self.allocate_buffer(len));
        let request = self.endpoint.irecv(source, tag, buffer);
        self.operations.push((OperationKind::Receive { sender }, request));
    }

    fn start_put(&mut self, target: usize, len: usize, oracle: &mut JobOracle) {
        let Some(handle) = oracle.get_handle(target) else { return };
        if self.unsettled_put_targets.insert(target) {
            oracle.check_put_range(self.member, target, &[]);
            let payload_key = self.random.random();
            let data = self.copy_to_buffer(get_payload(payload_key, len));
            let ranges = self.split_into_ranges(get_put_offset(self.member), len);
            let request = self.endpoint.iput(&handle, &ranges, data, None);
            self.operations.push((OperationKind::Put { target, payload_key }, request));
        }
    }

    fn start_get(&mut self, target: usize, len: usize, oracle: &JobOracle) {
        let Some(handle) = oracle.get_handle(target) else { return };
        let offset = self.random.random_range(0..=MAX_TRANSFER_BYTES - len);
        let buffer = self.allocate_buffer(len);
        let ranges = self.split_into_ranges(CONSTANT_OFFSET + offset, len);
        let request = self.endpoint.iget(&handle, &ranges, buffer, None);
        self.operations.push((OperationKind::Get { target, offset }, request));
    }

    /// Covers `len` bytes at `offset` in a window with one range, a few, or many.
    fn split_into_ranges(&mut self, offset: usize, len: usize) -> Vec<TransferRange> {
        let range_count = [1, 1, 3, 20][self.random.random_range(0..4)];
        let range_bytes = len.div_ceil(range_count).max(1);
        let build_range = |start| (start, offset + start, range_bytes.min(len - start)).into();
        (0..len).step_by(range_bytes).map(build_range).collect()
    }

    fn start_fetch_add(&mut self, target: usize, oracle: &mut JobOracle) {
        let Some(handle) = oracle.get_handle(target) else { return };
        oracle.record_increment(target);
        let request = self.endpoint.start_fetch_add(&handle, COUNTER_OFFSET as u64, 1);
        self.operations.push((OperationKind::FetchAdd { target }, request));
    }

    /// Checks every result that is available. Returns the number of operations that succeeded.
    pub(super) fn collect_results(&mut self, oracle: &mut JobOracle) -> usize {
        while let Some(departure) = self.endpoint.next_departure() {
            oracle.check_departure(self.find_member(departure.peer), departure.ending, true);
        }
        if let Err(error) = self.endpoint.check_health() {
            self.check_error(&error, None, oracle);
        }
        let (mut index, mut success_count, mut blocked_kinds) = (0, 0, Vec::new());
        while let Some(&(kind, ref request)) = self.operations.get(index) {
            // Receives complete in any order, but are checked in the order in which they match.
            if blocked_kinds.contains(&kind) || !self.endpoint.is_complete(request) {
                blocked_kinds.extend(matches!(kind, OperationKind::Receive { .. }).then_some(kind));
                index += 1;
                continue;
            }
            let (result, buffer) = self.endpoint.wait(self.operations.remove(index).1);
            trace!("{}: {kind:?} gave {result:?}", self.endpoint.address());
            match result {
                Ok(status) => {
                    self.check_success(kind, status, &buffer, oracle);
                    success_count += 1;
                }
                Err(error) => self.check_failure(kind, &error, oracle),
            }
            if kind == OperationKind::Revoke {
                oracle.record_revoked_window(self.member, &buffer);
            }
            oracle.retain_released_buffer(buffer);
        }
        self.collect_collectives(oracle);
        success_count
    }

    fn collect_collectives(&mut self, oracle: &mut JobOracle) {
        while let Some((collective, _)) = self.collectives.front()
            && self.endpoint.has_result(collective)
        {
            let (collective, expected) = self.collectives.pop_front().unwrap();
            match self.endpoint.finish(collective) {
                Ok(values) => assert!(
                    values == expected,
                    "a collective gave member {} wrong values",
                    self.member
                ),
                Err(error) => {
                    // The process exits, as an MPI program would.
                    self.check_error(&error, None, oracle);
                    return oracle.set_phase(self.member, MemberPhase::Killed);
                }
            }
        }
    }

    fn find_member(&self, peer: Peer) -> usize {
        let member = self.peers.iter().position(|&other_peer| other_peer == peer);
        member.unwrap_or_else(|| panic!("peer {peer} is not a member of the job"))
    }

    fn build_incoming_stream(&self, sender: Option<usize>, source: Peer) -> MessageStream {
        let (is_wildcard, source) = (sender.is_none(), self.find_member(source));
        assert_eq!(sender.unwrap_or(source), source, "a receive matched another member's message");
        MessageStream { sender: source, receiver: self.member, is_wildcard }
    }

    fn check_success(
        &mut self,
        kind: OperationKind,
        status: Status,
        buffer: &[u8],
        oracle: &mut JobOracle,
    ) {
        match kind {
            OperationKind::Send { .. } | OperationKind::Revoke => {}
            // Only the receiver's close, which discards unmatched messages, completes it.
            OperationKind::CancelledSend { target } => {
                let phase = oracle.get_phase(target);
                assert!(
                    phase >= MemberPhase::Closing,
                    "member {target} is {phase:?}, but took an unmatched message"
                );
            }
            OperationKind::Receive { sender } => {
                oracle.check_message(
                    self.build_incoming_stream(sender, status.source),
                    status,
                    buffer,
                );
            }
            OperationKind::Put { target, payload_key } => {
                oracle.check_put_range(self.member, target, get_payload(payload_key, buffer.len()));
                self.unsettled_put_targets.remove(&target);
            }
            OperationKind::Get { target, offset } => {
                let expected = &get_window_constant(target)[offset..][..buffer.len()];
                assert!(buffer == expected, "a get from member {target} read wrong bytes");
            }
            OperationKind::FetchAdd { target } => {
                oracle.check_fetched_value(target, status.immediate.unwrap());
            }
        }
    }

    fn check_failure(&self, kind: OperationKind, error: &Error, oracle: &mut JobOracle) {
        let passive_target = match kind {
            OperationKind::CancelledSend { .. } if matches!(error, Error::Cancelled) => return,
            OperationKind::CancelledSend { target }
            | OperationKind::Put { target, .. }
            | OperationKind::Get { target, .. }
            | OperationKind::FetchAdd { target } => Some(target),
            _ => None,
        };
        self.check_error(error, passive_target, oracle);
        match (kind, error) {
            (OperationKind::Receive { sender }, Error::Gone(departure))
                if departure.has_lost_message() =>
            {
                oracle.record_lost_message(self.build_incoming_stream(sender, departure.peer));
            }
            // This error does not say whether the receive had matched.
            (OperationKind::Receive { sender }, Error::ServiceLost(_)) => {
                for source in
                    (0..self.peers.len()).filter(|&source| sender.unwrap_or(source) == source)
                {
                    oracle.record_lost_message(
                        self.build_incoming_stream(sender, self.peers[source]),
                    );
                }
            }
            _ => {}
        }
    }

    fn check_error(&self, error: &Error, passive_target: Option<usize>, oracle: &mut JobOracle) {
        let Error::Gone(departure) = error else {
            return oracle.check_error(self.member, error, passive_target);
        };
        let member = self.find_member(departure.peer);
        oracle.check_departure(member, departure.ending, passive_target == Some(member));
    }

    /// Takes the next step from a complete script towards the close. Returns whether it took one.
    pub(super) fn advance_shutdown(&mut self, oracle: &mut JobOracle) -> bool {
        // In a degraded job a send's receive may have been cancelled. The receiver's close ends it.
        let may_outlast_script =
            |kind| oracle.is_degraded() && matches!(kind, OperationKind::Send { .. });
        let is_idle = self.collectives.is_empty()
            && self.operations.iter().all(|(kind, _)| may_outlast_script(*kind));
        let next_phase = match oracle.get_phase(self.member) {
            MemberPhase::Running if is_idle => MemberPhase::Idle,
            MemberPhase::Running => return oracle.is_degraded() && self.cancel_wildcard_receives(),
            MemberPhase::Idle
                if self.closes_early
                    || oracle.is_degraded()
                    || oracle.have_all_reached(MemberPhase::Idle) =>
            {
                let request = self.endpoint.start_revoke(oracle.take_window(self.member).unwrap());
                self.operations.push((OperationKind::Revoke, request));
                MemberPhase::Revoking
            }
            MemberPhase::Revoking if is_idle => {
                self.endpoint.start_close();
                MemberPhase::Closing
            }
            _ => return false,
        };
        oracle.set_phase(self.member, next_phase);
        true
    }

    /// No departure fails a receive from any source in an open job. Returns false if repeated.
    fn cancel_wildcard_receives(&mut self) -> bool {
        if std::mem::replace(&mut self.has_cancelled_wildcards, true) {
            return false;
        }
        for (kind, request) in &self.operations {
            if *kind == (OperationKind::Receive { sender: None }) {
                self.endpoint.cancel(request);
            }
        }
        true
    }

    pub(super) fn poll_close(&mut self, oracle: &mut JobOracle) {
        if let Some(result) = self.endpoint.poll_close() {
            result.unwrap_or_else(|error| self.check_error(&error, None, oracle));
            oracle.set_phase(self.member, MemberPhase::Closed);
        }
    }
}
