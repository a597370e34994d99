//! Registered memory.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use trunkline_proto::shm::{Bytes, Shared};

use super::abi as ffi;
use super::library::get_verbs;
use super::{Context, VerbsHandle};

/// The access rights of a memory region.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The local one reads it.
    Send,
    /// The local one reads and writes it.
    Local,
    /// Remote adapters write it, and it is read only after a completion.
    RemoteWrite,
    /// Adapters write it while it is polled, so their writes must stay in order.
    Polled,
    /// Remote adapters read and write it.
    Probe,
}

/// An address and rkey in a remote node's registered memory.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: u32,
}

impl RemoteAddress {
    /// Advances the address by `bytes`. The remote adapter checks the range.
    pub fn add_offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// A range of a registration, as a work request names it.
#[derive(Clone, Copy)]
pub struct ScatterGatherEntry<'a>(
    pub(super) ffi::ibv_sge,
    pub(super) PhantomData<&'a MemoryRegion>,
);

/// The NUMA node of the first page of `bytes`, if the kernel tells it.
pub fn find_numa_node(bytes: &Bytes) -> Option<u32> {
    /// `MPOL_F_NODE | MPOL_F_ADDR`.
    const NODE_OF_ADDRESS: usize = 3;
    let (mut node, no_mask) = (0u32, null_mut::<usize>());
    // SAFETY: it writes only `node`, and the address is mapped.
    let status = unsafe {
        let address = bytes.as_ptr();
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            no_mask,
            0usize,
            address,
            NODE_OF_ADDRESS,
        )
    };
    (status == 0).then_some(node)
}

/// Zeroed pages of the service's own.
struct AnonymousMapping {
    start: VerbsHandle<u8>,
    len: usize,
}

impl AnonymousMapping {
    fn map(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh mapping at an address that the kernel picks. The advice keeps a fork from
        // moving this process off the pages that the adapter knows.
        unsafe {
            let start = mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE)?;
            let pages = Self { start: VerbsHandle::new(start.cast())?, len };
            mm::madvise(start, len, Advice::LinuxDontFork)?;
            Ok(pages)
        }
    }

    #[inline]
    fn bytes(&self) -> &Bytes {
        // SAFETY: the pages are mapped and writable until `self` is dropped.
        unsafe { Bytes::from_raw(self.start.get(), self.len) }
    }
}

impl Drop for AnonymousMapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every view of it borrowed `self`.
        let _ = unsafe { mm::munmap(self.start.get().cast(), self.len) };
    }
}

/// Pages that are pinned and known to one adapter, whether or not they are still mapped here.
pub struct MemoryRegion {
    raw: VerbsHandle<ffi::ibv_mr>,
    _context: Arc<Context>,
}

impl MemoryRegion {
    /// Pins a job's memory. The adapter keeps to these pages, so their mapping can go at once; a
    /// large cache would otherwise use up the mappings that a process may have.
    pub fn register_job_memory(context: &Arc<Context>, bytes: &Shared<Bytes>) -> io::Result<Self> {
        Self::new(context, bytes, Access::RemoteWrite)
    }

    fn new(context: &Arc<Context>, bytes: &Bytes, access: Access) -> io::Result<Self> {
        let write_flags = ffi::IBV_ACCESS_LOCAL_WRITE | ffi::IBV_ACCESS_REMOTE_WRITE;
        // A completion follows its data even with relaxed ordering, which some PCIe hosts need for
        // their full bandwidth.
        let relaxed = ffi::IBV_ACCESS_RELAXED_ORDERING;
        let rights = match access {
            Access::Send => relaxed,
            Access::Local => ffi::IBV_ACCESS_LOCAL_WRITE | relaxed,
            Access::RemoteWrite => write_flags | relaxed,
            Access::Polled => write_flags,
            Access::Probe => write_flags | ffi::IBV_ACCESS_REMOTE_READ,
        };
        let register = |rights: u32| {
            // SAFETY: both callers pass a whole mapping, whose pages never become anything but
            // `Bytes`, and that allows a writer at any time.
            VerbsHandle::new(unsafe {
                (get_verbs().ibv_reg_mr)(
                    context.domain.get(),
                    bytes.as_ptr().cast(),
                    bytes.len(),
                    rights as _,
                )
            })
        };
        // Some drivers refuse the flag instead of ignoring it.
        let raw = register(rights).or_else(|error| match error.kind() {
            io::ErrorKind::InvalidInput => register(rights & !relaxed),
            _ => Err(error),
        });
        Ok(Self { raw: raw?, _context: context.clone() })
    }

    fn as_raw(&self) -> &ffi::ibv_mr {
        // SAFETY: they do not change while it is registered.
        unsafe { &*self.raw.get() }
    }

    pub fn bytes(&self) -> usize {
        self.as_raw().length
    }

    /// The `len` bytes at `offset`. Panics unless they lie within it.
    #[inline]
    pub fn to_sge(&self, offset: usize, len: usize) -> ScatterGatherEntry<'_> {
        assert!(offset + len <= self.bytes());
        let addr = self.remote_address().add_offset(offset).address;
        ScatterGatherEntry(
            ffi::ibv_sge { addr, length: len as u32, lkey: self.as_raw().lkey },
            PhantomData,
        )
    }

    /// The address and rkey of its first byte.
    #[inline]
    pub fn remote_address(&self) -> RemoteAddress {
        RemoteAddress { address: self.as_raw().addr.addr() as u64, key: self.as_raw().rkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { (get_verbs().ibv_dereg_mr)(self.raw.get()) };
    }
}

/// Pinned memory of the service's own, which stays mapped.
pub struct RegisteredBuffer {
    memory_region: MemoryRegion,
    pages: AnonymousMapping,
    access: Access,
}

impl RegisteredBuffer {
    /// Registers `len` fresh bytes, all zero.
    pub fn allocate(context: &Arc<Context>, len: usize, access: Access) -> io::Result<Self> {
        let pages = AnonymousMapping::map(len)?;
        Ok(Self {
            memory_region: MemoryRegion::new(context, pages.bytes(), access)?,
            pages,
            access,
        })
    }

    #[inline]
    pub fn to_sge(&self, offset: usize, len: usize) -> ScatterGatherEntry<'_> {
        self.memory_region.to_sge(offset, len)
    }

    pub fn remote_address(&self) -> RemoteAddress {
        self.memory_region.remote_address()
    }

    /// All of it as plain bytes. Panics unless it was allocated with [`Access::Send`].
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        assert_eq!(self.access, Access::Send);
        // SAFETY: the pages are the service's own, and no adapter may write them.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) }
    }
}

impl Deref for RegisteredBuffer {
    type Target = Bytes;

    #[inline]
    fn deref(&self) -> &Bytes {
        self.pages.bytes()
    }
}
