//! The two ranks of a case.

use std::ops::{Deref, DerefMut};

use trunkline::{Job, RecvTag, Result, Source};

const SYNC_TAG: u64 = u64::MAX;

/// The two kinds of memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    Heap,
    Region,
}

pub const MEMORY_KINDS: [MemoryKind; 2] = [MemoryKind::Heap, MemoryKind::Region];

/// This rank's side of a case.
pub struct Pair<'a> {
    pub job: &'a mut Job,
    pub peer: usize,
    pub is_sender: bool,
    is_light: bool,
}

impl<'a> Pair<'a> {
    /// Returns `None` if this rank is neither `sender` nor `receiver`.
    pub fn new(job: &'a mut Job, sender: usize, receiver: usize, is_light: bool) -> Option<Self> {
        let is_sender = job.rank() == sender;
        let peer = if is_sender { receiver } else { sender };
        (is_sender || job.rank() == receiver).then_some(Self { job, peer, is_sender, is_light })
    }

    /// `full_value`, or `light_value` on an emulated machine.
    pub fn select_workload<T>(&self, full_value: T, light_value: T) -> T {
        if self.is_light { light_value } else { full_value }
    }

    /// A barrier of the two ranks. All earlier messages of the peer have arrived when it returns.
    pub fn synchronize_ranks(&mut self) -> Result<()> {
        self.job.send::<u8>(self.peer, SYNC_TAG, &[])?;
        self.job.recv::<u8>(self.peer, SYNC_TAG, &mut []).map(drop)
    }

    /// This rank's memory kind in each of the four combinations of heap and region.
    pub fn list_memory_kinds(&self) -> [MemoryKind; 4] {
        [0, 1, 2, 3].map(|index| MEMORY_KINDS[if self.is_sender { index / 2 } else { index % 2 }])
    }

    pub fn allocate_buffer(
        &mut self,
        memory: MemoryKind,
        len: usize,
    ) -> Result<Box<dyn DerefMut<Target = [u8]>>> {
        Ok(match memory {
            MemoryKind::Heap => Box::new(vec![0; len]),
            MemoryKind::Region => Box::new(self.job.alloc(len)?),
        })
    }

    /// Detects a duplicate, which would remain as an unexpected message.
    pub fn check_no_message_remains(&mut self) -> Result<()> {
        self.synchronize_ranks()?;
        assert_eq!(self.job.try_probe(Source::Any, RecvTag::ANY)?, None);
        self.job.flush()
    }
}

impl Deref for Pair<'_> {
    type Target = Job;

    fn deref(&self) -> &Job {
        self.job
    }
}

impl DerefMut for Pair<'_> {
    fn deref_mut(&mut self) -> &mut Job {
        self.job
    }
}
