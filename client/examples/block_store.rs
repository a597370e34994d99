//! A store of blocks in an open job, and clients that come and go.
//!
//! ```text
//! target/release/examples/block_store serve
//! target/release/examples/block_store read [BATCHES [NODE]]
//! ```
//!
//! A client finds the server by name, on `NODE` or else on its own, and asks for the handle of its
//! window. From then on it reads blocks in batches, in which the server takes no part. The server
//! only hears that a client has left or died, and goes on.

use std::error::Error;
use std::ops::Range;
use std::process::ExitCode;
use std::time::Instant;

use tokio::task::JoinSet;
use trunkline::asynchronous::Endpoint;
use trunkline::{Address, Handle, Source};
use zerocopy::FromZeros;

type MainResult = Result<(), Box<dyn Error + Send + Sync>>;

const JOB: &str = "block-store";
const NAME: &str = "block-store";
const HELLO: u64 = 0;
const HANDLE_REPLY: u64 = 1;

const BLOCKS: usize = 1024;
const BLOCK_WORDS: usize = 2048;
const BLOCKS_PER_BATCH: usize = 16;
const READERS: usize = 4;

/// What the store holds at a word, so that clients can check what they get.
fn get_expected_word(word: usize) -> u64 {
    (word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn get_word_range(block: usize) -> Range<usize> {
    block * BLOCK_WORDS..(block + 1) * BLOCK_WORDS
}

async fn serve() -> MainResult {
    let endpoint = Endpoint::open(JOB).await?;
    let mut blocks = endpoint.alloc::<u64>(BLOCKS * BLOCK_WORDS)?;
    blocks.iter_mut().enumerate().for_each(|(word, value)| *value = get_expected_word(word));
    let window = endpoint.expose(blocks)?;
    endpoint.publish(NAME).await?;
    println!("serving {BLOCKS} blocks");
    loop {
        // Whichever of the two loses is dropped, which loses nothing.
        tokio::select! {
            (hello, _) = endpoint.recv(Source::Any, HELLO, Vec::<u8>::new()) => {
                let reply = async { endpoint.send(hello?.source, HANDLE_REPLY, vec![window.handle()]).await.0 };
                match reply.await {
                    Ok(sent) => println!("peer {} has come", sent.source),
                    Err(error) => println!("cannot reply to a client: {error}"),
                }
            }
            departure = endpoint.departure() => {
                let departure = departure?;
                println!("{departure}");
                endpoint.forget(departure.peer)?;
            }
        }
    }
}

async fn request_handle(endpoint: &Endpoint, server: &Address) -> trunkline::Result<Handle> {
    let server = endpoint.connect(server)?;
    endpoint.send(server, HELLO, Vec::<u8>::new()).await.0?;
    let (reply, handle) = endpoint.recv(server, HANDLE_REPLY, vec![Handle::new_zeroed()]).await;
    reply.map(|_| handle[0])
}

/// Reads and checks the batches with these numbers.
async fn read_batches(
    endpoint: Endpoint,
    store: Handle,
    batches: impl Iterator<Item = usize>,
) -> MainResult {
    let mut buffer = endpoint.alloc::<u64>(BLOCKS_PER_BATCH * BLOCK_WORDS)?;
    for batch in batches {
        let get_block_index = |index| (batch % BLOCKS * BLOCKS_PER_BATCH + index) * 389 % BLOCKS;
        let words = (0..BLOCKS_PER_BATCH).map(get_block_index).map(get_word_range);
        let ranges: Vec<_> = words.clone().map(|words| words.start * 8..words.end * 8).collect();
        let result;
        (result, buffer) = endpoint.get_batch(&store, &ranges, buffer, None).await;
        result?;
        if !words.flatten().map(get_expected_word).eq(buffer.iter().copied()) {
            return Err(format!("batch {batch} has the wrong contents").into());
        }
    }
    Ok(())
}

async fn read(batches: usize, node: &str) -> MainResult {
    let endpoint = Endpoint::open(JOB).await?;
    let store = request_handle(&endpoint, &endpoint.resolve(node, NAME).await?).await?;
    println!("reading from a store of {} bytes", store.len());
    let start = Instant::now();
    let reader = |first| read_batches(endpoint.clone(), store, (first..batches).step_by(READERS));
    let readers: JoinSet<_> = (0..READERS).map(reader).collect();
    readers.join_all().await.into_iter().collect::<MainResult>()?;
    let (blocks, seconds) = (batches * BLOCKS_PER_BATCH, start.elapsed().as_secs_f64());
    println!("read and checked {blocks} blocks in {seconds:.3} s");
    Ok(endpoint.close().await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let batches = arguments.get(1).map_or(Ok(1000), |text| text.parse());
    let outcome = match (arguments.first().map(String::as_str), batches, arguments.len()) {
        (Some("serve"), _, 1) => serve().await,
        (Some("read"), Ok(batches), ..=3) => {
            read(batches, arguments.get(2).map_or("", |node| node)).await
        }
        _ => {
            eprintln!("usage: block_store serve | block_store read [BATCHES [NODE]]");
            return ExitCode::from(2);
        }
    };
    let outcome = outcome.inspect_err(|error| eprintln!("block_store: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
