//! Floods, and sends that race with sleep.

use std::time::{Duration, Instant};

use trunkline::Result;

use crate::pair::Pair;

/// The default `unexpected_limit`, twice for a queue that has just doubled, and the rings.
const MEMORY_CAP_BYTES: usize = 40 << 20;
/// With no arrival for this long, flow control has blocked the sender.
const IDLE_TIMEOUT: Duration = Duration::from_millis(400);

fn read_resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/statm").expect("cannot read /proc/self/statm");
    let pages: usize = status
        .split(' ')
        .nth(1)
        .and_then(|pages| pages.parse().ok())
        .expect("statm holds a page count");
    pages * rustix::param::page_size()
}

fn receive_sequence(pair: &mut Pair<'_>, count: u64) -> Result<()> {
    let (peer, mut value) = (pair.peer, [0u64]);
    (0..count)
        .try_for_each(|number| pair.recv(peer, 1, &mut value).map(|_| assert_eq!(value, [number])))
}

/// The receiver makes progress but posts nothing.
pub fn check_flood_without_receives(pair: &mut Pair<'_>) -> Result<()> {
    let (rank, peer, count) = (pair.rank(), pair.peer, pair.select_workload(10_000_000, 250_000));
    let initial_bytes = read_resident_bytes();
    if pair.is_sender {
        let mut was_blocked = false;
        for number in 0..count {
            if was_blocked {
                pair.send(peer, 1, &[number])?;
                continue;
            }
            let request = pair.isend(peer, 1, vec![number]);
            if !pair.wait_timeout(&request, Duration::from_millis(100)) {
                was_blocked = true;
                // Other flows still make progress.
                pair.send(rank, 2, &[number])?;
                pair.recv(rank, 2, &mut [0u64])?;
            }
            pair.wait(request).0?;
        }
        assert!(was_blocked, "the sender was never blocked");
    } else {
        pair.probe(peer, 1)?;
        let mut last_arrival = Instant::now();
        while last_arrival.elapsed() < pair.select_workload(IDLE_TIMEOUT, IDLE_TIMEOUT * 5) {
            if pair.progress() {
                last_arrival = Instant::now();
            }
            std::thread::yield_now();
        }
        assert!(
            read_resident_bytes() < initial_bytes + MEMORY_CAP_BYTES,
            "resident bytes grew from {initial_bytes} to {}",
            read_resident_bytes()
        );
        receive_sequence(pair, count)?;
    }
    assert!(read_resident_bytes() < initial_bytes + MEMORY_CAP_BYTES);
    Ok(())
}

pub fn check_last_message_received_first(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, count) = (pair.peer, pair.select_workload(1_000_000u64, 20_000));
    if pair.is_sender {
        (0..count).try_for_each(|number| pair.send(peer, 1, &[number]))?;
        return pair.send(peer, 2, &[count]);
    }
    let mut value = [0u64];
    pair.recv(peer, 2, &mut value)?;
    assert_eq!(value, [count]);
    receive_sequence(pair, count)
}

/// Both ranks block in a send to the other, beyond `unexpected_limit`.
pub fn check_bidirectional_flood(pair: &mut Pair<'_>) -> Result<()> {
    let word_count = pair.limits().eager_bytes.min(8000) / 8;
    let (peer, count) = (pair.peer, 20_000_000 / (word_count as u64 * 8 + 100));
    let mut message = vec![0u64; word_count];
    for number in 0..count {
        message[word_count - 1] = number;
        pair.send(peer, 1, &message)?;
    }
    (0..count).try_for_each(|number| {
        pair.recv(peer, 1, &mut message).map(|_| assert_eq!(message[word_count - 1], number))
    })
}

/// Varies the delay before a send across the times at which receivers and engines go to sleep. A
/// lost wake-up hangs an engine, and delays a receiver by one sleep interval.
pub fn check_send_races_with_sleep(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, count) = (pair.peer, pair.select_workload(1500u64, 150));
    for number in 0..count {
        let mut value = [number];
        if pair.is_sender {
            let send_time = Instant::now()
                + Duration::from_nanos(number * number * 1_500_000 / (count * count));
            while Instant::now() < send_time {
                std::hint::spin_loop();
            }
            pair.send(peer, 1, &value)?;
            pair.recv(peer, 1, &mut value)?;
        } else {
            pair.recv(peer, 1, &mut value)?;
            pair.send(peer, 1, &value)?;
        }
        assert_eq!(value, [number]);
    }
    Ok(())
}
