//! A transfer accesses only its own buffer, through the current mapping.

use memmap2::MmapMut;
use trunkline::{Error, Result};

use crate::pair::Pair;
use crate::pattern;

/// The kernel reuses the address of a mapping that was just unmapped.
pub fn check_remapped_read_only_buffers(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, len) = (pair.peer, 40_000);
    let mut addresses = std::collections::HashSet::new();
    let count = pair.select_workload(3000, 100);
    for seed in 0..count {
        let mut pages = MmapMut::map_anon(len).expect("mmap failed");
        addresses.insert(pages.as_ptr());
        if pair.is_sender {
            pattern::fill(&mut pages, seed);
            pair.send(peer, 0, &pages.make_read_only().expect("mprotect failed"))?;
        } else {
            pair.recv(peer, 0, &mut pages)?;
            pattern::assert_matches(&pages, seed);
        }
    }
    assert!(addresses.len() < count as usize / 2, "addresses were not reused");
    Ok(())
}

/// Some regions are large enough that their pages are released and their offsets reused.
pub fn check_reallocated_regions(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, len) = (pair.peer, 50_000);
    for seed in 0..pair.select_workload(2000, 60) {
        let size =
            if seed % pair.select_workload(100, 20) < 3 { 34 << 20 } else { len + seed as usize };
        let mut buffer = pair.alloc::<u8>(size)?;
        assert!(buffer[..len].iter().all(|&byte| byte == 0));
        if pair.is_sender {
            pattern::fill(&mut buffer[..len], seed);
            pair.send(peer, 0, &buffer[..len])?;
        } else {
            pair.recv(peer, 0, &mut buffer)?;
            pattern::assert_matches(&buffer[..len], seed);
        }
    }
    Ok(())
}

/// A receive is dropped after it has matched, and memory of its size is allocated immediately.
pub fn check_no_write_after_dropped_receive(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, len) = (pair.peer, 2_000_000);
    for round in 0..pair.select_workload(20, 4) {
        if pair.is_sender {
            let memory = pair.list_memory_kinds()[round % 4];
            let mut data = pair.allocate_buffer(memory, len)?;
            data.fill(0xff);
            pair.send(peer, 0, &data)?;
            pair.synchronize_ranks()?;
            continue;
        }
        pair.probe(peer, 0)?;
        let region = pair.alloc::<u8>(len)?;
        if round % 2 == 0 {
            drop(pair.irecv(peer, 0, region));
        } else {
            drop(pair.irecv(peer, 0, vec![0u8; len]));
        }
        let (region, heap) = (pair.alloc::<u8>(len)?, vec![1u8; len]);
        pair.synchronize_ranks()?;
        assert!(region.iter().all(|&byte| byte == 0) && heap.iter().all(|&byte| byte == 1));
    }
    Ok(())
}

pub fn check_fork_during_transfers(pair: &mut Pair<'_>) -> Result<()> {
    let (peer, len) = (pair.peer, 3_000_000);
    let (mut send_buffer, recv_buffer) = (pair.alloc::<u8>(len)?, pair.alloc::<u8>(len)?);
    pattern::fill(&mut send_buffer, 6);
    let heap =
        (pair.irecv(peer, 1, vec![0u8; len]), pair.isend(peer, 1, pattern::generate(len, 5)));
    let region = (pair.irecv(peer, 2, recv_buffer), pair.isend(peer, 2, send_buffer));
    pair.progress();
    let Some(child) = crate::fork() else {
        let is_refused = matches!(pair.send(peer, 3, &[0u8]), Err(Error::Forked))
            && matches!(pair.wait(heap.0).0, Err(Error::Forked) | Ok(_))
            && matches!(pair.alloc::<u8>(1), Err(Error::Forked));
        drop(region);
        std::process::exit(if is_refused { 0 } else { 1 });
    };
    let (_, status) = rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())
        .unwrap()
        .unwrap();
    assert_eq!(status.exit_status(), Some(0));
    let ((first, heap_buffer), (second, region_buffer)) = (pair.wait(heap.0), pair.wait(region.0));
    first.and(second).and(pair.wait(heap.1).0).and(pair.wait(region.1).0)?;
    pattern::assert_matches(&heap_buffer, 5);
    pattern::assert_matches(&region_buffer, 6);
    Ok(())
}
