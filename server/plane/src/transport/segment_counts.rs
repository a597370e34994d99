//! The segment counters that a transport reports for its sockets.

/// Counts of TCP segments. They wrap.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct SegmentCounts {
    /// Segments with data, including retransmissions.
    pub sent: u32,
    /// Retransmitted segments.
    pub retransmitted: u32,
    /// Those of them that the receiver had already.
    pub duplicates: u32,
}

impl SegmentCounts {
    /// The sum of two sets of counts.
    #[must_use]
    pub fn wrapping_add(self, other: Self) -> Self {
        self.combine(other, u32::wrapping_add)
    }

    /// The counts since `earlier`.
    #[must_use]
    pub fn wrapping_sub(self, earlier: Self) -> Self {
        self.combine(earlier, u32::wrapping_sub)
    }

    fn combine(self, other: Self, operation: fn(u32, u32) -> u32) -> Self {
        Self {
            sent: operation(self.sent, other.sent),
            retransmitted: operation(self.retransmitted, other.retransmitted),
            duplicates: operation(self.duplicates, other.duplicates),
        }
    }
}
