//! Port pairing on synthetic device tables.

use trunkline_proto::grpc::RdmaPort;

use super::pairing::{Pairing, ProbeScope, pair_ports};
use super::path::{self, Path};
use super::port_selection::UsablePort;
use super::probe_history::ProbeHistory;
use super::{Error, Settings};
use crate::transport::verbs::port_selection::select_ports;
use crate::transport::verbs::sys::port_table::fixtures::{
    make_device, make_gid, make_infiniband_port, make_roce_port,
};
use crate::transport::verbs::sys::port_table::{GidKind, PortInfo};

fn list_usable_ports(ports: &[PortInfo], settings: &Settings) -> Vec<UsablePort> {
    select_ports(&[make_device("dev", ports)], settings).usable
}

fn pair_tables(
    [local, remote]: [&[PortInfo]; 2],
    current: &[Path],
    scope: ProbeScope,
    history: &ProbeHistory,
    settings: &Settings,
) -> Result<Pairing, Error> {
    let offered_ports = path::describe_ports(&list_usable_ports(remote, settings), settings);
    pair_ports(
        &list_usable_ports(local, settings),
        &offered_ports,
        current,
        scope,
        history,
        settings,
    )
}

fn find_paths(
    local: &[PortInfo],
    remote: &[PortInfo],
    settings: &Settings,
) -> Result<Vec<Path>, Error> {
    let history = ProbeHistory::default();
    Ok(pair_tables([local, remote], &[], ProbeScope::Best, &history, settings)?.candidates)
}

fn list_port_names(paths: &[Path]) -> Vec<(&str, &str)> {
    paths.iter().map(|path| (path.local.name.as_str(), path.remote.name.as_str())).collect()
}

proptest::proptest! {
    #[test]
    fn arbitrary_offer_is_rejected_or_yields_valid_paths(
        offers in proptest::collection::vec(
            (-1..8i32, 15..18usize, 0..18u32, 0..2u32, proptest::num::u32::ANY),
            0..6,
        ),
    ) {
        let settings = Settings::default();
        let local = list_usable_ports(&[make_roce_port(1, 100, "10.0.0.1")], &settings);
        let offered_ports = offers.into_iter().map(|(network, gid_bytes, mtu_bits, perturbation, arbitrary_value)| RdmaPort {
            network,
            gid: vec![arbitrary_value as u8; gid_bytes],
            mtu_bytes: (1 << mtu_bits) - perturbation,
            lid: arbitrary_value * perturbation,
            megabits_per_second: arbitrary_value,
            ..path::describe_ports(&local, &settings).remove(0)
        });
        let (offered_ports, history) = (Vec::from_iter(offered_ports), ProbeHistory::default());
        let pairing = pair_ports(&local, &offered_ports, &[], ProbeScope::All, &history, &settings);
        for path in pairing.map(|pairing| pairing.candidates).unwrap_or_default() {
            proptest::prop_assert!([256, 512, 1024, 2048, 4096].contains(&path.attributes.mtu_bytes));
            proptest::prop_assert_eq!(path.remote.gid.len(), 16);
        }
    }
}

#[test]
fn path_uses_minimum_mtu_and_local_gid_index() {
    let settings = Settings::default();
    let large_mtu_ports = [make_roce_port(1, 100, "10.0.0.1")];
    let gids = vec![make_gid(7, GidKind::RoceV2, "10.0.0.2")];
    let mut small_mtu_ports = [PortInfo { gids, ..make_roce_port(1, 100, "::") }];
    small_mtu_ports[0].link.mtu_bytes = 1024;
    let forward_path = find_paths(&large_mtu_ports, &small_mtu_ports, &settings).unwrap().remove(0);
    let reverse_path = Path::new(
        &list_usable_ports(&small_mtu_ports, &settings),
        &forward_path.remote,
        &forward_path.local,
        &settings,
    )
    .unwrap();
    assert_eq!(
        [forward_path.attributes.mtu_bytes, reverse_path.attributes.mtu_bytes],
        [1024, 1024]
    );
    assert_eq!([forward_path.attributes.gid_index, reverse_path.attributes.gid_index], [0, 7]);
    assert!(forward_path.attributes.is_global);
}

