//! Shared receive queues, and buffers that can be read only while the adapter does not have them.

use std::io;
use std::num::NonZeroU64;
use std::ptr::null_mut;
use std::sync::Arc;

use smallvec::SmallVec;

use super::abi as ffi;
use super::library::get_verbs;
use super::{
    Completion, Context, QueuePair, RegisteredBuffer, VerbsHandle, WorkRequestId, check_status,
};

/// The receives that one call posts, with one doorbell.
const POST_BATCH_SIZE: usize = 16;

/// An SRQ. It has its full depth from the start, as not every adapter can resize one.
pub struct SharedReceiveQueue {
    pub(super) raw: VerbsHandle<ffi::ibv_srq>,
    context: Arc<Context>,
}

impl SharedReceiveQueue {
    pub fn new(context: &Arc<Context>, depth: u32) -> io::Result<Self> {
        let mut init_attributes = ffi::ibv_srq_init_attr {
            srq_context: null_mut(),
            attr: ffi::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 },
        };
        // SAFETY: the domain is kept for as long as the queue.
        let raw = VerbsHandle::new(unsafe {
            (get_verbs().ibv_create_srq)(context.domain.get(), &mut init_attributes)
        })?;
        Ok(Self { raw, context: context.clone() })
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it.
        unsafe { (get_verbs().ibv_destroy_srq)(self.raw.get()) };
    }
}

/// The queue that a buffer is posted to.
#[derive(Clone, Copy)]
pub enum ReceiveTarget<'a> {
    Shared { class: u8, queue: &'a SharedReceiveQueue },
    Private(&'a QueuePair),
}

struct BufferState {
    block: u32,
    offset: u32,
    /// Its position in the order of posting, while the adapter has it.
    sequence: Option<NonZeroU64>,
    generation: u16,
}

/// The buffers of one receive queue. The adapter takes them in the order of posting.
pub struct ReceiveBufferSet {
    buffer_bytes: usize,
    blocks: Vec<RegisteredBuffer>,
    buffers: Vec<BufferState>,
    unposted_buffers: Vec<u32>,
    post_count: u64,
}

impl ReceiveBufferSet {
    pub fn new(buffer_bytes: u32) -> Self {
        let (blocks, buffers, unposted_buffers) = Default::default();
        Self { buffer_bytes: buffer_bytes as _, blocks, buffers, unposted_buffers, post_count: 0 }
    }

    pub fn count(&self) -> u32 {
        self.buffers.len() as u32
    }

    /// The sequence number of the buffer that was posted last.
    pub fn post_count(&self) -> u64 {
        self.post_count
    }

    /// Adds the buffers in `block`, which must have [`Access::Local`](super::Access::Local).
    pub fn add_block(&mut self, block: RegisteredBuffer) {
        for index in 0..block.len() / self.buffer_bytes {
            self.unposted_buffers.push(self.count());
            let (block, offset) = (self.blocks.len() as u32, (index * self.buffer_bytes) as u32);
            self.buffers.push(BufferState { block, offset, sequence: None, generation: 0 });
        }
        self.blocks.push(block);
    }

    /// Takes the buffer of `completion` back from the adapter, and returns its sequence number and
    /// all of its bytes. Returns `None` if it is not a posted buffer of this set.
    #[inline]
    pub fn take_buffer(&mut self, completion: &Completion) -> Option<(u64, &[u8])> {
        let WorkRequestId::Receive { buffer, generation, .. } = completion.id() else {
            return None;
        };
        let state = self.buffers.get_mut(buffer as usize)?;
        let sequence = state.sequence.take_if(|_| state.generation == generation)?;
        self.unposted_buffers.push(buffer);
        let bytes = self.blocks[state.block as usize].slice(state.offset as _, self.buffer_bytes);
        // SAFETY: the adapter has given the buffer back, no remote adapter has a key to it, and it
        // cannot be posted again while the slice borrows the set.
        Some((sequence.get(), unsafe { bytes.as_slice() }))
    }

    /// Whether a buffer that was posted before number `sequence` has not completed.
    pub fn has_buffers_before(&self, sequence: u64) -> bool {
        self.buffers.iter().any(|state| state.sequence.is_some_and(|own| own.get() < sequence))
    }

    /// Takes back those buffers without a completion, and returns their number. The adapter must
    /// have consumed them, and no queue pair may still write to them.
    pub fn reclaim_buffers_before(&mut self, sequence: u64) -> usize {
        let initial_len = self.unposted_buffers.len();
        for (buffer, state) in (0..).zip(&mut self.buffers) {
            if state.sequence.take_if(|own| own.get() < sequence).is_some() {
                state.generation = state.generation.wrapping_add(1);
                self.unposted_buffers.push(buffer);
            }
        }
        self.unposted_buffers.len() - initial_len
    }

    /// Posts every buffer that the adapter does not have. Those that it refuses stay unposted.
    #[inline]
    pub fn post_buffers(&mut self, target: ReceiveTarget<'_>) -> io::Result<()> {
        while !self.unposted_buffers.is_empty() {
            self.post_batch(target)?;
        }
        Ok(())
    }

    fn post_batch(&mut self, target: ReceiveTarget<'_>) -> io::Result<()> {
        let class = match target {
            ReceiveTarget::Shared { class, .. } => Some(class),
            ReceiveTarget::Private(_) => None,
        };
        let mut entries = SmallVec::<[(ffi::ibv_recv_wr, ffi::ibv_sge); POST_BATCH_SIZE]>::new();
        for &buffer in self.unposted_buffers.iter().take(POST_BATCH_SIZE) {
            let BufferState { block, offset, generation, .. } = self.buffers[buffer as usize];
            let wr_id = WorkRequestId::Receive { class, buffer, generation }.to_wr_id();
            let sge = self.blocks[block as usize].to_sge(offset as _, self.buffer_bytes).0;
            entries.push((ffi::ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() }, sge));
        }
        let (mut first, mut refused) = (null_mut(), null_mut());
        for (request, sge) in entries.iter_mut().rev() {
            (request.next, request.sg_list) = (first, sge);
            first = request;
        }
        // SAFETY: the list is copied during the call, and names registered memory.
        let result = check_status(unsafe {
            match target {
                ReceiveTarget::Shared { queue, .. } => {
                    let post = queue.context.get_context_ops().post_srq_recv.expect("it has SRQs");
                    post(queue.raw.get(), first, &mut refused)
                }
                ReceiveTarget::Private(pair) => {
                    let post = pair.context().get_context_ops().post_recv.expect("it can receive");
                    post(pair.raw.get(), first, &mut refused)
                }
            }
        });
        let is_refused = |(request, _): &(_, _)| result.is_err() && std::ptr::eq(request, refused);
        let posted_count = entries.iter().position(is_refused).unwrap_or(entries.len());
        for buffer in self.unposted_buffers.drain(..posted_count) {
            self.post_count += 1;
            self.buffers[buffer as usize].sequence = NonZeroU64::new(self.post_count);
        }
        result
    }
}
