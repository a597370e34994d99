//! Finds how much an adapter sends inline, which no verb reports, and proves that it does.
//!
//! Some providers accept any size and ignore the flag. The proof is an inline write, from memory
//! that is not registered, on a queue pair that is connected to itself.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::path::Path;
use super::sizing::INLINE_BYTES;
use super::sys::{
    Access, CompletionBatch, CompletionQueue, Context, LocalBuffer, QueuePair, ReceiveQueueKind,
    RegisteredBuffer, SendOperation, WorkRequest, WorkRequestId,
};

const TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Returns the size to request for a queue pair on the local port of `path`.
pub fn prove_inline_bytes(context: &Arc<Context>, path: &Path) -> io::Result<u32> {
    let completions = Arc::new(CompletionQueue::new(context, 4, 0)?);
    let create_pair = |bytes| QueuePair::new(&completions, ReceiveQueueKind::Private(1), 1, bytes);
    let inline_bytes = find_largest_size(|bytes| create_pair(bytes).is_ok());
    let (pair, attributes) = (create_pair(inline_bytes)?, path.get_loopback_attributes());
    let pattern: Vec<_> = (1..=u8::MAX).cycle().take(pair.inline_bytes()).collect();
    let target = RegisteredBuffer::allocate(context, pattern.len(), Access::Polled)?;
    pair.transition_to_init(&attributes)?;
    pair.connect(&attributes, pair.number(), 0, 0)?;
    pair.post(WorkRequest {
        id: WorkRequestId::Send,
        local_buffer: LocalBuffer::Inline(&pattern),
        operation: SendOperation::Write(target.remote_address()),
        is_signalled: true,
    })?;
    let (start, mut batch) = (Instant::now(), CompletionBatch::default());
    let mut received = vec![0; pattern.len()];
    while received != pattern {
        let failure = completions.poll(&mut batch).first().and_then(|it| it.get_error());
        if let Some(failure) = failure.or((start.elapsed() > TIMEOUT).then_some("timeout")) {
            return Err(io::Error::other(format!("an inline write to itself failed: {failure}")));
        }
        std::thread::sleep(POLL_INTERVAL);
        target.read(0, &mut received);
    }
    Ok(inline_bytes)
}

/// The largest size up to [`INLINE_BYTES`] that `is_accepted`, or 0.
fn find_largest_size(is_accepted: impl Fn(u32) -> bool) -> u32 {
    if is_accepted(INLINE_BYTES) {
        return INLINE_BYTES;
    }
    let smaller_sizes: Vec<_> = (1..INLINE_BYTES).collect();
    smaller_sizes.partition_point(|&bytes| is_accepted(bytes)) as u32
}

#[test]
fn exact_inline_limit_is_found() {
    for (limit, expected) in [(0, 0), (96, 96), (101, 101), (1024, INLINE_BYTES)] {
        assert_eq!(find_largest_size(|bytes| bytes <= limit), expected);
    }
}
