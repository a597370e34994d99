//! How far an endpoint has read the messages of the peers with which it has had direct connections.
//!
//! Its ACKs on a connection are delayed, so a sender may repeat through the trunk what has been
//! received. The engine drops such messages instead of filling the inbox with them. And if the
//! endpoint dies, the engine reports the mark to the sender, which would count them as lost.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::entry::{join_halves, split_halves};
use crate::ids::{EndpointId, SequenceNumber};
use crate::limits::MAX_DIRECT_CONNECTIONS;

/// One sender, and the sequence number of its next message.
#[derive(FromBytes)]
#[repr(C)]
struct DeliveryMark {
    /// The sender's job instance, or zero while the mark is unused or changes its sender.
    job: AtomicU64,
    /// The sender's endpoint number, and the sequence number.
    position: AtomicU64,
}

impl DeliveryMark {
    #[inline]
    fn read_position(&self, sender: EndpointId) -> Option<SequenceNumber> {
        let has_job = || self.job.load(Acquire) == sender.job.0;
        let (number, next) = split_halves(has_job().then(|| self.position.load(Acquire))?);
        (number == sender.number.0 && has_job()).then_some(SequenceNumber(next))
    }
}

/// The marks of one port. A sender has at most one, which the endpoint must keep up to date, as
/// sequence numbers wrap.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct DeliveryMarks {
    /// Not zero once any mark has been assigned.
    is_used: AtomicU32,
    marks: [DeliveryMark; MAX_DIRECT_CONNECTIONS],
}

impl DeliveryMarks {
    /// For the endpoint: moves the mark of `sender` to `index`, in place of any other sender's.
    pub fn assign_mark(&self, index: usize, sender: EndpointId, next: SequenceNumber) {
        self.remove_mark(sender);
        self.marks[index].job.store(0, Relaxed);
        // Both pair with the loads in `read_position`.
        self.marks[index].position.store(join_halves(sender.number.0, next.0), Release);
        self.marks[index].job.store(sender.job.0, Release);
        self.is_used.store(1, Relaxed);
    }

    /// For the endpoint: records that all messages of `sender` before `next` have been received,
    /// if that still has the mark at `index`.
    #[inline]
    pub fn update_mark(&self, index: usize, sender: EndpointId, next: SequenceNumber) {
        if self.marks[index].read_position(sender).is_some() {
            self.marks[index].position.store(join_halves(sender.number.0, next.0), Release);
        }
    }

    /// For the endpoint: removes any mark of `sender`.
    pub fn remove_mark(&self, sender: EndpointId) {
        let marks = self.marks.iter().filter(|mark| mark.read_position(sender).is_some());
        marks.for_each(|mark| mark.job.store(0, Relaxed));
    }

    /// For the endpoint: removes all marks.
    pub fn clear_marks(&self) {
        self.marks.iter().for_each(|mark| mark.job.store(0, Relaxed));
    }

    /// The first message of `sender` that the endpoint has not received, if it has a mark for it.
    #[inline]
    pub fn find_mark(&self, sender: EndpointId) -> Option<SequenceNumber> {
        if self.is_used.load(Relaxed) == 0 {
            return None;
        }
        self.marks.iter().find_map(|mark| mark.read_position(sender))
    }
}
