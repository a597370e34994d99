//! The threads that run an engine's control verbs, each of which may be a firmware command.
//!
//! The *registrar* pins and unpins memory. Another worker stops and destroys queue pairs, so that
//! the loss of a rail does not delay registrations. A worker runs its tasks in order, so an evicted
//! chunk is unpinned before its replacement is pinned.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use trunkline_proto::ids::AreaId;
use trunkline_proto::shm::Segment;

use super::adapters::EngineResources;
use super::cache::EntryId;
use super::command_queue::{CommandSender, VerbsCommand};
use super::counters::VerbsCounters;
use super::layout::PoolKind;
use super::queues::DeviceQueues;
use super::sys::{MemoryRegion, QueuePair};

pub enum WorkerTask {
    Register {
        entry: EntryId,
        queues: Arc<DeviceQueues>,
        segment: Arc<Segment>,
        area: AreaId,
        offset: u64,
        len: usize,
    },
    Deregister(MemoryRegion),
    /// Adds this many buffers to a pool.
    GrowPool(Arc<DeviceQueues>, PoolKind, u32),
    /// Moves the queue pairs of the closing group with this key to the error state.
    Stop(usize, Vec<Arc<QueuePair>>),
    Destroy(usize, Vec<Arc<QueuePair>>),
    /// Drops a value that may hold the last reference to a verbs object.
    Release(Box<dyn Send>),
}

/// The task queue of a thread, which exits when the last clone is dropped.
#[derive(Clone)]
pub struct Worker(mpsc::Sender<WorkerTask>);

impl Worker {
    pub(super) fn spawn(name: &str, resources: &EngineResources) -> io::Result<Self> {
        let (sender, tasks) = mpsc::channel();
        let (commands, counters) = (resources.command_sender.clone(), resources.counters.clone());
        let thread_main =
            move || tasks.into_iter().for_each(|task| run_task(task, &commands, &counters));
        std::thread::Builder::new().name(name.into()).spawn(thread_main)?;
        Ok(Self(sender))
    }

    pub fn submit_task(&self, task: WorkerTask) {
        self.0.send(task).expect("a worker outlives its engine");
    }
}

fn run_task(task: WorkerTask, command_sender: &CommandSender, counters: &VerbsCounters) {
    match task {
        WorkerTask::Register { entry, queues, segment, area, offset, len } => {
            let (start, bytes) = (Instant::now(), segment.areas().map(area, offset, len));
            let result = bytes.and_then(|bytes| {
                MemoryRegion::register_job_memory(&queues.context, &bytes)
                    .inspect_err(|error| queues.check_error(error))
            });
            counters.cache_bytes.add(if result.is_ok() { len as u64 } else { 0 });
            command_sender.send(VerbsCommand::Registered(entry, result, start.elapsed()));
        }
        WorkerTask::Deregister(registration) => {
            let len = registration.bytes();
            drop(registration);
            counters.cache_bytes.subtract(len as u64);
        }
        WorkerTask::GrowPool(queues, kind, count) => {
            let result = queues.allocate_pool_block(kind, count, true);
            command_sender.send(VerbsCommand::PoolGrown(queues, kind, result));
        }
        WorkerTask::Stop(key, pairs) => {
            let results = pairs.into_iter().map(|pair| pair.set_error_state().is_ok());
            command_sender.send(VerbsCommand::Stopped(key, results.collect()));
        }
        WorkerTask::Destroy(key, pairs) => {
            drop(pairs);
            command_sender.send(VerbsCommand::Destroyed(key));
        }
        WorkerTask::Release(value) => drop(value),
    }
}
