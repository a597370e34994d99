//! Checked all-pairs traffic of chosen sizes, from `heap`, `fresh` heap or `region` buffers.
//! `one-way` sends only from the lower ranks' regions.

use std::io::{Read, stdin};
use std::ops::DerefMut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use trunkline::{Job, Max, Result};
use trunkline_tests::pattern;

/// Runs one rank with the arguments `KIND SIZE...`. It prints each round's duration, and stops when
/// any rank's standard input has closed.
pub fn run_rank(arguments: &[String]) -> Result<()> {
    static IS_CLOSED: AtomicBool = AtomicBool::new(false);
    std::thread::spawn(|| IS_CLOSED.store(stdin().read(&mut [0]).is_ok(), Relaxed));
    let mut job = Job::join()?;
    let sizes: Vec<usize> = arguments[1..].iter().map(|text| text.parse().unwrap()).collect();
    let (rank, size, max_bytes) = (job.rank(), job.size(), *sizes.iter().max().unwrap());
    let mut buffers: Vec<Box<dyn DerefMut<Target = [u8]>>> = Vec::new();
    for round in 0.. {
        // Old buffers are kept, so that the allocator does not reuse their addresses.
        for _ in (0..2).filter(|_| round == 0 || arguments[0] == "fresh") {
            match arguments[0].as_str() {
                "region" | "one-way" => buffers.push(Box::new(job.alloc(max_bytes)?)),
                _ => buffers.push(Box::new(vec![0; max_bytes])),
            }
        }
        let [.., output, input] = &mut buffers[..] else { unreachable!() };
        let mut seconds = 0.0;
        let seed = |from: usize, to: usize| ((round * size + from) * size + to) as u64;
        for (distance, &bytes) in
            (1..size).flat_map(|distance| sizes.iter().map(move |bytes| (distance, bytes)))
        {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            let is_one_way = arguments[0] == "one-way";
            let [send_bytes, bytes] = [rank < to, from < rank]
                .map(|is_sent| if is_sent || !is_one_way { bytes } else { 0 });
            pattern::fill(&mut output[..send_bytes], seed(rank, to));
            if is_one_way {
                job.barrier()?;
            }
            let start = Instant::now();
            let status = job.scope(|scope| {
                let receive = scope.recv(from, 0, &mut input[..])?;
                scope.send(to, 0, &output[..send_bytes])?;
                scope.wait(receive)
            })?;
            seconds += start.elapsed().as_secs_f64();
            assert_eq!(status.len, bytes);
            pattern::assert_matches(&input[..bytes], seed(from, rank));
        }
        println!("round {seconds:.3}");
        let mut is_last = [u8::from(IS_CLOSED.load(Relaxed))];
        job.allreduce(&mut is_last, Max)?;
        if is_last == [1] {
            break;
        }
    }
    job.close()
}
