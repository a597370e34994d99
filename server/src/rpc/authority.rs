//! [`AuthorityFilter`] makes the `:authority` of requests on a Unix socket a valid host name.
//!
//! gRPC's C core, which Python, C++ and Ruby use, sends the socket's percent-encoded path there, and
//! gRPC for Java sends the plain path. The `h2` crate resets such a stream before a service sees it.
//! The filter replaces the offending bytes in place, so frame lengths and the sizes of HPACK's table
//! entries stay the same. It leaves Huffman-coded strings alone, and all validation to `h2`.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const PRIORITY_BYTES: usize = 5;
const HEADERS_FRAME: u8 = 0x1;
const CONTINUATION_FRAME: u8 = 0x9;
const PADDED_FLAG: u8 = 0x8;
const PRIORITY_FLAG: u8 = 0x20;
const AUTHORITY_NAME: &[u8] = b":authority";
/// Its index in HPACK's static table.
const AUTHORITY_INDEX: usize = 1;

pub(super) struct AuthorityFilter<T> {
    stream: T,
    frames: FrameScanner,
}

impl<T> AuthorityFilter<T> {
    pub(super) fn new(stream: T) -> Self {
        Self { stream, frames: FrameScanner::new() }
    }
}

/// Finds the header block fragments in a client's bytes (RFC 9113, sections 4.1 and 6.2).
struct FrameScanner {
    header: [u8; FRAME_HEADER_BYTES],
    header_len: usize,
    /// The bytes before the next fragment or frame.
    skipped_len: usize,
    is_at_pad_length: bool,
    fragment_len: usize,
    padding_len: usize,
    fields: FieldScanner,
}

impl FrameScanner {
    fn new() -> Self {
        Self {
            header: [0; FRAME_HEADER_BYTES],
            header_len: 0,
            skipped_len: PREFACE_BYTES,
            is_at_pad_length: false,
            fragment_len: 0,
            padding_len: 0,
            fields: FieldScanner::default(),
        }
    }

    fn rewrite_bytes(&mut self, bytes: &mut [u8]) {
        for byte in bytes {
            if std::mem::take(&mut self.is_at_pad_length) {
                self.padding_len = self.fragment_len.min((*byte).into());
                self.fragment_len -= self.padding_len;
            } else if self.skipped_len > 0 {
                self.skipped_len -= 1;
            } else if self.fragment_len > 0 {
                self.fragment_len -= 1;
                self.fields.rewrite_byte(byte);
            } else if self.padding_len > 0 {
                self.padding_len -= 1;
            } else {
                self.header[self.header_len] = *byte;
                self.header_len = (self.header_len + 1) % FRAME_HEADER_BYTES;
                if self.header_len == 0 {
                    self.start_frame();
                }
            }
        }
    }

    fn start_frame(&mut self) {
        let [high, middle, low, kind, flags, ..] = self.header;
        let len = u32::from_be_bytes([0, high, middle, low]) as usize;
        let has_flag = |flag| kind == HEADERS_FRAME && flags & flag != 0;
        self.is_at_pad_length = has_flag(PADDED_FLAG) && len > 0;
        let len = len - usize::from(self.is_at_pad_length);
        self.skipped_len = match kind {
            HEADERS_FRAME if has_flag(PRIORITY_FLAG) => len.min(PRIORITY_BYTES),
            HEADERS_FRAME | CONTINUATION_FRAME => 0,
            _ => len,
        };
        self.fragment_len = len - self.skipped_len;
    }
}

/// The part of an HPACK field that comes next (RFC 7541, section 6).
#[derive(Default, Clone, Copy)]
enum FieldPart {
    #[default]
    Index,
    NameLength,
    Name,
    ValueLength,
    Value,
}

#[derive(Default)]
struct FieldScanner {
    part: FieldPart,
    /// The integer that is being read, or the remaining bytes of a string.
    number: usize,
    /// The shift of the integer's next byte, if it has one.
    continuation_shift: Option<u32>,
    is_literal: bool,
    is_huffman_coded: bool,
    /// Whether the field's name, as far as it has been read, is `:authority`.
    is_authority: bool,
}

