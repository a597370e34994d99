//! Atomic operations on a window, as clients and engines encode them.

use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// What an [`Atomic`] does. Each returns the previous value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u32)]
pub enum AtomicKind {
    /// Adds the operand, wrapping.
    FetchAdd,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the value is the expected one.
    CompareSwap,
}

/// The size of the word that an [`Atomic`] works on; the discriminant is in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u32)]
pub enum Width {
    /// 32 bits.
    Four = 4,
    /// 64 bits.
    Eight = 8,
}

/// One atomic operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Atomic {
    /// The operation.
    pub kind: AtomicKind,
    /// The size of its word.
    pub width: Width,
    /// The value to add or store.
    pub operand: u64,
    /// The value that [`AtomicKind::CompareSwap`] expects.
    pub expected: u64,
}
