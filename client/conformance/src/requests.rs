//! Nonblocking operations: completion, cancellation and dropped requests.

use std::time::Duration;

use trunkline::{Error, Result, SendTag};

use crate::pair::Pair;
use crate::pattern;

const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

pub fn check_synchronous_sends(pair: &mut Pair<'_>) -> Result<()> {
    let peer = pair.peer;
    for len in [0, 8, 5000, 100_000] {
        if pair.is_sender {
            let request =
                pair.isend(peer, SendTag::new(1).synchronous(), pattern::generate(len, 4));
            pair.synchronize_ranks()?;
            assert!(
                !pair.wait_timeout(&request, SHORT_TIMEOUT),
                "the send completed before its receive was posted"
            );
            pair.synchronize_ranks()?;
            pair.wait(request).0?;
        } else {
            pair.probe(peer, 1)?;
            pair.synchronize_ranks()?;
            pair.synchronize_ranks()?;
            let mut buffer = vec![0; len];
            pair.recv(peer, 1, &mut buffer)?;
            pattern::assert_matches(&buffer, 4);
        }
    }
    Ok(())
}

pub fn check_cancellation(pair: &mut Pair<'_>) -> Result<()> {
    let peer = pair.peer;
    let [cancelled_receive, pending, matched_receive] =
        [1, 1, 2].map(|tag| pair.irecv(peer, tag, vec![0u8]));
    pair.cancel(&cancelled_receive);
    assert!(
        matches!(pair.wait(cancelled_receive), (Err(Error::Cancelled), buffer) if buffer == [0])
    );
    pair.synchronize_ranks()?;
    pair.send(peer, 1, &[11u8])?;
    pair.send(peer, 2, &[22u8])?;
    pair.synchronize_ranks()?;
    pair.cancel(&matched_receive);
    assert!(matches!(pair.wait(matched_receive), (Ok(_), buffer) if buffer == [22]));
    assert!(matches!(pair.wait(pending), (Ok(_), buffer) if buffer == [11]));

    let unmatched_send = pair.isend(peer, 3, vec![0u8; 100_000]);
    pair.synchronize_ranks()?;
    pair.cancel(&unmatched_send);
    assert!(matches!(pair.wait(unmatched_send).0, Err(Error::Cancelled)));
    Ok(())
}

pub fn check_timeouts_and_wait_any(pair: &mut Pair<'_>) -> Result<()> {
    let peer = pair.peer;
    let order = [2, 0, 1];
    if pair.is_sender {
        return order.into_iter().try_for_each(|tag| {
            pair.synchronize_ranks().and_then(|()| pair.send(peer, tag, &[tag]))
        });
    }
    let mut requests: Vec<_> = (0..3).map(|tag| pair.irecv(peer, tag, vec![9u64])).collect();
    for tag in order {
        assert!(!pair.test(&requests[0]) && !pair.wait_timeout(&requests[0], Duration::ZERO));
        assert_eq!(pair.wait_any(&requests, Some(SHORT_TIMEOUT)), None);
        pair.synchronize_ranks()?;
        let index = pair.wait_any(&requests, None).expect("a request completes");
        assert!(pair.test(&requests[index]));
        assert_eq!(pair.wait(requests.remove(index)).1, [tag]);
    }
    assert_eq!(pair.wait_any(&requests, None), None);
    Ok(())
}

pub fn check_dropped_requests(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, len) = (pair.peer, 600_000);
    drop(pair.irecv(peer, 1, vec![0u8; len]));
    pair.synchronize_ranks()?;
    drop(pair.isend(peer, 1, pattern::generate(len, 8)));
    // The memory of a buffer that was freed too early would be used here.
    let other_buffers = vec![vec![0xffu8; len]; 3];
    let mut buffer = vec![0; len];
    pair.recv(peer, 1, &mut buffer)?;
    pattern::assert_matches(&buffer, 8);
    assert!(other_buffers.concat().iter().all(|&byte| byte == 0xff));
    Ok(())
}

/// More transfers than staging, the shared counters or an engine hold, received in reverse order.
pub fn check_concurrent_large_messages(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, count, len) = (pair.peer, pair.select_workload(400, 140), 66_000);
    for memory in pair.list_memory_kinds() {
        let (mut send_buffer, mut recv_buffer) = (
            pair.allocate_buffer(memory, count * len)?,
            pair.allocate_buffer(memory, count * len)?,
        );
        (0..).zip(send_buffer.chunks_mut(len)).for_each(|(seed, data)| pattern::fill(data, seed));
        pair.scope(|scope| {
            (0..)
                .zip(send_buffer.chunks(len))
                .try_for_each(|(tag, data)| scope.send(peer, tag, data).map(drop))?;
            let mut buffers = recv_buffer.chunks_mut(len).enumerate().rev();
            buffers.try_for_each(|(tag, buffer)| scope.recv(peer, tag as u64, buffer).map(drop))
        })?;
        (0..)
            .zip(recv_buffer.chunks(len))
            .for_each(|(seed, data)| pattern::assert_matches(data, seed));
    }
    Ok(())
}
