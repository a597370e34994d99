//! The `receive_queues` setting, in Open MPI's syntax.
//!
//! ```
//! # use trunkline_plane::transport::verbs::ReceiveQueues;
//! let queues: ReceiveQueues = "P,128,256,192,128:S,65536,256,128,32".parse().unwrap();
//! assert_eq!(queues.to_string(), "P,128,256:S,65536,256");
//! ```

use std::fmt;
use std::str::FromStr;

use super::sizing::round_to_pages;
use crate::transport::{MAX_LANES, MIN_FRAME_BYTES, MIN_LARGEST_FRAME_BYTES};

/// The maximum frame size. Larger buffer sizes are clamped to it.
pub const MAX_BUFFER_BYTES: u32 = 64 << 10;
const MIN_BUFFER_BYTES: u32 = MIN_FRAME_BYTES as u32;
const MIN_LARGEST_BYTES: u32 = MIN_LARGEST_FRAME_BYTES as u32;
const MAX_BUFFERS: u32 = 1 << 20;

/// Receive buffers of one size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Class {
    /// Whether all trunks draw on one SRQ, or each has a queue of its own.
    pub is_shared: bool,
    /// The size of a buffer.
    pub buffer_bytes: u32,
    /// The maximum number of buffers in a queue.
    pub buffers: u32,
}

impl Class {
    /// The size of all the buffers of one queue.
    pub fn bytes(&self) -> u64 {
        u64::from(self.buffer_bytes) * u64::from(self.buffers)
    }

    /// The bytes that one queue pins, in whole pages.
    pub(super) fn pinned_bytes(&self) -> u64 {
        round_to_pages(self.bytes())
    }

    /// The same size for an adapter without SRQs: a few buffers for every trunk.
    pub(super) fn to_per_trunk(self) -> Self {
        let limit = ((128 << 10) / self.buffer_bytes).clamp(4, 64);
        let buffers = if self.is_shared { self.buffers.min(limit) } else { self.buffers };
        Self { is_shared: false, buffers, ..self }
    }
}

/// One to eight classes, smallest first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReceiveQueues(Vec<Class>);

impl ReceiveQueues {
    /// The classes, smallest first.
    pub fn classes(&self) -> &[Class] {
        &self.0
    }
}

impl Default for ReceiveQueues {
    fn default() -> Self {
        let make_shared_class =
            |buffer_bytes, buffers| Class { is_shared: true, buffer_bytes, buffers };
        Self(vec![make_shared_class(4096, 1024), make_shared_class(MAX_BUFFER_BYTES, 128)])
    }
}

impl FromStr for ReceiveQueues {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_matches(['"', '\'']);
        let parts = text.split(':').map(str::trim).filter(|part| !part.is_empty());
        let mut classes = Vec::new();
        for part in parts {
            if classes.len() == MAX_LANES {
                return Err(format!("there may be at most {MAX_LANES} classes"));
            }
            classes.push(parse_class(part).map_err(|reason| format!("in {part:?}, {reason}"))?);
        }
        classes.sort_by_key(|class| class.buffer_bytes);
        classes.dedup_by_key(|class| class.buffer_bytes);
        match classes.last() {
            None => Err(format!("it needs at least one class, as in \"{}\"", Self::default())),
            Some(Class { buffer_bytes, .. }) if *buffer_bytes < MIN_LARGEST_BYTES => Err(format!(
                "its largest buffers have {buffer_bytes} bytes, but must have at least \
                 {MIN_LARGEST_BYTES}; add a class such as \":S,65536,128\""
            )),
            Some(_) => Ok(Self(classes)),
        }
    }
}

/// Watermarks and credit windows may follow the count. They adapt by themselves here, so they are
/// only checked to be numbers.
fn parse_class(text: &str) -> Result<Class, String> {
    let mut fields = text.split(',').map(str::trim);
    let (is_shared, max_field_count) = match fields.next() {
        Some("S" | "s" | "X" | "x") => (true, 6),
        Some("P" | "p") => (false, 5),
        _ => return Err("the kind must be S (shared), P (per trunk) or X (taken as S)".into()),
    };
    let number = |field: &str| field.parse().map_err(|_| format!("{field:?} is not a number"));
    let numbers: Vec<u32> = fields.map(number).collect::<Result<_, _>>()?;
    match numbers[..] {
        _ if numbers.len() > max_field_count => {
            Err(format!("at most {max_field_count} numbers may follow the kind"))
        }
        [] | [_] => Err("a buffer size and a count must follow the kind, as in S,4096,1024".into()),
        [..MIN_BUFFER_BYTES, ..] => {
            Err(format!("a buffer must have at least {MIN_BUFFER_BYTES} bytes"))
        }
        [bytes, buffers @ 1..=MAX_BUFFERS, ..] => {
            Ok(Class { is_shared, buffer_bytes: bytes.min(MAX_BUFFER_BYTES), buffers })
        }
        _ => Err(format!("the count must be from 1 to {MAX_BUFFERS}")),
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_shared { 'S' } else { 'P' };
        write!(f, "{kind},{},{}", self.buffer_bytes, self.buffers)
    }
}

impl fmt::Display for ReceiveQueues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Class::to_string).collect::<Vec<_>>().join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_mpi_strings_are_parsed_and_normalized() {
        for (input, expected) in [
            ("S,4096,1024:S,12288,512:S,65536,512", "S,4096,1024:S,12288,512:S,65536,512"),
            ("P,128,256,192,128:S,65536,256,128,32", "P,128,256:S,65536,256"),
            ("X,128,256,192,128:X,65536,256,128,32,32,8", "S,128,256:S,65536,256"),
            (" \"s, 65536, 64 :\tp,128,8:\"\r\n", "P,128,8:S,65536,64"),
            ("S,65536,16:S,131072,8", "S,65536,16"),
        ] {
            assert_eq!(input.parse::<ReceiveQueues>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn invalid_string_error_names_field_and_fix() {
        for (text, expected) in [
            ("", "at least one class"),
            ("Q,65536,8", "in \"Q,65536,8\", the kind must be"),
            ("S,65536", "a buffer size and a count"),
            ("S,64k,8", "\"64k\" is not a number"),
            ("S,65536,-1", "\"-1\" is not a number"),
            ("S,65536,0", "the count must be from 1"),
            ("S,8,8:S,65536,8", "at least 64 bytes"),
            ("P,65536,8,1,1,1,1", "at most 5 numbers"),
            ("S,512,1024", "add a class"),
            (&"S,65536,8:".repeat(9), "at most 8 classes"),
        ] {
            let error = text.parse::<ReceiveQueues>().unwrap_err();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn shared_classes_convert_to_small_per_trunk_queues() {
        let classes = ReceiveQueues::default().0.into_iter().map(Class::to_per_trunk);
        assert_eq!(ReceiveQueues(classes.collect()).to_string(), "P,4096,32:P,65536,4");
    }

    proptest::proptest! {
        #[test]
        fn parse_and_display_round_trip(text in "([SPXq](,[0-9]{1,6}){0,4}:){0,4}") {
            if let Ok(queues) = text.parse::<ReceiveQueues>() {
                assert_eq!(queues.to_string().parse(), Ok(queues));
            }
        }
    }
}
