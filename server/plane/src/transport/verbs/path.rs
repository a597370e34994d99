//! A path from a local port to a peer's port, and the attributes of its queue pairs.

use std::net::Ipv6Addr;

use trunkline_proto::Malformed;
use trunkline_proto::grpc::{RdmaNetwork as Network, RdmaPort, RdmaRoute};

use super::port_selection::UsablePort;
use super::sys::PathAttributes;
use super::sys::port_table::Gid;
use super::{Error, Settings};

/// The most GIDs and partitions of one port that are offered to a peer.
const MAX_OFFERED_GIDS: usize = 8;
const MAX_OFFERED_PARTITIONS: usize = 8;
const MAX_BULK_LANES: u32 = 8;
/// The length of an InfiniBand subnet's prefix.
const SUBNET_BITS: u32 = 64;

/// A path from a local port to a remote port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Path {
    /// The local adapter's id.
    pub device: usize,
    pub attributes: PathAttributes,
    /// Both ports, as the handshake names them.
    pub local: RdmaPort,
    pub remote: RdmaPort,
    /// Whether the remote address is in the local one's subnet.
    pub is_on_link: bool,
}

impl Path {
    /// Creates the path from `local`, an entry of [`describe_ports`], to `remote`. Fails if they
    /// share no network, or if `local` is no longer among `ports`.
    pub fn new(
        ports: &[UsablePort],
        local: &RdmaPort,
        remote: &RdmaPort,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let find_local_port = || {
            let port = ports.iter().find(|port| port.name == local.name)?;
            let mut partitions = port.partitions.iter();
            let &(index, key) = partitions.find(|(_, key)| local.partition_key == (*key).into())?;
            let mut gids = port.gids.iter();
            let (_, gid) = gids.find(|gid| to_grpc_port(port, gid, key, settings) == *local)?;
            Some((port, gid, index))
        };
        let (port, gid, partition_key_index) =
            find_local_port().ok_or_else(|| Error::PortChanged { name: local.name.clone() })?;
        let remote_gid = <[u8; 16]>::try_from(&remote.gid[..])
            .map_err(|_| Malformed::new("the length of a GID", remote.gid.len()))?
            .into();
        if !matches!(remote.mtu_bytes, 256 | 512 | 1024 | 2048 | 4096) {
            return Err(Malformed::new("an MTU", remote.mtu_bytes).into());
        }
        let is_roce = local.network() != Network::Infiniband;
        let prefix_bits = gid.interface.as_ref().map_or(SUBNET_BITS, |it| it.prefix_bits);
        let is_on_link = count_common_prefix_bits(gid.address, remote_gid) >= prefix_bits;
        if !is_same_network(local, remote) || !is_roce && !is_on_link {
            return Err(make_no_network_error(
                std::slice::from_ref(local),
                std::slice::from_ref(remote),
            ));
        }
        Ok(Self {
            device: port.device,
            attributes: PathAttributes {
                port: port.port,
                gid_index: gid.index,
                partition_key_index,
                remote_gid,
                remote_lid: remote
                    .lid
                    .try_into()
                    .map_err(|_| Malformed::new("a LID", remote.lid))?,
                is_global: is_roce || local.needs_gids || remote.needs_gids,
                mtu_bytes: local.mtu_bytes.min(remote.mtu_bytes),
                service_level: settings.service_level,
                traffic_class: settings.traffic_class,
                timeout: settings.timeout,
                retry_count: settings.retry_count,
            },
            local: local.clone(),
            remote: remote.clone(),
            is_on_link,
        })
    }

    /// This node's end of a route that a peer has chosen.
    pub fn from_route(
        ports: &[UsablePort],
        route: &RdmaRoute,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let (local, remote) = (route.other.as_ref().zip(route.own.as_ref()))
            .ok_or(Malformed::new("the number of a route's ports", 0))?;
        Self::new(ports, local, remote, settings)
    }

    /// Whether its local port is still among `ports` as it was, with its GID at the same index.
    pub fn is_current(&self, ports: &[UsablePort], settings: &Settings) -> bool {
        Self::new(ports, &self.local, &self.remote, settings)
            .is_ok_and(|now| (now.device, &now.attributes) == (self.device, &self.attributes))
    }

    pub fn megabits_per_second(&self) -> u32 {
        self.local.megabits_per_second.min(self.remote.megabits_per_second)
    }

