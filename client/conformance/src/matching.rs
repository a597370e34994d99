//! Tag and source matching, and its order.

use trunkline::{RecvTag, Result, SendTag, Source};

use crate::pair::Pair;
use crate::pattern;

pub fn check_order_across_sizes(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, count) = (pair.peer, pair.select_workload(3000, 200));
    let len = |number: u64| [8, 100_000, 0, 4000, 33, 17_000, 8][number as usize % 7];
    if pair.is_sender {
        let send = |number| {
            pair.isend(
                peer,
                SendTag::new(5).immediate(number),
                pattern::generate(len(number), number),
            )
        };
        let requests: Vec<_> = (0..count).map(send).collect();
        return requests.into_iter().try_for_each(|request| pair.wait(request).0.map(drop));
    }
    let mut buffer = vec![0; 100_000];
    for number in 0..count {
        let status =
            pair.recv(if number % 2 == 0 { Source::Any } else { peer.into() }, 5, &mut buffer)?;
        assert_eq!(
            (status.source, status.immediate, status.len),
            (peer.into(), Some(number), len(number))
        );
        pattern::assert_matches(&buffer[..status.len], number);
    }
    Ok(())
}

pub fn check_masks_and_sources(pair: &mut Pair<'_>) -> Result<()> {
    const HIGH_BIT: u64 = 1 << 63;
    let (rank, peer) = (pair.rank(), pair.peer);
    let tags = [HIGH_BIT | 0x21, 0x21, 0x22, 0x21, 0x31];
    let expected_matches = [
        (Source::from(peer), RecvTag::new(0x22), 2),
        (Source::Any, RecvTag::new(0x2f).ignoring(0xf), 1),
        (peer.into(), RecvTag::new(0x01).ignoring(0xf0), 3),
        (Source::Any, RecvTag::new(0x21).ignoring(HIGH_BIT), 0),
        (peer.into(), RecvTag::ANY, 4),
    ];
    for is_posted_first in [true, false] {
        if pair.is_sender {
            pair.recv::<u8>(peer, 1, &mut [])?;
            (0..).zip(tags).try_for_each(|(index, tag)| pair.send::<u32>(peer, tag, &[index]))?;
            continue;
        }
        // It matches every tag, but is for another source.
        let other_source_request = pair.irecv(rank, RecvTag::ANY, vec![0u32]);
        if !is_posted_first {
            pair.send::<u8>(peer, 1, &[])?;
            pair.probe(peer, 0x31)?;
        }
        let requests = expected_matches.map(|(source, tag, _)| pair.irecv(source, tag, vec![9u32]));
        if is_posted_first {
            pair.send::<u8>(peer, 1, &[])?;
        }
        for (request, (_, _, index)) in requests.into_iter().zip(expected_matches) {
            let (status, value) = pair.wait(request);
            assert_eq!((status?.tag, value[0] as usize), (tags[index], index));
        }
        pair.send(rank, 0, &[7u32])?;
        assert_eq!(pair.wait(other_source_request).1, [7]);
    }
    Ok(())
}

pub fn check_probes_and_claims(pair: &mut Pair<'_>) -> Result<()> {
    let peer = pair.peer;
    for len in [10, 200_000] {
        assert_eq!(pair.try_probe(peer, 3)?, None);
        assert!(pair.try_claim(Source::Any, 3)?.is_none());
        pair.synchronize_ranks()?;
        if pair.is_sender {
            let requests = [1, 2, 3].map(|seed| {
                pair.isend(peer, SendTag::new(3).immediate(seed), pattern::generate(len, seed))
            });
            requests.into_iter().try_for_each(|request| pair.wait(request).0.map(drop))?;
            continue;
        }
        let status = pair.probe(Source::Any, 3)?;
        assert_eq!((status.source, status.len, status.immediate), (peer.into(), len, Some(1)));
        assert_eq!(pair.try_probe(peer, 3)?, Some(status));
        let first = pair.claim(peer, 3)?;
        assert_eq!(first.status(), status);
        drop(pair.claim(peer, 3)?);
        let mut buffer = vec![0; len];
        pair.recv(peer, 3, &mut buffer)?;
        pattern::assert_matches(&buffer, 3);
        assert_eq!(pair.recv_claimed(first, &mut buffer)?, status);
        pattern::assert_matches(&buffer, 1);
    }
    Ok(())
}
