//! The slots in which messages to other nodes stay until they are acknowledged.
//!
//! They come in a few sizes and are freed one by one. The one freed last is used next, so only as
//! many pages are ever touched as were needed at one time. Flows with a scaled window may
//! also take slots of any size from an overflow arena.

use trunkline_proto::limits::{MAX_PAYLOAD_BYTES, MAX_SUBMITTED, SEND_POOL_BYTES};
use trunkline_proto::message::packed_len;

/// The size of each class's slots, and their number.
const CLASSES: [(usize, usize); 7] = [
    (32, 1024),
    (64, 1024),
    (320, 768),
    (1024 + 64, 512),
    (4096 + 64, 256),
    (16384 + 64, 64),
    (packed_len(MAX_PAYLOAD_BYTES).next_multiple_of(64), 32),
];

/// The offset of each class in the pool.
const CLASS_OFFSETS: [usize; CLASSES.len()] = {
    let (mut offsets, mut end, mut slots, mut class) = ([0; CLASSES.len()], 0, 0, 0);
    while class < CLASSES.len() {
        offsets[class] = end;
        end += CLASSES[class].0 * CLASSES[class].1;
        slots += CLASSES[class].1;
        class += 1;
    }
    assert!(end <= OVERFLOW_START && slots + MAX_OVERFLOW_SLOTS <= MAX_SUBMITTED);
    offsets
};

/// The overflow arena is the second half of the pool.
const OVERFLOW_START: usize = SEND_POOL_BYTES / 2;
/// Leaves `MAX_SUBMITTED` enough for every slot of `CLASSES`.
const MAX_OVERFLOW_SLOTS: usize = MAX_SUBMITTED / 8 * 7;

/// A packed message in its slot.
#[derive(Debug, Clone, Copy)]
pub(super) struct SendDescriptor {
    pub(super) offset: u32,
    pub(super) len: u16,
    class: u8,
}

#[derive(Default)]
struct SizeClass {
    free_offsets: Vec<u32>,
    /// The slots that have ever been used.
    used_count: usize,
}

/// Slots are cut from it as needed, and it is reset when all have been freed.
#[derive(Default)]
struct OverflowArena {
    free_offsets: [Vec<u32>; CLASSES.len()],
    used_bytes: usize,
    allocated_count: usize,
}

#[derive(Default)]
pub(super) struct SendPool {
    overflow: OverflowArena,
    classes: [SizeClass; CLASSES.len()],
    allocated_count: usize,
}

impl SendPool {
    pub(super) fn is_empty(&self) -> bool {
        self.allocated_count == 0
    }

    /// Whether any flow can allocate `slot_count` slots for `len` bytes each.
    pub(super) fn has_slots(&self, len: usize, slot_count: usize) -> bool {
        CLASSES.iter().zip(&self.classes).find(|((size, _), _)| len <= *size).is_some_and(
            |((_, count), class)| {
                class.used_count - class.free_offsets.len() + slot_count <= count / 2
            },
        )
    }

    /// Allocates a slot for `len` bytes, and returns whether a quarter of its class is in use.
    ///
    /// Half of each class is kept for flows that have nothing unacknowledged, so that slow
    /// destinations cannot block the others.
    #[inline(always)]
    pub(super) fn allocate(
        &mut self,
        len: usize,
        is_flow_idle: bool,
    ) -> Option<(SendDescriptor, bool)> {
        let index = CLASSES.iter().position(|&(size, _)| len <= size)?;
        let ((size, count), class) = (CLASSES[index], &mut self.classes[index]);
        let in_use = class.used_count - class.free_offsets.len();
        if in_use >= if is_flow_idle { count } else { count / 2 } {
            return None;
        }
        let offset = class.free_offsets.pop().unwrap_or_else(|| {
            class.used_count += 1;
            (CLASS_OFFSETS[index] + (class.used_count - 1) * size) as u32
        });
        self.allocated_count += 1;
        Some((SendDescriptor { offset, len: len as u16, class: index as u8 }, in_use >= count / 4))
    }

    /// Allocates a slot for `len` bytes in the overflow arena.
    #[inline(never)]
    pub(super) fn allocate_overflow(&mut self, len: usize) -> Option<SendDescriptor> {
        let index = CLASSES.iter().position(|&(size, _)| len <= size)?;
        let (size, arena) = (CLASSES[index].0, &mut self.overflow);
        if arena.allocated_count == MAX_OVERFLOW_SLOTS {
            return None;
        }
        let offset = arena.free_offsets[index].pop().or_else(|| {
            let offset = OVERFLOW_START + arena.used_bytes;
            (offset + size <= SEND_POOL_BYTES).then(|| {
                arena.used_bytes += size;
                offset as u32
            })
        })?;
        arena.allocated_count += 1;
        self.allocated_count += 1;
        Some(SendDescriptor { offset, len: len as u16, class: index as u8 })
    }

    #[inline]
    pub(super) fn free(&mut self, descriptor: SendDescriptor) {
        self.allocated_count -= 1;
        if descriptor.offset as usize >= OVERFLOW_START {
            return self.free_overflow(descriptor);
        }
        self.classes[usize::from(descriptor.class)].free_offsets.push(descriptor.offset);
    }

    #[inline(never)]
    fn free_overflow(&mut self, descriptor: SendDescriptor) {
        self.overflow.free_offsets[usize::from(descriptor.class)].push(descriptor.offset);
        self.overflow.allocated_count -= 1;
        if self.overflow.allocated_count == 0 {
            self.overflow = OverflowArena::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overflow_arena_is_bounded_and_reusable_for_another_size() {
        let mut pool = SendPool::default();
        for (size, _) in CLASSES {
            let descriptors: Vec<_> = std::iter::from_fn(|| pool.allocate_overflow(size)).collect();
            let capacity = (SEND_POOL_BYTES - OVERFLOW_START) / size;
            assert_eq!(descriptors.len(), capacity.min(MAX_OVERFLOW_SLOTS));
            for (index, descriptor) in descriptors.into_iter().enumerate() {
                assert_eq!(descriptor.offset as usize, OVERFLOW_START + index * size);
                pool.free(descriptor);
            }
            assert!(pool.is_empty());
        }
    }

    #[test]
    fn half_of_each_class_is_reserved_and_slots_are_disjoint() {
        let mut pool = SendPool::default();
        let mut end = 0;
        for (size, count) in CLASSES {
            let mut descriptors: Vec<_> =
                std::iter::from_fn(|| pool.allocate(size, false)).collect();
            assert_eq!(descriptors.len(), count / 2);
            descriptors.extend(std::iter::from_fn(|| pool.allocate(size, true)));
            assert_eq!(descriptors.len(), count);
            for (descriptor, _) in descriptors {
                assert!(descriptor.offset as usize >= end);
                end = descriptor.offset as usize + size;
            }
        }
    }
}
