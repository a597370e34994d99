//! Selects the ports and GIDs to use, and records why each other port is skipped.

use std::cmp::Reverse;
use std::net::Ipv6Addr;

use rustc_hash::FxHashSet;
use trunkline_proto::grpc::RdmaNetwork as Network;

use super::sizing::MAX_CHUNK_BYTES;
use super::sys::port_table::{DeviceInfo, Gid, GidKind, PortInfo, PortState};
use super::{Error, Settings};

/// The bit of a partition key that makes its holder a full member.
const FULL_MEMBER: u16 = 0x8000;

/// A port that can carry lanes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UsablePort {
    /// The adapter's id.
    pub device: usize,
    pub port: u8,
    /// As in `mlx5_0:1`.
    pub name: String,
    pub megabits_per_second: u32,
    pub mtu_bytes: u32,
    pub lid: u16,
    pub needs_gids: bool,
    /// Its GIDs, best first.
    pub gids: Vec<(Network, Gid)>,
    /// Its partitions, best first: each one's index, and its key without the membership bit.
    pub partitions: Vec<(u16, u16)>,
}

/// An adapter or a port that is not used.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SkippedPort {
    /// As in `mlx5_0` or `mlx5_0:1`.
    pub name: String,
    /// The reason why it is not used.
    pub reason: String,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct PortSelection {
    /// Fastest first, and then in the order of the table.
    pub usable: Vec<UsablePort>,
    pub skipped: Vec<SkippedPort>,
}

impl PortSelection {
    /// The usable ports, or every reason why there is none.
    pub fn require_ports(&self) -> Result<&[UsablePort], Error> {
        if self.usable.is_empty() { Err(self.make_no_port_error()) } else { Ok(&self.usable) }
    }

    pub fn make_no_port_error(&self) -> Error {
        let reasons = self.skipped.iter().map(|port| format!("{}: {}", port.name, port.reason));
        if self.skipped.is_empty() {
            return Error::NoAdapter;
        }
        Error::NoPort(reasons.collect::<Vec<_>>().join("; "))
    }
}

/// Returns why the settings exclude `port` of `device`, or the whole device if `port` is `None`.
pub fn get_exclusion_reason(
    settings: &Settings,
    device: &str,
    port: Option<u8>,
) -> Option<&'static str> {
    let matches_name = |name: &String, matches_any_port: bool| match name.split_once(':') {
        None => name == device,
        Some((name, number)) => {
            name == device && port.map_or(matches_any_port, |port| number.parse() == Ok(port))
        }
    };
    if settings.exclude_devices.iter().any(|name| matches_name(name, false)) {
        return Some("the settings exclude it");
    }
    let is_named = settings.devices.iter().any(|name| matches_name(name, true));
    (!is_named && !settings.devices.is_empty()).then_some("the settings name other devices")
}

/// Fails if `settings.devices` names an adapter or port that is not in `table`.
pub fn check_device_names(table: &[DeviceInfo], settings: &Settings) -> Result<(), Error> {
    let mut present_devices = Vec::new();
    for device in table {
        present_devices.push(device.name.clone());
        let ports = device.ports.iter().flatten();
        present_devices.extend(ports.map(|port| format!("{}:{}", device.name, port.link.number)));
    }
    // The ports of an adapter that cannot be opened are unknown, so report that error instead.
    let is_unopened = |name: &str| {
        table
            .iter()
            .any(|device| device.ports.is_err() && name.split(':').next() == Some(&device.name))
    };
    match settings.devices.iter().find(|name| !present_devices.contains(name) && !is_unopened(name))
    {
        Some(_) if table.is_empty() => Err(Error::NoAdapter),
        Some(name) => {
            Err(Error::Absent { name: name.clone(), present: present_devices.join(", ") })
        }
        None => Ok(()),
    }
}

pub fn select_ports(table: &[DeviceInfo], settings: &Settings) -> PortSelection {
    let mut selection = PortSelection::default();
    for device in table {
        let ports = match (get_exclusion_reason(settings, &device.name, None), &device.ports) {
            (Some(reason), _) => Err(reason.to_owned()),
            (None, ports) => ports.as_ref().map_err(String::clone),
        };
        let name = device.name.clone();
        match ports {
            Err(reason) => selection.skipped.push(SkippedPort { name, reason }),
            Ok(ports) => {
                for port in ports {
                    match check_port(device.id, &name, port, settings) {
                        Ok(usable) => selection.usable.push(usable),
                        Err(reason) => {
                            let name = format!("{name}:{}", port.link.number);
                            selection.skipped.push(SkippedPort { name, reason });
                        }
                    }
                }
            }
        }
    }
    selection.usable.sort_by_key(|port| (Reverse(port.megabits_per_second), port.gids[0].0));
    selection
}

