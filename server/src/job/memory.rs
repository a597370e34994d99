//! [`JobMemory`] owns the descriptors that a job's endpoints receive: the segment and doorbells.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use trunkline_proto::shm::Segment;

pub(super) struct JobMemory {
    segment: Arc<Segment>,
    /// One eventfd for each engine.
    doorbells: Vec<Arc<OwnedFd>>,
}

impl JobMemory {
    pub(super) fn new(segment: Segment, engine_count: usize) -> io::Result<Self> {
        let create_doorbell =
            |_| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Arc::new);
        let doorbells = (0..engine_count).map(create_doorbell).collect::<Result<_, _>>()?;
        Ok(Self { segment: Arc::new(segment), doorbells })
    }

    pub(super) fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub(super) fn doorbells(&self) -> &[Arc<OwnedFd>] {
        &self.doorbells
    }

    /// The segment and then the doorbells, in the order of the hand-off.
    pub(super) fn list_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let doorbells = self.doorbells.iter().map(|doorbell| doorbell.as_fd());
        [self.segment.as_fd()].into_iter().chain(doorbells).collect()
    }
}
