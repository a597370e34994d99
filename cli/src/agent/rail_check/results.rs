//! What one node has found.

use serde::{Deserialize, Serialize};
use trunkline_proto::grpc::{RdmaDeviceStatus, StatusReply};

use crate::format::{format_limit, format_size};
use crate::status_summary::describe_port;

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub latency_microseconds: f64,
    pub bytes_per_second: f64,
}

#[derive(Serialize, Deserialize)]
pub struct RailResult {
    /// Both nodes and their ports.
    pub name: String,
    pub nominal_megabits_per_second: u64,
    /// The error is why the rail has failed.
    pub result: Result<Measurement, String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct NodeResults {
    pub host: String,
    /// Its version, kernel, limits and settings.
    pub summary: String,
    /// The columns of `report::DEVICE_COLUMNS`, without the node.
    pub devices: Vec<[String; 6]>,
    /// Each port's name and its state.
    pub ports: Vec<(String, String)>,
    /// The rails of the pairs in which it has the lower rank.
    pub rails: Vec<RailResult>,
    settings: Vec<String>,
}

impl NodeResults {
    pub fn new(settings: Vec<String>) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn record_status(&mut self, status: StatusReply) {
        let system = rustix::system::uname();
        self.summary = format!(
            "Trunkline {}, Linux {} on {}, pages of {}, locked memory {}\n  {}",
            status.version,
            system.release().to_string_lossy(),
            system.machine().to_string_lossy(),
            format_size(rustix::param::page_size() as u64),
            format_limit(status.locked_limit_bytes, format_size),
            self.settings.join(" "),
        );
        let rdma = status.rdma.unwrap_or_default();
        self.host = status.host;
        self.devices = rdma.devices.iter().map(describe_device).collect();
        let used_ports = rdma.ports.iter().map(|port| (port.name.clone(), describe_port(port)));
        let skipped_ports =
            rdma.skipped.into_iter().map(|(name, it)| (name, format!("skipped: {it}")));
        self.ports = used_ports.chain(skipped_ports).collect();
    }
}

fn describe_device(device: &RdmaDeviceStatus) -> [String; 6] {
    let RdmaDeviceStatus { driver, pci_address, vendor_id, part_id, .. } = device;
    let RdmaDeviceStatus { max_srq_depth, max_queue_pairs, max_memory_regions, .. } = device;
    let format_option = |value: Option<u32>| value.map_or("-".into(), |value| value.to_string());
    [
        device.name.clone(),
        format!("{vendor_id:04x}:{part_id:04x} {driver} {pci_address}").trim().into(),
        device.firmware.clone(),
        format_option(device.numa_node),
        format_option(device.inline_bytes),
        format!(
            "SRQ depth {max_srq_depth}, CQ depth {}, {max_queue_pairs} queue pairs, \
             {max_memory_regions} regions",
            device.max_cq_entries
        ),
    ]
}
