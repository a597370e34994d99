//! The messages that an endpoint has written to a direct connection and not seen acknowledged.
//!
//! They are in its send pool, but no engine has been given them. A replay log lists them, so that an
//! engine can *adopt* them and send them through the trunk: at the endpoint's request, or without
//! its help when the connection has failed or the endpoint has ended.
//!
//! One word holds a log's state. The endpoint changes it only by compare-and-swap, and the engine
//! freezes it with one atomic OR. So the endpoint never frees a slot that the engine has adopted,
//! and the engine never waits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use zerocopy::FromBytes;

use super::command::check_pool_range;
use super::entry::{join_halves, split_halves};
use crate::Malformed;
use crate::ids::{FlowId, SequenceNumber};
use crate::limits::{MAX_DIRECT_CONNECTIONS, MAX_FLOWS};

/// The messages that one log can list.
pub const REPLAY_LOG_CAPACITY: u32 = 256;

const FLOW_SHIFT: u32 = u32::BITS;
const COUNT_SHIFT: u32 = FLOW_SHIFT + MAX_FLOWS.ilog2();
const COUNT_MASK: u64 = 2 * REPLAY_LOG_CAPACITY as u64 - 1;
const ACTIVE: u64 = 1 << 62;
const FROZEN: u64 = 1 << 63;
const _: () = assert!(MAX_FLOWS.is_power_of_two() && COUNT_MASK << COUNT_SHIFT < ACTIVE);

/// The state of a log that is in use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogState {
    /// The flow of its messages.
    pub flow: FlowId,
    /// The sequence number of its first message.
    pub first: SequenceNumber,
    /// The number of its messages.
    pub count: u32,
}

impl LogState {
    /// The sequence number after its last message.
    #[inline]
    pub fn get_end(self) -> SequenceNumber {
        self.first.wrapping_add(self.count)
    }

    #[inline]
    fn pack(self) -> u64 {
        let flow_and_first = u64::from(self.flow.0) << FLOW_SHIFT | u64::from(self.first.0);
        ACTIVE | u64::from(self.count) << COUNT_SHIFT | flow_and_first
    }

    fn unpack(word: u64) -> Option<Self> {
        (word & ACTIVE != 0).then_some(Self {
            flow: FlowId((word >> FLOW_SHIFT) as u32 % MAX_FLOWS),
            first: SequenceNumber(word as u32),
            count: (word >> COUNT_SHIFT & COUNT_MASK) as u32,
        })
    }
}

/// The state words of a port's logs. They are apart from the entries, so that an engine touches no
/// further page for an endpoint that has never used a log.
pub type LogStates = [AtomicU64; MAX_DIRECT_CONNECTIONS];

/// The offset in the send pool and the length of each message of one log, by sequence number.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct LogEntries([AtomicU64; REPLAY_LOG_CAPACITY as usize]);

/// One log of a port.
#[derive(Clone, Copy)]
pub struct ReplayLog<'a> {
    word: &'a AtomicU64,
    entries: &'a LogEntries,
}

impl<'a> ReplayLog<'a> {
    #[inline]
    pub(super) fn new(word: &'a AtomicU64, entries: &'a LogEntries) -> Self {
        Self { word, entries }
    }

    /// Its state, or `None` if it is free.
    pub fn read_state(self) -> Option<LogState> {
        // Pairs with the store in `release`.
        LogState::unpack(self.word.load(Acquire))
    }

    /// Makes it free. The engine calls this when it has read the entries, and the endpoint when no
    /// engine knows the flow any more.
    pub fn release(self) {
        self.word.store(0, Release);
    }

