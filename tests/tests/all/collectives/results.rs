//! The result of each collective, for every algorithm and many placements.

use trunkline::{BitAnd, BitOr, BitXor, Collective, Group, Job, Max, Min, Product, Sum};
use trunkline_tests::{Cluster, wait_until};

use super::{expand_placement, join_job, run_on_each_rank};

/// Differs by rank and by position.
fn generate_values(rank: usize, range: std::ops::Range<usize>) -> Vec<u32> {
    range.map(|index| (index as u32).wrapping_mul(2_654_435_761) ^ (rank as u32 * 40_503)).collect()
}

fn compute_sums(size: usize, range: std::ops::Range<usize>) -> Vec<u32> {
    let add_rank_input = |sums: Vec<u32>, rank| {
        sums.iter()
            .zip(generate_values(rank, range.clone()))
            .map(|(sum, one)| sum.wrapping_add(one))
            .collect()
    };
    (0..size).fold(vec![0; range.len()], add_rank_input)
}

/// Checks the collectives whose data has `len` elements on every rank.
fn check_vector_collectives(job: &mut Job, group: &Group, len: usize, root: usize) {
    let (rank, mut communicator) = (group.rank(), job.within(group));
    let (local, total) = (generate_values(rank, 0..len), compute_sums(group.size(), 0..len));
    let mut data = local.clone();
    communicator.broadcast(root, &mut data).unwrap();
    assert!(data == generate_values(root, 0..len), "broadcast of {len}");
    communicator.allreduce_into(&local, &mut data, Sum).unwrap();
    assert!(data == total, "allreduce_into of {len}");
    data.copy_from_slice(&local);
    communicator.allreduce(&mut data, Sum).unwrap();
    assert!(data == total, "allreduce of {len}");
    let mut data = vec![0; if rank == root { len } else { 0 }];
    communicator.reduce(root, &local, &mut data, Sum).unwrap();
    assert!(rank != root || data == total, "reduce of {len}");
}

/// Checks the collectives that have a block of `len` elements for each rank.
fn check_block_collectives(job: &mut Job, group: &Group, len: usize, root: usize) {
    let (rank, size, mut communicator) = (group.rank(), group.size(), job.within(group));
    let (local, own_block) = (generate_values(rank, 0..len * size), rank * len..(rank + 1) * len);
    let concatenate_ranks = |range: std::ops::Range<usize>| -> Vec<_> {
        (0..size).flat_map(|other| generate_values(other, range.clone())).collect()
    };
    let (mut one, mut all_blocks) = (vec![0; len], vec![0; len * size]);
    communicator
        .gather(root, &local[..len], if rank == root { &mut all_blocks } else { &mut [] })
        .unwrap();
    assert!(rank != root || all_blocks == concatenate_ranks(0..len), "gather of {len}");
    communicator.scatter(root, if rank == root { &local } else { &[] }, &mut one).unwrap();
    assert!(one == generate_values(root, own_block.clone()), "scatter of {len}");
    communicator.reduce_scatter(&local, &mut one, Sum).unwrap();
    assert!(one == compute_sums(size, own_block.clone()), "reduce_scatter of {len}");
    communicator.alltoall(&local, &mut all_blocks).unwrap();
    assert!(all_blocks == concatenate_ranks(own_block), "alltoall of {len}");
    communicator.allgather(&local[..len], &mut all_blocks).unwrap();
    assert!(all_blocks == concatenate_ranks(0..len), "allgather of {len}");

    let count = |from: usize, to: usize| (from + 2 * to) % 3 * len;
    let send_counts: Vec<_> = (0..size).map(|to| count(rank, to)).collect();
    let recv_counts: Vec<_> = (0..size).map(|from| count(from, rank)).collect();
    let block = |from, to| generate_values(from, to..to + count(from, to));
    let input: Vec<_> = (0..size).flat_map(|to| block(rank, to)).collect();
    let mut output = vec![0; recv_counts.iter().sum()];
    communicator.alltoallv(&input, &send_counts, &mut output, &recv_counts).unwrap();
    assert!(
        output.into_iter().eq((0..size).flat_map(|from| block(from, rank))),
        "alltoallv of {len}"
    );
}

/// Sizes on both sides of the inline payload limit, the large-block threshold and the scratch chunk
/// size.
fn check_all_collectives(job: &mut Job, group: &Group) {
    for (round, len) in [0, 1, 1024, 1025, 20_011, 200_003].into_iter().enumerate() {
        check_vector_collectives(job, group, len, round * 3 % group.size());
    }
    for (round, len) in [0, 1, 700, 4096, 20_011].into_iter().enumerate() {
        check_block_collectives(job, group, len, round * 3 % group.size());
    }
}

