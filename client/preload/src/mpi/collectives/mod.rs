//! The blocking collectives that Trunkline runs in place of the MPI library.
//!
//! Each method returns the call's error code, or `None` to pass the call on. All ranks of a correct
//! call make the same choice. A rank with invalid arguments passes it on, and the library reports them.
#![allow(unsafe_code)]

mod communicators;
mod datatypes;
mod failure;
mod operators;
mod selection;

use std::borrow::Cow;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use trunkline::{Group, Job, Within};

use self::communicators::CommunicatorTable;
pub use self::communicators::run_free;
use self::datatypes::CheckedBuffer;
pub use self::datatypes::TypeTable;
use self::failure::Failure;
use self::selection::CallShape;
pub use self::selection::{CallCounters, CollectiveKind};
use super::library::abi::SUCCESS;
use super::library::{Handle, Library, TypedBuffer};
use super::wait::CollectiveWait;
use crate::report::print_line;

/// `MPI_Pack` takes an `int`. The limit applies to contiguous buffers too, as ranks may differ in that.
const MAX_PACKED_BYTES: usize = c_int::MAX as usize;

static COLLECTIVES: OnceLock<Collectives> = OnceLock::new();

/// Returns whether the MPI library rejects the call if the send buffer is at the given address,
/// which is that of this rank's own part of the receive buffer.
pub type AliasCheck<'a> = &'a dyn Fn(usize) -> bool;

pub struct Collectives {
    library: &'static Library,
    /// `None` after `MPI_Finalize`. The lock is never contended.
    job: Mutex<Option<Job>>,
    is_open: AtomicBool,
    communicators: CommunicatorTable,
    types: TypeTable,
    has_own_cpu: bool,
    /// Whether no rank can call collectives from two threads at once.
    is_serialized: bool,
    /// That of a barrier on `MPI_COMM_WORLD`.
    world_shape: CallShape,
}

impl Collectives {
    pub fn new(library: &'static Library, mut job: Job) -> Option<Self> {
        // SAFETY: no operation is started through the driver.
        let driver = unsafe { job.raw() };
        driver.set_foreign_progress(&CollectiveWait);
        let has_own_cpu = driver.count_threads_per_cpu(1) == 1;
        let world = job.create_trusted_group(None)?;
        let world_shape = CallShape {
            kind: CollectiveKind::Barrier,
            block_bytes: 0,
            rank_count: world.size(),
            node_count: world.node_count(),
            is_world: true,
            is_oversubscribed: false,
        };
        Some(Self {
            library,
            has_own_cpu,
            communicators: CommunicatorTable::new(library, world)?,
            job: Mutex::new(Some(job)),
            is_open: AtomicBool::new(true),
            types: TypeTable::new(library),
            is_serialized: false,
            world_shape,
        })
    }

    /// Whether this node has a CPU for each of its ranks.
    pub fn has_own_cpu(&self) -> bool {
        self.has_own_cpu
    }

    /// Starts to take over calls. All ranks must pass the same values.
    pub fn install(self, is_serialized: bool, is_oversubscribed: bool) {
        let world_shape = CallShape { is_oversubscribed, ..self.world_shape };
        let _ = COLLECTIVES.set(Self { is_serialized, world_shape, ..self });
    }

