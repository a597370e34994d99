//! The jobs of one engine, and the set of those whose ready bitmaps it polls.
//!
//! The bitmap of a job outside that set says that the engine sleeps, even while it works for other
//! jobs, so the job's endpoints write to its doorbell. An idle job thus costs nothing per round.

use std::io;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SlotMap;
use trunkline_proto::ids::{AreaId, EndpointNumber, JobInstance, Slot};
use trunkline_proto::shm::{Bytes, OperationStatus, Segment, Shared};

use super::memory::{JobMemory, JobMemoryFactory, SegmentMemory};
use crate::core::common::command::{NewJob, Share};
use crate::core::common::context::Context;
use crate::core::common::event::EngineEvent;
use crate::core::common::keys::{JobKey, PortKey};
use crate::core::common::report::{JobCounts, JobReport};
use crate::core::common::settings::Settings;

/// How long a ready bitmap is polled after the job's last activity.
const POLL_DURATION: Duration = Duration::from_millis(1);
/// The minimum time between two `MemoryFailed` events of one job.
const MEMORY_ERROR_INTERVAL: Duration = Duration::from_secs(1);

/// The entries of other tables that count against a job's limits.
#[derive(Default)]
pub(crate) struct JobUsage {
    pub outbound_flows: usize,
    pub inbound_flows: usize,
    pub rejected_peers: usize,
    /// Trunks that the job created, and whose peers have not sent a frame yet.
    pub unconfirmed_trunks: usize,
}

pub(crate) struct Job {
    instance: JobInstance,
    uid: u32,
    segment: Arc<Segment>,
    memory: Box<dyn JobMemory>,
    share: Share,
    /// The earliest time at which the rate cap allows the next send on this engine.
    next_send_at: Instant,
    /// The ports that have not drained.
    ports_by_number: FxHashMap<EndpointNumber, PortKey>,
    /// The ports that the control plane has not ended.
    ports_by_slot: FxHashMap<Slot, PortKey>,
    /// The time of the last activity, while the ready bitmap is polled.
    active_at: Option<Instant>,
    is_removed: bool,
    memory_error_at: Option<Instant>,
    usage: JobUsage,
    counts: JobCounts,
}

impl Job {
    pub fn instance(&self) -> JobInstance {
        self.instance
    }

    pub fn uid(&self) -> u32 {
        self.uid
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed
    }

    #[inline]
    pub fn weight(&self) -> u32 {
        self.share.weight.get()
    }

    pub fn usage_mut(&mut self) -> &mut JobUsage {
        &mut self.usage
    }

    #[inline]
    pub fn counts_mut(&mut self) -> &mut JobCounts {
        &mut self.counts
    }

    /// The time at which the rate cap allows the next send, if that is after `now`.
    #[inline]
    pub fn get_throttle_deadline(&self, now: Instant) -> Option<Instant> {
        (self.next_send_at > now).then_some(self.next_send_at)
    }

    #[inline]
    pub fn charge_rate_cap(&mut self, bytes: usize, now: Instant) {
        if let Some(cap) = &self.share.rate_cap {
            self.next_send_at = cap.charge_bytes(bytes, now);
        }
    }

    /// Replaces the share, which ends any throttling. Returns whether the job was throttled.
    pub fn set_share(&mut self, share: Share, now: Instant) -> bool {
        let was_throttled = self.get_throttle_deadline(now).is_some();
        (self.share, self.next_send_at) = (share, now);
        was_throttled
    }

    /// Refuses new ports from now on. Returns the numbers of the ports that have not drained.
    pub fn mark_removed(&mut self) -> Vec<EndpointNumber> {
        self.is_removed = true;
        self.ports_by_number.keys().copied().collect()
    }

    pub fn find_port(&self, number: EndpointNumber) -> Option<PortKey> {
        self.ports_by_number.get(&number).copied()
    }

    pub fn add_port(&mut self, number: EndpointNumber, slot: Slot, port: PortKey) {
        assert!(slot.0 < self.segment.job_kind().slot_count());
        self.ports_by_number.insert(number, port);
        self.ports_by_slot.insert(slot, port);
    }

    /// Frees `slot`, unless a port other than `port` has reused it.
    pub fn release_slot(&mut self, slot: Slot, port: PortKey) {
        if self.ports_by_slot.get(&slot) == Some(&port) {
            self.ports_by_slot.remove(&slot);
        }
    }