    #[inline]
    fn get_entry(self, sequence: SequenceNumber) -> &'a AtomicU64 {
        &self.entries.0[(sequence.0 % REPLAY_LOG_CAPACITY) as usize]
    }

    /// For the endpoint: starts to use a free log.
    pub fn activate(self, state: LogState) {
        self.word.store(state.pack(), Release);
    }

    /// For the endpoint: appends a message to a log that is not full, and updates `state`. Returns
    /// false if an engine has frozen the log.
    #[inline]
    pub fn append_message(self, state: &mut LogState, offset: u32, len: u16) -> bool {
        // After an adoption, the entries may be those of another flow.
        if self.word.load(Relaxed) != state.pack() {
            return false;
        }
        self.get_entry(state.get_end()).store(join_halves(offset, len.into()), Relaxed);
        self.replace_state(state, LogState { count: state.count + 1, ..*state })
    }

    /// For the endpoint: removes the first `count` messages, and updates `state`. Returns false if
    /// an engine has frozen the log; their slots must then stay until the engine acknowledges them.
    #[inline]
    pub fn remove_messages(self, state: &mut LogState, count: u32) -> bool {
        let first = state.first.wrapping_add(count);
        self.replace_state(state, LogState { first, count: state.count - count, ..*state })
    }

    #[inline]
    fn replace_state(self, state: &mut LogState, new_state: LogState) -> bool {
        // `BatchWatch` relies on the ordering.
        let result = self.word.compare_exchange(state.pack(), new_state.pack(), SeqCst, Relaxed);
        result.map(|_| *state = new_state).is_ok()
    }

    /// For the engine: stops the endpoint from changing the log, and returns its final state.
    pub fn freeze(self) -> Option<LogState> {
        LogState::unpack(self.word.fetch_or(FROZEN, AcqRel))
    }

    /// Whether it has been frozen, and not released since.
    pub fn is_frozen(self) -> bool {
        self.word.load(Relaxed) & FROZEN != 0
    }

    /// For the engine: the validated offset and length of the message with `sequence`.
    pub fn read_message(self, sequence: SequenceNumber) -> Result<(u32, u16), Malformed> {
        let (offset, len) = split_halves(self.get_entry(sequence).load(Relaxed));
        check_pool_range(offset, len as usize).map(|()| (offset, len as u16))
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    const EMPTY: LogState =
        LogState { flow: FlowId(MAX_FLOWS - 1), first: SequenceNumber::FIRST, count: 0 };

    #[test]
    fn frozen_log_lists_unacknowledged_messages_and_refuses_changes() {
        let (word, entries) = (AtomicU64::new(0), LogEntries::new_zeroed());
        let (log, mut state) = (ReplayLog::new(&word, &entries), EMPTY);
        log.activate(state);
        for index in 0..REPLAY_LOG_CAPACITY {
            assert!(log.append_message(&mut state, 32 * index, 32));
        }
        assert_eq!(log.read_state(), Some(LogState { count: REPLAY_LOG_CAPACITY, ..EMPTY }));
        assert!(log.remove_messages(&mut state, 10));
        assert_eq!(log.freeze(), Some(state));
        assert_eq!(log.read_message(state.first).ok(), Some((320, 32)));
        assert!(!log.append_message(&mut state, 0, 32) && !log.remove_messages(&mut state, 1));
    }

    #[test]
    fn append_after_adoption_leaves_the_next_flow_unchanged() {
        let (word, entries) = (AtomicU64::new(0), LogEntries::new_zeroed());
        let (log, mut adopted_state) = (ReplayLog::new(&word, &entries), EMPTY);
        let mut next_state = LogState { flow: FlowId(1), ..EMPTY };
        log.activate(next_state);
        assert!(log.append_message(&mut next_state, 64, 32));
        assert!(!log.append_message(&mut adopted_state, 128, 32));
        assert_eq!(log.read_message(EMPTY.first).ok(), Some((64, 32)));
    }

    #[test]
    fn entry_outside_the_send_pool_is_malformed() {
        let (word, entries) = (AtomicU64::new(0), LogEntries::new_zeroed());
        let (log, mut state) = (ReplayLog::new(&word, &entries), EMPTY);
        log.activate(state);
        assert!(log.append_message(&mut state, u32::MAX, 32));
        assert!(log.read_message(EMPTY.first).is_err());
    }
}
