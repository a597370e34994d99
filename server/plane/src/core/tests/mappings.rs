//! An engine allocates no page of a job, and its mappings are bounded.

use trunkline_proto::ids::WindowKey;
use trunkline_proto::limits::REGIONS_START;
use trunkline_proto::shm::{Command, Extent, OperationStatus, RemoteTarget, SPAN_BYTES};

use super::bulk::{start_increment, wait_for_status};
use super::cluster::TestCluster;
use super::fake_transport::NetworkProfile;
use super::raw_client::REGION_BYTES;

const WINDOW: WindowKey = WindowKey(1);

#[test]
fn access_to_unallocated_pages_fails_without_allocating() {
    let (mut cluster, flow) = TestCluster::with_pair(NetworkProfile::without_delays(), 0);
    let extent = Extent { start: REGIONS_START, len: 2 * REGION_BYTES as u64, writable: true };
    cluster.clients[1].port.memory.tables.windows.insert(WINDOW, extent);
    let build_target = |offset: usize| RemoteTarget { window: WINDOW, offset: offset as u64 };
    let (last_offset, straddling_offset) = (REGION_BYTES - 100, REGION_BYTES - 99);
    for kind in [Command::Pull, Command::Push] {
        for (local, remote, expected) in [
            (last_offset, last_offset, OperationStatus::Success),
            (straddling_offset, 0, OperationStatus::NoMemory),
            (0, straddling_offset, OperationStatus::NoMemory),
        ] {
            let operation =
                cluster.clients[0].start_transfer(kind, flow, local, build_target(remote), 100);
            assert_eq!(wait_for_status(&mut cluster, operation), expected);
        }
    }
    let operation = start_increment(&mut cluster.clients[0], flow, build_target(REGION_BYTES), 0);
    assert_eq!(wait_for_status(&mut cluster, operation), OperationStatus::NoMemory);
    for client in &cluster.clients {
        let out_of_range_offset = REGIONS_START + REGION_BYTES as u64;
        assert!(
            client.job.segment.areas().has_holes(client.port.area, out_of_range_offset, 1).unwrap()
        );
    }
}

#[test]
fn mapped_span_count_is_bounded() {
    let mut cluster =
        TestCluster::with_settings(2, NetworkProfile::without_delays(), 0, |settings| {
            settings.max_spans = 8
        });
    let pairs = [(); 3].map(|()| cluster.add_pair());
    let source = RemoteTarget { window: RemoteTarget::AREA, offset: REGIONS_START };
    for local in (0..20).map(|span| span * SPAN_BYTES) {
        for (from, _, flow) in pairs {
            let pulling_client = &mut cluster.clients[from];
            pulling_client
                .job
                .segment
                .areas()
                .allocate(pulling_client.port.area, REGIONS_START + local, 8)
                .unwrap();
            let pull =
                pulling_client.start_transfer(Command::Pull, flow, local as usize, source, 8);
            cluster.run_until(|cluster| cluster.clients[from].completions.contains_key(&pull));
            assert_eq!(cluster.clients[from].completions[&pull].0, OperationStatus::Success);
            assert!(cluster.nodes[0].core.count_resources().mapped_spans <= 8);
        }
    }
}
