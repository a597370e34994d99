//! Feature bits: additions to a format version that need no drain.
//!
//! A client and its service, two services, and two endpoints of one node each announce what they
//! support, and use only what both do. Unknown bits are ignored, so releases can be mixed.

use std::fmt;

/// A set of feature bits.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    /// Areas may have memories beyond memory 0.
    pub const REGISTERED_MEMORY: Self = Self(1);
    /// All that this build supports.
    pub const SUPPORTED: Self = Self::REGISTERED_MEMORY;

    /// The features that this build shares with a process that announced `announced_bits`.
    pub fn negotiate(announced_bits: u64) -> Self {
        Self(Self::SUPPORTED.0 & announced_bits)
    }

    /// Whether it has every bit of `required_features`.
    pub fn contains(self, required_features: Self) -> bool {
        self.0 & required_features.0 == required_features.0
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}
