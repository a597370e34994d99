//! What an endpoint publishes of its waits, for `trunkline status`.
//!
//! The endpoint writes it in its periodic work, never for a message. The words are not read
//! atomically together; they change only while the wait is too short to be reported.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use zerocopy::FromBytes;

use super::entry::{join_halves, split_halves};
use crate::ids::{EndpointId, EndpointNumber, JobInstance};

/// The number of peers that a [`WaitRecord`] can list.
pub const MAX_AWAITED_ENDPOINTS: usize = 4;

const HAS_WILDCARD: u32 = 1;
const HAS_UNLISTED: u32 = 2;
const IS_BLOCKED: u32 = 4;
const IS_RECEIVER: u32 = 1 << 31;

/// A peer that an endpoint waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AwaitedEndpoint {
    /// See [`get_job_tag`].
    pub job_tag: u32,
    /// Its number in that job.
    pub number: EndpointNumber,
    /// Whether it must receive or serve an access, and not send.
    pub is_receiver: bool,
}

/// Enough of the random `instance` to tell it from those of the job's other nodes.
pub fn get_job_tag(instance: JobInstance) -> u32 {
    instance.0 as u32 & !IS_RECEIVER
}

/// What a waiting endpoint waits for.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Wait {
    /// At most [`MAX_AWAITED_ENDPOINTS`].
    pub endpoints: Vec<AwaitedEndpoint>,
    /// It has a receive from any source.
    pub has_wildcard: bool,
    /// It waits for further peers, or for a transfer.
    pub has_unlisted: bool,
    /// Its caller is known to be in a blocking call.
    pub is_blocked: bool,
}

impl Wait {
    /// Lists the endpoint `id`, or sets `has_unlisted` if the list is full.
    pub fn add_endpoint(&mut self, id: EndpointId, is_receiver: bool) {
        let endpoint =
            AwaitedEndpoint { job_tag: get_job_tag(id.job), number: id.number, is_receiver };
        if self.endpoints.contains(&endpoint) {
            return;
        }
        match self.endpoints.len() {
            MAX_AWAITED_ENDPOINTS => self.has_unlisted = true,
            _ => self.endpoints.push(endpoint),
        }
    }
}

/// The part of a [`Member`](super::Member) that holds a [`Wait`] and its times.
#[derive(FromBytes)]
#[repr(C)]
pub struct WaitRecord {
    /// The last call and the last progress, in wrapping milliseconds of the monotonic clock.
    times: AtomicU64,
    /// The flags, and the length of `endpoints`.
    summary: AtomicU64,
    endpoints: [AtomicU64; MAX_AWAITED_ENDPOINTS],
}

impl WaitRecord {
    /// Records that the program is in a call at `now`, and last made progress at `progress_time`.
    /// Both are times of the monotonic clock.
    pub fn set_times(&self, now: Duration, progress_time: Duration) {
        let word = join_halves(now.as_millis() as u32, progress_time.as_millis() as u32);
        self.times.store(word, Relaxed);
    }

    /// The time from the last call to `now`, and that from the last progress to that call.
    pub fn read_durations(&self, now: Duration) -> (Duration, Duration) {
        let (call_ms, progress_ms) = split_halves(self.times.load(Relaxed));
        // The endpoint may have read the clock after the caller did.
        let subtract = |end: u32, start: u32| {
            Duration::from_millis((end.wrapping_sub(start) as i32).max(0) as u64)
        };
        (subtract(now.as_millis() as u32, call_ms), subtract(call_ms, progress_ms))
    }

    /// Replaces the wait.
    pub fn set_wait(&self, wait: &Wait) {
        for (word, endpoint) in self.endpoints.iter().zip(&wait.endpoints) {
            let tag = endpoint.job_tag | if endpoint.is_receiver { IS_RECEIVER } else { 0 };
            word.store(join_halves(tag, endpoint.number.0), Relaxed);
        }
        let flags = (u32::from(wait.has_wildcard) * HAS_WILDCARD)
            | (u32::from(wait.has_unlisted) * HAS_UNLISTED)
            | (u32::from(wait.is_blocked) * IS_BLOCKED);
        self.summary.store(join_halves(flags, wait.endpoints.len() as u32), Relaxed);
    }

    /// The wait that was last set.
    pub fn read_wait(&self) -> Wait {
        let (flags, endpoint_count) = split_halves(self.summary.load(Relaxed));
        let endpoints = self.endpoints.iter().take(endpoint_count as usize).map(|word| {
            let (tag, number) = split_halves(word.load(Relaxed));
            AwaitedEndpoint {
                job_tag: tag & !IS_RECEIVER,
                number: EndpointNumber(number),
                is_receiver: tag & IS_RECEIVER != 0,
            }
        });
        Wait {
            endpoints: endpoints.collect(),
            has_wildcard: flags & HAS_WILDCARD != 0,
            has_unlisted: flags & HAS_UNLISTED != 0,
            is_blocked: flags & IS_BLOCKED != 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;
    use crate::ids::NodeId;

    #[test]
    fn wait_round_trips_and_flags_peers_beyond_the_list() {
        let (record, mut wait) = (WaitRecord::new_zeroed(), Wait::default());
        for number in [0, 0, 1, 2, 3].map(EndpointNumber) {
            let id = EndpointId { node: NodeId(1), job: JobInstance(u64::MAX), number };
            wait.add_endpoint(id, number.0 == 2);
        }
        record.set_wait(&wait);
        assert!(record.read_wait() == wait && !wait.has_unlisted);
        let id = EndpointId { node: NodeId(1), job: JobInstance(2), number: EndpointNumber(0) };
        wait.add_endpoint(id, false);
        record.set_wait(&wait);
        assert!(record.read_wait() == wait && wait.has_unlisted);
    }

    #[test]
    fn durations_are_correct_across_the_wrap() {
        let (record, second) = (WaitRecord::new_zeroed(), Duration::from_secs(1));
        let wrap = Duration::from_millis(1 << 32);
        record.set_times(wrap + second, wrap - second);
        assert_eq!(record.read_durations(wrap + 4 * second), (3 * second, 2 * second));
        assert_eq!(record.read_durations(wrap).0, Duration::ZERO);
    }
}
