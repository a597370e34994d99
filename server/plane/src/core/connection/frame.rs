//! Serialization of records and message batches into a frame.

use trunkline_proto::address::ADDRESS_BYTES;
use trunkline_proto::ids::SequenceNumber;
use trunkline_proto::limits::MAX_BATCH_BYTES;
use trunkline_proto::shm::Bytes;
use trunkline_proto::wire::{FRAME_HEADER_BYTES, FrameHeader, Record, Token};
use zerocopy::IntoBytes;

use super::send_window::SentBatch;
use crate::core::port::{MessageList, Port, SubmittedMessages};

/// The maximum total size of the messages in one batch.
pub(crate) const MAX_BATCH_MESSAGE_BYTES: usize = MAX_BATCH_BYTES - ADDRESS_BYTES;

pub(crate) struct FrameBuilder<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> FrameBuilder<'a> {
    /// Reserves the start of `buffer` for the header.
    #[inline]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: FRAME_HEADER_BYTES }
    }

    /// A builder for records that are later split into fragments.
    pub fn without_header(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn free_bytes(&self) -> usize {
        self.buffer.len() - self.len
    }

    #[inline]
    pub fn write_header(&mut self, header: &FrameHeader) {
        self.buffer[..FRAME_HEADER_BYTES].copy_from_slice(header.as_bytes());
    }

    /// Appends `record` if it fits, and returns whether it did.
    #[inline]
    pub fn add_record(&mut self, record: &Record) -> bool {
        let has_space = record.encoded_len() <= self.free_bytes();
        if has_space {
            record.encode(&mut self.buffer[self.len..]);
            self.len += record.encoded_len();
        }
        has_space
    }

    /// The space for at most `max_len` bytes that follow `record`, if that is appended next.
    pub fn get_payload_space(&mut self, record: &Record, max_len: usize) -> &mut [u8] {
        let space = self.buffer.get_mut(self.len + record.encoded_len()..).unwrap_or_default();
        let len = space.len().min(max_len);
        &mut space[..len]
    }

    /// Appends `record` and the `len` bytes that were written to its payload space.
    pub fn add_record_with_payload(&mut self, record: &Record, len: usize) {
        record.encode(&mut self.buffer[self.len..]);
        self.len += record.encoded_len() + len;
    }

    /// Appends a batch of unsent `messages`, numbered from `first`, and marks them as sent. The first
    /// must fit; more follow up to `target_bytes` or a full frame. Returns their count and size.
    #[inline]
    pub fn add_batch(
        &mut self,
        flow: Token,
        first: SequenceNumber,
        messages: &mut MessageList,
        port: &Port,
        target_bytes: usize,
    ) -> (u32, usize) {
        let (record, payload) = self.buffer[self.len..].split_at_mut(Record::BATCH_BYTES);
        let max_len = payload.len().min(MAX_BATCH_MESSAGE_BYTES);
        let (payload, send_pool) = (Bytes::from_mut(payload), port.send_pool());
        // Messages that are adjacent in the send pool are copied together.
        let (mut count, mut len, mut copied_len, mut source_offset) = (0, 0, 0, 0);
        while let Some(message) = port.submitted().get_first_unsent_message(messages)
            && len + usize::from(message.len) <= max_len
            && (count == 0 || len < target_bytes)
        {
            if message.offset as usize != source_offset + (len - copied_len) {
                payload.slice(copied_len, len - copied_len).copy_from_at(send_pool, source_offset);
                (copied_len, source_offset) = (len, message.offset as usize);
            }
            SubmittedMessages::mark_sent(messages, message);
            count += 1;
            len += usize::from(message.len);
        }
        payload.slice(copied_len, len - copied_len).copy_from_at(send_pool, source_offset);
        Record::Batch { flow, first, count: count as u16, len: len as u16 }.encode(record);
        self.len += Record::BATCH_BYTES + len;
        (count, len)
    }

    /// Appends as much of `oversized` as fits. Returns its `SentBatch` after the last fragment.
    pub fn add_fragment(&mut self, oversized: &mut OversizedBatch) -> Option<SentBatch> {
        let remaining = &oversized.bytes[oversized.sent_len..];
        let len = remaining.len().min(self.free_bytes().saturating_sub(Record::FRAGMENT_BYTES));
        let is_last = len == remaining.len();
        if len > 0 && self.add_record(&Record::Fragment { len: len as u16, is_last }) {
            self.buffer[self.len..][..len].copy_from_slice(&remaining[..len]);
            self.len += len;
            oversized.sent_len += len;
        }
        is_last.then_some(oversized.batch)
    }
}

/// An encoded batch of one message that exceeds the connection's largest frame. It is a copy, so
/// that its flow can end before the last fragment is sent.
pub(crate) struct OversizedBatch {
    bytes: Vec<u8>,
    sent_len: usize,
    batch: SentBatch,
}

impl OversizedBatch {
    pub fn new(bytes: Vec<u8>, batch: SentBatch) -> Self {
        Self { bytes, sent_len: 0, batch }
    }
}
