//! The node's adapters: opens those that appear, drops those that fail or disappear, and reads
//! their ports when they change.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use if_addrs::IfAddr;

use super::Settings;
use super::device::OpenDevice;
use super::port_selection::get_exclusion_reason;
use super::sys::port_table::{DeviceInfo, Gid, GidInterface, LinkInfo, PortInfo};
use super::sys::{self, Context};
use super::sysfs::Sysfs;

/// The delay before an adapter that could not be opened is tried again. It then doubles.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);

struct DeviceEntry {
    info: DeviceInfo,
    device: Option<Arc<OpenDevice>>,
    /// Whether its ports must be read again.
    is_stale: bool,
}

pub struct DeviceTable {
    settings: Settings,
    engine_count: usize,
    entries: Vec<DeviceEntry>,
    /// The adapters that sysfs listed last.
    listed_names: Vec<String>,
    next_id: usize,
    /// When to try the adapters that are not open, and the delay that precedes it.
    retry: (Instant, Duration),
}

impl DeviceTable {
    pub fn new(settings: &Settings, engine_count: usize) -> Self {
        Self {
            settings: settings.clone(),
            engine_count,
            entries: Vec::new(),
            listed_names: Vec::new(),
            next_id: 0,
            retry: (Instant::now(), MIN_RETRY_DELAY),
        }
    }

    pub fn list_devices(&self) -> Vec<Arc<OpenDevice>> {
        self.entries.iter().filter_map(|entry| entry.device.clone()).collect()
    }

    pub fn describe_devices(&self) -> Vec<DeviceInfo> {
        self.entries.iter().map(|entry| entry.info.clone()).collect()
    }

    /// Has the next [`refresh`](Self::refresh) read all that the ports of adapter `id` have.
    pub fn mark_stale(&mut self, id: usize) {
        let entries = self.entries.iter_mut().filter(|entry| entry.info.id == id);
        entries.for_each(|entry| entry.is_stale = true);
    }

    /// Brings the table up to date. While nothing changes, it makes one verbs call for each port.
    pub fn refresh(&mut self) {
        let names = Sysfs::default().list_devices().unwrap_or_default();
        let mut has_changed = names != self.listed_names;
        for DeviceEntry { info, device, .. } in &mut self.entries {
            if let Some(device) = device.take_if(|it| it.is_lost() || !names.contains(&it.name)) {
                tracing::warn!("RDMA adapter {} has failed or been removed", device.name);
                device.failure_flag.store(true, Relaxed);
                (info.ports, has_changed) = (Err("it has failed or been removed".into()), true);
            }
        }
        self.listed_names = names;
        if has_changed || Instant::now() >= self.retry.0 {
            let delay =
                if has_changed { MIN_RETRY_DELAY } else { MAX_RETRY_DELAY.min(2 * self.retry.1) };
            self.retry = (Instant::now() + delay, delay);
            self.open_listed_devices();
        }
        self.entries.iter_mut().for_each(DeviceEntry::refresh_ports);
    }

    fn open_listed_devices(&mut self) {
        let is_open = |name: &String| {
            self.entries.iter().any(|entry| entry.info.name == *name && entry.device.is_some())
        };
        let names: Vec<_> = self.listed_names.iter().filter(|it| !is_open(it)).cloned().collect();
        let is_requested = |name: &str| {
            names.iter().any(|listed_name| listed_name == name)
                && get_exclusion_reason(&self.settings, name, None).is_none()
        };
        let mut contexts = match names.iter().any(|name| is_requested(name)) {
            true => sys::open_devices(is_requested),
            false => Vec::new(),
        };
        for name in names {
            let index = contexts.iter().position(|(opened_name, _)| *opened_name == name);
            let entry = self.create_entry(name, index.map(|index| contexts.swap_remove(index).1));
            self.entries.retain(|previous| previous.info.name != entry.info.name);
            self.entries.push(entry);
        }
        let names = &self.listed_names;
        self.entries.sort_by_key(|entry| names.iter().position(|name| *name == entry.info.name));
    }

    fn create_entry(
        &mut self,
        name: String,
        context: Option<io::Result<Arc<Context>>>,
    ) -> DeviceEntry {
        let (id, mut device) = (self.next_id, None);
        let reason = match context {
            Some(Ok(context)) => {
                self.next_id += 1;
                let open_device = OpenDevice::new(id, name.clone(), context, self.engine_count);
                device = Some(Arc::new(open_device));
                "its ports cannot be read".into()
            }
            Some(Err(error)) if error.kind() == io::ErrorKind::Unsupported => error.to_string(),
            Some(Err(error)) => format!("it cannot be opened: {error}"),
            None => Sysfs::default().explain_hidden_device(&name),
        };
        DeviceEntry { info: DeviceInfo { id, name, ports: Err(reason) }, device, is_stale: true }
    }
}

impl DeviceEntry {
    /// A failed read keeps what is known, and is repeated by the next call.
    fn refresh_ports(&mut self) {
        let Some(device) = &self.device else { return };
        // Some changes, such as a new MTU, raise no event.
        let Ok(links) = device.context.query_links() else { return };
        let known_links = self.info.ports.iter().flatten().map(|port| &port.link);
        self.is_stale |= known_links.ne(&links);
        if self.is_stale
            && let Ok(ports) = read_ports(device, &links)
        {
            (self.info.ports, self.is_stale) = (Ok(ports), false);
        }
    }
}

fn read_ports(device: &OpenDevice, links: &[LinkInfo]) -> io::Result<Vec<PortInfo>> {
    let (sysfs, gids) = (Sysfs::default(), device.context.query_gids(links)?);
    let addresses = if_addrs::get_if_addrs()?;
    let get_prefix_bits = |gid: &Gid| {
        addresses.iter().find_map(|address| match (&address.addr, gid.address.to_canonical()) {
            (IfAddr::V4(own), IpAddr::V4(ip)) if own.ip == ip => Some(96 + own.prefixlen),
            (IfAddr::V6(own), IpAddr::V6(ip)) if own.ip == ip => Some(own.prefixlen),
            _ => None,
        })
    };
    let read_port = |link: &LinkInfo| {
        let add_interface = |(_, gid): &(u8, Gid)| {
            let name = sysfs.read_gid_interface(&device.name, link.number, gid.index);
            let interface = name.map(|name| GidInterface {
                // Link-local addresses are not listed.
                prefix_bits: get_prefix_bits(gid).unwrap_or(64).into(),
                member_count: sysfs.count_bond_members(&name),
                name,
            });
            Gid { interface, ..gid.clone() }
        };
        let speed = sysfs.read_megabits_per_second(&device.name, link.number);
        Ok(PortInfo {
            link: *link,
            megabits_per_second: speed.unwrap_or_default(),
            gids: gids.iter().filter(|(port, _)| *port == link.number).map(add_interface).collect(),
            partition_keys: device.context.query_partition_keys(link)?,
        })
    };
    links.iter().map(read_port).collect()
}
