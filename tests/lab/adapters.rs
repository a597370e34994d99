//! Tests of the behaviours of hardware adapters, which the emulation layer adds to Soft-RoCE.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use trunkline_tests::{build_cli_command, run_command, wait_until};

use crate::guest::Guest;
use crate::guest_node::{GuestNode, wait_for_rounds};
use crate::kernel::{self, ExtraRails, run_command_line};
use crate::test_list::{TwoGuestTests, list_tests};

pub const TESTS: TwoGuestTests = list_tests![
    each_profile_matches_plan_and_is_quiet_when_idle,
    adapter_without_srqs_does_not_affect_another,
    unplugged_and_deleted_adapters_are_used_again,
    lost_srq_buffers_are_reclaimed,
    connections_that_keep_failing_fall_back_to_tcp,
];

const IDLE_TIME: Duration = Duration::from_secs(2);

fn find_device_status(local: &GuestNode<'_>, index: usize) -> Value {
    local.node.get_status()["rdma"]["devices"][index].clone()
}

fn each_profile_matches_plan_and_is_quiet_when_idle(guest: &Guest) {
    for expectations in [
        [("mlx5", 220, true), ("irdma", 101, false)],
        [("mana", 0, false), ("bnxt_re", 96, true)],
        [("strict", 220, true), ("unplug", 220, true)],
    ] {
        let (profile, inline_bytes, has_srqs) = expectations[guest.index];
        let local = GuestNode::start_with_variables(guest, &[("VERBS_PROFILES", profile)], &[]);
        assert_eq!(local.read_pinned_bytes(), 0);
        local.finish_jobs([local.start_traffic_and_wait("small", 1, "heap 8 200")]);
        assert_eq!(find_device_status(&local, 0)["inline_bytes"], inline_bytes);

        let mut command = build_cli_command(&["plan", "--nodes=2", "--ranks-per-node=1", "--json"]);
        let plan = run_command(command.args((!has_srqs).then_some("--no-srq"))).expect_success();
        let planned_bytes = serde_json::from_str::<Value>(&plan).unwrap()["pinned_bytes"].as_u64();
        let (planned_bytes, pinned_bytes) = (planned_bytes.unwrap(), local.read_pinned_bytes());
        assert!(
            pinned_bytes.abs_diff(planned_bytes) <= planned_bytes / 10,
            "{pinned_bytes}, {plan}"
        );
        let (start, initial_counts) = (Instant::now(), local.read_verbs_call_counts());
        sleep(IDLE_TIME);
        let counts = local.read_verbs_call_counts();
        let rates = [0, 1]
            .map(|it| (counts[it] - initial_counts[it]) as f64 / start.elapsed().as_secs_f64());
        println!("{profile}: {pinned_bytes} of {planned_bytes} bytes pinned; {rates:.1?} calls/s");
        assert!(rates[0] < 10.0);
        assert_eq!(local.get_trunk_status()["breaks"], 0);
    }
}

fn adapter_without_srqs_does_not_affect_another(guest: &Guest) {
    let _rails = ExtraRails::add(&[1, 2]);
    let variables = [("VERBS_PROFILES", "irdma,mlx5,mlx5")];
    let settings = ["registration_chunk_size=64KiB", "max_ports=2", "bulk_lanes=2"];
    let local = GuestNode::start_with_variables(guest, &variables, &settings);
    local.finish_jobs([local.start_traffic_and_wait("mixed", 1, "region 8 5000 1000000")]);
    let rails = local.list_rails();
    assert_eq!(rails.len(), 4);
    for rail in &rails {
        assert_eq!(rail["carries_frames"], rail["local_port"] == "rxe1:1", "{rails:?}");
    }
    // The adapter that no trunk uses has no queues.
    let srqs = kernel::list_resources("srq");
    assert!(srqs.len() == 2 && srqs.iter().all(|srq| srq["ifname"] == "rxe1"), "{srqs:?}");
}

fn unplugged_and_deleted_adapters_are_used_again(guest: &Guest) {
    let _rails = ExtraRails::add(&[1]);
    let settings =
        ["registration_chunk_size=64KiB", &format!("peer_listen={}:0", guest.get_address(2))];
    let local = GuestNode::start_with_variables(guest, &[("VERBS_PROFILES", "unplug")], &settings);
    let mut job = local.start_traffic_and_wait("replugged", 1, "region 500000");
    let unplug_file = local.node.socket.with_file_name("unplug-rxe1");
    let change_adapter = |step| match step {
        0 => fs::write(&unplug_file, "").unwrap(),
        1 => fs::remove_file(&unplug_file).unwrap(),
        2 => drop(run_command_line("rdma link delete rxe0")),
        _ => drop(run_command_line("rdma link add rxe0 type rxe netdev eth0")),
    };
    for (step, rail_count) in [1, 2, 1, 2].into_iter().enumerate() {
        if guest.index == 0 {
            change_adapter(step);
        }
        guest.wait_at_barrier();
        local.wait_for_traffic_on_rails(rail_count);
        wait_for_rounds(&mut job, 1);
        guest.wait_at_barrier();
    }
    local.finish_jobs([job]);

    // An engine that spins on the channel of a removed adapter never sleeps.
    fs::write(&unplug_file, "").unwrap();
    wait_until("the adapter is closed", || find_device_status(&local, 1).is_null());
    let start = Instant::now();
    let initial_ticks = kernel::read_cpu_ticks(local.node.process.id());
    sleep(Duration::from_secs(1));
    let tick_count = kernel::read_cpu_ticks(local.node.process.id()) - initial_ticks;
    assert!(u128::from(tick_count) * 10 < start.elapsed().as_millis() / 2, "{tick_count} ticks");
    let is_released = |queue: &Value| queue["ifname"] != "rxe1";
    wait_until("its queues are gone", || kernel::list_resources("cq").iter().all(is_released));
}

fn lost_srq_buffers_are_reclaimed(guest: &Guest) {
    const BUFFER_COUNT: u64 = 12;
    let variables = [("VERBS_LOSE_EVERY", "60")];
    let queues = format!("receive_queues=S,4096,{BUFFER_COUNT}");
    let settings = [&queues, "eager_rdma_peers=0"];
    let local = GuestNode::start_with_variables(guest, &variables[..1 - guest.index], &settings);
    let job = local.start_traffic_and_wait("lossy", 1, "heap 8");
    if guest.index == 0 {
        let get_reclaimed_count = || local.get_rdma_metric("reclaimed_buffers_total", &[]);
        wait_until("more buffers than exist are reclaimed", || {
            get_reclaimed_count() > BUFFER_COUNT
        });
    }
    local.finish_jobs([job]);
}

fn connections_that_keep_failing_fall_back_to_tcp(guest: &Guest) {
    let variables = [("VERBS_LOSE_EVERY", "1")];
    let local =
        GuestNode::start_with_variables(guest, &variables[..1 - guest.index], &["transport=auto"]);
    local.finish_jobs([local.start_traffic_and_wait("broken", 1, "heap 8")]);
    assert!(local.node.read_log().contains("in a row have failed at once"));
}
