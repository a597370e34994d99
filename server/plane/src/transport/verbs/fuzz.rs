//! For the fuzzer: the checks of the RDMA handshake that need no adapter.

use trunkline_proto::grpc::{RdmaFrameLane, RdmaLanes, RdmaNetwork, RdmaOffer, RdmaRoute};

use super::Settings;
use super::handshake::validate_frame_sizes;
use super::pairing::{self, MAX_ROUTES, ProbeScope};
use super::path::{self, Path};
use super::port_selection::UsablePort;
use super::probe_history::ProbeHistory;
use super::sys::port_table::{Gid, GidKind};
use crate::transport::{MIN_FRAME_BYTES, MIN_LARGEST_FRAME_BYTES};

fn make_ports() -> [UsablePort; 2] {
    let networks = [
        (RdmaNetwork::Infiniband, GidKind::InfiniBand),
        (RdmaNetwork::RoceV2Ipv6, GidKind::RoceV2),
    ];
    networks.map(|(network, kind)| UsablePort {
        device: 0,
        port: network as u8,
        name: format!("dev:{}", network as u8),
        megabits_per_second: 100_000,
        mtu_bytes: 4096,
        lid: 1,
        needs_gids: false,
        gids: vec![(
            network,
            Gid { index: 0, kind, address: (0xfd << 120 | 1).into(), interface: None },
        )],
        partitions: vec![(0, 0x7fff)],
    })
}

/// Returns the messages of a valid handshake.
pub fn examples() -> (RdmaOffer, RdmaLanes) {
    let ports = path::describe_ports(&make_ports(), &Settings::default());
    let route = |port| RdmaRoute { own: Some(port), ..RdmaRoute::default() };
    let routes = ports.iter().cloned().map(route);
    let routes = routes.map(|route| RdmaRoute { other: route.own.clone(), ..route }).collect();
    let frame_lanes = vec![RdmaFrameLane { queue_pair: None, buffer_bytes: 65536 }];
    (
        RdmaOffer { ports, classes: 1, max_ports: 2, is_exhaustive: true, port_generation: 0 },
        RdmaLanes { frame_lanes, routes, takes_ring: true, ..RdmaLanes::default() },
    )
}

/// Returns the number of paths that `offer` and `lanes` yield. Panics if an invalid one is
/// accepted.
pub fn check(offer: &RdmaOffer, lanes: &RdmaLanes) -> usize {
    let (ports, settings) = (make_ports(), Settings::default());
    let history = ProbeHistory::default();
    let pairing =
        pairing::pair_ports(&ports, &offer.ports, &[], ProbeScope::All, &history, &settings);
    let mut paths = pairing.map(|pairing| pairing.candidates).unwrap_or_default();
    assert!(paths.len() <= MAX_ROUTES);
    if let Ok(sizes) = validate_frame_sizes(lanes) {
        assert!(sizes.iter().all(|&size| size >= MIN_FRAME_BYTES));
        assert!(sizes[sizes.len() - 1] >= MIN_LARGEST_FRAME_BYTES);
        paths.extend(
            lanes.routes.iter().flat_map(|route| Path::from_route(&ports, route, &settings)),
        );
    }
    for path in &paths {
        assert!(
            path.attributes.mtu_bytes.is_power_of_two()
                && (256..=4096).contains(&path.attributes.mtu_bytes)
        );
        assert!(path.is_current(&ports, &settings) && !path.to_string().contains('\n'));
    }
    paths.len()
}

#[test]
fn example_handshake_is_accepted() {
    let (offer, lanes) = examples();
    assert_eq!(check(&offer, &lanes), 4);
}
