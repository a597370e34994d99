//! Argument mismatches and departed ranks: every rank gets a descriptive error, and none hangs.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use trunkline::{Collective, Ending, Error, Job, Max, Result, Sum};
use trunkline_tests::{Cluster, run_command, wait_until};

use super::{crash_rank, expand_placement, join_job, run_on_each_rank};

#[track_caller]
fn assert_peer_gone(result: Result<()>, rank: usize, ending: Ending) {
    let Err(Error::Gone(departure)) = &result else { panic!("{result:?}") };
    assert_eq!((departure.peer.index(), departure.ending), (rank, ending));
    assert!(departure.to_string().starts_with(&format!("rank {rank} ")), "{departure}");
}

#[test]
fn argument_mismatch_fails_on_all_ranks_and_is_recoverable() {
    type Case = (&'static str, fn(&mut Job, bool) -> Result<()>);
    fn select_value<T>(is_mismatched: bool, mismatched_value: T, baseline: T) -> T {
        if is_mismatched { mismatched_value } else { baseline }
    }
    let cases: [Case; 12] = [
        ("of 16 bytes", |job, is_mismatched| {
            job.allreduce(&mut vec![0u64; select_value(is_mismatched, 2, 1)], Sum)
        }),
        ("of 4000 bytes", |job, is_mismatched| {
            job.allreduce(&mut vec![0u8; select_value(is_mismatched, 4000, 0)], Sum)
        }),
        ("of 1000000 bytes", |job, is_mismatched| {
            job.allreduce(&mut vec![0u8; select_value(is_mismatched, 1_000_000, 8)], Sum)
        }),
        ("of 99999 bytes", |job, is_mismatched| {
            job.broadcast(0, &mut vec![0u8; select_value(is_mismatched, 99_999, 100_000)])
        }),
        (
            "barrier",
            |job, is_mismatched| {
                if is_mismatched { job.barrier() } else { job.allreduce(&mut [1], Sum) }
            },
        ),
        ("at root 1", |job, is_mismatched| {
            job.broadcast(select_value(is_mismatched, 1, 0), &mut [0u8; 9000])
        }),
        ("Max on 4-byte signed", |job, is_mismatched| match is_mismatched {
            true => job.allreduce(&mut [1i32], Max),
            false => job.allreduce(&mut [1i32], Sum),
        }),
        ("8-byte floats", |job, is_mismatched| match is_mismatched {
            true => job.allreduce(&mut [1f64], Sum),
            false => job.allreduce(&mut [1u64], Sum),
        }),
        ("in alltoallv", |job, is_mismatched| {
            let (send_counts, mut recv_counts) = (vec![1; job.size()], vec![1; job.size()]);
            (recv_counts[0], recv_counts[1]) = select_value(is_mismatched, (2, 0), (1, 1));
            job.alltoallv(&send_counts, &send_counts, &mut send_counts.clone(), &recv_counts)
        }),
        ("its output has 1 bytes", |job, is_mismatched| {
            let size = job.size();
            job.allgather(&[1u8], &mut vec![0; select_value(is_mismatched, 1, size)])
        }),
        ("its input has 0 bytes", |job, is_mismatched| {
            let size = job.size();
            job.reduce_scatter(&vec![0u8; select_value(is_mismatched, 0, size)], &mut [0], Sum)
        }),
        ("root 99 is not one", |job, _| job.gather(99, &[1u8], &mut [])),
    ];
    let cluster = Cluster::start(5, &[]);
    for nodes in [
        expand_placement(&[2]),
        expand_placement(&[6]),
        expand_placement(&[2, 5]),
        expand_placement(&[1, 2, 1, 1, 2]),
    ] {
        run_on_each_rank(join_job(&cluster, &nodes), move |mut job| {
            for (mismatched_rank, (text, case)) in (0..job.size())
                .flat_map(|mismatched_rank| cases.map(|case| (mismatched_rank, case)))
            {
                let is_mismatched = job.rank() == mismatched_rank;
                let error = case(&mut job, is_mismatched).unwrap_err();
                assert!(matches!(error, Error::Mismatch(_) | Error::Invalid(_)), "{error}");
                assert!(error.to_string().contains(text), "{error}");
                let mut count = [1];
                job.allreduce(&mut count, Sum).unwrap();
                assert_eq!(count, [job.size()]);
            }
        });
    }
}

#[test]
fn departed_rank_is_reported_by_all_ranks() {
    let cluster = Cluster::start(3, &[]);
    let cases = [(0, Ending::Left), (4, Ending::Left), (3, Ending::Died), (5, Ending::Died)];
    for (counts, (missing_rank, ending)) in [&[3, 2, 1][..], &[6], &[5, 5]]
        .into_iter()
        .flat_map(|counts| cases.map(|case| (counts, case)))
    {
        let mut jobs =
            run_on_each_rank(join_job(&cluster, &expand_placement(counts)), |mut job| {
                job.barrier().unwrap();
                job
            });
        let job = jobs.remove(missing_rank);
        if ending == Ending::Left {
            drop(job)
        } else {
            crash_rank(job)
        }
        let failure_barrier = Arc::new(Barrier::new(jobs.len()));
        run_on_each_rank(jobs, move |mut job| {
            assert_peer_gone(job.barrier(), missing_rank, ending);
            assert_peer_gone(job.allreduce(&mut vec![1.0; 100_000], Sum), missing_rank, ending);
            failure_barrier.wait();
        });
    }
}

#[test]
fn rank_failure_is_reported_while_another_rank_is_absent() {
    let cluster = Cluster::start(2, &[]);
    for counts in [[2, 3], [5, 1]] {
        let mut jobs = join_job(&cluster, &expand_placement(&counts));
        let _absent_rank = jobs.remove(0);
        let last = jobs.len();
        crash_rank(jobs.pop());
        run_on_each_rank(jobs, move |mut job| assert_peer_gone(job.barrier(), last, Ending::Died));
    }
}

#[test]
fn group_mismatch_on_one_node_fails_and_is_recoverable() {
    run_on_each_rank(join_job(&Cluster::start(1, &[]), &expand_placement(&[5])), |mut job| {
        let (world, duplicate_group) = (job.world(), job.split(0, 0).unwrap());
        let group = if job.rank() == 3 { &duplicate_group } else { &world };
        let error = job.within(group).allreduce(&mut [1], Sum).unwrap_err();
        assert!(error.to_string().contains("a collective of another group"), "{error}");
        job.within(&duplicate_group).barrier().unwrap();
    });
}

#[test]
fn sleeping_ranks_are_woken_by_a_departure() {
    let cluster = Cluster::start(2, &[]);
    for (counts, missing_rank) in [(&[6][..], 2), (&[5, 2], 0), (&[5, 2], 4)] {
        run_on_each_rank(join_job(&cluster, &expand_placement(counts)), move |mut job| {
            if job.rank() == missing_rank {
                return std::thread::sleep(Duration::from_millis(50));
            }
            // Ranks that got the error close too, but only after they have propagated it.
            let Err(Error::Gone(departure)) = job.barrier() else {
                panic!("expected Error::Gone from the barrier")
            };
            assert_eq!(departure.ending, Ending::Left);
        });
    }
}

#[test]
fn operator_panic_is_reported_by_all_ranks() {
    let cluster = Cluster::start(3, &[]);
    let failure_barrier = Arc::new(Barrier::new(6));
    run_on_each_rank(join_job(&cluster, &expand_placement(&[3, 2, 1])), move |mut job| {
        let (should_panic, mut data) = (job.rank() == 1, vec![1u64; 1 << 19]);
        let add_values = |left: u64, right: u64| match should_panic {
            true => std::panic::resume_unwind(Box::new(())),
            false => left + right,
        };
        let allreduce_call = std::panic::AssertUnwindSafe(|| job.allreduce(&mut data, add_values));
        match std::panic::catch_unwind(allreduce_call) {
            Ok(result) => assert_peer_gone(result, 1, Ending::Died),
            Err(_) => assert!(job.barrier().unwrap_err().to_string().contains("panicked")),
        }
        failure_barrier.wait();
    });
}

#[test]
fn close_during_collective_fails_others_without_blocking() {
    let cluster = Cluster::start(2, &[]);
    let mut jobs = join_job(&cluster, &[0, 0, 1]);
    let mut closing_rank = jobs.remove(1);
    let world = closing_rank.world();
    drop(closing_rank.start(Collective::allreduce(&world, vec![1u8; 100_000], Sum)));
    assert!(
        closing_rank.close().unwrap_err().to_string().contains("in the middle of a collective")
    );
    run_on_each_rank(jobs, |mut job| {
        assert_peer_gone(job.allreduce(&mut [1u8; 100_000], Sum), 1, Ending::Died)
    });
}

#[test]
fn leader_close_during_internode_phase_is_reported_locally() {
    let cluster = Cluster::start(2, &[]);
    let mut jobs = join_job(&cluster, &expand_placement(&[5, 1]));
    let _absent_rank = jobs.pop();
    let start = |job: &mut Job| {
        let world = job.world();
        job.start(Collective::barrier(&world))
    };
    let mut barriers: Vec<_> = jobs.iter_mut().map(start).collect();
    for (job, barrier) in jobs.iter_mut().zip(&barriers).rev() {
        assert!(!job.is_finished(barrier));
    }
    drop(barriers.remove(0));
    jobs.remove(0).close().unwrap_err();
    for (job, barrier) in jobs.iter_mut().zip(barriers) {
        assert_peer_gone(job.finish(barrier), 0, Ending::Died);
    }
}

#[test]
fn polled_collective_progresses_beyond_unexpected_limit() {
    let cluster = Cluster::start(1, &["unexpected_limit=64KiB"]);
    run_on_each_rank(join_job(&cluster, &[0; 5]), |mut job| {
        let world = job.world();
        if job.rank() == 1 {
            (0..200).for_each(|_| job.send(0, 0, &[0u8; 4096]).unwrap());
        }
        let barrier = job.start(Collective::barrier(&world));
        while !job.is_finished(&barrier) {
            std::thread::yield_now();
        }
        job.finish(barrier).unwrap();
    });
}

#[test]
fn status_shows_the_rank_blocking_a_collective() {
    let cluster = Cluster::start(1, &[]);
    let mut jobs = join_job(&cluster, &[0; 6]);
    let mut late_rank = jobs.remove(3);
    let other_ranks_thread =
        std::thread::spawn(|| run_on_each_rank(jobs, |mut job| job.barrier().unwrap()));
    let name = cluster.nodes[0].get_status()["jobs"][0]["name"].as_str().unwrap().to_owned();
    wait_until("five ranks wait for it", || {
        let status =
            run_command(&mut cluster.nodes[0].build_cli_command(&["status", "--job", &name]))
                .expect_success();
        status.matches("a message from rank 3").count() == 5
    });
    late_rank.barrier().unwrap();
    other_ranks_thread.join().unwrap();
}
