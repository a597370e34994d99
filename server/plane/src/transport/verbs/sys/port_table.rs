//! A node's adapters and ports as plain data, which is the input of port selection.

use std::net::Ipv6Addr;

/// An adapter.
#[derive(Debug, Clone)]
pub struct DeviceInfo {
    /// An adapter gets a new id each time that it is opened.
    pub id: usize,
    pub name: String,
    /// Its ports, or why it could not be opened.
    pub ports: Result<Vec<PortInfo>, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PortState {
    Down,
    /// The physical link is up, but no subnet manager has configured the port.
    Initializing,
    Active,
}

/// The attributes of a port that one verb returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkInfo {
    /// Ports count from 1.
    pub number: u8,
    pub state: PortState,
    /// They show that the speed has changed, but cannot express the fastest links.
    pub speed_codes: [u8; 2],
    pub mtu_bytes: u32,
    /// The longest range that it can both register and move at once, if that is known.
    pub max_message_bytes: Option<u64>,
    pub lid: u16,
    /// Whether packets need GIDs even within a subnet, as on a virtual function.
    pub needs_gids: bool,
    pub gid_table_len: usize,
    pub partition_table_len: u16,
}

#[derive(Debug, Clone)]
pub struct PortInfo {
    pub link: LinkInfo,
    pub megabits_per_second: u32,
    /// The entries of its GID table, which may have holes.
    pub gids: Vec<Gid>,
    /// Its partition keys, by index. Unused entries are zero.
    pub partition_keys: Vec<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub kind: GidKind,
    pub address: Ipv6Addr,
    /// On RoCE, the network interface that has the address.
    pub interface: Option<GidInterface>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GidInterface {
    pub name: String,
    /// The length of the subnet's prefix within the GID's 128 bits.
    pub prefix_bits: u32,
    /// The members of the bond that it is or lies on, or 1.
    pub member_count: u32,
}

/// Test fixtures for adapters that the lab cannot emulate.
#[cfg(test)]
pub mod fixtures {
    use super::*;

    /// An IPv4 address is in a /24 subnet, and any other in a /64.
    pub fn make_gid(index: u8, kind: GidKind, address: &str) -> Gid {
        let (address, prefix_bits) = match address.parse().unwrap() {
            std::net::IpAddr::V4(address) => (address.to_ipv6_mapped(), 120),
            std::net::IpAddr::V6(address) => (address, 64),
        };
        let interface = GidInterface { name: format!("eth{index}"), prefix_bits, member_count: 1 };
        Gid { index, kind, address, interface: (kind != GidKind::InfiniBand).then_some(interface) }
    }

    pub fn make_roce_port(number: u8, gigabits_per_second: u32, address: &str) -> PortInfo {
        PortInfo {
            link: LinkInfo {
                number,
                state: PortState::Active,
                speed_codes: [0; 2],
                mtu_bytes: 4096,
                max_message_bytes: None,
                lid: 0,
                needs_gids: false,
                gid_table_len: 1,
                partition_table_len: 1,
            },
            megabits_per_second: gigabits_per_second * 1000,
            gids: vec![make_gid(0, GidKind::RoceV2, address)],
            partition_keys: vec![0xffff],
        }
    }

    pub fn make_infiniband_port(number: u8, gigabits_per_second: u32, lid: u16) -> PortInfo {
        let mut port = make_roce_port(number, gigabits_per_second, "::");
        port.gids = vec![make_gid(0, GidKind::InfiniBand, &format!("fe80::2:c903:0:{lid:x}"))];
        port.link.lid = lid;
        port
    }

    pub fn make_device(name: &str, ports: impl Into<Vec<PortInfo>>) -> DeviceInfo {
        DeviceInfo { id: 0, name: name.into(), ports: Ok(ports.into()) }
    }
}
