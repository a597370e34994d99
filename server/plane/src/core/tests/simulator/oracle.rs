//! What the simulator knows about one job, and the checks of every result against that.

use std::collections::{BTreeMap, BTreeSet};

use trunkline::simulation::AnyBuffer;
use trunkline::{AccessError, Address, Ending, Error, Handle, Status, Window};

use super::script::{MAX_TRANSFER_BYTES, MessageStream, get_payload};
use super::trace::trace;

/// Fills memory that the library has returned, to expose any later read or write of it.
pub(super) const POISON_BYTE: u8 = 0xc5;
/// A window holds a counter, constant bytes for gets, and a range for the puts of each member.
pub(super) const COUNTER_OFFSET: usize = 0;
pub(super) const CONSTANT_OFFSET: usize = 8;

pub(super) fn get_put_offset(origin: usize) -> usize {
    CONSTANT_OFFSET + (1 + origin) * MAX_TRANSFER_BYTES
}

/// The constant bytes in the window of member `owner_index`.
pub(super) fn get_window_constant(owner_index: usize) -> &'static [u8] {
    get_payload(60_000 + owner_index as u64, MAX_TRANSFER_BYTES)
}

fn is_poisoned(bytes: &[u8]) -> bool {
    bytes.chunks(1024).all(|chunk| *chunk == [POISON_BYTE; 1024][..chunk.len()])
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MemberPhase {
    Joining,
    Running,
    /// Its script and its operations are complete. It still serves its window.
    Idle,
    Revoking,
    Closing,
    Closed,
    Killed,
}

struct MemberRecord {
    address: Address,
    has_short_timeouts: bool,
    phase: MemberPhase,
    /// Kept here so that the effect of a put can be checked when it completes.
    window: Option<Window<AnyBuffer>>,
    handle: Option<Handle>,
    /// The counter's value when the window was revoked.
    final_counter: Option<u64>,
    /// The increments of its counter that were started, and the values that they returned.
    increment_count: u64,
    fetched_values: BTreeSet<u64>,
}

impl MemberRecord {
    fn read_counter(&self) -> Option<u64> {
        self.final_counter.or_else(|| {
            let mut counter = [0];
            self.window.as_ref()?.read(COUNTER_OFFSET, &mut counter).unwrap();
            Some(counter[0])
        })
    }
}

pub(super) struct JobOracle {
    job_index: usize,
    members: Vec<MemberRecord>,
    message_lengths: BTreeMap<MessageStream, Vec<usize>>,
    /// The sequence number that each stream must deliver next.
    next_sequences: BTreeMap<MessageStream, usize>,
    /// The matched messages of each stream that were reported lost since its last delivery.
    lost_counts: BTreeMap<MessageStream, usize>,
    /// Whether a member has been killed, or has seen a failure.
    is_degraded: bool,
    released_buffers: Vec<AnyBuffer>,
}

impl JobOracle {
    pub(super) fn new(
        job_index: usize,
        message_lengths: BTreeMap<MessageStream, Vec<usize>>,
    ) -> Self {
        Self {
            job_index,
            members: Vec::new(),
            message_lengths,
            next_sequences: BTreeMap::new(),
            lost_counts: BTreeMap::new(),
            is_degraded: false,
            released_buffers: Vec::new(),
        }
    }

    pub(super) fn add_member(&mut self, address: Address, has_short_timeouts: bool) {
        self.members.push(MemberRecord {
            address,
            has_short_timeouts,
            phase: MemberPhase::Joining,
            window: None,
            handle: None,
            final_counter: None,
            increment_count: 0,
            fetched_values: BTreeSet::new(),
        });
    }

    pub(super) fn list_addresses(&self) -> Vec<Address> {
        self.members.iter().map(|member| member.address).collect()
    }

    pub(super) fn get_phase(&self, member: usize) -> MemberPhase {
        self.members[member].phase
    }

    pub(super) fn set_phase(&mut self, member: usize, phase: MemberPhase) {
        trace!("job {} member {member}: {phase:?}", self.job_index);
        self.members[member].phase = phase;
        self.is_degraded |= phase == MemberPhase::Killed;
    }

    pub(super) fn have_all_reached(&self, phase: MemberPhase) -> bool {
        self.members.iter().all(|member| member.phase >= phase)
    }

    pub(super) fn is_degraded(&self) -> bool {
        self.is_degraded
    }

    pub(super) fn get_message_len(&self, stream: MessageStream, sequence: usize) -> usize {
        self.message_lengths[&stream][sequence]
    }

    pub(super) fn get_message(&self, stream: MessageStream, sequence: usize) -> &'static [u8] {
        stream.get_payload(self.job_index, sequence, self.get_message_len(stream, sequence))
    }

    /// Checks that a received message is the next of its stream, and has the bytes that were sent.
    pub(super) fn check_message(&mut self, stream: MessageStream, status: Status, buffer: &[u8]) {
        let (sequence, next_sequence) =
            (status.tag as u32 as usize, self.next_sequences.entry(stream).or_default());
        let lost_count = self.lost_counts.entry(stream).or_default();
        assert!(
            (*next_sequence..=*next_sequence + *lost_count).contains(&sequence),
            "{stream:?} delivered message {sequence}; expected {next_sequence}, after {lost_count} lost ones"
        );
        *lost_count -= sequence - *next_sequence;
        *next_sequence = sequence + 1;
        let expected = self.get_message(stream, sequence);
        assert!(
            buffer[..status.len] == *expected,
            "message {sequence} of {stream:?} has wrong bytes"
        );
    }

    /// Records that a receive failed after it had matched a message of `stream`.
    pub(super) fn record_lost_message(&mut self, stream: MessageStream) {
        *self.lost_counts.entry(stream).or_default() += 1;
    }

    pub(super) fn add_window(&mut self, owner_index: usize, window: Window<AnyBuffer>) {
        self.members[owner_index].handle = Some(window.handle());
        self.members[owner_index].window = Some(window);
    }

    /// `None` until `owner_index` has exposed its window.
    pub(super) fn get_handle(&self, owner_index: usize) -> Option<Handle> {
        self.members[owner_index].handle
    }

    pub(super) fn take_window(&mut self, owner_index: usize) -> Option<Window<AnyBuffer>> {
        self.members[owner_index].window.take()
    }

    pub(super) fn record_revoked_window(&mut self, owner_index: usize, buffer: &[u8]) {
        let counter = buffer[COUNTER_OFFSET..].first_chunk().unwrap();
        self.members[owner_index].final_counter = Some(u64::from_ne_bytes(*counter));
    }

    /// Checks that the range of `origin` in the window of `target` holds `expected`, followed by
    /// poison, and poisons it again.
    pub(super) fn check_put_range(&mut self, origin: usize, target: usize, expected: &[u8]) {
        let Some(window) = &mut self.members[target].window else { return };
        let mut bytes = vec![0; MAX_TRANSFER_BYTES];
        window.read(get_put_offset(origin), &mut bytes).unwrap();
        let (written_bytes, remaining_bytes) = bytes.split_at_mut(expected.len());
        assert!(
            written_bytes == expected,
            "a put from member {origin} to {target} wrote wrong bytes"
        );
        assert!(
            is_poisoned(remaining_bytes),
            "a put from member {origin} to {target} wrote after completion"
        );
        written_bytes.fill(POISON_BYTE);
        window.write(get_put_offset(origin), written_bytes).unwrap();
    }

    pub(super) fn record_increment(&mut self, target: usize) {
        self.members[target].increment_count += 1;
    }

    /// Whether an increment of the counter of `target` has been applied, but has not completed.
    pub(super) fn has_unreported_increment(&self, target: usize) -> bool {
        let member = &self.members[target];
        member.read_counter() > Some(member.fetched_values.len() as u64)
    }

    pub(super) fn check_fetched_value(&mut self, target: usize, value: u64) {
        let MemberRecord { increment_count, fetched_values, .. } = &mut self.members[target];
        assert!(
            value < *increment_count && fetched_values.insert(value),
            "an atomic on member {target} fetched {value}, after {increment_count} increments that \
             fetched {fetched_values:?}"
        );
    }

    /// Poisons a buffer that the library has returned, and checks at the end that it is unchanged.
    pub(super) fn retain_released_buffer(&mut self, mut buffer: AnyBuffer) {
        buffer.fill(POISON_BYTE);
        self.released_buffers.push(buffer);
    }

    /// Checks that an injected fault justifies the report that `member` has ended as `ending`.
    /// `may_have_left` says whether the member may leave even in a job without faults.
    pub(super) fn check_departure(&mut self, member: usize, ending: Ending, may_have_left: bool) {
        let phase = self.members[member].phase;
        let can_time_out = self.members.iter().any(|member| member.has_short_timeouts);
        let is_expected = match ending {
            Ending::Died => phase == MemberPhase::Killed,
            Ending::Lost => can_time_out,
            // A restarted service does not know how an endpoint ended.
            Ending::Left if phase < MemberPhase::Closing => can_time_out && self.is_degraded,
            Ending::Left => may_have_left || self.is_degraded,
        };
        assert!(is_expected, "member {member} is reported as {ending:?}, but is {phase:?}");
        self.is_degraded |= ending != Ending::Left;
    }

    /// Checks that an injected fault justifies an error of `member` other than a departure.
    /// `passive_target` is the member that the operation addresses, if that does not wait for it.
    pub(super) fn check_error(
        &mut self,
        member: usize,
        error: &Error,
        passive_target: Option<usize>,
    ) {
        let is_expected = match (error, passive_target) {
            (Error::ServiceLost(_), _) => {
                self.is_degraded = true;
                self.members[member].has_short_timeouts
            }
            (Error::Cancelled, None) => self.is_degraded,
            (Error::Access(AccessError::Revoked), Some(target)) => {
                let target = &self.members[target];
                target.phase >= MemberPhase::Revoking || target.has_short_timeouts
            }
            _ => false,
        };
        assert!(is_expected, "no fault justifies this error of member {member}: {error}");
    }

    /// The checks that hold once nothing is in flight.
    pub(super) fn check_final_state(&self) {
        for (index, member) in self.members.iter().enumerate() {
            let counter = member.read_counter();
            let expected = member.fetched_values.len() as u64..=member.increment_count;
            assert!(
                counter.is_none_or(|counter| expected.contains(&counter)),
                "the counter of member {index} is {counter:?}; expected {expected:?}"
            );
        }
        let is_unchanged = self.released_buffers.iter().all(|buffer| is_poisoned(buffer));
        assert!(is_unchanged, "a buffer was written after the library had returned it");
    }
}
