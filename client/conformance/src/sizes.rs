//! Every size arrives intact, and nothing is written past a buffer's end.

use trunkline::{Error, RecvTag, Result, SendTag};

use crate::pair::{MEMORY_KINDS, Pair};
use crate::pattern;

const GUARD_BYTE: u8 = 0xa5;

pub fn check_empty_messages(pair: &mut Pair<'_>) -> Result<()> {
    for peer in [pair.rank(), pair.peer] {
        (0..50).try_for_each(|tag| pair.send::<u8>(peer, tag, &[]))?;
        for tag in 0..50 {
            let status = pair.recv::<u8>(peer, RecvTag::new(0).ignoring(0xff), &mut [])?;
            assert_eq!(
                (status.source, status.tag, status.len, status.immediate),
                (peer.into(), tag, 0, None)
            );
        }
    }
    Ok(())
}

pub fn check_messages_to_self(pair: &mut Pair<'_>) -> Result<()> {
    let rank = pair.rank();
    for len in [1, 5000, 100_000, 3_000_001] {
        for (source_kind, target_kind) in MEMORY_KINDS
            .into_iter()
            .flat_map(|source_kind| MEMORY_KINDS.map(|target_kind| (source_kind, target_kind)))
        {
            let (mut send_buffer, mut recv_buffer) =
                (pair.allocate_buffer(source_kind, len)?, pair.allocate_buffer(target_kind, len)?);
            pattern::fill(&mut send_buffer, len as u64);
            pair.scope(|scope| {
                scope.send(rank, SendTag::new(1).synchronous(), &send_buffer)?;
                scope.recv(rank, 1, &mut recv_buffer).map(drop)
            })?;
            pattern::assert_matches(&recv_buffer, len as u64);
        }
    }
    Ok(())
}

/// The sizes at which a message's layout in a cell, send buffer or frame changes, or its protocol
/// or chunk count.
fn list_size_thresholds(pair: &Pair<'_>) -> Vec<usize> {
    let send_pool_slots = [64, 320, 1088, 4160, 16448].map(|slot| slot - 24);
    let powers = (3..=pair.select_workload(22, 20)).map(|power| 1 << power);
    let mut sizes: Vec<_> =
        powers.chain(send_pool_slots).chain([pair.limits().eager_bytes, 768 << 10]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

pub fn check_sizes_around_thresholds(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, thresholds) = (pair.peer, list_size_thresholds(pair));
    // Frames have headers of their own, so their classes are crossed by steps of one word.
    let size_class_lengths =
        [1, 2, 4, 8].into_iter().flat_map(|kib| (0..20).map(move |words| (kib << 10) - 8 * words));
    let threshold_lengths = thresholds.iter().flat_map(|&threshold| threshold - 1..=threshold + 1);
    let lengths: Vec<usize> = threshold_lengths.chain(size_class_lengths).collect();
    for (round, memory) in pair.list_memory_kinds().into_iter().enumerate() {
        let mut buffer = pair.allocate_buffer(memory, thresholds[thresholds.len() - 1] + 16)?;
        for (index, &len) in lengths.iter().enumerate() {
            let (seed, start) = ((round * lengths.len() + index) as u64, 1 + index % 8);
            if pair.is_sender {
                pattern::fill(&mut buffer[start..][..len], seed);
                pair.send(peer, seed, &buffer[start..][..len])?;
                continue;
            }
            if (round + index) % 2 == 0 {
                assert_eq!(pair.probe(peer, seed)?.len, len);
            }
            (buffer[start - 1], buffer[start + len]) = (GUARD_BYTE, GUARD_BYTE);
            assert_eq!(pair.recv(peer, seed, &mut buffer[start..][..=len])?.len, len);
            pattern::assert_matches(&buffer[start..][..len], seed);
            assert_eq!((buffer[start - 1], buffer[start + len]), (GUARD_BYTE, GUARD_BYTE));
        }
    }
    Ok(())
}

pub fn check_above_four_gibibytes(pair: &mut Pair<'_>) -> Result<()> {
    let peer = pair.peer;
    let lengths = [1 << 31, (1 << 32) + 65_536];
    assert!(pair.limits().message_bytes > lengths[1] as u64);
    for (memory, lengths) in MEMORY_KINDS.into_iter().zip([&lengths[..], &lengths[1..]]) {
        let mut buffer = pair.allocate_buffer(memory, lengths[lengths.len() - 1])?;
        for &len in lengths {
            if pair.is_sender {
                pattern::fill(&mut buffer[..len], len as u64);
                pair.send(peer, 0, &buffer[..len])?;
            } else {
                assert_eq!(pair.recv(peer, 0, &mut buffer)?.len, len);
                pattern::assert_matches(&buffer[..len], len as u64);
            }
        }
    }
    Ok(())
}

pub fn check_truncation(pair: &mut Pair<'_>) -> Result<()> {
    let peer = pair.peer;
    for memory in pair.list_memory_kinds() {
        let mut buffer = pair.allocate_buffer(memory, 700_000)?;
        for (len, capacity) in
            [(9, 8), (3000, 0), (3000, 100), (90_000, 0), (90_000, 7), (700_000, 400_001)]
        {
            for is_posted_first in [true, false] {
                let seed = (len + capacity) as u64 + u64::from(is_posted_first);
                if pair.is_sender {
                    pattern::fill(&mut buffer[..len], seed);
                    pair.recv::<u8>(peer, 1, &mut [])?;
                    pair.send(peer, 0, &buffer[..len])?;
                    continue;
                }
                buffer[..len].fill(GUARD_BYTE);
                if !is_posted_first {
                    pair.send::<u8>(peer, 1, &[])?;
                    pair.probe(peer, 0)?;
                }
                let result = pair.scope(|scope| {
                    scope.recv(peer, 0, &mut buffer[..capacity])?;
                    if is_posted_first {
                        scope.send::<u8>(peer, 1, &[])?;
                    }
                    Ok(())
                });
                let Err(Error::Truncated { status, capacity: reported }) = result else {
                    panic!("{len} bytes into {capacity} gave {result:?}");
                };
                assert_eq!((status.len, reported), (len, capacity));
                pattern::assert_matches(&buffer[..capacity], seed);
                assert!(buffer[capacity..len].iter().all(|&byte| byte == GUARD_BYTE));
            }
        }
    }
    Ok(())
}
