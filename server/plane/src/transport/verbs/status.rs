//! The state of the adapters and the transport's counts, for status and metrics.

use super::budget::PinnedUse;
use super::counters::{Counter, VerbsCounters};
use super::device::OpenDevice;
use super::pairing::is_fast_enough;
use super::sizing::get_probe_bytes;
use super::sys::DeviceLimits;
use super::sysfs::Sysfs;
use super::{Adapters, Class, SkippedPort, path};

/// The names of the receiver-not-ready counter in the Mellanox and Soft-RoCE drivers.
const RNR_COUNTER_NAMES: [&str; 2] = ["out_of_buffer", "send_rnr_err"];

/// An open adapter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceStatus {
    /// As in `mlx5_0`.
    pub name: String,
    /// The kernel's driver. A software adapter has none, and no PCI address.
    pub driver: Option<String>,
    /// As in `0000:17:00.0`.
    pub pci_address: Option<String>,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
    /// Its firmware and limits.
    pub limits: DeviceLimits,
    /// The inline size that it has been shown to support, or `None` before it has carried frames.
    pub inline_bytes: Option<u32>,
}

/// A port that can carry lanes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortStatus {
    /// As in `mlx5_0:1`.
    pub name: String,
    /// The same, with its best network and its address there.
    pub description: String,
    /// The index of that address in its GID table.
    pub gid_index: u8,
    /// Its MTU, within the settings' cap.
    pub mtu_bytes: u32,
    /// Its speed.
    pub megabits_per_second: u32,
    /// Whether it is much slower than another, and so serves only peers that the other cannot reach.
    pub is_standby: bool,
    /// The kernel's counters of the port, by name. They count all of its users.
    pub counters: Vec<(String, u64)>,
}

/// One receive class, over all engines and adapters.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClassStatus {
    /// The class, with the count that fits the budget.
    pub class: Class,
    /// The buffers that it has now.
    pub buffers: u64,
    /// The frames that have arrived in them.
    pub frames: u64,
    /// How often an SRQ of it ran low.
    pub low_water_events: u64,
}

/// The transport, over all engines.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Status {
    /// In the order of their PCI addresses.
    pub devices: Vec<DeviceStatus>,
    /// Fastest first. The adapters are healthy unless it is empty.
    pub ports: Vec<PortStatus>,
    /// The adapters and ports that are not usable.
    pub skipped_ports: Vec<SkippedPort>,
    /// Smallest first.
    pub classes: Vec<ClassStatus>,
    /// Queue pairs that exist, including those being connected or drained.
    pub queue_pairs: u64,
    /// Packets that found no receive buffer at these ports, where the driver counts them.
    pub receiver_not_ready: u64,
    /// Frames written to other nodes' rings.
    pub eager_frames_sent: u64,
    /// Frames taken from this node's rings.
    pub eager_frames_received: u64,
    /// Rings that trunks have now.
    pub assigned_ring_count: u64,
    /// The number of ring assignments so far.
    pub ring_assignments: u64,
    /// Pinned bytes by use: `receive`, `send`, `rings`, `queues`, `cache` and `probe`.
    pub pinned_bytes: [(&'static str, u64); 6],
    /// SRQ buffers that were taken back after an adapter had lost them.
    pub reclaimed_buffers: u64,
    /// Uses of a chunk that an earlier use had registered.
    pub cache_hits: u64,
    /// Registrations of a chunk.
    pub cache_misses: u64,
    /// Registrations evicted from the cache.
    pub cache_evictions: u64,
    /// Bytes written on bulk lanes.
    pub bulk_bytes_written: u64,
}

impl Adapters {
    /// Reads the ports' counters from the kernel, so it is not for an engine's thread.
    pub fn status(&self) -> Status {
        let (inventory, sysfs) = (self.get_inventory(), Sysfs::default());
        let (selection, devices) = (&inventory.selection, &inventory.devices);
        let ports: Vec<_> = (selection.usable.iter())
            .map(|port| PortStatus {
                name: port.name.clone(),
                description: path::format_port(
                    &path::describe_ports(std::slice::from_ref(port), &self.settings)[0],
                ),
                gid_index: port.gids[0].1.index,
                mtu_bytes: port.mtu_bytes,
                megabits_per_second: port.megabits_per_second,
                is_standby: !is_fast_enough(
                    port.megabits_per_second,
                    selection.usable[0].megabits_per_second,
                ),
                counters: sysfs
                    .read_port_counters(&inventory.get_device(port.device).name, port.port),
            })
            .collect();
        let sum_counters = |count: &dyn Fn(&VerbsCounters) -> &Counter| -> u64 {
            self.engines.iter().map(|engine| count(&engine.counters).get()).sum()
        };
        let sum_pinned =
            |purpose| self.engines.iter().map(|it| it.budget.get_used_bytes(purpose)).sum();
        let has_srqs = devices.iter().any(|device| device.limits.max_shared_receives > 0);
        let probed_count = devices.iter().filter(|device| device.has_probe_pages()).count();
        let class = |(index, class): (usize, &Class)| ClassStatus {
            class: if has_srqs { *class } else { class.to_per_trunk() },
            buffers: sum_counters(&|counters| &counters.classes[index].buffers),
            frames: sum_counters(&|counters| &counters.classes[index].frames),
            low_water_events: sum_counters(&|counters| &counters.classes[index].low_water_events),
        };
        let counters = ports.iter().flat_map(|port| &port.counters);
        let rnr_counters = counters.filter(|(name, _)| RNR_COUNTER_NAMES.contains(&name.as_str()));
        Status {
            devices: devices.iter().map(|device| describe_device(device, &sysfs)).collect(),
            reclaimed_buffers: sum_counters(&|counters| &counters.reclaimed_buffers),
            receiver_not_ready: rnr_counters.map(|(_, value)| value).sum(),
            ports,
            skipped_ports: selection.skipped.clone(),
            classes: self.sizing().classes.iter().enumerate().map(class).collect(),
            queue_pairs: sum_counters(&|counters| &counters.queue_pairs),
            eager_frames_sent: sum_counters(&|counters| &counters.eager_frames_sent),
            eager_frames_received: sum_counters(&|counters| &counters.eager_frames_received),
            assigned_ring_count: sum_counters(&|counters| &counters.assigned_rings),
            ring_assignments: sum_counters(&|counters| &counters.ring_assignments),
            pinned_bytes: [
                ("receive", sum_pinned(PinnedUse::Receive)),
                ("send", sum_pinned(PinnedUse::Send)),
                ("rings", sum_pinned(PinnedUse::Rings)),
                ("queues", sum_pinned(PinnedUse::Queues)),
                ("cache", sum_counters(&|counters| &counters.cache_bytes)),
                ("probe", probed_count as u64 * get_probe_bytes()),
            ],
            cache_hits: sum_counters(&|counters| &counters.cache_hits),
            cache_misses: sum_counters(&|counters| &counters.cache_misses),
            cache_evictions: sum_counters(&|counters| &counters.cache_evictions),
            bulk_bytes_written: sum_counters(&|counters| &counters.bulk_bytes_written),
        }
    }
}

fn describe_device(device: &OpenDevice, sysfs: &Sysfs) -> DeviceStatus {
    DeviceStatus {
        name: device.name.clone(),
        driver: sysfs.read_driver(&device.name),
        pci_address: sysfs.read_pci_address(&device.name),
        numa_node: device.numa_node,
        limits: device.limits.clone(),
        inline_bytes: device.inline_bytes(),
    }
}
