//! Tests of jobs between the two guests, without injected faults.

use trunkline_tests::{find_program, wait_until};

use crate::guest::Guest;
use crate::guest_node::{GuestNode, wait_for_rounds};
use crate::kernel::{self, CleanupCommand, run_command_line};
use crate::test_list::{TwoGuestTests, list_tests};

pub const TESTS: TwoGuestTests = list_tests![
    conformance_suite_passes_on_verbs,
    three_jobs_of_eight_ranks_share_three_queue_pairs_on_srqs,
    all_srqs_receive_frames_when_eager_rdma_is_disabled,
    nodes_negotiate_mtu_queue_classes_and_chunk_size,
    path_that_drops_mtu_sized_packets_is_detected_at_connect,
];

fn conformance_suite_passes_on_verbs(guest: &Guest) {
    guest.set_default_profiles(["mlx5", "irdma"]);
    let local = GuestNode::start(guest, &[]);
    let ranks = local.launch_ranks("suite", 1, &find_program("conformance"), &["--light"]);
    for rank in ranks.0 {
        let output = rank.wait_with_timeout(5 * trunkline_tests::WAIT_TIMEOUT).expect_success();
        print!("{output}");
        assert!(guest.index == 1 || output.contains("cases conform"));
    }
    for exit_case in ["exit_after_sending", "close_after_sending"] {
        local
            .launch_ranks(exit_case, 1, &find_program("conformance"), &[exit_case])
            .expect_success();
    }
    // Whether a frame finds the ring before its engine sleeps again depends on the host's load.
    for metric in ["eager_ring_loans_total", "bulk_written_bytes_total", "receive_frames_total"] {
        assert!(local.get_rdma_metric(metric, &[]) > 0, "{metric}");
    }
    assert_eq!(local.get_trunk_status()["breaks"], 0);
    wait_until("the cache is empty", || {
        local.get_rdma_metric("pinned_bytes", &[("use", "cache")]) == 0
    });
}

fn three_jobs_of_eight_ranks_share_three_queue_pairs_on_srqs(guest: &Guest) {
    let local = GuestNode::start(guest, &[]);
    let first = local.start_traffic_and_wait("first", 4, "heap 8 4096");
    let queue_pairs = kernel::list_srq_queue_pairs();
    assert_eq!((queue_pairs.len(), local.get_rdma_metric("queue_pairs", &[])), (3, 3));
    assert!(local.read_pinned_bytes() <= 16 << 20);
    let other_workloads = [("second", "heap 20000"), ("third", "region 20000")];
    let [mut second_job, mut third_job] =
        other_workloads.map(|(job, workload)| local.start_traffic(job, 4, workload));
    wait_for_rounds(&mut second_job, 1);
    wait_for_rounds(&mut third_job, 1);
    assert_eq!(kernel::list_srq_queue_pairs(), queue_pairs);
    local.finish_jobs([first, second_job, third_job]);
    assert_eq!(kernel::list_srq_queue_pairs(), queue_pairs);
}

fn all_srqs_receive_frames_when_eager_rdma_is_disabled(guest: &Guest) {
    let queues = "receive_queues=S,4096,1024:S,12288,512:S,65536,512";
    let local = GuestNode::start(guest, &[queues, "eager_rdma_peers=0", "eager_rdma_threshold=1"]);
    let mut job = local.start_traffic_and_wait("sizes", 1, "heap 8 8000 16000");
    wait_for_rounds(&mut job, 20);
    local.finish_jobs([job]);
    assert_eq!((kernel::list_resources("srq").len(), kernel::list_srq_queue_pairs().len()), (3, 4));
    for class in ["S,4096", "S,12288", "S,65536"] {
        assert!(local.get_rdma_metric("receive_frames_total", &[("class", class)]) > 0, "{class}");
    }
    assert_eq!(
        local.get_rdma_metric("eager_ring_loans_total", &[])
            + local.get_rdma_metric("eager_frames_sent_total", &[]),
        0
    );
}

fn nodes_negotiate_mtu_queue_classes_and_chunk_size(guest: &Guest) {
    let _cleanup = CleanupCommand("ip link set eth0 mtu 9000".into());
    let small_queue_settings =
        ["receive_queues=P,128,256,192,128:S,8192,16:P,12288,8", "registration_chunk_size=64KiB"];
    if guest.index == 1 {
        run_command_line("ip link set eth0 mtu 1500");
    }
    let local = GuestNode::start(guest, if guest.index == 1 { &small_queue_settings } else { &[] });
    local.finish_jobs([local.start_traffic_and_wait("mixed", 1, "region 8 5000 16000 1000000")]);
    assert_eq!(local.get_port_field("mtu_bytes"), [4096, 1024][guest.index]);
    assert!(local.node.read_log().contains("MTU 1024"), "{}", local.node.read_log());
}

fn path_that_drops_mtu_sized_packets_is_detected_at_connect(guest: &Guest) {
    // A token bucket drops what is larger than the bucket, as a switch with a small MTU does.
    let _cleanup = CleanupCommand("tc qdisc del dev eth0 root".into());
    if guest.index == 0 {
        run_command_line("tc qdisc add dev eth0 root tbf rate 1gbit burst 3000 limit 1000000");
    }
    let listen_setting = format!("peer_listen={}:0", guest.get_address(1));
    let local = GuestNode::start(guest, &["transport=auto", &listen_setting, "timeout=14"]);
    local.finish_jobs([local.start_traffic_and_wait("fallback", 1, "heap 8 100000")]);
    let trunk = local.get_trunk_status();
    assert_eq!(trunk["transport"], "tcp");
    assert!(trunk["reason"].as_str().unwrap().contains("drops those of the MTU, 4096"), "{trunk}");
}
