//! Decides when converting a buffer's pages is worth its cost.

use std::collections::BTreeMap;

/// A conversion costs about as much as this many transfers of the same bytes save.
const BREAK_EVEN_TRANSFER_COUNT: usize = 32;
/// The cost of a conversion's checks, as the bytes that could be converted in that time.
const FIXED_COST_BYTES: usize = 512 << 10;
/// The bytes that can be converted before their transfers have paid for that.
const MAX_CREDIT_BYTES: usize = 256 << 20;
/// The part of the credit that a buffer can take on its first transfer. The rest is for buffers that
/// are transferred again, as most of those are then transferred many times.
const FIRST_USE_CREDIT_BYTES: usize = 32 << 20;
const MAX_CANDIDATE_COUNT: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BufferRole {
    Source,
    Destination,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConversionReason {
    FirstUse,
    Reuse,
}

pub struct ConversionPolicy {
    credit_bytes: usize,
    /// The bytes transferred so far, by the address of each buffer that is not converted.
    candidates: BTreeMap<usize, usize>,
}

impl ConversionPolicy {
    pub const fn new() -> Self {
        Self { credit_bytes: MAX_CREDIT_BYTES, candidates: BTreeMap::new() }
    }

    /// Records a transfer of `len` bytes that were converted earlier.
    pub fn record_hit(&mut self, len: usize) {
        self.credit_bytes =
            MAX_CREDIT_BYTES.min(self.credit_bytes + len / BREAK_EVEN_TRANSFER_COUNT);
    }

    /// Records a transfer of `len` bytes at `address`, of which `private_bytes` could be converted.
    /// Returns a reason if they should be now.
    pub fn record_miss(
        &mut self,
        address: usize,
        len: usize,
        private_bytes: usize,
    ) -> Option<ConversionReason> {
        let cost_bytes = private_bytes + FIXED_COST_BYTES;
        if self.candidates.len() == MAX_CANDIDATE_COUNT {
            self.candidates.clear();
        }
        let transferred_bytes = self.candidates.entry(address).or_default();
        let (reason, reserved_bytes) = match *transferred_bytes {
            0 => (ConversionReason::FirstUse, MAX_CREDIT_BYTES - FIRST_USE_CREDIT_BYTES),
            _ => (ConversionReason::Reuse, 0),
        };
        *transferred_bytes += len;
        if self.credit_bytes >= reserved_bytes + cost_bytes {
            self.credit_bytes -= cost_bytes;
        } else if *transferred_bytes / BREAK_EVEN_TRANSFER_COUNT < cost_bytes {
            return None;
        }
        self.candidates.remove(&address);
        Some(reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    #[test]
    fn buffers_that_are_used_once_are_converted_only_up_to_the_credit() {
        let mut policy = ConversionPolicy::new();
        let count =
            (0..10_000).filter_map(|index| policy.record_miss(index * LEN, LEN, LEN)).count();
        assert_eq!(count, FIRST_USE_CREDIT_BYTES / (LEN + FIXED_COST_BYTES));

        (0..2 * BREAK_EVEN_TRANSFER_COUNT).for_each(|_| policy.record_hit(LEN));
        assert_eq!(policy.record_miss(0, LEN, LEN), Some(ConversionReason::FirstUse));
    }

    #[test]
    fn second_use_takes_the_rest_of_the_credit() {
        let (mut policy, len) = (ConversionPolicy::new(), MAX_CREDIT_BYTES / 2);
        let reasons = [0, 0, len, len].map(|address| policy.record_miss(address, len, len));
        assert_eq!(reasons, [None, Some(ConversionReason::Reuse), None, None]);
    }

    #[test]
    fn buffer_above_the_credit_is_converted_once_it_is_reused() {
        let (mut policy, len) = (ConversionPolicy::new(), 2 * MAX_CREDIT_BYTES);
        for _ in 0..BREAK_EVEN_TRANSFER_COUNT {
            assert_eq!(policy.record_miss(4096, len, len), None);
        }
        assert_eq!(policy.record_miss(4096, len, len), Some(ConversionReason::Reuse));
    }
}
