//! What a peer sends on a lane.
#![no_main]

use trunkline_proto::wire::{FrameHeader, Record};

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    let Ok((_, mut rest)) = FrameHeader::split(frame) else { return };
    loop {
        let before = rest;
        let Ok(record) = Record::decode(&mut rest) else { return };
        let mut again = vec![0; record.encoded_len()];
        record.encode(&mut again);
        assert_eq!(again, before[..before.len() - rest.len()]);
    }
});
