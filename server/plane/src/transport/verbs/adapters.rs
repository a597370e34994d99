//! The control plane's handle to the transport: the engines' shared resources, and the latest
//! state of the adapters.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::budget::PoolBudget;
use super::command_queue::{CommandSender, VerbsCommand};
use super::counters::VerbsCounters;
use super::device::OpenDevice;
use super::device_table::DeviceTable;
use super::monitor::Monitor;
use super::port_selection::{self, PortSelection};
use super::probe_history::ProbeHistory;
use super::sizing::MIN_CHUNKS;
use super::sysfs::Sysfs;
use super::{Error, Settings, Sizing, Verbs, sys};

/// How long the engines get to unpin their idle chunks, and how often, before an allocation fails.
const EVICTION_DELAY: Duration = Duration::from_millis(50);
const MAX_EVICTIONS: usize = 3;

/// What the control plane shares with one engine's transport.
pub(super) struct EngineResources {
    pub index: usize,
    pub command_sender: CommandSender,
    pub counters: Arc<VerbsCounters>,
    pub budget: Arc<PoolBudget>,
}

/// The adapters and their ports at one time.
#[derive(Default)]
pub(super) struct Inventory {
    /// Counts the changes of the usable ports.
    pub generation: u64,
    pub devices: Vec<Arc<OpenDevice>>,
    pub selection: Arc<PortSelection>,
    /// Whether any port is usable, or has been since the start.
    pub has_had_usable_port: bool,
}

impl Inventory {
    /// Panics unless `id` is that of one of its usable ports' adapters.
    pub fn get_device(&self, id: usize) -> &Arc<OpenDevice> {
        let device = self.devices.iter().find(|device| device.id == id);
        device.expect("the adapter of a usable port is open")
    }
}

/// The control plane's side of the transport.
pub struct Adapters {
    pub(super) settings: Settings,
    pub(super) engines: Vec<EngineResources>,
    pub(super) history: ProbeHistory,
    pub(super) next_serial: AtomicU64,
    sizing: Sizing,
    inventory: Mutex<Arc<Inventory>>,
    monitor: Monitor,
}

impl Adapters {
    /// Opens the adapters that the settings allow, and makes a transport for each engine.
    ///
    /// It succeeds without a usable port or adapter, because one may appear later, unless the
    /// kernel has no RDMA support loaded. Nothing is pinned before the first trunk.
    pub fn open(
        settings: &Settings,
        budget_bytes: u64,
        engine_count: usize,
    ) -> Result<(Arc<Self>, Vec<Verbs>), Error> {
        sys::load_library().map_err(Error::NoLibrary)?;
        let names = Sysfs::default().list_devices().ok_or(Error::NoAdapter)?;
        let sizing = Sizing::new(settings, budget_bytes, raise_memlock_limit(), engine_count);
        // Without an adapter, report that instead of a low memory limit.
        let sizing = sizing
            .map_err(|error| if names.is_empty() { Error::NoAdapter } else { error.into() })?;
        let mut table = DeviceTable::new(settings, engine_count);
        table.refresh();
        port_selection::check_device_names(&table.describe_devices(), settings)?;

        let (mut engines, mut transports) = (Vec::new(), Vec::new());
        for index in 0..engine_count {
            let (command_sender, commands) = CommandSender::new()?;
            let counters = Arc::<VerbsCounters>::default();
            let budget = Arc::new(PoolBudget::new(&sizing, counters.clone()));
            let resources = EngineResources { index, command_sender, counters, budget };
            transports.push(Verbs::new(&resources, commands, settings, &sizing)?);
            engines.push(resources);
        }
        let adapters = Arc::new(Self {
            settings: settings.clone(),
            engines,
            history: ProbeHistory::default(),
            next_serial: AtomicU64::new(0),
            sizing,
            inventory: Mutex::default(),
            monitor: Monitor::new()?,
        });
        adapters.publish_devices(&table);
        adapters.monitor.start(&adapters, table)?;
        Ok((adapters, transports))
    }

    /// The effective limits. Engines must split transfers at multiples of its `chunk_bytes`.
    pub fn sizing(&self) -> &Sizing {
        &self.sizing
    }

