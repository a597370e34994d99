//! Adapters that make any value's memory a buffer for requests, with no copy.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::in_flight::sealed::Stable;
use super::{Element, Readable, Writable};

/// An owner at a fixed address, and a slice that borrows from it.
struct BoxedOwner<O, T> {
    /// A leaked box. It is not accessed until `slice` is no longer used.
    owner: NonNull<O>,
    slice: NonNull<[T]>,
}

// SAFETY: it owns an `O`, and gives access only to the slice, whose elements are `Send` and `Sync`.
unsafe impl<O: Send, T: Element> Send for BoxedOwner<O, T> {}
// SAFETY: a shared reference gives access only to the slice.
unsafe impl<O, T: Element> Sync for BoxedOwner<O, T> {}

impl<O: 'static, T> BoxedOwner<O, T> {
    fn new(owner: O, get_slice: impl FnOnce(&mut O) -> NonNull<[T]>) -> Self {
        let owner = NonNull::from(Box::leak(Box::new(owner)));
        // If `get_slice` panics, this frees the owner.
        let mut boxed = Self { owner, slice: NonNull::from(&[][..]) };
        // SAFETY: nothing else refers to the new allocation.
        boxed.slice = get_slice(unsafe { boxed.owner.as_mut() });
        boxed
    }

    fn into_owner(self) -> O {
        let boxed = std::mem::ManuallyDrop::new(self);
        // SAFETY: it came from a box, and the slice's borrow ends here.
        *unsafe { Box::from_raw(boxed.owner.as_ptr()) }
    }
}

impl<O, T> Drop for BoxedOwner<O, T> {
    fn drop(&mut self) {
        // SAFETY: as in `into_owner`.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

/// Makes a slice of any value [`Readable`]: a mapped file, a shared buffer, a part of a larger one.
///
/// ```
/// use std::sync::Arc;
/// use trunkline::OwnedSlice;
///
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// let text = Arc::new(String::from("header and body"));
/// let body = OwnedSlice::new(text.clone(), |text| &text.as_bytes()[11..]);
/// let request = job.isend(0, 7, body);
/// job.wait(request).0?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct OwnedSlice<O, T = u8>(BoxedOwner<O, T>);

/// Like [`OwnedSlice`], and also [`Writable`].
///
/// ```
/// use trunkline::OwnedSliceMut;
///
/// struct Block {
///     id: u64,
///     values: [f32; 4],
/// }
///
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// # job.send(0, 7, &[0.5f32; 4])?;
/// let block = Block { id: 1, values: [0.0; 4] };
/// let request = job.irecv(0, 7, OwnedSliceMut::new(block, |block| &mut block.values[..]));
/// let block = job.wait(request).1.into_owner();
/// assert_eq!((block.id, block.values), (1, [0.5; 4]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct OwnedSliceMut<O, T = u8>(BoxedOwner<O, T>);

impl<O: Send + 'static, T: Element> OwnedSlice<O, T> {
    /// Takes `owner`, and calls `get_slice` once to select its memory.
    pub fn new(owner: O, get_slice: impl FnOnce(&O) -> &[T]) -> Self {
        Self(BoxedOwner::new(owner, |owner| NonNull::from(get_slice(owner))))
    }
}

impl<O: Send + 'static, T: Element> OwnedSliceMut<O, T> {
    /// Takes `owner`, and calls `get_slice` once to select its memory.
    pub fn new(owner: O, get_slice: impl FnOnce(&mut O) -> &mut [T]) -> Self {
        Self(BoxedOwner::new(owner, |owner| NonNull::from(get_slice(owner))))
    }
}

macro_rules! impl_owned_slice {
    ($($name:ident),*) => {$(
        impl<O: 'static, T> $name<O, T> {
            /// Returns the value that it was created from.
            pub fn into_owner(self) -> O {
                self.0.into_owner()
            }
        }

        impl<O, T> Deref for $name<O, T> {
            type Target = [T];

            fn deref(&self) -> &[T] {
                // SAFETY: the slice borrows from the owner, which has not moved or been accessed.
                unsafe { self.0.slice.as_ref() }
            }
        }

        impl<O: Send + 'static, T: Element> Stable for $name<O, T> {
            fn get_raw_parts(&mut self) -> (*const u8, usize) {
                (self.0.slice.as_ptr().cast(), self.0.slice.len() * size_of::<T>())
            }
        }

        impl<O: Send + 'static, T: Element> Readable for $name<O, T> {}
    )*};
}

impl_owned_slice!(OwnedSlice, OwnedSliceMut);

impl<O, T> DerefMut for OwnedSliceMut<O, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the slice came from an exclusive borrow.
        unsafe { self.0.slice.as_mut() }
    }
}

impl<O: Send + 'static, T: Element> Writable for OwnedSliceMut<O, T> {}