    pub fn remove_port(&mut self, number: EndpointNumber, area: AreaId) {
        self.ports_by_number.remove(&number);
        self.memory.unmap_area(area);
    }

    /// Wakes the endpoint in `slot` if it sleeps. Only that case calls through `JobMemory`.
    #[inline]
    pub fn wake_endpoint(&self, slot: Slot) {
        // Pairs with the fence in `WakeFlag::arm`: the endpoint sees the data, or this sees the
        // flag.
        fence(Ordering::SeqCst);
        if self.segment.member(slot).wake_flag.is_armed() {
            self.memory.wake_endpoint(slot);
        }
    }

    /// Emits a rate-limited `MemoryFailed`, and returns the status of the failed operation.
    pub fn report_memory_error(
        &mut self,
        reason: String,
        context: &mut Context,
    ) -> OperationStatus {
        let now = context.now();
        if self.memory_error_at.is_none_or(|last| now - last >= MEMORY_ERROR_INTERVAL) {
            self.memory_error_at = Some(now);
            context.push_engine_event(EngineEvent::MemoryFailed { job: self.instance, reason });
        }
        OperationStatus::NoMemory
    }

    pub fn build_report(&self) -> JobReport {
        JobReport {
            job: self.instance,
            counts: self.counts.clone(),
            flows: self.usage.outbound_flows as u64,
            ..JobReport::default()
        }
    }

    /// Tells endpoints to use the doorbell, unless a slot is ready. Returns whether it did.
    fn try_stop_polling(&mut self, engine_index: usize) -> bool {
        let bitmap = &self.segment.header().ready_bitmaps[engine_index];
        let is_empty = bitmap.prepare_sleep();
        if is_empty {
            self.active_at = None;
        } else {
            bitmap.finish_sleep();
        }
        is_empty
    }
}

pub(crate) struct JobTable {
    jobs: SlotMap<JobKey, Job>,
    keys: FxHashMap<JobInstance, JobKey>,
    polled_jobs: Vec<JobKey>,
    /// The output of `scan_ready_bitmaps`.
    ready_ports: Vec<PortKey>,
    memory_factory: JobMemoryFactory,
}

impl JobTable {
    pub fn new() -> Self {
        Self {
            jobs: SlotMap::default(),
            keys: FxHashMap::default(),
            polled_jobs: Vec::new(),
            ready_ports: Vec::new(),
            memory_factory: Box::new(|segment| Box::new(SegmentMemory::new(segment))),
        }
    }

    pub fn set_memory_factory(&mut self, factory: JobMemoryFactory) {
        self.memory_factory = factory;
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobKey, &Job)> {
        self.jobs.iter()
    }

    #[inline]
    pub fn get(&self, key: JobKey) -> Option<&Job> {
        self.jobs.get(key)
    }

    pub fn get_mut(&mut self, key: JobKey) -> Option<&mut Job> {
        self.jobs.get_mut(key)
    }

    pub fn find_job(&self, instance: JobInstance) -> Option<JobKey> {
        self.keys.get(&instance).copied()
    }

    pub fn memory_bytes(&self) -> usize {
        self.jobs.capacity() * size_of::<Job>()
    }

    pub fn add_job(&mut self, new_job: NewJob, context: &Context) {
        let NewJob { job: instance, segment, uid, share } = new_job;
        if self.keys.contains_key(&instance) {
            return;
        }
        let key = self.jobs.insert(Job {
            instance,
            uid,
            memory: (self.memory_factory)(segment.clone()),
            segment,
            share,
            next_send_at: context.now(),
            ports_by_number: FxHashMap::default(),
            ports_by_slot: FxHashMap::default(),
            active_at: None,
            is_removed: false,
            memory_error_at: None,
            usage: JobUsage::default(),
            counts: JobCounts::default(),
        });
        self.keys.insert(instance, key);
        self.start_polling(key, context);
    }

    /// Frees a job that is marked as removed, once its last port has drained.
    pub fn free_job_if_drained(&mut self, key: JobKey, context: &mut Context) {
        let job = &self.jobs[key];
        if job.is_removed && job.ports_by_number.is_empty() {
            context.push_engine_event(EngineEvent::JobRemoved(Box::new(job.build_report())));
            self.keys.remove(&job.instance);
            self.jobs.remove(key);
        }
    }

