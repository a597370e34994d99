//! A caller's memory while an operation uses it: read-only or writable, by type.

use std::ptr::NonNull;

use trunkline_proto::shm::Bytes;

/// Memory that an operation only reads.
#[derive(Debug, Clone, Copy)]
pub struct SendBuffer(RawRange);

/// Memory that an operation may write.
#[derive(Debug, Clone, Copy)]
pub struct RecvBuffer(RawRange);

impl SendBuffer {
    /// The buffer of zero bytes.
    pub const EMPTY: Self = Self(RawRange::EMPTY);

    /// The `len` bytes at `start`, which may be null if `len` is zero.
    ///
    /// # Safety
    /// They must stay readable until each operation that is given the buffer has completed, or its
    /// endpoint has been dropped.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        // SAFETY: the caller's guarantee, and this type never writes.
        Self(unsafe { RawRange::new(start, len) })
    }

    /// Copies `target.len()` bytes from `offset` into `target`.
    #[inline]
    pub fn read(&self, offset: usize, target: &mut [u8]) {
        self.0.bytes().read(offset, target);
    }

    /// Like [`read`](Self::read), into shared memory.
    #[inline(always)]
    pub(crate) fn copy_to(&self, offset: usize, target: &Bytes) {
        target.copy_from_at(self.0.bytes(), offset);
    }

    /// A copy of its bytes.
    pub fn to_vec(self) -> Vec<u8> {
        let mut copy = Vec::new();
        self.0.bytes().append_to(&mut copy);
        copy
    }

    /// Its memory, which must not be written.
    #[inline]
    pub(crate) fn bytes(&self) -> &Bytes {
        self.0.bytes()
    }

    pub(super) fn as_ptr(&self) -> *const u8 {
        self.0.start
    }

    pub(crate) fn address(&self) -> usize {
        self.0.start.expose_provenance()
    }
}

impl RecvBuffer {
    /// The buffer of zero bytes.
    pub const EMPTY: Self = Self(RawRange::EMPTY);

    /// The `len` bytes at `start`, which may be null if `len` is zero.
    ///
    /// # Safety
    /// They must stay writable, and not be borrowed by anything else, until each operation that is
    /// given the buffer has completed, or its endpoint has been dropped.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        // SAFETY: the caller's guarantee.
        Self(unsafe { RawRange::new(start, len) })
    }

    /// Its memory.
    #[inline]
    pub fn bytes(&self) -> &Bytes {
        self.0.bytes()
    }
}

macro_rules! impl_buffer {
    ($($buffer:ident),*) => {$(
        impl $buffer {
            /// Its length in bytes.
            #[inline]
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether its length is zero.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// The `len` bytes at `offset`, if they lie within it.
            #[inline]
            pub fn get(&self, offset: usize, len: usize) -> Option<Self> {
                self.0.get(offset, len).map(Self)
            }

            /// Like [`get`](Self::get), for a range that is known to fit.
            #[inline]
            pub(crate) fn slice(&self, offset: usize, len: usize) -> Self {
                self.get(offset, len).expect("the range lies within the buffer")
            }
        }

        #[doc(hidden)]
        impl AsRef<Bytes> for $buffer {
            #[inline]
            fn as_ref(&self) -> &Bytes {
                self.0.bytes()
            }
        }
    )*};
}

impl_buffer!(SendBuffer, RecvBuffer);

impl From<RecvBuffer> for SendBuffer {
    #[inline]
    fn from(buffer: RecvBuffer) -> Self {
        Self(buffer.0)
    }
}

/// The memory of a window, with the access that peers have to it.
#[derive(Debug, Clone, Copy)]
pub enum WindowBuffer {
    /// Peers may only get.
    ReadOnly(SendBuffer),
    /// Peers may get, put and apply atomics.
    Writable(RecvBuffer),
}

impl WindowBuffer {
    pub(crate) fn as_readable(&self) -> SendBuffer {
        match *self {
            Self::ReadOnly(buffer) => buffer,
            Self::Writable(buffer) => buffer.into(),
        }
    }

    pub(crate) fn as_writable(&self) -> Option<RecvBuffer> {
        match *self {
            Self::ReadOnly(_) => None,
            Self::Writable(buffer) => Some(buffer),
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct RawRange {
    start: *mut u8,
    len: usize,
}

// SAFETY: its creator guarantees the range to the operation, on whichever thread that runs.
unsafe impl Send for RawRange {}
// SAFETY: it gives access only as `Bytes`, which is `Sync`.
unsafe impl Sync for RawRange {}

impl RawRange {
    const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0 };

    /// # Safety
    /// As for [`RecvBuffer::new`] if it is ever written, and otherwise as for [`SendBuffer::new`].
    #[inline]
    unsafe fn new(start: *const u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start: start.cast_mut(), len } }
    }

    #[inline]
    fn get(&self, offset: usize, len: usize) -> Option<Self> {
        self.bytes().get(offset, len).map(|part| Self { start: part.as_ptr(), len })
    }

    #[inline]
    fn bytes(&self) -> &Bytes {
        // SAFETY: `new`'s caller keeps the range valid for as long as it is used.
        unsafe { Bytes::from_raw(self.start, self.len) }
    }
}
