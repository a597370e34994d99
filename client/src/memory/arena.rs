//! Uses the arena of `trunkline exec` as a region, if the process has one.
//!
//! The arena is a memfd that backs the whole pages of some heap buffers. A buffer's partial pages
//! are copied to and from the memfd for each transfer.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use trunkline_proto::shm::MemoryFile;

use super::{RecvBuffer, SendBuffer};
use crate::session::Session;

/// A message of up to this many bytes can be pushed from the heap, which is faster.
const MAX_HEAP_BYTES: usize = 96 << 10;

/// The functions that the preloaded library exports as the symbol `TRUNKLINE_ARENA_2`. A buffer is
/// given as its address and length.
#[repr(C)]
pub struct ArenaInterface {
    /// Returns a new descriptor of the memfd, or -1.
    pub open_descriptor: extern "C" fn() -> c_int,
    /// May move a send buffer's pages into the memfd. Nothing may write the buffer meanwhile.
    pub share_source: unsafe extern "C" fn(usize, usize),
    /// The same for a buffer that is about to be overwritten. Returns whether the memfd has its pages.
    pub share_destination: unsafe extern "C" fn(usize, usize) -> bool,
    /// Returns the offset at which the memfd now has a buffer's bytes, or 0.
    pub export_buffer: unsafe extern "C" fn(usize, usize) -> u64,
    /// Gives an exported buffer the bytes that the memfd has now. Returns whether that succeeded.
    pub import_buffer: unsafe extern "C" fn(usize, usize) -> bool,
    /// Gives the bounds of the next freed range of the memfd after a cursor, which starts at 0.
    pub get_retired_extent: extern "C" fn(&mut u64, &mut [u64; 2]) -> bool,
    /// Disconnects an exported buffer from the memfd, which keeps the bytes at the buffer's offset.
    /// Returns the id of a lease that keeps them after a `free` too, or 0 if the memfd has none.
    pub detach_buffer: extern "C" fn(usize, usize) -> u64,
    /// Ends the lease with an id that `detach_buffer` has returned.
    pub release_lease: extern "C" fn(u64),
}

/// Keeps the bytes of a detached buffer at their offset in the arena.
pub(crate) struct ArenaLease {
    interface: &'static ArenaInterface,
    id: u64,
}

impl Drop for ArenaLease {
    fn drop(&mut self) {
        (self.interface.release_lease)(self.id);
    }
}

/// The arena as a memory of one endpoint's area.
pub(crate) struct ArenaRegion {
    interface: &'static ArenaInterface,
    start_offset: u64,
    retired_cursor: u64,
}

impl ArenaRegion {
    /// Registers the process's arena with the service. Without it, all heap buffers are staged.
    pub(crate) fn register(session: &Session) -> Option<Self> {
        // SAFETY: the symbol has this type, and a preloaded library is never unloaded.
        let interface: &ArenaInterface = unsafe {
            libc::dlsym(libc::RTLD_DEFAULT, c"TRUNKLINE_ARENA_2".as_ptr())
                .cast::<ArenaInterface>()
                .as_ref()?
        };
        let descriptor = Some((interface.open_descriptor)()).filter(|&number| number >= 0)?;
        // SAFETY: the descriptor is new, and this is its only owner.
        let file = MemoryFile::from_descriptor(unsafe { OwnedFd::from_raw_fd(descriptor) }).ok()?;
        let start_offset = session.register_memory(&Arc::new(file)).ok()?.get_start_offset();
        Some(Self::new(interface, start_offset))
    }

    /// `start_offset` is that of the memfd in the endpoint's area.
    pub(crate) fn new(interface: &'static ArenaInterface, start_offset: u64) -> Self {
        Self { interface, start_offset, retired_cursor: 0 }
    }

    /// Whether a message of `len` bytes gains from the arena.
    pub(crate) fn is_suitable(len: usize) -> bool {
        len > MAX_HEAP_BYTES
    }

    /// Lets the arena take the pages of a send's buffer. That must not be a part of a window, which
    /// the program may write at any time.
    pub(crate) fn share_source(&self, data: SendBuffer) {
        // SAFETY: a send's buffer is not written while the send is in progress.
        unsafe { (self.interface.share_source)(data.address(), data.len()) }
    }

    /// Lets the arena take the pages of a buffer that a matched message fills completely. Returns
    /// whether it has them.
    pub(crate) fn share_destination(&self, buffer: RecvBuffer) -> bool {
        let address = SendBuffer::from(buffer).address();
        // SAFETY: only its operation writes a `RecvBuffer`.
        unsafe { (self.interface.share_destination)(address, buffer.len()) }
    }

    /// Returns the offset in the area of the bytes of `buffer`, if the arena has its pages.
    pub(crate) fn export_buffer(&self, buffer: SendBuffer) -> Option<u64> {
        // SAFETY: a `SendBuffer` is readable.
        let offset = unsafe { (self.interface.export_buffer)(buffer.address(), buffer.len()) };
        (offset != 0).then(|| self.start_offset + offset)
    }

    /// Completes an exported `buffer` after an engine has written it. Returns whether that succeeded.
    pub(crate) fn import_buffer(&self, buffer: RecvBuffer) -> bool {
        let address = SendBuffer::from(buffer).address();
        // SAFETY: only its operation writes a `RecvBuffer`.
        unsafe { (self.interface.import_buffer)(address, buffer.len()) }
    }

    /// Returns an exported `buffer` to the program while a peer or an engine may still access its
    /// offset. From now on, a write to either one does not change the other.
    pub(crate) fn detach_buffer(&self, buffer: SendBuffer) -> Option<ArenaLease> {
        let id = (self.interface.detach_buffer)(buffer.address(), buffer.len());
        (id != 0).then(|| ArenaLease { interface: self.interface, id })
    }

    /// Returns the next range of offsets that engines must deregister.
    pub(crate) fn take_retired_range(&mut self) -> Option<Range<u64>> {
        let mut bounds = [0; 2];
        (self.interface.get_retired_extent)(&mut self.retired_cursor, &mut bounds)
            .then(|| self.start_offset + bounds[0]..self.start_offset + bounds[1])
    }
}