    /// Fails with the reasons if no port is usable.
    pub fn health(&self) -> Result<(), Error> {
        self.get_inventory().selection.require_ports().map(drop)
    }

    /// Whether any adapter is open.
    pub fn has_devices(&self) -> bool {
        !self.get_inventory().devices.is_empty()
    }

    /// Whether a port has been usable at any time since the start.
    pub fn has_had_usable_port(&self) -> bool {
        self.get_inventory().has_had_usable_port
    }

    /// A number that increases whenever the usable ports change.
    pub fn get_port_generation(&self) -> u64 {
        self.get_inventory().generation
    }

    /// Sets the pinned-memory limits of each `job` and each `user`, in bytes. Each limit is at
    /// least the `MIN_CHUNKS` per engine that a transfer needs.
    pub fn limit_pinned_bytes(&self, job: Option<u64>, user: Option<u64>) {
        let [job, user] = [job, user].map(|bytes| {
            let engine_bytes = bytes.unwrap_or(u64::MAX) / self.engines.len() as u64;
            (engine_bytes.min(self.sizing.cache_bytes) / self.sizing.chunk_bytes).max(MIN_CHUNKS)
                as usize
        });
        self.broadcast_command(|| VerbsCommand::SetCacheLimits { job, user });
    }

    pub(super) fn get_inventory(&self) -> Arc<Inventory> {
        self.inventory.lock().clone()
    }

    /// Replaces the inventory, and notifies the engines if the usable ports have changed.
    pub(super) fn publish_devices(&self, table: &DeviceTable) {
        let selection = port_selection::select_ports(&table.describe_devices(), &self.settings);
        let (selection, devices) = (Arc::new(selection), table.list_devices());
        let previous = self.get_inventory();
        let have_ports_changed = previous.selection.usable != selection.usable;
        let has_lost_device = previous.devices.iter().any(|device| device.is_lost());
        *self.inventory.lock() = Arc::new(Inventory {
            generation: previous.generation + u64::from(have_ports_changed),
            devices,
            has_had_usable_port: previous.has_had_usable_port || !selection.usable.is_empty(),
            selection: selection.clone(),
        });
        if have_ports_changed {
            let usable: Vec<_> = selection.usable.iter().map(|port| &port.name).collect();
            tracing::info!(?usable, skipped = ?selection.skipped, "the usable RDMA ports are new");
            self.history.forget_failures();
        }
        if have_ports_changed || has_lost_device {
            self.broadcast_command(|| VerbsCommand::PortsChanged(selection.clone()));
        }
    }

    /// Calls `allocate` until it finds memory. In between, the engines unpin their idle chunks.
    pub(super) fn retry_with_eviction<T>(
        &self,
        mut allocate: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        for _ in 0..MAX_EVICTIONS {
            match allocate() {
                Err(error) if error.is_out_of_memory() => {
                    self.broadcast_command(|| VerbsCommand::EvictIdleChunks);
                    std::thread::sleep(EVICTION_DELAY);
                }
                result => return result,
            }
        }
        allocate()
    }

    pub(super) fn broadcast_command(&self, make_command: impl Fn() -> VerbsCommand) {
        self.engines.iter().for_each(|engine| engine.command_sender.send(make_command()));
    }
}

/// Raises the soft limit on locked memory to the hard one, and returns it if it applies.
fn raise_memlock_limit() -> Option<u64> {
    let Rlimit { current: soft_limit, maximum: hard_limit } = process::getrlimit(Resource::Memlock);
    let setrlimit_result =
        process::setrlimit(Resource::Memlock, Rlimit { current: hard_limit, maximum: hard_limit });
    let limit = if setrlimit_result.is_ok() { hard_limit } else { soft_limit };
    limit.filter(|_| !may_exceed_memlock_limit())
}

/// `CAP_IPC_LOCK` counts only in the initial user namespace, which maps every user id.
fn may_exceed_memlock_limit() -> bool {
    let uid_map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    uid_map.split_whitespace().eq(["0", "0", "4294967295"])
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}
