//! Faults in combination, on verbs.

use trunkline_tests::{recovery, wait_until};

use crate::guest::Guest;
use crate::guest_node::{GuestNode, wait_for_rounds};
use crate::kernel::{CleanupCommand, run_command_line};
use crate::test_list::{SingleGuestTests, TwoGuestTests, list_tests};

const RDMA: &[&str] = &["transport=rdma"];

pub const SINGLE_GUEST_TESTS: SingleGuestTests = list_tests![
    staging_of_a_failed_send_is_not_read,
    region_of_a_failed_send_is_not_read,
    buffer_of_an_evicted_receiver_is_not_written,
    restart_during_join_loses_no_message,
    atomic_is_applied_once_across_a_change_of_engines,
];

pub const TWO_GUEST_TESTS: TwoGuestTests = list_tests![stalled_bulk_lane_is_replaced];

fn staging_of_a_failed_send_is_not_read() {
    recovery::check_reuse_of_staging(RDMA, false);
}

fn region_of_a_failed_send_is_not_read() {
    recovery::check_reuse_of_region(RDMA, false);
}

fn buffer_of_an_evicted_receiver_is_not_written() {
    recovery::check_eviction_during_receive(RDMA, false);
}

fn restart_during_join_loses_no_message() {
    recovery::check_restart_during_join(RDMA, 1);
}

fn atomic_is_applied_once_across_a_change_of_engines() {
    recovery::check_atomic_across_engines(RDMA);
}

fn stalled_bulk_lane_is_replaced(guest: &Guest) {
    let _cleanup = CleanupCommand("tc qdisc del dev eth0 root 2>/dev/null".into());
    // The adapter would not send a packet again for hours, and so never reports a failure.
    let listen_setting = format!("peer_listen={}:0", guest.get_address(1));
    if guest.index == 0 {
        // Adding a qdisc under traffic can fail a send, and with it the queue pair.
        run_command_line("tc qdisc add dev eth0 root handle 1: netem");
        run_command_line("tc qdisc add dev eth0 parent 1:1 tbf rate 1gbit burst 1m limit 1000000");
    }
    let local = GuestNode::start(guest, &["timeout=31", &listen_setting]);
    let mut job = local.start_traffic_and_wait("stalled", 1, "region 100000");
    guest.wait_at_barrier();
    if guest.index == 0 {
        // Only the bulk lane has packets that are larger than this bucket. Behind netem, the
        // adapter does not learn that they are dropped.
        run_command_line(
            "tc qdisc change dev eth0 parent 1:1 tbf rate 1gbit burst 900 limit 1000000",
        );
        wait_until("the stall is noticed", || {
            local.node.read_log().contains("no bulk data has reached")
        });
        run_command_line("tc qdisc del dev eth0 root");
    }
    guest.wait_at_barrier();
    wait_for_rounds(&mut job, 2);
    local.finish_jobs([job]);
}
