//! Tests of verified traffic between the guests, while lanes, links and services fail.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use trunkline_tests::{Ranks, find_program, wait_until};

use crate::guest::Guest;
use crate::guest_node::GuestNode;
use crate::kernel::{CleanupCommand, ExtraRails, read_port_counter, run_command_line};
use crate::test_list::{TwoGuestTests, list_tests};

pub const TESTS: TwoGuestTests = list_tests![
    no_data_loss_across_lane_failures_link_flaps_and_restarts,
    trunk_fails_over_to_tcp_and_back_after_gid_index_change,
    bulk_data_is_striped_over_two_adapters_and_fails_over,
];

/// Jobs of the `traffic` program, with one rank on each guest.
struct TrafficJobs<'a> {
    local: &'a GuestNode<'a>,
    stop_file: PathBuf,
    jobs: Vec<Ranks>,
}

impl<'a> TrafficJobs<'a> {
    fn start(local: &'a GuestNode<'a>, count: usize) -> Self {
        let stop_file = local.node.socket.with_file_name("stop");
        let arguments = [stop_file.to_str().unwrap()];
        let start =
            |job| local.launch_ranks(&format!("job{job}"), 1, &find_program("traffic"), &arguments);
        let mut jobs: Vec<_> = (0..count).map(start).collect();
        for job in jobs.iter_mut().filter(|_| local.guest.index == 0) {
            job.0[0].wait_for_output("running", 1);
        }
        local.guest.wait_at_barrier();
        Self { local, stop_file, jobs }
    }

    fn finish(self) {
        std::fs::write(&self.stop_file, "").unwrap();
        self.local.finish_jobs(self.jobs);
    }
}

/// Waits until both guests write bulk data over RDMA.
#[track_caller]
fn wait_for_rdma(local: &GuestNode<'_>) {
    local.guest.wait_at_barrier();
    let get_written_bytes = || local.get_rdma_metric("bulk_written_bytes_total", &[]);
    let initial_count = get_written_bytes();
    wait_until("bulk data travels over RDMA", || get_written_bytes() > initial_count);
    local.guest.wait_at_barrier();
}

/// Takes `interface` down or up in the first guest. While it is down, the second guest drops its
/// own packets: QEMU would hold them, and Soft-RoCE cannot destroy a queue pair with held packets.
fn set_link_state(guest: &Guest, interface: &str, state: &str) {
    if guest.index == 1 && state == "down" {
        run_command_line(&format!("tc qdisc add dev {interface} root netem loss 100%"));
    }
    guest.wait_at_barrier();
    if guest.index == 0 {
        run_command_line(&format!("ip link set {interface} {state}"));
    } else if state == "up" {
        run_command_line(&format!("tc qdisc del dev {interface} root"));
    }
}

fn no_data_loss_across_lane_failures_link_flaps_and_restarts(guest: &Guest) {
    guest.set_default_profiles(["bnxt_re", "mana"]);
    let _cleanup = CleanupCommand("ip link set eth0 up".into());
    let mut local = GuestNode::start(guest, &[]);
    let TrafficJobs { stop_file, jobs, .. } = TrafficJobs::start(&local, 3);
    for round in 0..12 {
        match round {
            _ if round % 2 != guest.index => {}
            0..2 => assert_eq!(local.node.break_lane(), 1),
            2..8 => {
                run_command_line("ip link set eth0 down");
                sleep(Duration::from_millis(if round == 2 { 5000 } else { 100 }));
                run_command_line("ip link set eth0 up");
            }
            _ => local.node.restart(),
        }
        wait_for_rdma(&local);
        if round == 7 {
            assert!(
                local.get_trunk_status()["links"].as_u64() > Some(2),
                "{}",
                local.get_trunk_status()
            );
            wait_until("the old queue pairs are destroyed", || {
                local.get_rdma_metric("queue_pairs", &[]) == 3
            });
        }
    }
    TrafficJobs { local: &local, stop_file, jobs }.finish();
}

fn trunk_fails_over_to_tcp_and_back_after_gid_index_change(guest: &Guest) {
    let (address, extra_address) =
        (guest.get_address(0), format!("2001:db8::{}/64", 1 + guest.index));
    let _cleanup = CleanupCommand(format!(
        "ip address del {extra_address} dev eth0; ip address add {address}/24 dev eth0; \
         ip link set eth0 up; tc qdisc del dev eth0 root"
    ));
    let listen_setting = format!("peer_listen={}:0", guest.get_address(1));
    let local = GuestNode::start(guest, &["transport=auto", &listen_setting, "timeout=14"]);
    let jobs = TrafficJobs::start(&local, 1);
    wait_for_rdma(&local);
    let index = local.get_port_field("gid_index");
    set_link_state(guest, "eth0", "down");
    local.wait_for_transport("tcp");
    guest.wait_at_barrier();
    if guest.index == 0 {
        run_command_line(&format!("ip address del {address}/24 dev eth0"));
    }
    set_link_state(guest, "eth0", "up");
    if guest.index == 0 {
        run_command_line(&format!("ip address add {extra_address} dev eth0 nodad"));
        run_command_line(&format!("ip address add {address}/24 dev eth0"));
        wait_until("the GID index has changed", || local.get_port_field("gid_index") > index);
    }
    wait_for_rdma(&local);
    jobs.finish();
}

fn bulk_data_is_striped_over_two_adapters_and_fails_over(guest: &Guest) {
    let _rails = ExtraRails::add(&[1]);
    let _cleanup = CleanupCommand(
        "for i in 0 1; do ip link set eth$i up; tc qdisc del dev eth$i root; done".into(),
    );
    // The services listen on all links.
    let local =
        GuestNode::start(guest, &["peer_listen=0.0.0.0:0", "registration_chunk_size=64KiB"]);
    let job = local.start_traffic_and_wait("striped", 1, "region 2000000");
    let wait_for_bulk_traffic = |devices: &[&str]| {
        for device in devices {
            let initial_count = read_port_counter(device, "sent_pkts");
            wait_until("a megabyte is sent", || {
                read_port_counter(device, "sent_pkts") > initial_count + 256
            });
        }
        guest.wait_at_barrier();
    };
    for (failed_interface, remaining_device) in [("eth1", "rxe0"), ("eth0", "rxe1")] {
        wait_for_bulk_traffic(&["rxe0", "rxe1"]);
        for (state, queue_pair_count) in [("down", 3), ("up", 4)] {
            set_link_state(guest, failed_interface, state);
            wait_until("the trunk has its lanes", || {
                local.get_rdma_metric("queue_pairs", &[]) == queue_pair_count
            });
            wait_for_bulk_traffic(&[remaining_device]);
        }
    }
    local.finish_jobs([job]);
}
