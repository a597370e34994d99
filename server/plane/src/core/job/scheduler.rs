//! Deficit round robin between jobs, by their weights and within their rate caps.
//!
//! A job's deficit may become negative, in which case it skips later rounds. So the size of an item
//! need not be known before it is sent.

use std::collections::VecDeque;
use std::time::Instant;

use super::table::JobTable;
use crate::core::common::keys::JobKey;

/// Bounds the negative deficit of a job, in items, and so the time for which it is skipped.
const MAX_OVERDRAFT_ITEMS: i64 = 16;

struct JobQueue<Item> {
    job: JobKey,
    /// The bytes left in this round; `None` before the first round.
    deficit: Option<i64>,
    work_items: VecDeque<Item>,
}

/// The result of a scheduling decision.
pub(crate) enum Selection<Item> {
    /// The item to send, and its approximate byte budget.
    Item(Item, usize),
    /// Every backlogged job is at its rate cap until this time.
    Throttled(Instant),
    Empty,
}

/// The queued items of one lane. `QUANTUM` is the bytes per round and unit of weight.
pub(crate) struct Scheduler<Item, const QUANTUM: i64> {
    /// One queue per backlogged job. The first is the current one.
    queues: VecDeque<JobQueue<Item>>,
    /// The buffer of the last emptied queue, reused to avoid an allocation per message.
    spare_items: VecDeque<Item>,
    len: usize,
    /// If false, each item is served to completion in FIFO order, regardless of its job.
    is_fair: bool,
}

impl<Item: Copy, const QUANTUM: i64> Scheduler<Item, QUANTUM> {
    pub fn new(is_fair: bool) -> Self {
        Self { queues: VecDeque::new(), spare_items: VecDeque::new(), len: 0, is_fair }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn job_count(&self) -> usize {
        self.queues.len()
    }

    /// The queued item, if there is exactly one.
    pub fn get_single_item(&self) -> Option<Item> {
        self.queues.front().filter(|_| self.len == 1)?.work_items.front().copied()
    }

    pub fn push(&mut self, job: JobKey, work_item: Item) {
        let queue_index = self.queues.iter().rposition(|queue| queue.job == job);
        let index = queue_index
            .filter(|queue_index| self.is_fair || queue_index + 1 == self.queues.len())
            .unwrap_or_else(|| {
                let work_items = std::mem::take(&mut self.spare_items);
                self.queues.push_back(JobQueue { job, deficit: None, work_items });
                self.queues.len() - 1
            });
        self.queues[index].work_items.push_back(work_item);
        self.len += 1;
    }

    /// Selects the current item, on which the methods below act.
    pub fn select_next(&mut self, jobs: &JobTable, now: Instant) -> Selection<Item> {
        let (mut throttled_count, mut earliest_deadline) = (0, None::<Instant>);
        let count = self.queues.len();
        while throttled_count < count {
            let queue = &mut self.queues[0];
            // The items of a removed job are discarded by the caller, at no cost.
            let Some(job) = jobs.get(queue.job) else {
                return Selection::Item(queue.work_items[0], 0);
            };
            let quantum = QUANTUM * i64::from(job.weight());
            let deficit = queue.deficit.get_or_insert(quantum);
            if let Some(throttle_deadline) = job.get_throttle_deadline(now) {
                earliest_deadline =
                    Some(earliest_deadline.map_or(throttle_deadline, |earliest_deadline| {
                        earliest_deadline.min(throttle_deadline)
                    }));
                throttled_count += 1;
            } else if count == 1 || !self.is_fair {
                *deficit = quantum;
                return Selection::Item(queue.work_items[0], usize::MAX);
            } else if *deficit > 0 {
                return Selection::Item(queue.work_items[0], *deficit as usize);
            } else {
                *deficit += quantum;
                throttled_count = 0;
            }
            self.skip_job();
        }
        earliest_deadline.map_or(Selection::Empty, Selection::Throttled)
    }

    /// Like `select_next` after `skip_job`, but ignores the job's deficit.
    pub fn select_ignoring_deficit(&self, jobs: &JobTable, now: Instant) -> Selection<Item> {
        let queue = &self.queues[0];
        let throttle_deadline = jobs.get(queue.job).and_then(|job| job.get_throttle_deadline(now));
        throttle_deadline.map_or(Selection::Item(queue.work_items[0], 0), Selection::Throttled)
    }

    /// The item after the current one in the same job.
    pub fn peek_following_item(&self) -> Option<Item> {
        self.queues[0].work_items.get(1).copied()
    }

    /// Subtracts `cost` from the current job's deficit.
    pub fn charge_cost(&mut self, cost: usize) {
        let is_only_job = self.queues.len() == 1;
        if let Some(deficit) = self.queues[0].deficit.as_mut().filter(|_| !is_only_job) {
            let cost = cost as i64;
            *deficit = (*deficit - cost).max(-MAX_OVERDRAFT_ITEMS * cost).min(*deficit);
        }
    }

    /// Removes the current item.
    pub fn pop_current(&mut self) {
        self.len -= 1;
        self.queues[0].work_items.pop_front();
        if self.queues[0].work_items.is_empty()
            && let Some(queue) = self.queues.pop_front()
        {
            self.spare_items = queue.work_items;
        }
    }

    /// Moves the current item to the back of its job's queue.
    pub fn requeue_current(&mut self) {
        if self.is_fair {
            self.queues[0].work_items.rotate_left(1);
        }
    }

    /// Makes the next job the current one.
    pub fn skip_job(&mut self) {
        self.queues.rotate_left(1);
    }
}
