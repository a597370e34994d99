//! Bytes that another process may read or write at any time.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use crate::atomic::{Atomic, AtomicKind, Width};

/// A range of shared memory. It is copied in and out, and never borrowed as plain bytes, unless a
/// protocol keeps writers away.
///
/// A copy that races with a writer gives arbitrary bytes, so whoever distrusts the writer checks
/// the copy and uses only that.
#[repr(transparent)]
pub struct Bytes([UnsafeCell<u8>]);

// SAFETY: all access is by raw copies and atomics, of values for which any bits are valid. Other
// processes race with those anyway, so another thread adds nothing.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// Views `len` bytes at `start`.
    ///
    /// # Safety
    /// They must stay mapped for `'a`, and writable if they are written through the view.
    #[inline]
    pub unsafe fn from_raw<'a>(start: *const u8, len: usize) -> &'a Self {
        // SAFETY: `Bytes` has the layout of `[u8]`, and the caller vouches for the range.
        unsafe { &*(std::ptr::slice_from_raw_parts(start, len) as *const Self) }
    }

    /// Views private memory as if it were shared.
    #[inline]
    pub fn from_mut(bytes: &mut [u8]) -> &Self {
        // SAFETY: the exclusive borrow keeps the range alive and writable.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Its length.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether its length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its first byte's address, for system calls and adapters.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.0.as_ptr())
    }

    /// The `len` bytes at `offset`, if they lie within it.
    #[inline]
    pub fn get(&self, offset: usize, len: usize) -> Option<&Self> {
        let part = self.0.get(offset..)?.get(..len)?;
        // SAFETY: a part of a valid view, with the same lifetime.
        Some(unsafe { Self::from_raw(part.as_ptr().cast(), len) })
    }

    /// The `len` bytes at `offset`. Panics unless they lie within it.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> &Self {
        self.get(offset, len).expect("a range within shared bytes")
    }

    /// Fills `target` from `offset`. Panics unless the range lies within it.
    #[inline(always)]
    pub fn read(&self, offset: usize, target: &mut [u8]) {
        Self::from_mut(target).copy_from_at(self, offset);
    }

    /// Appends all of it to `target`.
    #[inline]
    pub fn append_to(&self, target: &mut Vec<u8>) {
        target.reserve(self.len());
        // SAFETY: the room was just reserved, and the copy fills it before the length grows.
        unsafe {
            copy(self.as_ptr(), target.as_mut_ptr().add(target.len()), self.len());
            target.set_len(target.len() + self.len());
        }
    }

    /// Copies `source` to `offset`. Panics unless the range lies within it.
    #[inline(always)]
    pub fn write(&self, offset: usize, source: &[u8]) {
        let target = self.slice(offset, source.len());
        // SAFETY: both ranges are valid for that length.
        unsafe { copy(source.as_ptr(), target.as_ptr(), source.len()) }
    }

    /// Fills all of it from `source`, starting at `offset` there.
    #[inline(always)]
    pub fn copy_from_at(&self, source: &Self, offset: usize) {
        let source = source.slice(offset, self.len());
        // SAFETY: both ranges are valid for that length.
        unsafe { copy(source.as_ptr(), self.as_ptr(), self.len()) }
    }

    /// Borrows it as plain bytes.
    ///
    /// # Safety
    /// Nobody may write to it while the borrow lasts.
    #[inline]
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the range is valid, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    /// Applies `atomic` to its first word, and returns the previous value. Returns `None` if it is
    /// too short or misaligned.
    pub fn apply_atomic(&self, atomic: Atomic) -> Option<u64> {
        let Atomic { kind, width, operand, expected } = atomic;
        macro_rules! apply_to {
            ($word:expr) => {
                match kind {
                    AtomicKind::FetchAdd => $word.fetch_add(operand as _, SeqCst),
                    AtomicKind::Swap => $word.swap(operand as _, SeqCst),
                    AtomicKind::CompareSwap => $word
                        .compare_exchange(expected as _, operand as _, SeqCst, SeqCst)
                        .unwrap_or_else(|current_value| current_value),
                }
            };
        }
        Some(match width {
            Width::Four => apply_to!(self.get_first_u32()?).into(),
            Width::Eight => apply_to!(self.get_first_u64()?),
        })
    }

    /// Its first four bytes, if they are there and aligned.
    pub fn get_first_u32(&self) -> Option<&AtomicU32> {
        self.get_first_word()
    }

    /// Its first eight bytes, if they are there and aligned.
    pub fn get_first_u64(&self) -> Option<&AtomicU64> {
        self.get_first_word()
    }

    fn get_first_word<Word>(&self) -> Option<&Word> {
        let word = self.get(0, size_of::<Word>())?.as_ptr().cast::<Word>();
        // SAFETY: it is in range and aligned, and both callers ask for an atomic integer.
        word.is_aligned().then(|| unsafe { &*word })
    }
}