    /// The bulk lanes that it should have.
    pub fn get_lane_count(&self) -> usize {
        self.local.bulk_lanes.max(self.remote.bulk_lanes).clamp(1, MAX_BULK_LANES) as usize
    }

    /// The common prefix length of routed addresses, which is longer within one rail's subnets.
    pub fn get_affinity(&self) -> u32 {
        let local_gid = parse_gid(&self.local);
        if self.is_on_link {
            0
        } else {
            count_common_prefix_bits(local_gid, self.attributes.remote_gid)
        }
    }

    /// The attributes of a path from its local port to that same port.
    pub fn get_loopback_attributes(&self) -> PathAttributes {
        let (remote_gid, remote_lid) = (parse_gid(&self.local), self.local.lid as u16);
        PathAttributes { remote_gid, remote_lid, ..self.attributes.clone() }
    }
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} to {}", format_port(&self.local), format_port(&self.remote))
    }
}

/// This node's ports, as the handshake lists them: once for each GID and partition.
pub fn describe_ports(ports: &[UsablePort], settings: &Settings) -> Vec<RdmaPort> {
    let mut entries = Vec::new();
    for port in ports {
        for gid in port.gids.iter().take(MAX_OFFERED_GIDS) {
            let partitions = port.partitions.iter().take(MAX_OFFERED_PARTITIONS);
            entries.extend(partitions.map(|&(_, key)| to_grpc_port(port, gid, key, settings)));
        }
    }
    entries
}

/// Every path from `ports` to `offered_ports`. Fails if there is none.
pub fn list_paths(
    ports: &[UsablePort],
    offered_ports: &[RdmaPort],
    settings: &Settings,
) -> Result<Vec<Path>, Error> {
    let (local_ports, mut paths) = (describe_ports(ports, settings), Vec::new());
    for local in &local_ports {
        let remote_ports = offered_ports.iter().filter(|remote| is_same_network(local, remote));
        paths.extend(remote_ports.flat_map(|remote| Path::new(ports, local, remote, settings)));
    }
    match paths.is_empty() {
        true => Err(make_no_network_error(&local_ports, offered_ports)),
        false => Ok(paths),
    }
}

fn is_same_network(local: &RdmaPort, remote: &RdmaPort) -> bool {
    (local.network, local.partition_key) == (remote.network, remote.partition_key)
}

/// Formats a port's name, network and address.
pub fn format_port(port: &RdmaPort) -> String {
    let (name, address) = (port.name.escape_debug(), parse_gid(port).to_canonical());
    let key = port.partition_key;
    match port.network() {
        Network::Infiniband => {
            format!("{name} (InfiniBand, LID {}, {address}, partition {key:#06x})", port.lid)
        }
        Network::RoceV1 => format!("{name} (RoCE v1, {address})"),
        _ => format!("{name} (RoCE v2, {address})"),
    }
}

fn to_grpc_port(
    port: &UsablePort,
    (network, gid): &(Network, Gid),
    partition_key: u16,
    settings: &Settings,
) -> RdmaPort {
    // A bond gives each queue pair one of its members.
    let member_count = gid.interface.as_ref().map_or(1, |interface| interface.member_count);
    RdmaPort {
        name: port.name.clone(),
        network: (*network).into(),
        gid: gid.address.octets().into(),
        lid: port.lid.into(),
        needs_gids: port.needs_gids,
        mtu_bytes: port.mtu_bytes,
        partition_key: partition_key.into(),
        bulk_lanes: settings.bulk_lanes.unwrap_or(member_count),
        megabits_per_second: port.megabits_per_second,
    }
}

fn parse_gid(port: &RdmaPort) -> Ipv6Addr {
    <[u8; 16]>::try_from(&port.gid[..]).unwrap_or_default().into()
}

fn count_common_prefix_bits(first_address: Ipv6Addr, second_address: Ipv6Addr) -> u32 {
    (first_address.to_bits() ^ second_address.to_bits()).leading_zeros()
}

fn make_no_network_error(local: &[RdmaPort], remote: &[RdmaPort]) -> Error {
    let [local, remote] =
        [local, remote].map(|ports| ports.iter().map(format_port).collect::<Vec<_>>().join(", "));
    Error::NoNetwork { local, remote }
}

/// Formats both ports and the MTU.
pub fn describe_path(path: &Path) -> String {
    format!("{path}, MTU {}", path.attributes.mtu_bytes)
}