fn check_world(mut job: Job) {
    let world = job.world();
    check_all_collectives(&mut job, &world);
    job.barrier().unwrap();
    job.close().unwrap();
}

#[test]
fn collectives_are_correct_on_one_node() {
    let cluster = Cluster::start(1, &[]);
    for size in [1, 2, 3, 9] {
        run_on_each_rank(join_job(&cluster, &expand_placement(&[size])), check_world);
    }
}

#[test]
fn collectives_are_correct_on_uneven_and_interleaved_nodes() {
    let cluster = Cluster::start(6, &[]);
    for nodes in
        [expand_placement(&[1, 1]), expand_placement(&[1, 5, 2]), vec![5, 4, 3, 2, 1, 0, 3, 4, 3]]
    {
        run_on_each_rank(join_job(&cluster, &nodes), check_world);
    }
}

#[test]
fn eager_limit_may_differ_between_nodes() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.add_node(&[], &["eager_limit=1KiB"]);
    run_on_each_rank(join_job(&cluster, &[1, 0, 1, 0]), check_world);
}

#[test]
fn collectives_are_correct_with_many_ranks_per_node() {
    let cluster = Cluster::start(2, &[]);
    for counts in [&[70][..], &[9, 67]] {
        run_on_each_rank(join_job(&cluster, &expand_placement(counts)), |mut job| {
            let world = job.world();
            check_vector_collectives(&mut job, &world, 3, 69);
            check_vector_collectives(&mut job, &world, 1500, 68);
            check_block_collectives(&mut job, &world, 20, 1);
        });
    }
}

#[test]
fn multi_segment_data_is_reduced_from_heap_and_regions() {
    let cluster = Cluster::start(3, &[]);
    run_on_each_rank(join_job(&cluster, &[0, 1, 2, 1]), |mut job| {
        let (world, len) = (job.world(), (1 << 20) + 77);
        check_vector_collectives(&mut job, &world, len, 3);
        check_block_collectives(&mut job, &world, 300_007, 2);
        let mut data = job.alloc(len).unwrap();
        data.copy_from_slice(&generate_values(job.rank(), 0..len));
        job.allreduce(&mut data, Sum).unwrap();
        assert!(data[..] == compute_sums(4, 0..len));
    });
}

#[test]
fn nested_groups_have_separate_ranks_and_messages() {
    let cluster = Cluster::start(3, &[]);
    run_on_each_rank(join_job(&cluster, &expand_placement(&[3, 1, 4])), |mut job| {
        let rank = job.rank();
        let half_group = job.split(rank % 2, usize::MAX - rank).unwrap();
        assert_eq!((half_group.size(), half_group.rank()), (4, 3 - rank / 2));
        assert_eq!(half_group.peer(0).unwrap().index(), 6 + rank % 2);
        assert_eq!(half_group.peer(4), None);
        check_all_collectives(&mut job, &half_group);
        let pair = job.within(&half_group).split(half_group.rank() / 2, 0).unwrap();
        assert_eq!((pair.size(), pair.rank()), (2, half_group.rank() % 2));
        // An application's receive must not match a collective's message.
        let wildcard_receive =
            job.irecv(trunkline::Source::Any, trunkline::RecvTag::ANY, vec![0u8; 64]);
        check_vector_collectives(&mut job, &pair, 5000, 1);
        job.barrier().unwrap();
        assert!(!job.test(&wildcard_receive));
        job.barrier().unwrap();
    });
}

#[test]
fn builtin_and_closure_operators_reduce_correctly() {
    let cluster = Cluster::start(2, &[]);
    run_on_each_rank(join_job(&cluster, &[0, 0, 1]), |mut job| {
        let rank = job.rank();
        macro_rules! check {
            ($($operator:expr, $local:expr => $all:expr;)*) => {$(
                let mut value = [$local[rank]];
                job.allreduce(&mut value, $operator).unwrap();
                assert_eq!(value, [$all], stringify!($operator));
            )*};
        }
        check! {
            Sum, [200u8, 50, 10] => 4;
            Sum, [1u128 << 100, 1, 2] => (1 << 100) + 3;
            Product, [0.5f32, -3.0, 4.0] => -6.0;
            Product, [i64::MAX, 2, 1] => -2;
            Min, [3i16, -7, 5] => -7;
            Max, [f64::NAN, 2.5, -1.0] => 2.5;
            BitAnd, [0b1110u32, 0b0111, 0b1111] => 0b0110;
            BitOr, [1usize, 4, 5] => 5;
            BitXor, [1i8, 4, 5] => 0;
        }
        // Elements whose size is no power of two, and elements too large for the scratch buffer.
        let mut triples = vec![[rank as u8, 9 - rank as u8, 1]; 100_001];
        job.allreduce(&mut triples, |left: [u8; 3], right| left.max(right)).unwrap();
        assert!(triples.iter().all(|triple| *triple == [2, 7, 1]));
        let mut pages = vec![[rank as u16; 1500]; 3];
        job.allreduce(&mut pages, |left: [u16; 1500], right| left.max(right)).unwrap();
        assert!(pages == [[2; 1500]; 3]);
    });
}

