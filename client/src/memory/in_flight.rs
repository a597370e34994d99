//! Buffers that an operation owns while it is in flight.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::{Buffer, Element, RecvBuffer, SendBuffer, SharedMemory, WindowBuffer};

pub(super) mod sealed {
    /// Memory that stays where it is when its owner moves.
    pub trait Stable: Send + 'static {
        fn get_raw_parts(&mut self) -> (*const u8, usize);
    }
}

/// A buffer that a request can own and send from: any [`Writable`], `Arc<[T]>`, `Arc<Vec<T>>`,
/// `Arc<Buffer<T>>`, `&'static [T]`, or any other memory in an [`OwnedSlice`](crate::OwnedSlice).
pub trait Readable: sealed::Stable {}

/// A buffer that a request can own and receive into: `Vec<T>`, `Box<[T]>`, [`Buffer<T>`],
/// [`SharedMemory<T>`], or any other memory in an [`OwnedSliceMut`](crate::OwnedSliceMut).
pub trait Writable: Readable {}

macro_rules! impl_readable {
    ($($owner:ty: $pointer:ident),*) => {$(
        impl<T: Element> sealed::Stable for $owner {
            #[inline]
            fn get_raw_parts(&mut self) -> (*const u8, usize) {
                (self.$pointer() as *const u8, self.as_bytes().len())
            }
        }

        impl<T: Element> Readable for $owner {}
    )*};
}

impl_readable!(Vec<T>: as_mut_ptr, Buffer<T>: as_mut_ptr, Arc<[T]>: as_ptr, &'static [T]: as_ptr);
impl_readable!(Box<[T]>: as_mut_ptr, SharedMemory<T>: as_mut_ptr);
impl_readable!(Arc<Vec<T>>: as_ptr, Arc<Buffer<T>>: as_ptr);
impl<T: Element> Writable for Box<[T]> {}
impl<T: Element> Writable for SharedMemory<T> {}
impl<T: Element> Writable for Vec<T> {}
impl<T: Element> Writable for Buffer<T> {}

/// A buffer that an operation or a window may be using. Dropping this leaks the buffer.
pub(crate) struct InFlightBuffer<B>(ManuallyDrop<B>);

impl<B: Readable> InFlightBuffer<B> {
    #[inline]
    pub(crate) fn new(mut buffer: B) -> (Self, SendBuffer) {
        let (start, len) = buffer.get_raw_parts();
        // SAFETY: the memory does not move with its owner, which nothing can access or drop before
        // `into_inner`.
        (Self(ManuallyDrop::new(buffer)), unsafe { SendBuffer::new(start, len) })
    }

    /// Returns the buffer, when nothing uses it any more or for a list that keeps it until then.
    #[inline]
    pub(crate) fn into_inner(self) -> B {
        ManuallyDrop::into_inner(self.0)
    }
}

impl<B: Writable> InFlightBuffer<B> {
    #[inline]
    pub(crate) fn new_mut(mut buffer: B) -> (Self, RecvBuffer) {
        let (start, len) = buffer.get_raw_parts();
        // SAFETY: as in `new`. A `Writable` owns its memory exclusively, and any bits are valid.
        (Self(ManuallyDrop::new(buffer)), unsafe { RecvBuffer::new(start.cast_mut(), len) })
    }

    /// Write access for the owner of a window, which may be read-only for its peers. `window_buffer` is
    /// this buffer's memory.
    pub(crate) fn get_writable(&mut self, window_buffer: WindowBuffer) -> RecvBuffer {
        let data = window_buffer.as_readable();
        // SAFETY: as in `new_mut`. The pointer came from `get_raw_parts`, which permits writes.
        unsafe { RecvBuffer::new(data.as_ptr().cast_mut(), data.len()) }
    }
}
