//! The memory that operations use: regions, staging, and the caller's buffers while they are in
//! flight.
#![allow(unsafe_code)]

mod arena;
mod array_atomic;
mod buffer;
mod buffer_list;
mod in_flight;
mod owned_slice;
mod page_pipe;
mod ranges;
mod regions;
mod shared_memory;
mod staging;
mod user_buffer;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::{
    arena::ArenaInterface,
    array_atomic::{ArrayAtomic, AtomicDatatype, AtomicOperator},
    buffer::Buffer,
    in_flight::{Readable, Writable},
    owned_slice::{OwnedSlice, OwnedSliceMut},
    shared_memory::SharedMemory,
    user_buffer::{RecvBuffer, SendBuffer, WindowBuffer},
};
pub(crate) use self::{
    arena::{ArenaLease, ArenaRegion},
    buffer_list::BufferList,
    in_flight::{InFlightBuffer, sealed::Stable},
    page_pipe::PagePipe,
    regions::RegionAllocator,
    staging::{StagingAllocation, StagingPool},
};

/// A type that is sent as its bytes: numbers, arrays of them, and structures that derive
/// `zerocopy`'s `FromBytes`, `IntoBytes` and `Immutable`.
pub trait Element: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static> Element for T {}