#[test]
fn infiniband_path_has_lid_partition_and_settings() {
    let settings = Settings {
        partition_key: Some(0x8012),
        service_level: 3,
        traffic_class: 106,
        timeout: 20,
        retry_count: 5,
        mtu: Some(2048),
        ..Settings::default()
    };
    let port =
        |lid, partition_keys| [PortInfo { partition_keys, ..make_infiniband_port(2, 200, lid) }];
    let (local, remote) = (port(4, vec![0xffff, 0, 0x8012]), port(9, vec![0x8012]));
    let path = find_paths(&local, &remote, &settings).unwrap().remove(0);
    assert_eq!(
        (path.attributes.port, path.attributes.remote_lid, path.attributes.partition_key_index),
        (2, 9, 2)
    );
    assert_eq!((path.attributes.service_level, path.attributes.traffic_class), (3, 106));
    assert_eq!(
        (path.attributes.timeout, path.attributes.retry_count, path.attributes.mtu_bytes),
        (20, 5, 2048)
    );
    assert!(!path.attributes.is_global);
    let mut virtual_function = remote.clone();
    virtual_function[0].link.needs_gids = true;
    for [local, remote] in [[&local, &virtual_function], [&virtual_function, &local]] {
        assert!(find_paths(local, remote, &settings).unwrap()[0].attributes.is_global);
    }
}

#[test]
fn ports_pair_by_subnet_and_much_slower_ports_are_standby() {
    let make_ports = |subnets: [u8; 4], host| {
        let ports = (1..).zip(subnets).map(|(number, subnet)| {
            let speed = [400, 400, 100, 25][usize::from(subnet)];
            make_roce_port(number, speed, &format!("10.0.{subnet}.{host}"))
        });
        ports.collect::<Vec<_>>()
    };
    let (local, remote) = (make_ports([0, 1, 2, 3], 1), make_ports([1, 0, 2, 3], 2));
    let settings = Settings::default();
    let paths = find_paths(&local, &remote, &settings).unwrap();
    let expected = [("dev:1", "dev:2"), ("dev:2", "dev:1"), ("dev:3", "dev:3")];
    assert_eq!(list_port_names(&paths), expected);
    let standby_paths = find_paths(&local, &remote[3..], &settings).unwrap();
    assert_eq!(list_port_names(&standby_paths), [("dev:4", "dev:4")]);
    let two_ports = Settings { max_ports: 2, ..Settings::default() };
    assert_eq!(list_port_names(&find_paths(&local, &remote, &two_ports).unwrap()), expected[..2]);

    let history = ProbeHistory::default();
    let pair =
        |current| pair_tables([&local, &remote], current, ProbeScope::All, &history, &settings);
    assert_eq!(pair(&paths[1..]).unwrap().candidates, paths[..1]);
    assert_eq!(pair(&paths).unwrap().candidates, []);
}

#[test]
fn cabling_of_fabrics_with_one_prefix_is_probed_once_and_remembered() {
    let make_ports = |first_lid: u16| {
        Vec::from_iter((1..=8).map(|it| make_infiniband_port(it, 400, first_lid + u16::from(it))))
    };
    let (settings, history) = (Settings::default(), ProbeHistory::default());
    let pair = |remote: &[_], scope| {
        pair_tables([&make_ports(0), remote], &[], scope, &history, &settings).unwrap().candidates
    };
    let is_cabled = |path: &Path| (path.local.lid + path.remote.lid) % 100 == 9;
    let candidates = pair(&make_ports(100), ProbeScope::Ties);
    assert_eq!((candidates.len(), candidates.iter().filter(|it| is_cabled(it)).count()), (64, 8));
    history.record_results(candidates.iter().map(|path| (path, is_cabled(path))));
    let candidates = pair(&make_ports(200), ProbeScope::Best);
    assert!(candidates.len() == 8 && candidates.iter().all(is_cabled));
}

