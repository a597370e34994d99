//! Cases in which the last rank terminates. Each needs a job of its own, so it runs only when named.

use std::time::Duration;

use trunkline::{Ending, Error, Job, RecvTag, Result, Source};

use crate::pattern;

type Case = (&'static str, fn(Job) -> Result<()>);

pub const CASES: [Case; 5] = [
    ("exit_after_sending", |job| check_delivery_before_departure(job, Ending::Died)),
    ("close_after_sending", |job| check_delivery_before_departure(job, Ending::Left)),
    ("exit_under_waiters", check_exit_fails_pending_operations),
    ("exit_with_living_child", check_exit_with_running_child),
    ("close_with_unreceived", check_close_with_unreceived_messages),
];

#[track_caller]
fn assert_peer_gone<T: std::fmt::Debug>(result: Result<T>, rank: usize, ending: Ending) {
    let Err(Error::Gone(departure)) = &result else { panic!("{result:?}") };
    assert_eq!((departure.peer, departure.ending), (rank.into(), ending));
    assert!(departure.to_string().starts_with(&format!("rank {rank} has ")), "{departure}");
}

/// The sender terminates right after its first use of the trunk, and the receiver starts late.
fn check_delivery_before_departure(mut job: Job, ending: Ending) -> Result<()> {
    let (last_rank, count) = (job.size() - 1, 100);
    let len = |number: u64| number as usize * 10;
    if job.rank() == last_rank {
        (0..count)
            .try_for_each(|number| job.send(0, number, &pattern::generate(len(number), number)))?;
        if ending == Ending::Died {
            std::process::exit(0);
        }
    } else if job.rank() == 0 {
        std::thread::sleep(Duration::from_millis(1500));
        let mut buffer = [0; 1000];
        for number in 0..count {
            let status = job.recv(
                if number % 2 == 0 { Source::Any } else { last_rank.into() },
                RecvTag::ANY,
                &mut buffer,
            )?;
            assert_eq!((status.tag, status.len), (number, len(number)));
            pattern::assert_matches(&buffer[..status.len], number);
        }
        assert_peer_gone(job.recv(last_rank, RecvTag::ANY, &mut buffer), last_rank, ending);
        assert_peer_gone(job.send(last_rank, 0, &buffer), last_rank, ending);
        let wildcard_result = job.recv(Source::Any, RecvTag::ANY, &mut buffer);
        match ending {
            Ending::Left => {
                assert!(matches!(wildcard_result, Err(Error::Alone)), "{wildcard_result:?}")
            }
            _ => assert_peer_gone(wildcard_result, last_rank, ending),
        }
        println!("conforms");
    }
    Ok(())
}

/// Every kind of operation that depends on a rank fails when it dies, and names it.
fn check_exit_fails_pending_operations(mut job: Job) -> Result<()> {
    let last_rank = job.size() - 1;
    let window = job.expose(vec![0u8])?;
    let mut handle = [window.handle()];
    if job.rank() == last_rank {
        job.send(0, 0, &handle)?;
        std::mem::forget(job.isend(0, 1, pattern::generate(5_000_000, 1)));
        job.recv::<u8>(0, 9, &mut [])?;
        std::thread::sleep(Duration::from_millis(300));
        std::process::exit(0);
    }
    if job.rank() == 0 {
        job.recv(last_rank, 0, &mut handle)?;
        job.probe(last_rank, 1)?;
        let unmatched_send = job.isend(last_rank, 2, vec![0u8; 100_000]);
        job.send::<u8>(last_rank, 9, &[])?;
        std::thread::sleep(Duration::from_millis(100));
        let matched_receive = job.irecv(last_rank, 1, vec![0u8; 5_000_000]);
        let receives = [(last_rank.into(), 3), (Source::Any, 4)];
        let receives = receives.map(|(source, tag)| job.irecv(source, tag, vec![0u8; 5_000_000]));
        assert_peer_gone(job.probe(last_rank, 5), last_rank, Ending::Died);
        assert_peer_gone(job.get(&handle[0], 0, &mut [0u8]), last_rank, Ending::Died);
        match job.wait(matched_receive) {
            // On one node the receiver may have read it from the sender's heap.
            (Ok(_), payload) if job.stats().trunk.messages == 0 => {
                pattern::assert_matches(&payload, 1)
            }
            (result, _) => assert_peer_gone(result, last_rank, Ending::Died),
        }
        for request in receives.into_iter().chain([unmatched_send]) {
            assert_peer_gone(job.wait(request).0, last_rank, Ending::Died);
        }
    }
    assert_peer_gone(job.barrier(), last_rank, Ending::Died);
    if job.rank() == 0 {
        println!("conforms");
    }
    Ok(())
}

/// The child holds the parent's sockets open for longer than the others wait.
fn check_exit_with_running_child(mut job: Job) -> Result<()> {
    let last_rank = job.size() - 1;
    if job.rank() == last_rank {
        if crate::fork().is_none() {
            // Releases the inherited output descriptors, so that the test does not wait for this
            // child.
            let null = std::fs::File::create("/dev/null").expect("/dev/null");
            rustix::stdio::dup2_stdout(&null)
                .and(rustix::stdio::dup2_stderr(&null))
                .expect("cannot redirect the output");
            std::thread::sleep(Duration::from_secs(20));
        }
        std::process::exit(0);
    }
    let request = job.irecv(last_rank, 0, vec![0u8]);
    assert!(
        job.wait_timeout(&request, Duration::from_secs(15)),
        "the peer's exit was not detected"
    );
    assert_peer_gone(job.wait(request).0, last_rank, Ending::Died);
    if job.rank() == 0 {
        println!("conforms");
    }
    Ok(())
}

/// Ranks that close with large messages for each other, which are never received, do not block.
fn check_close_with_unreceived_messages(mut job: Job) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    for peer in 0..size {
        drop(job.isend(peer, 0, vec![0u8; 100_000]));
        (0..300).for_each(|_| drop(job.isend(peer, 0, vec![0u8; 4000])));
    }
    job.close()?;
    if rank == 0 {
        println!("conforms");
    }
    Ok(())
}
