//! The consumer of received messages, and the loop that drains one ring into it.

use trunkline_proto::message::Header;
use trunkline_proto::shm::{RING_CELLS, Record, RingReader, SizedRing};

use crate::transport::peer_map::PeerIndex;
use crate::transport::router::Router;

/// How much of each ring a poll reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PollBudget {
    /// Until the sink is satisfied: what stays in a ring costs no copy and no memory.
    UntilSatisfied,
    /// All that is in it now.
    Unlimited,
}

/// Consumes each message while it is still in its ring, which saves a copy.
pub(crate) trait MessageSink {
    type Checkpoint: Copy;

    /// The sending half, which identifies senders and removes duplicates.
    fn router_mut(&mut self) -> &mut Router;
    fn handle_message(&mut self, peer: PeerIndex, header: &Header, payload: &[u8]);
    fn get_checkpoint(&self) -> Self::Checkpoint;
    /// Whether the messages since `checkpoint` are enough for one poll of a ring.
    fn is_satisfied(&self, checkpoint: Self::Checkpoint) -> bool;
}

/// Reads at most one lap of `ring`. Returns whether its writer waits for the freed space.
#[inline(always)]
pub(super) fn drain_ring<S: MessageSink, const BYTES: usize>(
    sink: &mut S,
    ring: &SizedRing<BYTES>,
    reader: &mut RingReader,
    budget: PollBudget,
    mut handle_record: impl FnMut(&mut S, Record<'_>),
) -> bool {
    let (checkpoint, mut is_writer_waiting) = (sink.get_checkpoint(), false);
    for _ in 0..RING_CELLS {
        if reader.pop(ring, |record| handle_record(sink, record)).is_none() {
            break;
        }
        is_writer_waiting |= reader.release_space(ring);
        if sink.is_satisfied(checkpoint) && budget == PollBudget::UntilSatisfied {
            break;
        }
    }
    is_writer_waiting
}
