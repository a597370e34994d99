//! The encoding in which one rank's error is propagated to the other ranks.

use std::sync::Arc;

use crate::{Departure, Ending, Error, Peer};

/// Error messages are truncated to this length.
pub(crate) const MAX_ERROR_BYTES: usize = 256;

const MISMATCH_CODE: u64 = 0;
const INVALID_CODE: u64 = 1;
const LEFT_CODE: u64 = 2;
const DIED_CODE: u64 = 3;
const LOST_CODE: u64 = 4;

/// Encodes `error` as immediate data and a payload.
pub(crate) fn encode_error(error: &Error) -> (u64, Vec<u8>) {
    let (error_code, text) = match error {
        Error::Mismatch(text) => (MISMATCH_CODE, text.clone()),
        Error::Gone(departure) => {
            let code = match departure.ending {
                Ending::Left => LEFT_CODE,
                Ending::Died => DIED_CODE,
                Ending::Lost => LOST_CODE,
            };
            (u64::from(departure.peer.0) << 32 | code, departure.reason.clone())
        }
        other => (INVALID_CODE, other.to_string()),
    };
    (error_code, text.bytes().take(MAX_ERROR_BYTES).collect())
}

pub(crate) fn decode_error(error_code: u64, text: &[u8]) -> Error {
    let (peer, text) =
        (Peer((error_code >> 32) as u32), String::from_utf8_lossy(text).into_owned());
    let ending = match error_code & u64::from(u32::MAX) {
        MISMATCH_CODE => return Error::Mismatch(text),
        LEFT_CODE => Ending::Left,
        DIED_CODE => Ending::Died,
        LOST_CODE => Ending::Lost,
        _ => return Error::Invalid(text),
    };
    Error::Gone(Arc::new(Departure::new(peer, ending, format!("rank {peer}"), text)))
}