fn check_port(
    device: usize,
    name: &str,
    port: &PortInfo,
    settings: &Settings,
) -> Result<UsablePort, String> {
    let link = &port.link;
    if let Some(reason) = get_exclusion_reason(settings, name, Some(link.number)) {
        return Err(reason.into());
    }
    match link.state {
        PortState::Down => return Err("the port is down".into()),
        PortState::Initializing => return Err("no subnet manager has set the port up".into()),
        PortState::Active => {}
    }
    if let Some(bytes @ ..MAX_CHUNK_BYTES) = link.max_message_bytes {
        return Err(format!("it moves only {bytes} bytes at a time"));
    }
    let gids = select_gids(port, settings);
    if gids.is_empty() {
        return Err(match settings.gid_index {
            Some(index) => format!("it has no GID at index {index}"),
            None if !settings.interfaces.is_empty() => "it has no GID in rdma_interfaces".into(),
            None => "it has no GID; give its network interface an address".into(),
        });
    }
    Ok(UsablePort {
        device,
        port: link.number,
        name: format!("{name}:{}", link.number),
        megabits_per_second: port.megabits_per_second,
        mtu_bytes: link.mtu_bytes.min(settings.mtu.unwrap_or(u32::MAX)),
        lid: link.lid,
        needs_gids: link.needs_gids,
        gids,
        partitions: select_partitions(port, settings.partition_key)?,
    })
}

fn select_gids(port: &PortInfo, settings: &Settings) -> Vec<(Network, Gid)> {
    let matches_interfaces = |gid: &Gid| {
        let name = gid.interface.as_ref().map_or("", |interface| &interface.name);
        let mut patterns = settings.interfaces.iter();
        settings.interfaces.is_empty()
            || patterns.any(|pattern| pattern.matches_address(name, gid.address.to_canonical()))
    };
    let is_requested = |gid: &&Gid| match (settings.gid_index, gid.kind) {
        _ if gid.address == Ipv6Addr::UNSPECIFIED => false,
        (Some(index), _) => index == gid.index,
        // Its other GIDs are aliases for virtual functions.
        (None, GidKind::InfiniBand) => gid.index == 0,
        (None, _) => matches_interfaces(gid),
    };
    let gids = port.gids.iter().filter(is_requested);
    let mut gids: Vec<_> = gids.map(|gid| (classify_network(gid), gid.clone())).collect();
    gids.sort_by_key(|(network, _)| *network);
    gids
}

fn classify_network(gid: &Gid) -> Network {
    match (gid.kind, gid.address.to_ipv4_mapped()) {
        (GidKind::InfiniBand, _) => Network::Infiniband,
        (GidKind::RoceV1, _) => Network::RoceV1,
        (GidKind::RoceV2, Some(address)) if address.is_link_local() => Network::RoceV2LocalIpv4,
        (GidKind::RoceV2, Some(_)) => Network::RoceV2Ipv4,
        (GidKind::RoceV2, None) if gid.address.is_unicast_link_local() => Network::RoceV2LocalIpv6,
        (GidKind::RoceV2, None) => Network::RoceV2Ipv6,
    }
}