    /// Returns `None` unless the ranks have joined their job, and after [`close`](Self::close).
    #[inline]
    pub fn get() -> Option<&'static Self> {
        COLLECTIVES.get().filter(|collectives| collectives.is_open.load(Relaxed))
    }

    #[inline]
    pub fn library(&self) -> &'static Library {
        self.library
    }

    pub fn count_groups(&self) -> usize {
        self.communicators.count_groups()
    }

    /// Leaves the job.
    pub fn close(&self) {
        self.is_open.store(false, Relaxed);
        if let Some(mut job) = self.job.try_lock().ok().and_then(|mut job| job.take()) {
            // Another rank may still be reading this one's part of the last collective.
            let _ = job.within(self.communicators.world()).barrier();
        }
    }

    /// Whether the methods below would pass on a call with this `block`. It decides only the common
    /// case, in which their checks would be a large part of the call's time.
    #[inline(always)]
    pub fn is_passed_on(
        &self,
        kind: CollectiveKind,
        block: Option<TypedBuffer>,
        communicator: Handle,
    ) -> bool {
        let Some(block_bytes) = block.map_or(Some(0), |block| self.types.get_predefined_len(block))
        else {
            return false;
        };
        let shape = CallShape { kind, block_bytes, ..self.world_shape };
        communicator == self.library.world() && !shape.is_faster() && !shape.is_faster_if_mapped()
    }

    pub fn barrier(&self, communicator: Handle) -> Option<c_int> {
        let group = self.find_group(communicator)?;
        self.select(CollectiveKind::Barrier, &group, 0)?;
        self.run(communicator, &group, |mut ranks| Ok(ranks.barrier()?))
    }

    pub fn bcast(&self, data: TypedBuffer, root: c_int, communicator: Handle) -> Option<c_int> {
        let (group, data) = (self.find_group(communicator)?, self.check_packable(data)?);
        self.select(CollectiveKind::Bcast, &group, data.len())?;
        let root = check_root(root, &group)?;
        self.run(communicator, &group, |mut ranks| {
            if group.rank() == root
                && let Cow::Owned(mut packed_data) = data.read(self.library, false)?
            {
                return Ok(ranks.broadcast(root, &mut packed_data)?);
            }
            // SAFETY: MPI declares it as input and output on all ranks, and no slice of it is left.
            unsafe { data.write(self.library, |output| Ok(ranks.broadcast(root, output)?)) }
        })
    }

    /// Reduces to `root`, or else to all ranks. `input` is the address of the send buffer.
    #[inline]
    pub fn reduce(
        &self,
        (input, output): (usize, TypedBuffer),
        operator: Handle,
        root: Option<c_int>,
        communicator: Handle,
        is_alias_rejected: AliasCheck<'_>,
    ) -> Option<c_int> {
        let group = self.find_group(communicator)?;
        let root = root.map_or(Some(None), |root| check_root(root, &group).map(Some))?;
        let has_output = root.is_none_or(|root| root == group.rank());
        let is_in_place = has_output && input == self.library.abi().get_in_place();
        let address = if is_in_place { output.address } else { input };
        let source = self.types.check_buffer(TypedBuffer { address, ..output })?;
        let operator = self.types.find_operator(&source, operator)?;
        let kind = if root.is_some() { CollectiveKind::Reduce } else { CollectiveKind::Allreduce };
        self.select(kind, &group, source.len())?;
        if let Some(root) = root.filter(|_| !has_output) {
            return self.run(communicator, &group, |mut ranks| {
                Ok(ranks.reduce_bytes(
                    root,
                    &source.read(self.library, false)?,
                    &mut [],
                    operator,
                )?)
            });
        }
        let target = self.types.check_buffer(output)?;
        let must_copy =
            is_in_place || check_overlap(&source, &target, || is_alias_rejected(target.address()))?;
        self.run(communicator, &group, |mut ranks| {
            let input = match (is_in_place, root) {
                (true, None) => None,
                _ => Some(source.read(self.library, must_copy)?),
            };
            let fill = |output: &mut [u8]| match (root, input.as_deref()) {
                (Some(root), Some(input)) => Ok(ranks.reduce_bytes(root, input, output, operator)?),
                (_, input) => Ok(ranks.allreduce_bytes(input, output, operator)?),
            };
            // SAFETY: an input that overlaps it has been copied.
            unsafe { target.write(self.library, fill) }
        })
    }

    /// Runs an allgather or an alltoall. The counts are those of one block.
    #[inline]
    pub fn exchange(
        &self,
        kind: CollectiveKind,
        (input, output): (TypedBuffer, TypedBuffer),
        communicator: Handle,
        is_alias_rejected: AliasCheck<'_>,
    ) -> Option<c_int> {
        let group = self.find_group(communicator)?;
        let check_blocks = |block: TypedBuffer, count: usize| {
            self.check_packable(TypedBuffer {
                count: block.count.checked_mul(count as i64)?,
                ..block
            })
        };
        let target = check_blocks(output, group.size())?;
        let block_bytes = target.len() / group.size();
        let (shape, is_alltoall) =
            (self.get_shape(kind, &group, block_bytes), kind == CollectiveKind::Alltoall);
        let is_in_place = input.address == self.library.abi().get_in_place();
        let tries_mapping = shape.is_faster_if_mapped() && !(is_alltoall && is_in_place);
        (tries_mapping || shape.is_faster()).then_some(())?;
        let (source, must_copy) = if !is_in_place {
            let block_count = if is_alltoall { group.size() } else { 1 };
            let source = check_blocks(input, block_count)?;
            (source.len() == block_bytes * block_count).then_some(())?;
            let own_index = if is_alltoall { 0 } else { group.rank() };
            let is_rejected = || is_alias_rejected(target.address() + own_index * block_bytes);
            (source, check_overlap(&source, &target, is_rejected)?)
        } else if is_alltoall {
            (target, true)
        } else {
            (target.get_block(self.library, group.rank(), group.size()), true)
        };
        self.run(communicator, &group, |mut ranks| {
            let read_input = || source.read(self.library, must_copy);
            if tries_mapping {
                let input =
                    if is_in_place && target.is_contiguous() { None } else { Some(read_input()?) };
                let fill = |output: &mut [u8]| {
                    let is_done =
                        ranks.try_mapped_exchange(input.as_deref(), output, is_alltoall)?;
                    if is_done { Ok(()) } else { Err(Failure::Declined) }
                };
                // SAFETY: an input that overlaps it has been copied.
                match unsafe { target.write(self.library, fill) } {
                    Err(Failure::Declined) if shape.is_faster() => {}
                    result => return result,
                }
            }
            let input = read_input()?;
            let fill = |output: &mut [u8]| match is_alltoall {
                true => Ok(ranks.alltoall(&input, output)?),
                false => Ok(ranks.allgather(&input, output)?),
            };
            // SAFETY: as above.
            unsafe { target.write(self.library, fill) }
        })
    }

    /// An endpoint runs one collective at a time, and all ranks must run them in the same order. With
    /// concurrent threads that holds only within a communicator, so only one is supported.
    #[inline]
    fn find_group(&self, communicator: Handle) -> Option<Cow<'_, Group>> {
        if communicator == self.library.world() {
            return Some(Cow::Borrowed(self.communicators.world()));
        }
        self.is_serialized.then_some(())?;
        let create_group =
            |members| self.job.try_lock().ok()?.as_ref()?.create_trusted_group(Some(members));
        self.communicators.find_group(communicator, create_group).map(Cow::Owned)
    }

    #[inline]
    fn check_packable(&self, buffer: TypedBuffer) -> Option<CheckedBuffer> {
        self.types.check_buffer(buffer).filter(|buffer| buffer.len() <= MAX_PACKED_BYTES)
    }

    #[inline]
    fn get_shape(&self, kind: CollectiveKind, group: &Group, block_bytes: usize) -> CallShape {
        let (rank_count, node_count) = (group.size(), group.node_count());
        let is_world = rank_count == self.world_shape.rank_count;
        CallShape { kind, block_bytes, rank_count, node_count, is_world, ..self.world_shape }
    }

    #[inline]
    fn select(&self, kind: CollectiveKind, group: &Group, block_bytes: usize) -> Option<()> {
        self.get_shape(kind, group, block_bytes).is_faster().then_some(())
    }

    #[inline]
    fn run(
        &self,
        communicator: Handle,
        group: &Group,
        collective: impl FnOnce(Within<'_>) -> Result<(), Failure>,
    ) -> Option<c_int> {
        let result = {
            let mut job = self.job.try_lock().ok()?;
            let ranks = job.as_mut()?.within(group);
            CollectiveWait::run(|| collective(ranks))
        };
        match result {
            Ok(()) => return Some(SUCCESS),
            Err(Failure::Declined) => return None,
            Err(Failure::Trunkline(error)) => {
                print_line(format_args!("a collective has failed: {error}"))
            }
            Err(Failure::Packing) => {
                print_line("the MPI library has failed to pack or unpack a collective's buffer")
            }
        }
        Some(self.library.raise_error(communicator))
    }
}

fn check_root(root: c_int, group: &Group) -> Option<usize> {
    usize::try_from(root).ok().filter(|&root| root < group.size())
}

/// Returns whether the buffers overlap, or `None` if they do and the library treats that as an error.
#[inline]
fn check_overlap(
    source: &CheckedBuffer,
    target: &CheckedBuffer,
    is_rejected: impl FnOnce() -> bool,
) -> Option<bool> {
    let overlaps = source.overlaps(target);
    (!overlaps || !is_rejected()).then_some(overlaps)
}
