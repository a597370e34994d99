//! The ports and lanes that a peer describes.
#![no_main]

use prost::Message;
use trunkline_server::transport::verbs::fuzz::{check, examples};

// Each part changes a sound message, as few random bytes would get past the first check.
libfuzzer_sys::fuzz_target!(|parts: [&[u8]; 5]| {
    let (mut offer, mut lanes) = examples();
    let _ = offer.ports[0].merge(parts[0]);
    let _ = offer.ports[1].merge(parts[1]);
    let _ = offer.merge(parts[2]);
    let _ = lanes.routes[0].merge(parts[3]);
    let _ = lanes.merge(parts[4]);
    check(&offer, &lanes);
});