/// Returns the index and key of the partition with `requested_key`, or by default of each. Two
/// limited members cannot communicate, so those with full membership come first.
fn select_partitions(
    port: &PortInfo,
    requested_key: Option<u16>,
) -> Result<Vec<(u16, u16)>, String> {
    let keys = (0..).zip(&port.partition_keys).filter(|(_, key)| *key & !FULL_MEMBER != 0);
    let matching_keys = keys.clone().filter(|(_, key)| {
        requested_key.is_none_or(|requested_key| (requested_key ^ *key) << 1 == 0)
    });
    let mut partitions: Vec<_> = matching_keys.collect();
    partitions.sort_by_key(|(_, key)| *key & FULL_MEMBER == 0);
    let mut seen_keys = FxHashSet::default();
    partitions.retain(|(_, key)| seen_keys.insert(*key & !FULL_MEMBER));
    match partitions.is_empty() {
        false => Ok(partitions.iter().map(|&(index, key)| (index, key & !FULL_MEMBER)).collect()),
        true => {
            let keys: Vec<_> = keys.map(|(_, key)| format!("{key:#06x}")).collect();
            let requested_key = requested_key.map_or("any".into(), |key| format!("{key:#06x}"));
            Err(format!(
                "it is not in partition {requested_key}; its keys are [{}]",
                keys.join(", ")
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::verbs::sys::port_table::GidKind::{RoceV1, RoceV2};
    use crate::transport::verbs::sys::port_table::fixtures::{
        make_device, make_gid, make_infiniband_port, make_roce_port,
    };

    fn make_mixed_table() -> Vec<DeviceInfo> {
        let make_port_in_state = |state| {
            let mut port = make_infiniband_port(1, 400, 1);
            port.link.state = state;
            port
        };
        vec![
            DeviceInfo { id: 0, name: "broken0".into(), ports: Err("it cannot be opened".into()) },
            make_device("mlx5_0", [make_port_in_state(PortState::Down)]),
            make_device("mlx5_1", [make_port_in_state(PortState::Initializing)]),
            make_device("mlx4_0", [make_infiniband_port(1, 10, 2), make_infiniband_port(2, 56, 3)]),
        ]
    }

    fn list_names(selection: &PortSelection) -> Vec<&str> {
        selection.usable.iter().map(|port| port.name.as_str()).collect()
    }

    #[test]
    fn ports_sort_by_speed_and_skipped_ports_have_reasons() {
        let selection = select_ports(&make_mixed_table(), &Settings::default());
        assert_eq!(list_names(&selection), ["mlx4_0:2", "mlx4_0:1"]);
        let error = select_ports(&make_mixed_table()[..3], &Settings::default())
            .require_ports()
            .unwrap_err();
        let reasons = "broken0: it cannot be opened; mlx5_0:1: the port is down; \
                       mlx5_1:1: no subnet manager has set the port up";
        assert!(error.to_string().contains(reasons), "{error}");
    }

    #[test]
    fn adapters_and_ports_are_included_and_excluded_by_name() {
        let select_by_names = |devices: &[&str], excluded: &[&str]| {
            let [devices, exclude_devices] = [devices, excluded]
                .map(|names| names.iter().map(|name| name.to_string()).collect());
            select_ports(
                &make_mixed_table(),
                &Settings { devices, exclude_devices, ..Settings::default() },
            )
        };
        assert_eq!(list_names(&select_by_names(&["mlx4_0:1"], &[])), ["mlx4_0:1"]);
        assert_eq!(list_names(&select_by_names(&["mlx4_0"], &["mlx4_0:1"])), ["mlx4_0:2"]);
        assert_eq!(select_by_names(&[], &["mlx4_0"]).skipped[3].reason, "the settings exclude it");
    }

    #[test]
    fn unknown_device_error_lists_available_devices() {
        for name in ["mlx5_9", "mlx4_0:3"] {
            let settings = Settings { devices: vec![name.into()], ..Settings::default() };
            let error = check_device_names(&make_mixed_table(), &settings).unwrap_err().to_string();
            assert!(
                error.contains(name) && error.contains("mlx4_0, mlx4_0:1, mlx4_0:2"),
                "{error}"
            );
        }
    }

    #[test]
    fn routable_roce_v2_gid_is_preferred() {
        let all_gids = [
            make_gid(0, RoceV1, "fe80::1"),
            make_gid(1, RoceV2, "fe80::1"),
            make_gid(2, RoceV2, "::"),
            make_gid(3, RoceV2, "169.254.0.1"),
            make_gid(5, RoceV2, "2001:db8::1"),
            make_gid(8, RoceV1, "10.0.0.1"),
            make_gid(9, RoceV2, "10.0.0.1"),
        ];
        let select_best_gids = |gids: &[Gid], index| {
            let port = PortInfo { gids: gids.into(), ..make_roce_port(1, 100, "::") };
            select_gids(&port, &Settings { gid_index: index, ..Settings::default() })
                .first()
                .map(|(_, gid)| gid.index)
        };
        assert_eq!(select_best_gids(&all_gids, None), Some(9));
        assert_eq!(select_best_gids(&all_gids[..6], None), Some(5));
        assert_eq!(select_best_gids(&all_gids[..3], None), Some(1));
        assert_eq!(select_best_gids(&all_gids[..1], None), Some(0));
        assert_eq!(select_best_gids(&all_gids, Some(8)), Some(8));
        assert_eq!(select_best_gids(&all_gids, Some(2)), None);
    }

    #[test]
    fn all_gids_are_kept_unless_filtered_by_interface_or_subnet() {
        let gids = vec![make_gid(1, RoceV2, "10.0.0.1"), make_gid(3, RoceV2, "10.7.0.1")];
        let port = PortInfo { gids, ..make_roce_port(1, 100, "::") };
        for (pattern, expected) in
            [(None, &[1, 3][..]), (Some("eth3"), &[3]), (Some("10.0.0.0/16"), &[1])]
        {
            let interfaces = pattern.iter().map(|text| text.parse().unwrap()).collect();
            let gids = select_gids(&port, &Settings { interfaces, ..Settings::default() });
            assert_eq!(gids.iter().map(|(_, gid)| gid.index).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn partition_lookup_ignores_membership_bit() {
        let port = PortInfo {
            partition_keys: vec![0x7fff, 0, 0x0012, 0x8012],
            ..make_infiniband_port(1, 56, 1)
        };
        assert_eq!(select_partitions(&port, Some(0x12)), Ok(vec![(3, 0x12)]));
        assert_eq!(select_partitions(&port, Some(0xffff)), Ok(vec![(0, 0x7fff)]));
        assert_eq!(select_partitions(&port, None), Ok(vec![(3, 0x12), (0, 0x7fff)]));
        let error = select_partitions(&port, Some(0x13)).unwrap_err();
        assert_eq!(error, "it is not in partition 0x0013; its keys are [0x7fff, 0x0012, 0x8012]");
    }
}
