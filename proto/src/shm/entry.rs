//! The first word of a command or an event.

/// An entry's kind, a 16-bit argument, and the flow or operation that it is about.
#[derive(Clone, Copy)]
pub(super) struct EntryHeader {
    pub(super) kind: u8,
    pub(super) argument: u16,
    pub(super) id: u32,
}

impl EntryHeader {
    #[inline]
    pub(super) fn pack(kind: u8, argument: u16, id: u32) -> u64 {
        u64::from(kind) << 8 | u64::from(argument) << 16 | u64::from(id) << 32
    }

    #[inline]
    pub(super) fn unpack(word: u64) -> Self {
        Self { kind: (word >> 8) as u8, argument: (word >> 16) as u16, id: (word >> 32) as u32 }
    }
}

/// Two halves as one word.
#[inline]
pub(super) fn join_halves(low_half: u32, high_half: u32) -> u64 {
    u64::from(low_half) | u64::from(high_half) << 32
}

/// The halves that [`join_halves`] took.
#[inline]
pub(super) fn split_halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