/// `memmove`, without the call for the sizes that small messages have.
///
/// # Safety
/// Both ranges must be valid for `len` bytes.
#[inline(always)]
unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    /// Copies the first and the last `Word` of a range that is one to two of them long.
    #[inline(always)]
    unsafe fn copy_first_and_last_word<Word>(source: *const u8, target: *mut u8, len: usize) {
        let last_offset = len - size_of::<Word>();
        // SAFETY: both words lie within `len`.
        unsafe {
            let words =
                [0, last_offset].map(|offset| source.add(offset).cast::<Word>().read_unaligned());
            let [first_word, last_word] = words;
            target.cast::<Word>().write_unaligned(first_word);
            target.add(last_offset).cast::<Word>().write_unaligned(last_word);
        }
    }
    // SAFETY: the caller vouches for `len`, and each arm stays within it.
    unsafe {
        match len {
            0 => {}
            8..=16 => copy_first_and_last_word::<u64>(source, target, len),
            17..=32 => copy_first_and_last_word::<u128>(source, target, len),
            _ => copy_out_of_line(source, target, len),
        }
    }
}

/// From about this length, `memmove` uses the instruction `rep movsb`.
const MIN_STRING_COPY_BYTES: usize = 2048;

/// `memmove`, except where that is slow on Zen 3 and Zen 4: `rep movsb` moves 3 GB/s there if the
/// target is 1 to 31 bytes further into its page than the source. That is the usual case for a copy
/// from staging, which is page-aligned, to a large block from `malloc`, which starts at byte 16.
///
/// # Safety
/// Both ranges must be valid for `len` bytes.
#[inline(never)]
unsafe fn copy_out_of_line(source: *const u8, target: *mut u8, len: usize) {
    let distance = target.addr().wrapping_sub(source.addr());
    // SAFETY: the caller guarantees `len`. A forward copy is correct if `distance` is at least that.
    unsafe {
        let is_slow_case = len >= MIN_STRING_COPY_BYTES && (1..32).contains(&(distance % 4096));
        if is_slow_case && distance >= len && has_slow_string_copy() {
            copy_forward(source, target, len);
        } else {
            std::ptr::copy(source, target, len);
        }
    }
}

/// Copies with vector instructions, in ascending order.
///
/// # Safety
/// Both ranges must be valid for `len` bytes, and `target` must not start within the source.
unsafe fn copy_forward(source: *const u8, target: *mut u8, len: usize) {
    type Block = [u128; 4];
    let block_bytes = len - len % size_of::<Block>();
    // SAFETY: each block and the remainder lie within `len`.
    unsafe {
        for offset in (0..block_bytes).step_by(size_of::<Block>()) {
            let block = source.add(offset).cast::<Block>().read_unaligned();
            target.add(offset).cast::<Block>().write_unaligned(block);
        }
        std::ptr::copy(source.add(block_bytes), target.add(block_bytes), len - block_bytes);
    }
}

#[cfg(target_arch = "x86_64")]
fn has_slow_string_copy() -> bool {
    use std::arch::x86_64::__cpuid;
    use std::sync::LazyLock;

    const AMD_VENDOR_PREFIX: u32 = u32::from_le_bytes(*b"Auth");
    const ZEN_3_AND_4_FAMILY: u32 = 0x19;
    #[allow(unused_unsafe, reason = "`__cpuid` is unsafe in older compilers")]
    static IS_AFFECTED: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: every x86-64 processor has these two leaves.
        let (vendor, signature) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        (vendor, family) == (AMD_VENDOR_PREFIX, ZEN_3_AND_4_FAMILY)
    });
    *IS_AFFECTED
}

#[cfg(not(target_arch = "x86_64"))]
fn has_slow_string_copy() -> bool {
    false
}

/// [`Bytes`] of a fixed size, as a field of a shared structure.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct ByteArray<const LEN: usize>(UnsafeCell<[u8; LEN]>);

// SAFETY: it is reached only as `Bytes`.
unsafe impl<const LEN: usize> Sync for ByteArray<LEN> {}

impl<const LEN: usize> Default for ByteArray<LEN> {
    fn default() -> Self {
        Self(UnsafeCell::new([0; LEN]))
    }
}

impl<const LEN: usize> Deref for ByteArray<LEN> {
    type Target = Bytes;

    #[inline]
    fn deref(&self) -> &Bytes {
        // SAFETY: the array lives as long as the borrow, and its cell allows writes.
        unsafe { Bytes::from_raw(self.0.get().cast(), LEN) }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn copies_of_every_small_size_touch_exactly_their_range() {
        let source: Vec<u8> = (1..=70).collect();
        for len in 0..=source.len() {
            let mut target = [0; 80];
            Bytes::from_mut(&mut target).write(3, &source[..len]);
            assert_eq!(target[3..][..len], source[..len]);
            assert!(target[..3].iter().chain(&target[3 + len..]).all(|&byte| byte == 0));
        }
    }

    #[test]
    fn large_copy_is_exact_at_every_distance() {
        let len = 5001;
        for distance in [16, 4096, 8192 + 1, 8192 + 16, 8192 + 32] {
            for (source, target) in [(0, distance), (distance + 4064, 0)] {
                let mut expected = Vec::from_iter((0..20_000).map(|index| (index % 251) as u8));
                let mut actual = expected.clone();
                expected.copy_within(source..source + len, target);
                let bytes = Bytes::from_mut(&mut actual);
                bytes.slice(target, len).copy_from_at(bytes, source);
                assert!(actual == expected, "from {source} to {target}");
            }
        }
    }
}
