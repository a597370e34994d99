//! `trunkline bench`: one rank of a benchmark.
//!
//! The workloads, their method and their output match `tests/mpi/benchmark.c`, so that each line
//! can be compared with an MPI library's.

use std::process::ExitCode;

use bytesize::ByteSize;
use trunkline::Job;

use crate::bench::asynchronous::AsyncBenchmark;
use crate::bench::method::Figure;
use crate::bench::rank::{Benchmark, BufferKind, print_result};
use crate::bench::{collectives, matching, messages, resources, rma};

/// Run one rank of a benchmark; start it with `trunkline run` or `srun`
#[derive(clap::Args)]
#[command(
    after_help = "A figure is the median of batches that each last 0.1 s, or BENCH_BATCH_SECONDS."
)]
pub struct BenchArguments {
    #[command(subcommand)]
    workload: Workload,
    /// Where to allocate the buffers
    #[arg(long, value_enum, default_value_t = BufferKind::Heap, global = true)]
    buffers: BufferKind,
}

#[derive(clap::Args)]
struct Sizes {
    /// Bytes in each message, such as 8 or 1MiB; each size is measured separately
    #[arg(default_value = "8")]
    bytes: Vec<ByteSize>,
}

#[derive(clap::Args)]
struct Counts {
    /// The number of messages; each count is measured separately
    #[arg(default_value = "10000", value_parser = clap::value_parser!(u32).range(1..))]
    messages: Vec<u32>,
}

#[derive(clap::Subcommand)]
#[command(subcommand_value_name = "WORKLOAD", subcommand_help_heading = "Workloads")]
enum Workload {
    /// Half a ping-pong between ranks 0 and 1
    Latency(Sizes),
    /// `latency` by isend, irecv and wait
    LatencyNonblocking(Sizes),
    /// `latency` in an async task
    LatencyAsync(Sizes),
    /// Rank i streams to rank i + size/2, with 64 messages in flight, or as many as fill 256 MiB
    Stream(Sizes),
    /// `stream` by one send or recv at a time
    StreamBlocking(Sizes),
    /// `stream-blocking` in an async task
    StreamAsync(Sizes),
    /// A ping-pong with buffers that are mapped, written and unmapped in every round
    Fresh(Sizes),
    /// Time per message, when all receives are posted first and matched in reverse order
    Posted(Counts),
    /// Time per message, when all arrive first and are received in reverse order
    Unexpected(Counts),
    /// A barrier of all ranks
    Barrier,
    /// A block from rank 0 to all ranks
    Broadcast(Sizes),
    /// A sum of doubles over all ranks, for rank 0
    Reduce(Sizes),
    /// A sum of doubles over all ranks, for all
    Allreduce(Sizes),
    /// `allreduce` in place, by start and finish
    AllreduceNonblocking(Sizes),
    /// `allreduce` in place, in an async task
    AllreduceAsync(Sizes),
    /// A sum of doubles over all ranks, of which each gets a block
    ReduceScatter(Sizes),
    /// A block from every rank to rank 0
    Gather(Sizes),
    /// A block from rank 0 for each rank
    Scatter(Sizes),
    /// Every rank's block to all ranks
    Allgather(Sizes),
    /// A block from every rank for each rank
    Alltoall(Sizes),
    /// `alltoall` with a count for each block
    Alltoallv(Sizes),
    /// Rank i writes into a window of rank i + size/2, as many ranges at a time as `stream` sends
    Put(Sizes),
    /// Rank i reads from a window of rank i + size/2, likewise
    Get(Sizes),
    /// Rank i adds to a word of rank i + size/2, one at a time
    FetchAdd,
    /// Rank i compares and swaps a word of rank i + size/2, one at a time
    CompareSwap,
    /// One 4 KiB message between all pairs, then memory summed over the ranks
    Footprint {
        /// A shell command that rank 0 runs while the job is still connected
        command: Option<String>,
    },
    /// CPU used by ranks that wait two seconds for a message
    Idle,
    /// Attaching an endpoint to an open job, and closing it
    Attach,
}