#[test]
fn floating_point_sum_is_bitwise_reproducible() {
    let cluster = Cluster::start(3, &[]);
    let run = |seed: usize| {
        run_on_each_rank(join_job(&cluster, &expand_placement(&[5, 2, 3])), move |mut job| {
            let rank = job.rank();
            let scale = |index: usize| 10f64.powi(((index + rank * 7) % 17) as i32) / 3.0;
            [100, 50_000].map(|len| {
                let mut data: Vec<_> = (0..len).map(scale).collect();
                // The ranks arrive in another order each time.
                std::thread::sleep(std::time::Duration::from_millis((rank * seed % 10) as u64));
                job.allreduce(&mut data, Sum).unwrap();
                data.into_iter().map(f64::to_bits).collect::<Vec<_>>()
            })
        })
    };
    let results: Vec<_> = [1, 3, 9].into_iter().flat_map(run).collect();
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn one_thread_drives_hundreds_of_ranks() {
    let cluster = Cluster::start(10, &[]);
    let mut jobs = join_job(&cluster, &expand_placement(&[140, 1, 9, 1, 30, 2, 1, 1, 5, 10]));
    let start = |job: &mut Job| {
        let (world, rank) = (job.world(), job.rank());
        // One that is dropped still runs, in the order in which it was started.
        drop(job.start(Collective::barrier(&world)));
        [1, 1000].map(|len| job.start(Collective::allreduce(&world, vec![rank; len], Sum)))
    };
    let running_collective: Vec<_> = jobs.iter_mut().map(start).collect();
    wait_until("all have finished", || {
        let mut count_unfinished = || {
            let ranks = jobs.iter_mut().zip(&running_collective);
            ranks.map(|(job, [_, last])| usize::from(!job.is_finished(last))).sum::<usize>()
        };
        (0..50).any(|_| count_unfinished() == 0)
    });
    for (job, running_collective) in jobs.iter_mut().zip(running_collective) {
        assert_eq!(
            running_collective.map(|one| job.finish(one).unwrap()),
            [vec![19_900], vec![19_900; 1000]]
        );
    }
    run_on_each_rank(jobs, Job::close).into_iter().for_each(Result::unwrap);
}

#[test]
fn nonblocking_collectives_match_blocking_ones() {
    let cluster = Cluster::start(1, &[]);
    let mut jobs = join_job(&cluster, &[0, 0]);
    let mut other = jobs.pop().unwrap();
    let blocking_thread = std::thread::spawn(move || {
        other.broadcast(1, &mut [5, 6])?;
        other.reduce(0, &[10], &mut [], Sum)?;
        other.reduce_scatter(&[1, 2], &mut [0], Sum)?;
        other.gather(0, &[8], &mut [])?;
        other.scatter(1, &[3, 4], &mut [0])?;
        other.allgather(&[9], &mut [0; 2])?;
        other.alltoall(&[30, 40], &mut [0; 2])?;
        other.alltoallv(&[7, 8], &[2, 0], &mut [0], &[1, 0])?;
        other.split(1, 0)
    });
    let (world, job) = (&jobs[0].world(), &mut jobs[0]);
    let collectives = [
        (Collective::broadcast(world, 1, vec![0; 2]), vec![5, 6]),
        (Collective::reduce(world, 0, vec![1], vec![0], Sum), vec![11]),
        (Collective::reduce_scatter(world, vec![10, 20], vec![0], Sum), vec![11]),
        (Collective::gather(world, 0, vec![7], vec![0; 2]), vec![7, 8]),
        (Collective::scatter(world, 1, vec![], vec![0]), vec![3]),
        (Collective::allgather(world, vec![1], vec![0; 2]), vec![1, 9]),
        (Collective::alltoall(world, vec![10, 20], vec![0; 2]), vec![10, 30]),
        (Collective::alltoallv(world, vec![1], vec![0, 1], vec![0; 2], vec![0, 2]), vec![7, 8]),
    ];
    let running_collective =
        collectives.map(|(collective, expected)| (job.start(collective), expected));
    let split_collective = job.start(Collective::split(world, 1, 1));
    assert_eq!(job.finish(split_collective).unwrap().rank(), 1);
    for (running_collective, expected) in running_collective {
        assert_eq!(job.finish(running_collective).unwrap(), expected);
    }
    assert_eq!(blocking_thread.join().unwrap().unwrap().rank(), 0);
}
