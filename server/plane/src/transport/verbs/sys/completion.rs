//! Completion queues, each with a channel to sleep on.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi as ffi;
use super::library::get_verbs;
use super::{Context, VerbsHandle, WorkRequestId, check_status, set_nonblocking};

const BATCH_SIZE: usize = 32;

/// A work completion.
#[derive(Default, Clone, Copy)]
#[repr(transparent)]
pub struct Completion(ffi::ibv_wc);

/// The buffer for the completions of one poll.
pub type CompletionBatch = [Completion; BATCH_SIZE];

impl Completion {
    /// The id of its work request.
    pub fn id(&self) -> WorkRequestId {
        WorkRequestId::from_wr_id(self.0.wr_id)
    }

    /// The number of its queue pair.
    pub fn queue_pair_number(&self) -> u32 {
        self.0.qp_num
    }

    /// How many bytes were received.
    pub fn len(&self) -> usize {
        self.0.byte_len as usize
    }

    /// The immediate data that came with them.
    pub fn get_immediate(&self) -> Option<u32> {
        let has_immediate = self.0.status == 0 && self.0.wc_flags & ffi::IBV_WC_WITH_IMM != 0;
        has_immediate.then(|| u32::from_be(self.0.imm_data))
    }

    /// Why it failed, if it did. Only its id and queue pair mean anything then.
    pub fn get_error(&self) -> Option<&'static str> {
        let status = Some(self.0.status).filter(|&status| status != 0)?;
        // SAFETY: it returns a terminated, static string for any status.
        unsafe { CStr::from_ptr((get_verbs().ibv_wc_status_str)(status)) }
            .to_str()
            .ok()
            .or(Some("unknown"))
    }
}

struct CompletionChannel {
    raw: VerbsHandle<ffi::ibv_comp_channel>,
    context: Arc<Context>,
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its one queue is gone.
        unsafe { (get_verbs().ibv_destroy_comp_channel)(self.raw.get()) };
    }
}

/// A completion queue. It fails if it overflows, so its users keep count.
pub struct CompletionQueue {
    pub(super) raw: VerbsHandle<ffi::ibv_cq>,
    channel: CompletionChannel,
}

impl CompletionQueue {
    /// `vector` selects one of the adapter's interrupt vectors, modulo their number.
    pub fn new(context: &Arc<Context>, entries: u32, vector: usize) -> io::Result<Self> {
        let vector = (vector % context.get_vector_count()) as _;
        // SAFETY: the context is open, and is kept for as long as the channel.
        let raw =
            VerbsHandle::new(unsafe { (get_verbs().ibv_create_comp_channel)(context.raw.get()) })?;
        let channel = CompletionChannel { raw, context: context.clone() };
        // SAFETY: the channel is kept for as long as the queue.
        let raw = VerbsHandle::new(unsafe {
            (get_verbs().ibv_create_cq)(
                context.raw.get(),
                entries as _,
                null_mut(),
                channel.raw.get(),
                vector,
            )
        })?;
        let queue = Self { raw, channel };
        set_nonblocking(queue.as_fd())?;
        Ok(queue)
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.channel.context
    }

    /// Takes the oldest completions. A queue that has failed gives none, and raises an event.
    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut CompletionBatch) -> &'a [Completion] {
        let poll = self.context().get_context_ops().poll_cq.expect("every provider can poll");
        // SAFETY: `batch` has `BATCH_SIZE` entries with the layout of `ibv_wc`.
        let count = unsafe { poll(self.raw.get(), BATCH_SIZE as _, batch.as_mut_ptr().cast()) };
        &batch[..count.max(0) as usize]
    }

    /// Makes the next completion that arrives, and only that, turn the descriptor readable.
    pub fn arm(&self) -> io::Result<()> {
        let notify =
            self.context().get_context_ops().req_notify_cq.expect("every provider can notify");
        // SAFETY: the queue is alive.
        check_status(unsafe { notify(self.raw.get(), 0) })
    }

    /// Takes and acknowledges what made the descriptor readable.
    pub fn take_notification(&self) {
        let (mut queue, mut tag) = (null_mut(), null_mut());
        // SAFETY: it fills both pointers, and on success the first is this queue.
        unsafe {
            if (get_verbs().ibv_get_cq_event)(self.channel.raw.get(), &mut queue, &mut tag) == 0 {
                (get_verbs().ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.get()).fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it, and each notification was acknowledged when taken.
        unsafe { (get_verbs().ibv_destroy_cq)(self.raw.get()) };
    }
}
