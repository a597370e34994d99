//! Tests and measurements of trunks with many rails.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::guest::Guest;
use crate::guest_node::{GuestNode, wait_for_rounds};
use crate::kernel::{self, CleanupCommand, ExtraRails, run_command_line};
use crate::test_list::{TwoGuestTests, list_tests};

pub const TESTS: TwoGuestTests = list_tests![
    six_of_eight_rails_are_found_at_once_and_two_are_added_later,
    silent_loss_of_a_rail_keeps_the_connection,
];

pub const MEASUREMENTS: TwoGuestTests = list_tests![measure_rails_of_unequal_rates];

/// The rates of the measured rails, in Mbit/s.
const RATES: [u32; 4] = [24, 24, 24, 6];
const MESSAGE_BYTES: u32 = 48 << 20;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

/// Makes guest 0 drop all that it sends on `eth{index}`, as a switch might. The link stays up.
fn drop_all_packets(guest: &Guest, index: usize) -> CleanupCommand {
    let neighbor = format!("198.18.{index}.{} dev eth{index}", 2 - guest.index);
    let address = format!("52:54:00:00:0{index}:0{}", 2 - guest.index);
    run_command_line(&format!("ip neighbor replace {neighbor} lladdr {address}"));
    if guest.index == 0 {
        run_command_line(&format!("tc qdisc replace dev eth{index} root netem loss 100%"));
    }
    CleanupCommand(format!("tc qdisc del dev eth{index} root; ip neighbor del {neighbor}"))
}

fn six_of_eight_rails_are_found_at_once_and_two_are_added_later(guest: &Guest) {
    let _rails = ExtraRails::add(&[[1, 2, 3, 4, 5, 6, 7], [7, 5, 6, 1, 2, 4, 3]][guest.index]);
    let silent_rail = drop_all_packets(guest, 5);
    let arp_setting = "/proc/sys/net/ipv4/conf/eth2/arp_ignore";
    std::fs::write(arp_setting, "8").unwrap();
    run_command_line("ip neighbor flush dev eth2");
    let rail_without_arp = CleanupCommand(format!("echo 0 >{arp_setting}"));
    let settings = ["transport=auto", "registration_chunk_size=64KiB", "timeout=14"];
    let local = GuestNode::start(guest, &settings);
    let job = local.start_traffic_and_wait("rails", 1, "region 1000000");
    let log = local.node.read_log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("a trunk is up")).collect();
    let get_end_count = |index| lines[0].matches(&format!("198.18.{index}.")).count();
    assert_eq!(Vec::from_iter((0..8).map(get_end_count)), [2, 2, 0, 2, 2, 0, 2, 2], "{log}");
    local.wait_for_traffic_on_rails(6);

    guest.wait_at_barrier();
    drop((silent_rail, rail_without_arp));
    local.wait_for_traffic_on_rails(8);
    assert_eq!(local.get_trunk_status()["links"], 1);
    local.finish_jobs([job]);
}

fn silent_loss_of_a_rail_keeps_the_connection(guest: &Guest) {
    let _rails = ExtraRails::add(&[1, 2]);
    let local = GuestNode::start(guest, &["registration_chunk_size=64KiB"]);
    let mut job = local.start_traffic_and_wait("cut", 1, "region 1000000");
    local.wait_for_traffic_on_rails(3);
    guest.wait_at_barrier();
    let _silent_rail = drop_all_packets(guest, find_bulk_only_rail(&local));
    local.wait_for_traffic_on_rails(2);
    wait_for_rounds(&mut job, 2);
    assert_eq!(local.get_trunk_status()["links"], 1);
    local.finish_jobs([job]);
}

/// The index of `eth1` or `eth2`, whichever carries no frames.
fn find_bulk_only_rail(local: &GuestNode<'_>) -> usize {
    let rails = local.list_rails();
    1 + usize::from(
        rails.iter().any(|it| it["carries_frames"] == true && it["local_port"] == "rxe1:1"),
    )
}

/// Prints the throughput on rails that `tc` holds to `RATES`, and the pause when one is cut.
fn measure_rails_of_unequal_rates(guest: &Guest) {
    let _rails = ExtraRails::add(&[1, 2, 3]);
    let _cleanup = CleanupCommand(
        "for i in 0 1 2 3; do tc qdisc del dev eth$i root; ip link set eth$i up; done".into(),
    );
    let limit_rate = |index: usize| {
        let rate = RATES[index];
        run_command_line(&format!(
            "tc qdisc replace dev eth{index} root tbf rate {rate}mbit burst 64k limit 8m"
        ))
    };
    (0..RATES.len()).filter(|_| guest.index == 0).for_each(|index| drop(limit_rate(index)));
    // Soft-RoCE asks for an ACK every 64 packets, which the slow rail needs longer for than the
    // default timeout.
    let listen_setting = format!("peer_listen={}:0", guest.get_address(4));
    let local = GuestNode::start(guest, &["timeout=18", &listen_setting]);
    let mut job = local.start_traffic_and_wait("rates", 1, &format!("one-way {MESSAGE_BYTES}"));
    wait_for_rounds(&mut job, 3);
    if guest.index == 1 {
        let sum = f64::from(RATES.iter().sum::<u32>()) * 125e3;
        let seconds = job.0[0].stdout().replace("round ", "");
        let fractions =
            seconds.lines().map(|it| f64::from(MESSAGE_BYTES) / it.parse::<f64>().unwrap() / sum);
        println!("fractions of the sum of {RATES:?} Mbit/s: {:.2?}", Vec::from_iter(fractions));
    }
    let bulk_rail = find_bulk_only_rail(&local);
    let cuts = [
        ("bulk rail, link down", bulk_rail, "ip link set DEVICE down"),
        ("bulk rail, silent", bulk_rail, "tc qdisc replace dev DEVICE root netem loss 100%"),
        ("frame rail, link down", 0, "ip link set DEVICE down"),
    ];
    for (name, index, command) in cuts {
        wait_for_rounds(&mut job, 1);
        let initial_count = kernel::sum_received_bytes(0..RATES.len());
        while guest.index == 1
            && kernel::sum_received_bytes(0..RATES.len()) < initial_count + (8 << 20)
        {
            sleep(SAMPLE_INTERVAL);
        }
        guest.wait_at_barrier();
        if guest.index == 0 {
            run_command_line(&command.replace("DEVICE", &format!("eth{index}")));
        } else {
            let round_count = job.0[0].stdout().lines().count();
            let pause =
                measure_longest_pause(index, || job.0[0].stdout().lines().count() > round_count);
            let round = job.0[0].stdout().lines().last().unwrap().to_owned();
            println!("{name}: the other rails paused for {pause:.2?}; {round} s");
        }
        guest.wait_at_barrier();
        if guest.index == 0 {
            run_command_line(&format!("ip link set eth{index} up"));
            limit_rate(index);
        }
        local.wait_for_traffic_on_rails(RATES.len());
    }
    local.finish_jobs([job]);
}

/// The longest time without bulk data on all rails but `cut_index`, before the last such data.
fn measure_longest_pause(cut_index: usize, is_done: impl Fn() -> bool) -> Duration {
    let read_bytes = || kernel::sum_received_bytes((0..RATES.len()).filter(|it| *it != cut_index));
    let (mut last_bytes, mut last_time, mut pause) = (read_bytes(), Instant::now(), Duration::ZERO);
    while !is_done() {
        sleep(SAMPLE_INTERVAL);
        if read_bytes() > last_bytes + (32 << 10) {
            pause = pause.max(last_time.elapsed());
            (last_bytes, last_time) = (read_bytes(), Instant::now());
        }
    }
    pause
}
