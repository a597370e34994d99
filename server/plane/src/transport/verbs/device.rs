//! An open adapter, and what is made on it at its first use.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::adapters::EngineResources;
use super::path::Path;
use super::probe::ProbePages;
use super::queues::DeviceQueues;
use super::sys::{Context, DeviceLimits};
use super::sysfs::Sysfs;
use super::{Error, Sizing, inline_test};

pub struct OpenDevice {
    /// Never reused, even for the same adapter.
    pub id: usize,
    pub name: String,
    pub context: Arc<Context>,
    pub limits: DeviceLimits,
    pub numa_node: Option<u32>,
    /// Set after a fatal error or its removal, and shared with its queues.
    pub failure_flag: Arc<AtomicBool>,
    /// Tells its uverbs device from a later one with the same name.
    uverbs_inode: Option<u64>,
    probe_pages: Mutex<Option<Arc<ProbePages>>>,
    inline_bytes: OnceLock<u32>,
    /// For each engine.
    queues: Vec<Mutex<Option<Arc<DeviceQueues>>>>,
}

fn read_uverbs_inode(context: &Context) -> Option<u64> {
    context.get_uverbs_path().metadata().ok().map(|metadata| metadata.ino())
}

fn get_or_create<T, E>(
    slot: &Mutex<Option<Arc<T>>>,
    create: impl FnOnce() -> Result<T, E>,
) -> Result<Arc<T>, E> {
    match &mut *slot.lock() {
        Some(value) => Ok(value.clone()),
        slot => Ok(slot.insert(Arc::new(create()?)).clone()),
    }
}

impl OpenDevice {
    pub fn new(id: usize, name: String, context: Arc<Context>, engine_count: usize) -> Self {
        Self {
            id,
            limits: context.get_limits(),
            numa_node: Sysfs::default().read_numa_node(&name),
            failure_flag: Arc::default(),
            uverbs_inode: read_uverbs_inode(&context),
            probe_pages: Mutex::default(),
            inline_bytes: OnceLock::new(),
            queues: (0..engine_count).map(|_| Mutex::default()).collect(),
            name,
            context,
        }
    }

    /// Whether it has failed, or the kernel is removing it. Some drivers raise no event for that,
    /// and wait until it is closed.
    pub fn is_lost(&self) -> bool {
        self.failure_flag.load(Relaxed) || read_uverbs_inode(&self.context) != self.uverbs_inode
    }

    pub fn has_probe_pages(&self) -> bool {
        self.probe_pages.lock().is_some()
    }

    pub fn get_probe_pages(&self) -> Result<Arc<ProbePages>, Error> {
        get_or_create(&self.probe_pages, || ProbePages::new(&self.context))
            .map_err(Error::from_verbs(&self.name, "pin its probe pages"))
    }

    /// The inline size that it has been shown to support, or `None` before its first frame lane.
    pub fn inline_bytes(&self) -> Option<u32> {
        self.inline_bytes.get().copied()
    }

    /// Tests inline sends on the local port of `path`, at the first call.
    pub fn find_inline_bytes(&self, path: &Path) -> u32 {
        *self.inline_bytes.get_or_init(|| {
            inline_test::prove_inline_bytes(&self.context, path).unwrap_or_else(
                |error: io::Error| {
                    tracing::info!("{} is used without inline sends: {error}", self.name);
                    0
                },
            )
        })
    }

    pub fn get_queues(
        &self,
        engine: &EngineResources,
        sizing: &Sizing,
    ) -> Result<Arc<DeviceQueues>, Error> {
        get_or_create(&self.queues[engine.index], || DeviceQueues::new(self, engine, sizing))
    }
}