impl FieldScanner {
    fn rewrite_byte(&mut self, byte: &mut u8) {
        match self.part {
            FieldPart::Name => {
                self.is_authority = self.is_authority
                    && AUTHORITY_NAME[AUTHORITY_NAME.len() - self.number] == *byte;
                self.number -= 1;
            }
            FieldPart::Value => {
                if self.is_authority && !self.is_huffman_coded && !byte.is_ascii_alphanumeric() {
                    *byte = b'-';
                }
                self.number -= 1;
            }
            FieldPart::Index | FieldPart::NameLength | FieldPart::ValueLength => {
                if self.read_integer_byte(*byte) {
                    self.finish_integer();
                }
            }
        }
        self.part = match self.part {
            FieldPart::Name if self.number == 0 => FieldPart::ValueLength,
            FieldPart::Value if self.number == 0 => FieldPart::Index,
            part => part,
        };
    }

    /// Returns whether the integer is complete.
    fn read_integer_byte(&mut self, byte: u8) -> bool {
        if let Some(shift) = self.continuation_shift {
            self.number = self.number.saturating_add(usize::from(byte & 0x7f) << shift);
            self.continuation_shift = (byte & 0x80 != 0).then_some((shift + 7).min(28));
            return self.continuation_shift.is_none();
        }
        let prefix_mask;
        (prefix_mask, self.is_literal) = match (self.part, byte) {
            (FieldPart::Index, 0x40..0x80) => (0x3f, true),
            (FieldPart::Index, 0x20..0x40) => (0x1f, false),
            (FieldPart::Index, ..0x20) => (0x0f, true),
            _ => (0x7f, false),
        };
        self.is_huffman_coded = byte & 0x80 != 0;
        self.number = (byte & prefix_mask).into();
        self.continuation_shift = (byte & prefix_mask == prefix_mask).then_some(0);
        self.continuation_shift.is_none()
    }

    fn finish_integer(&mut self) {
        (self.part, self.is_authority) = match self.part {
            FieldPart::Index if !self.is_literal => (FieldPart::Index, false),
            FieldPart::Index if self.number == 0 => (FieldPart::NameLength, false),
            FieldPart::Index => (FieldPart::ValueLength, self.number == AUTHORITY_INDEX),
            FieldPart::NameLength => {
                (FieldPart::Name, !self.is_huffman_coded && self.number == AUTHORITY_NAME.len())
            }
            _ => (FieldPart::Value, self.is_authority),
        };
    }
}

type IoPoll<T> = Poll<io::Result<T>>;

impl<T: AsyncRead + Unpin> AsyncRead for AuthorityFilter<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> IoPoll<()> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.frames.rewrite_bytes(&mut buffer.filled_mut()[start..]);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for AuthorityFilter<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> IoPoll<usize> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> IoPoll<()> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn build_frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        let len = (payload.len() as u32).to_be_bytes();
        [&len[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    /// Requests with `authority` in each representation, among fields that must not change.
    fn build_connection(authority: &[u8; 4], split_index: usize) -> Vec<u8> {
        let long_value = [b'/'; 130];
        let block = [
            &b"\x3f\xe1\x1f\x83\x44\x02/a\x40\x0a:authority\x04"[..],
            authority,
            b"\x00\x0a:authoritx\x01/\x10\x00\x00\x0f\x2b\x7f\x03",
            &long_value,
            b"\x01\x81\x63\x41\x04",
            authority,
        ]
        .concat();
        let (first_fragment, last_fragment) = block.split_at(split_index.min(block.len()));
        let padded_payload = [b"\x02\x01\x01/\x01/", first_fragment, b"\x01\x01"].concat();
        [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            build_frame(0, PADDED_FLAG, b"\x01\x01/"),
            build_frame(HEADERS_FRAME, PADDED_FLAG | PRIORITY_FLAG, &padded_payload),
            build_frame(CONTINUATION_FRAME, 0x4, last_fragment),
            build_frame(HEADERS_FRAME, 0x4, &block),
        ]
        .concat()
    }

    proptest! {
        #[test]
        fn only_the_authority_changes(split_index in 0..200usize, read_len in 1..64usize) {
            let (mut bytes, mut scanner) = (build_connection(b"/a%2", split_index), FrameScanner::new());
            bytes.chunks_mut(read_len).for_each(|chunk| scanner.rewrite_bytes(chunk));
            prop_assert_eq!(bytes, build_connection(b"-a-2", split_index));
        }

        #[test]
        fn arbitrary_header_block_causes_no_panic(flags: u8, payload: Vec<u8>) {
            let mut bytes = [vec![0; PREFACE_BYTES], build_frame(HEADERS_FRAME, flags, &payload), payload].concat();
            FrameScanner::new().rewrite_bytes(&mut bytes);
        }
    }
}
