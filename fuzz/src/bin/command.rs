//! What a client writes into its command queue.
#![no_main]

use trunkline_proto::shm::{Command, Entry};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    if !words.is_empty()
        && let Ok(command) = Command::decode(&words)
    {
        assert_eq!(command.encode(Command::decode).ok(), Some(command));
    }
});
