//! Probes a new lane with a small packet, and then with an MTU-sized one in each direction.
//!
//! A path that drops only MTU-sized packets would otherwise connect, and then fail on every large
//! message. The probe reads zeros over a pattern and polls that memory, so it needs neither the
//! remote engine nor a completion.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::sizing::{PROBE_PACKET_BYTES, PROBE_READ_BYTES};
use super::sys::{
    Access, Context, LocalBuffer, QueuePair, RegisteredBuffer, RemoteAddress, SendOperation,
    WorkRequest, WorkRequestId,
};

/// The requests that a probe leaves in its lane's send queue.
pub const PROBE_REQUESTS: u32 = 4;
const SMALL_BYTES: usize = 8;
const SLOT_COUNT: usize = (PROBE_READ_BYTES - PROBE_PACKET_BYTES) / SMALL_BYTES;
/// Bounds the probe if the settings make a queue pair retry for longer.
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Reading the state of a queue pair can take a firmware command.
const STATE_QUERY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeResult {
    Reachable,
    DropsAll,
    DropsFullPackets,
}

/// An adapter's zero page, which peers read, and the destination of its own probes' reads.
pub struct ProbePages {
    zero_page: RegisteredBuffer,
    /// One page shared by all MTU-sized reads, followed by a slot for each probe's small reads, so
    /// that a path that drops packets does not delay other probes.
    read_buffer: RegisteredBuffer,
    next_slot: AtomicUsize,
}

impl ProbePages {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        let zero_page = RegisteredBuffer::allocate(context, PROBE_PACKET_BYTES, Access::Probe)?;
        let read_buffer = RegisteredBuffer::allocate(context, PROBE_READ_BYTES, Access::Polled)?;
        Ok(Self { zero_page, read_buffer, next_slot: AtomicUsize::new(0) })
    }

    pub fn remote_address(&self) -> RemoteAddress {
        self.zero_page.remote_address()
    }

    /// Probes `pair`, whose peer is connected and has its zero page at `remote`.
    pub fn probe(
        &self,
        pair: &QueuePair,
        remote: RemoteAddress,
        mtu_bytes: usize,
    ) -> io::Result<ProbeResult> {
        let slot_index = self.next_slot.fetch_add(1, Relaxed) % SLOT_COUNT;
        let (read_buffer, offset) =
            (&self.read_buffer, PROBE_PACKET_BYTES + slot_index * SMALL_BYTES);
        let post = |local_buffer, operation| {
            let local_buffer = LocalBuffer::Registered(local_buffer);
            pair.post(WorkRequest {
                id: WorkRequestId::Send,
                local_buffer,
                operation,
                is_signalled: false,
            })
        };
        let try_small_read = || {
            read_buffer.write(offset, &[u8::MAX; SMALL_BYTES]);
            post(read_buffer.to_sge(offset, SMALL_BYTES), SendOperation::Read(remote))?;
            io::Result::Ok(wait_for_zeros(pair, read_buffer, offset))
        };
        if !try_small_read()? {
            return Ok(ProbeResult::DropsAll);
        }
        // Work requests execute in order, so the next small read completes only after these two.
        post(self.zero_page.to_sge(0, mtu_bytes), SendOperation::Write(remote))?;
        post(read_buffer.to_sge(0, mtu_bytes), SendOperation::Read(remote))?;
        Ok(if try_small_read()? { ProbeResult::Reachable } else { ProbeResult::DropsFullPackets })
    }
}

fn wait_for_zeros(pair: &QueuePair, read_buffer: &RegisteredBuffer, offset: usize) -> bool {
    let (start, mut contents) = (Instant::now(), [0; SMALL_BYTES]);
    let mut next_query = STATE_QUERY_INTERVAL;
    loop {
        read_buffer.read(offset, &mut contents);
        if contents.iter().all(|&byte| byte == 0) {
            return true;
        }
        if start.elapsed() > next_query {
            next_query += STATE_QUERY_INTERVAL;
            if start.elapsed() > PROBE_TIMEOUT || pair.has_failed() {
                return false;
            }
        }
        std::thread::sleep((start.elapsed() / 2).min(MAX_POLL_INTERVAL));
    }
}