/// The sizes or counts at which a workload is timed, and their unit.
struct Parameters(Vec<usize>, &'static str);

impl Parameters {
    fn from_bytes(bytes: usize) -> Self {
        Self(vec![bytes], "B")
    }
}

impl From<Sizes> for Parameters {
    fn from(sizes: Sizes) -> Self {
        Self(sizes.bytes.iter().map(|size| size.as_u64() as usize).collect(), "B")
    }
}

impl From<Counts> for Parameters {
    fn from(counts: Counts) -> Self {
        Self(counts.messages.iter().map(|count| *count as usize).collect(), "messages")
    }
}

enum MeasureFunction {
    Blocking(fn(&mut Benchmark, usize) -> anyhow::Result<Figure>),
    Async(fn(&AsyncBenchmark, usize) -> anyhow::Result<Figure>),
}

pub fn run_command(
    BenchArguments { workload, buffers }: BenchArguments,
) -> anyhow::Result<ExitCode> {
    use {MeasureFunction::*, Workload::*};

    let mut bench = Benchmark { job: Job::join()?, buffers };
    let (rank, size, word_size) =
        (bench.job.rank(), bench.job.size(), Parameters::from_bytes(size_of::<u64>()));
    let (name, function, Parameters(values, unit)) = match workload {
        Latency(parameters) => ("latency", Blocking(messages::measure_latency), parameters.into()),
        LatencyNonblocking(parameters) => (
            "latency-nonblocking",
            Blocking(messages::measure_latency_nonblocking),
            parameters.into(),
        ),
        LatencyAsync(parameters) => {
            ("latency-async", Async(AsyncBenchmark::measure_latency), parameters.into())
        }
        Stream(parameters) => ("stream", Blocking(messages::measure_stream), parameters.into()),
        StreamBlocking(parameters) => {
            ("stream-blocking", Blocking(messages::measure_stream_blocking), parameters.into())
        }
        StreamAsync(parameters) => {
            ("stream-async", Async(AsyncBenchmark::measure_stream), parameters.into())
        }
        Fresh(parameters) => ("fresh", Blocking(messages::measure_fresh), parameters.into()),
        Posted(parameters) => ("posted", Blocking(matching::measure_posted), parameters.into()),
        Unexpected(parameters) => {
            ("unexpected", Blocking(matching::measure_unexpected), parameters.into())
        }
        Barrier => ("barrier", Blocking(collectives::measure_barrier), Parameters::from_bytes(0)),
        Broadcast(parameters) => {
            ("broadcast", Blocking(collectives::measure_broadcast), parameters.into())
        }
        Reduce(parameters) => ("reduce", Blocking(collectives::measure_reduce), parameters.into()),
        Allreduce(parameters) => {
            ("allreduce", Blocking(collectives::measure_allreduce), parameters.into())
        }
        AllreduceNonblocking(parameters) => (
            "allreduce-nonblocking",
            Blocking(collectives::measure_allreduce_nonblocking),
            parameters.into(),
        ),
        AllreduceAsync(parameters) => {
            ("allreduce-async", Async(AsyncBenchmark::measure_allreduce), parameters.into())
        }
        ReduceScatter(parameters) => {
            ("reduce-scatter", Blocking(collectives::measure_reduce_scatter), parameters.into())
        }
        Gather(parameters) => ("gather", Blocking(collectives::measure_gather), parameters.into()),
        Scatter(parameters) => {
            ("scatter", Blocking(collectives::measure_scatter), parameters.into())
        }
        Allgather(parameters) => {
            ("allgather", Blocking(collectives::measure_allgather), parameters.into())
        }
        Alltoall(parameters) => {
            ("alltoall", Blocking(collectives::measure_alltoall), parameters.into())
        }
        Alltoallv(parameters) => {
            ("alltoallv", Blocking(collectives::measure_alltoallv), parameters.into())
        }
        Put(parameters) => ("put", Blocking(rma::measure_put), parameters.into()),
        Get(parameters) => ("get", Blocking(rma::measure_get), parameters.into()),
        FetchAdd => ("fetch-add", Blocking(rma::measure_fetch_add), word_size),
        CompareSwap => ("compare-swap", Blocking(rma::measure_compare_swap), word_size),
        Footprint { command } => {
            return resources::measure_footprint(&mut bench.job, command.as_deref());
        }
        Attach => return print_result(rank, &resources::measure_attach(&mut bench)?),
        Idle => return print_result(rank, &resources::measure_idle(&mut bench.job)?),
    };
    let mut measure_size: Box<dyn FnMut(usize) -> _> = match function {
        Blocking(measure_size) => Box::new(move |value| measure_size(&mut bench, value)),
        Async(measure_size) => {
            let async_bench = AsyncBenchmark::new(bench)?;
            Box::new(move |value| measure_size(&async_bench, value))
        }
    };
    values.into_iter().try_fold(ExitCode::SUCCESS, |_, value| {
        print_result(
            rank,
            &format!("{name} {value} {unit}, {size} ranks: {}", measure_size(value)?),
        )
    })
}