    /// The sum of `get_count` over all jobs of the user who owns job `key`.
    pub fn sum_user_usage(&self, key: JobKey, get_count: fn(&JobUsage) -> usize) -> usize {
        let uid = self.jobs[key].uid;
        self.jobs.values().filter(|job| job.uid == uid).map(|job| get_count(&job.usage)).sum()
    }

    /// Whether `get_count` is below both `max_flows_per_job` and `max_flows_per_user`.
    pub fn is_below_flow_limits(
        &self,
        key: JobKey,
        get_count: fn(&JobUsage) -> usize,
        settings: &Settings,
    ) -> bool {
        get_count(&self.jobs[key].usage) < settings.max_flows_per_job
            && self.sum_user_usage(key, get_count) < settings.max_flows_per_user
    }

    pub fn count_mapped_spans(&self) -> usize {
        self.jobs.values().map(|job| job.memory.span_count()).sum()
    }

    /// Maps the `len` bytes at `offset` in `area`. Holes are refused, because the service would be
    /// charged for their pages. The check is made on every call: a client can free pages at any
    /// time.
    pub fn map_range(
        &mut self,
        key: JobKey,
        (area, offset, len): (AreaId, u64, u64),
        settings: &Settings,
    ) -> io::Result<Shared<Bytes>> {
        let memory = &mut self.jobs[key].memory;
        // The check fails on a kernel without `cachestat`, which the service logs at start-up.
        if memory.has_holes(area, offset, len).unwrap_or(false) {
            return Err(io::Error::other(format!(
                "an endpoint named memory that it has not allocated: {len} bytes at offset \
                 {offset} of area {}",
                area.0
            )));
        }
        let previous_span_count = memory.span_count();
        let bytes = memory.map_range(area, offset, len)?;
        // Over the limit, the job with the most spans loses all, and remaps those that it uses.
        if memory.span_count() > previous_span_count
            && self.count_mapped_spans() > settings.max_spans / settings.engines
            && let Some(job) = self.jobs.values_mut().max_by_key(|job| job.memory.span_count())
        {
            job.memory.unmap_all_areas();
        }
        Ok(bytes)
    }

    /// Polls the job's ready bitmap for at least `POLL_DURATION` from now.
    #[inline]
    pub fn start_polling(&mut self, key: JobKey, context: &Context) {
        let job = &mut self.jobs[key];
        if job.active_at.replace(context.now()).is_none() {
            job.segment.header().ready_bitmaps[context.engine_index()].finish_sleep();
            self.polled_jobs.push(key);
        }
    }

    /// Moves the ready slots of all polled jobs to `pop_ready_port`, and stops polling idle jobs.
    #[inline]
    pub fn scan_ready_bitmaps(&mut self, context: &Context) {
        let mut index = 0;
        while let Some(&key) = self.polled_jobs.get(index) {
            let is_polled = self.jobs.get_mut(key).is_some_and(|job| {
                let mut has_ready_slots = false;
                job.segment.header().ready_bitmaps[context.engine_index()].ready.take(|slot| {
                    has_ready_slots = true;
                    self.ready_ports.extend(job.ports_by_slot.get(&slot));
                });
                has_ready_slots
                    || job.active_at.is_some_and(|last| context.now() < last + POLL_DURATION)
                    || !job.try_stop_polling(context.engine_index())
            });
            if is_polled {
                index += 1;
            } else {
                self.polled_jobs.swap_remove(index);
            }
        }
    }

    #[inline]
    pub fn iter_polled_jobs(&self) -> impl Iterator<Item = &Job> {
        self.polled_jobs.iter().filter_map(|&key| self.jobs.get(key))
    }

    #[inline]
    pub fn pop_ready_port(&mut self) -> Option<PortKey> {
        self.ready_ports.pop()
    }

    /// Stops polling every job that has no ready slot. Returns whether no job is polled any more.
    pub fn prepare_sleep(&mut self, context: &Context) -> bool {
        self.polled_jobs.retain(|&key| {
            self.jobs.get_mut(key).is_some_and(|job| !job.try_stop_polling(context.engine_index()))
        });
        self.polled_jobs.is_empty()
    }
}

impl Index<JobKey> for JobTable {
    type Output = Job;

    #[inline]
    fn index(&self, key: JobKey) -> &Job {
        &self.jobs[key]
    }
}

impl IndexMut<JobKey> for JobTable {
    #[inline]
    fn index_mut(&mut self, key: JobKey) -> &mut Job {
        &mut self.jobs[key]
    }
}