#[test]
fn failed_path_is_skipped_unless_it_is_the_only_one() {
    let make_ports = |host| [1, 2].map(|it| make_roce_port(it, 100, &format!("10.0.{it}.{host}")));
    let (local, remote) = (make_ports(1), make_ports(2));
    let (settings, history) = (Settings::default(), ProbeHistory::default());
    let pair = |count| {
        let tables = [&local[..count], &remote[..count]];
        pair_tables(tables, &[], ProbeScope::Best, &history, &settings).unwrap()
    };
    history.record_results([(&pair(1).candidates[0], false)]);
    assert_eq!(list_port_names(&pair(2).candidates), [("dev:2", "dev:2")]);
    assert_eq!((pair(2).possible_lane_count, pair(1).candidates.len()), (2, 1));
}

#[test]
fn common_vlan_and_partition_are_found_among_several() {
    let mut local = make_roce_port(1, 100, "10.0.0.1");
    local.gids.push(make_gid(5, GidKind::RoceV2, "10.7.0.1"));
    let remote = make_roce_port(1, 100, "10.7.0.2");
    let paths = find_paths(&[local], &[remote], &Settings::default()).unwrap();
    assert_eq!(paths[0].attributes.gid_index, 5);
    let [local, remote] = [[0x8001, 0x8002], [0x8003, 0x8002]]
        .map(|keys| PortInfo { partition_keys: keys.into(), ..make_infiniband_port(1, 100, 4) });
    let paths = find_paths(&[local], &[remote], &Settings::default()).unwrap();
    assert_eq!(paths[0].attributes.partition_key_index, 1);
}

#[test]
fn bond_gets_a_lane_for_each_member_unless_configured() {
    let mut bond = [make_roce_port(1, 200, "10.0.0.1")];
    bond[0].gids[0].interface.as_mut().unwrap().member_count = 2;
    for (bulk_lanes, expected) in [(None, 2), (Some(4), 4), (Some(1), 1)] {
        let settings = Settings { bulk_lanes, ..Settings::default() };
        let remote = [make_roce_port(1, 200, "10.0.0.2")];
        assert_eq!(find_paths(&remote, &bond, &settings).unwrap().len(), expected);
    }
}

#[test]
fn dual_stack_port_pairs_with_ipv6_only_port() {
    let mut dual_stack_port = make_roce_port(1, 100, "10.0.0.1");
    dual_stack_port.gids.push(make_gid(4, GidKind::RoceV2, "2001:db8::1"));
    let paths = find_paths(
        &[dual_stack_port],
        &[make_roce_port(1, 100, "2001:db8::2")],
        &Settings::default(),
    )
    .unwrap();
    assert_eq!(paths[0].attributes.gid_index, 4);
}

#[test]
fn network_mismatch_error_names_both_ports() {
    let other_subnet = vec![make_gid(0, GidKind::InfiniBand, "fec0:0:0:1::9")];
    for remote in [
        make_roce_port(1, 100, "10.0.0.2"),
        PortInfo { gids: other_subnet, ..make_infiniband_port(1, 100, 9) },
        PortInfo { partition_keys: vec![0x8001], ..make_infiniband_port(1, 100, 9) },
    ] {
        let error = find_paths(&[make_infiniband_port(1, 100, 4)], &[remote], &Settings::default())
            .unwrap_err();
        let error = error.to_string();
        assert!(error.contains("share no network") && error.contains("LID 4"), "{error}");
    }
}

#[test]
fn path_is_stale_after_gid_index_changes() {
    let (mut local, settings) = ([make_roce_port(1, 100, "10.0.0.1")], Settings::default());
    let path =
        find_paths(&local, &[make_roce_port(1, 100, "10.0.0.2")], &settings).unwrap().remove(0);
    assert!(path.is_current(&list_usable_ports(&local, &settings), &settings));
    local[0].gids[0].index = 3;
    assert!(!path.is_current(&list_usable_ports(&local, &settings), &settings));
}
