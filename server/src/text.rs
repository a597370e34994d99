//! Reading the small text files that people edit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The text of a file of at most `max_bytes`, in the encoding that its byte-order mark names or
/// else UTF-8. Bytes that are neither, as in a Latin-1 comment, become replacement characters.
/// The no-break spaces of text that was pasted from a web page become plain ones.
pub(crate) fn read_text_file(path: &Path, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is longer than the limit of {max_bytes} bytes")));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace('\u{a0}', " "))
}
