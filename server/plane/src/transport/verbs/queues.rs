//! The completion queue and the SRQs that one engine has on one adapter, and the allocation of
//! their buffers. All of its calls may block, so no engine makes them.
//!
//! The completion queue has an entry for every request that can be outstanding, so it cannot
//! overflow: receives are counted here, and sends by the engine.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::adapters::EngineResources;
use super::budget::{PinnedUse, PoolBudget, Reservation};
use super::command_queue::{CommandSender, VerbsCommand};
use super::device::OpenDevice;
use super::layout::{PoolKind, QueueLayout};
use super::sys::{Access, CompletionQueue, Context, RegisteredBuffer, SharedReceiveQueue};
use super::{Class, Error, Sizing};

/// New buffers for a pool.
pub struct PoolBlock {
    pub buffer: RegisteredBuffer,
    pub reservation: Reservation,
}

pub struct DeviceQueues {
    pub device_id: usize,
    pub device_name: String,
    pub context: Arc<Context>,
    pub numa_node: Option<u32>,
    pub max_memory_regions: u32,
    pub layout: QueueLayout,
    pub completions: Arc<CompletionQueue>,
    /// For each class, its SRQ if it is shared.
    pub shared_queues: Vec<Option<Arc<SharedReceiveQueue>>>,
    pub budget: Arc<PoolBudget>,
    failure_flag: Arc<AtomicBool>,
    /// The completion queue entries that per-trunk receive queues may still take.
    free_entry_count: AtomicU32,
    /// The pools whose first buffers the engine has been sent.
    initialized_pools: Mutex<Vec<PoolKind>>,
    _reservation: Reservation,
}

impl DeviceQueues {
    pub fn new(
        device: &OpenDevice,
        engine: &EngineResources,
        sizing: &Sizing,
    ) -> Result<Self, Error> {
        let OpenDevice { name, context, limits, .. } = device;
        let layout = QueueLayout::new(sizing, limits);
        let reservation = engine.budget.reserve(
            PinnedUse::Queues,
            layout.estimate_shared_queue_bytes(),
            false,
        )?;
        let create_queue = |class: &Class| {
            let create = || SharedReceiveQueue::new(context, class.buffers).map(Arc::new);
            class.is_shared.then(create).transpose().map_err(Error::from_verbs(name, "make an SRQ"))
        };
        let shared_queues = layout.classes.iter().map(create_queue).collect::<Result<_, _>>()?;
        let completions = CompletionQueue::new(context, layout.cq_entries, engine.index)
            .map_err(Error::from_verbs(name, "make a completion queue"))?;
        Ok(Self {
            device_id: device.id,
            device_name: name.clone(),
            context: context.clone(),
            numa_node: device.numa_node,
            max_memory_regions: limits.max_memory_regions,
            completions: Arc::new(completions),
            shared_queues,
            budget: engine.budget.clone(),
            failure_flag: device.failure_flag.clone(),
            free_entry_count: AtomicU32::new(layout.private_entries),
            initialized_pools: Mutex::default(),
            layout,
            _reservation: reservation,
        })
    }

    pub fn has_failed(&self) -> bool {
        self.failure_flag.load(Relaxed)
    }

    pub fn mark_failed(&self) {
        self.failure_flag.store(true, Relaxed);
    }

    /// Marks the adapter as failed if `error` shows that it is being removed. The kernel fails its
    /// verbs before it raises the event.
    pub fn check_error(&self, error: &io::Error) {
        if matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODEV)) {
            self.mark_failed();
        }
    }

    /// Sends the engine the first buffers of pool `kind`, unless it has them or needs none.
    pub fn initialize_pool(
        self: &Arc<Self>,
        kind: PoolKind,
        command_sender: &CommandSender,
    ) -> Result<(), Error> {
        let (mut pools, count) = (self.initialized_pools.lock(), self.layout.get_growth(kind, 0));
        if count > 0 && !pools.contains(&kind) {
            let block = self.allocate_pool_block(kind, count, false)?;
            command_sender.send(VerbsCommand::PoolGrown(self.clone(), kind, Ok(block)));
            pools.push(kind);
        }
        Ok(())
    }

    /// Pins `count` buffers for pool `kind`. [`PoolBudget::reserve`] explains `is_optional`.
    pub fn allocate_pool_block(
        &self,
        kind: PoolKind,
        count: u32,
        is_optional: bool,
    ) -> Result<PoolBlock, Error> {
        let bytes = u64::from(count) * u64::from(self.layout.get_buffer_bytes(kind));
        let (purpose, access) = match kind {
            PoolKind::Receive(_) => (PinnedUse::Receive, Access::Local),
            PoolKind::Send(_) => (PinnedUse::Send, Access::Send),
            PoolKind::Rings => (PinnedUse::Rings, Access::Polled),
        };
        self.allocate_block(self.budget.reserve(purpose, bytes, is_optional)?, bytes, access)
    }

    fn allocate_block(
        &self,
        reservation: Reservation,
        bytes: u64,
        access: Access,
    ) -> Result<PoolBlock, Error> {
        let buffer = RegisteredBuffer::allocate(&self.context, bytes as usize, access)
            .map_err(Error::from_verbs(&self.device_name, "pin buffers"))?;
        Ok(PoolBlock { buffer, reservation })
    }

    /// Pins the buffers of one per-trunk receive queue, and reserves their completion entries.
    pub fn allocate_private_queue(
        self: &Arc<Self>,
        class: Class,
    ) -> Result<(PoolBlock, EntryReservation), Error> {
        let count = class.buffers;
        let update =
            self.free_entry_count.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(count));
        update.map_err(|free_count| Error::CompletionQueueFull { count, free_count })?;
        let entries = EntryReservation { queues: self.clone(), count };
        let reservation = self.budget.reserve(PinnedUse::Receive, class.bytes(), false)?;
        Ok((self.allocate_block(reservation, class.bytes(), Access::Local)?, entries))
    }
}

/// Completion queue entries, which are released when it is dropped.
pub struct EntryReservation {
    queues: Arc<DeviceQueues>,
    count: u32,
}

impl Drop for EntryReservation {
    fn drop(&mut self) {
        self.queues.free_entry_count.fetch_add(self.count, Relaxed);
    }
}
