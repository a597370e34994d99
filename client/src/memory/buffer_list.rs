//! A sequence of buffers that one payload fills or drains, with the position that it has reached.

use smallvec::SmallVec;
use trunkline_proto::shm::Bytes;

use super::RecvBuffer;

#[derive(Debug)]
pub(crate) struct BufferList<B> {
    buffers: SmallVec<[B; 1]>,
    len: usize,
    position: usize,
    /// The buffer that holds `position`, and the offset in it.
    cursor: (usize, usize),
}

impl<B: AsRef<Bytes>> FromIterator<B> for BufferList<B> {
    fn from_iter<I: IntoIterator<Item = B>>(buffers: I) -> Self {
        let buffers: SmallVec<[B; 1]> = buffers.into_iter().collect();
        let len = buffers.iter().map(|buffer| buffer.as_ref().len()).sum();
        Self { buffers, len, position: 0, cursor: (0, 0) }
    }
}

impl<B: AsRef<Bytes>> From<B> for BufferList<B> {
    #[inline]
    fn from(buffer: B) -> Self {
        let len = buffer.as_ref().len();
        Self { buffers: [buffer].into(), len, position: 0, cursor: (0, 0) }
    }
}

impl<B: AsRef<Bytes>> BufferList<B> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn remaining_len(&self) -> usize {
        self.len - self.position
    }

    /// Up to `max_len` bytes from the position, as parts that are not empty.
    pub(crate) fn iterate_parts(&self, mut max_len: usize) -> impl Iterator<Item = &Bytes> {
        let (index, mut offset) = self.cursor;
        let limit_part = move |bytes| {
            let (bytes, start): (&Bytes, _) = (bytes, std::mem::take(&mut offset));
            let len = (max_len > 0).then(|| max_len.min(bytes.len() - start))?;
            max_len -= len;
            Some(bytes.slice(start, len))
        };
        let parts = self.buffers[index..].iter().map(AsRef::as_ref).map_while(limit_part);
        parts.filter(|part| !part.is_empty())
    }

    /// Moves the position by `len` bytes, or to the end.
    pub(crate) fn advance(&mut self, len: usize) {
        let (len, (index, offset)) = (len.min(self.remaining_len()), &mut self.cursor);
        self.position += len;
        *offset += len;
        while let Some(buffer) = self.buffers.get(*index)
            && let Some(excess_len) = offset.checked_sub(buffer.as_ref().len())
        {
            (*index, *offset) = (*index + 1, excess_len);
        }
    }

    /// Continues at the same position in `buffer`, which has the length of the whole list.
    pub(crate) fn replace_buffers(&mut self, buffer: B) {
        let position = std::mem::replace(self, buffer.into()).position;
        self.advance(position);
    }
}

impl BufferList<RecvBuffer> {
    /// Writes as much of `bytes` as fits at the position, and advances past it.
    pub(crate) fn append_bytes(&mut self, bytes: &[u8]) {
        let mut offset = 0;
        for part in self.iterate_parts(bytes.len()) {
            part.write(0, &bytes[offset..][..part.len()]);
            offset += part.len();
        }
        self.advance(offset);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;

    use super::*;
    use crate::memory::InFlightBuffer;

    proptest::proptest! {
        #[test]
        fn appends_fill_the_buffers_in_order(
            buffer_lens in vec(0..9usize, 0..9),
            pieces in vec(vec(1..=u8::MAX, 0..12), 0..9),
        ) {
            let (owners, mut list): (Vec<_>, Vec<_>) =
                buffer_lens.iter().map(|&len| InFlightBuffer::new_mut(vec![0u8; len])).unzip();
            let mut list: BufferList<_> = list.drain(..).collect();
            pieces.iter().for_each(|piece| list.append_bytes(piece));
            let mut expected = pieces.concat();
            assert_eq!(list.remaining_len(), list.len().saturating_sub(expected.len()));
            expected.resize(list.len(), 0);
            let filled: Vec<_> = owners.into_iter().flat_map(InFlightBuffer::into_inner).collect();
            assert_eq!(filled, expected);
        }
    }
}
