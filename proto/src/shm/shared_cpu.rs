//! The words through which an endpoint and an engine on the same CPU pass it to each other.
//!
//! They affect only scheduling. An engine never waits on them, and an endpoint's wait has a
//! timeout, so a wrong value costs time and nothing else.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::thread::futex;
use zerocopy::FromBytes;

use crate::backoff::Handoff;

/// Bounds a handoff to an engine that has stopped. It exceeds the kernel's tick period, so that
/// starting the timer does not reprogram the clock device.
const HANDOFF_TIMEOUT: Duration = Duration::from_millis(5);

const CPU_MASK: u32 = 0xffff;
const THREAD_COUNT_SHIFT: u32 = 16;
const IS_PRESENT: u32 = 1 << 24;
const IS_HANDOFF: u32 = 1 << 25;
const IS_UNTIL_NOTIFIED: u32 = 1 << 26;
/// An endpoint waits on the futex.
const IS_BLOCKED: u32 = 1 << 27;

/// Says that an endpoint runs on the engine's CPU, and has had an empty poll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CpuRequest {
    /// The CPU's number.
    pub cpu: u16,
    /// The job's threads for each of its CPUs.
    pub thread_count: u8,
    /// Set if the endpoint waits until the engine returns the CPU.
    pub handoff: Option<Handoff>,
}

impl CpuRequest {
    fn encode(self) -> u32 {
        let handoff = match self.handoff {
            None => 0,
            Some(Handoff::UntilIdle) => IS_HANDOFF,
            Some(Handoff::UntilNotified) => IS_HANDOFF | IS_UNTIL_NOTIFIED,
        };
        IS_PRESENT
            | handoff
            | u32::from(self.thread_count) << THREAD_COUNT_SHIFT
            | u32::from(self.cpu)
    }

    fn decode(word: u32) -> Option<Self> {
        let handoff =
            if word & IS_UNTIL_NOTIFIED == 0 { Handoff::UntilIdle } else { Handoff::UntilNotified };
        (word != 0).then_some(Self {
            cpu: (word & CPU_MASK) as u16,
            thread_count: (word >> THREAD_COUNT_SHIFT) as u8,
            handoff: (word & IS_HANDOFF != 0).then_some(handoff),
        })
    }
}

/// The scheduling state that one job shares with one engine.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct SharedCpu {
    /// One more than the CPU on which the engine last ran, or zero. Every waiting endpoint reads
    /// it.
    engine_cpu: AtomicU32,
    _padding: [u8; 124],
    /// A [`CpuRequest`], or zero.
    request: AtomicU32,
}

impl SharedCpu {
    /// The CPU on which this thread runs.
    #[inline]
    pub fn get_current_cpu() -> u16 {
        rustix::thread::sched_getcpu() as u16
    }

    /// For the engine: publishes its CPU.
    #[inline]
    pub fn set_engine_cpu(&self, cpu: u16) {
        if self.get_engine_cpu() != Some(cpu) {
            self.engine_cpu.store(u32::from(cpu) + 1, Relaxed);
        }
    }

    /// The CPU on which the engine last ran.
    #[inline]
    pub fn get_engine_cpu(&self) -> Option<u16> {
        self.engine_cpu.load(Relaxed).checked_sub(1).map(|cpu| cpu as u16)
    }

    /// For the engine: the request since the last [`clear_request`](Self::clear_request).
    #[inline]
    pub fn get_request(&self) -> Option<CpuRequest> {
        CpuRequest::decode(self.request.load(Relaxed))
    }

    /// For the engine: ends a handoff.
    pub fn clear_request(&self) {
        if self.request.swap(0, Relaxed) & IS_BLOCKED != 0 {
            let _ = futex::wake(&self.request, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// For an endpoint. A request without a handoff replaces no other. After one with a handoff
    /// the endpoint must notify the engine, which also publishes the request.
    #[inline]
    pub fn post_request(&self, request: CpuRequest) {
        let _ = self.request.fetch_update(Relaxed, Relaxed, |word| {
            (word == 0 || request.handoff.is_some()).then(|| word & IS_BLOCKED | request.encode())
        });
    }

    /// For an endpoint: blocks if its handoff has not ended. It may return early.
    pub fn wait_for_handoff_end(&self) {
        let set_blocked = |word| (word & IS_HANDOFF != 0).then_some(word | IS_BLOCKED);
        if let Ok(word) = self.request.fetch_update(Relaxed, Relaxed, set_blocked) {
            let timeout = HANDOFF_TIMEOUT.try_into().ok();
            let flags = futex::Flags::empty();
            let _ = futex::wait(&self.request, flags, word | IS_BLOCKED, timeout.as_ref());
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn handoff_is_kept_until_cleared_and_wait_is_bounded() {
        let shared = SharedCpu::new_zeroed();
        let present = CpuRequest { cpu: 1023, thread_count: 255, handoff: None };
        for handoff in [Handoff::UntilIdle, Handoff::UntilNotified] {
            let request = CpuRequest { handoff: Some(handoff), ..present };
            [present, request, present].into_iter().for_each(|it| shared.post_request(it));
            shared.wait_for_handoff_end();
            assert_eq!(shared.get_request(), Some(request));
            shared.clear_request();
            assert_eq!(shared.get_request(), None);
        }
    }
}
