//! The input that a service receives from its journal, its clients and its peers.
#![no_main]

libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, &[u8])>| {
    trunkline_server::fuzz::run_steps(&steps);
});
