//! Keeps a window of Open MPI 5 in its own shared-memory transport if all its ranks are on one node.
//!
//! `osc/rdma` prefers any BTL that has fetching atomics, and then the one with the lowest latency.
//! A put through the `ofi` BTL waits for its target, so that BTL is demoted in both respects while
//! such a window is created. All ranks of a window must see the same attributes, although other
//! threads may be creating other windows.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{offset_of, transmute};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, PoisonError, RwLock};

use super::mca::{self, BtlComponent, BtlModule, FETCHING_ATOMIC_FLAG};
use crate::sys::LoadedLibrary;

const LIBRARY: &CStr = c"libmpi.so.40";
/// Fortran handles, which unlike C's are not addresses.
const MPI_COMM_WORLD: c_int = 0;
const MPI_BYTE: c_int = 1;
const MPI_BAND: c_int = 6;
const MPI_SUCCESS: c_int = 0;
/// In microseconds. The `sm` BTL has 1.
const DEMOTED_LATENCY: u32 = 100;

type MpiHandle = *mut c_void;
type SelectFn = unsafe extern "C" fn(
    window: MpiHandle,
    base: *mut c_void,
    size: usize,
    displacement_unit: c_int,
    communicator: MpiHandle,
    info: *mut c_void,
    flavor: c_int,
    model: *mut c_int,
) -> c_int;

/// The start of `ompi_osc_base_component_t`.
#[repr(C)]
struct OscComponent {
    common_fields: [u8; mca::COMPONENT_HEADER_BYTES],
    init_and_query: [*mut c_void; 2],
    select: SelectFn,
}

struct MpiFunctions {
    original_select: SelectFn,
    is_initialized: unsafe extern "C" fn(*mut c_int) -> c_int,
    is_finalized: unsafe extern "C" fn(*mut c_int) -> c_int,
    subtract_groups: unsafe extern "C" fn(MpiHandle, MpiHandle, *mut MpiHandle) -> c_int,
    get_group_size: unsafe extern "C" fn(MpiHandle, *mut c_int) -> c_int,
    get_group: unsafe extern "C" fn(MpiHandle, *mut MpiHandle) -> c_int,
    free_group: unsafe extern "C" fn(*mut MpiHandle) -> c_int,
    has_remote_peers: unsafe extern "C" fn(MpiHandle) -> bool,
    barrier: unsafe extern "C" fn(MpiHandle) -> c_int,
    allreduce:
        unsafe extern "C" fn(*const u8, *mut u8, c_int, MpiHandle, MpiHandle, MpiHandle) -> c_int,
    convert_communicator: unsafe extern "C" fn(c_int) -> MpiHandle,
    convert_datatype: unsafe extern "C" fn(c_int) -> MpiHandle,
    convert_operation: unsafe extern "C" fn(c_int) -> MpiHandle,
}

static FUNCTIONS: OnceLock<MpiFunctions> = OnceLock::new();
static MODULE: AtomicPtr<BtlModule> = AtomicPtr::new(null_mut());
/// A thread that has demoted the BTL is its writer. One that needs the BTL is a reader.
static MODULE_LOCK: RwLock<()> = RwLock::new(());

/// Returns `None`, with no effect, unless the process has `osc/rdma` of version 5.
///
/// # Safety
/// `module` must stay valid while windows can be created, and no other thread may be in Open MPI.
pub unsafe fn intercept_selection(module: *mut BtlModule) -> Option<()> {
    let version = mca::find_parameter::<c_int>(c"osc_rdma_major_version")?;
    let library = LoadedLibrary::find_by_name(LIBRARY)?;
    // SAFETY: that parameter is stored in its component, and Open MPI's headers declare these
    // signatures.
    #[allow(clippy::missing_transmute_annotations, reason = "the fields have the types")]
    unsafe {
        if version.read() != 5 {
            return None;
        }
        let component =
            version.byte_sub(offset_of!(BtlComponent, version)).cast::<OscComponent>().as_ptr();
        let functions = MpiFunctions {
            original_select: (*component).select,
            is_initialized: transmute(library.find_symbol(c"PMPI_Initialized")?),
            is_finalized: transmute(library.find_symbol(c"PMPI_Finalized")?),
            subtract_groups: transmute(library.find_symbol(c"PMPI_Group_difference")?),
            get_group_size: transmute(library.find_symbol(c"PMPI_Group_size")?),
            convert_communicator: transmute(library.find_symbol(c"PMPI_Comm_f2c")?),
            get_group: transmute(library.find_symbol(c"PMPI_Comm_group")?),
            free_group: transmute(library.find_symbol(c"PMPI_Group_free")?),
            has_remote_peers: transmute(library.find_symbol(c"ompi_group_have_remote_peers")?),
            barrier: transmute(library.find_symbol(c"PMPI_Barrier")?),
            allreduce: transmute(library.find_symbol(c"PMPI_Allreduce")?),
            convert_datatype: transmute(library.find_symbol(c"PMPI_Type_f2c")?),
            convert_operation: transmute(library.find_symbol(c"PMPI_Op_f2c")?),
        };
        // A later MPI session has a new module, and may find the component already intercepted.
        FUNCTIONS.get_or_init(|| functions);
        MODULE.store(module, Relaxed);
        (*component).select = select;
    }
    Some(())
}

impl MpiFunctions {
    /// # Safety
    /// `communicator` must be valid.
    unsafe fn is_on_one_node(&self, communicator: MpiHandle) -> bool {
        let mut group = null_mut();
        // SAFETY: guaranteed by the caller, and the group is used only while it exists.
        unsafe {
            if (self.get_group)(communicator, &mut group) != MPI_SUCCESS {
                return false;
            }
            let has_remote_peers = (self.has_remote_peers)(group);
            (self.free_group)(&mut group);
            !has_remote_peers
        }
    }

    /// Whether the `sm` BTL is running, and all ranks are in this launch. It reaches no others.
    ///
    /// # Safety
    /// `communicator` must be valid.
    unsafe fn can_use_shared_memory(&self, communicator: MpiHandle) -> bool {
        let (mut is_initialized, mut is_finalized, mut foreign_count) = (0, 0, -1);
        let mut groups = [null_mut(); 3];
        let [group, world_group, foreign_group] = &mut groups;
        // SAFETY: guaranteed by the caller. `MPI_COMM_WORLD` is used only while it exists, which in
        // a program with MPI sessions it may not.
        unsafe {
            (self.is_initialized)(&mut is_initialized);
            (self.is_finalized)(&mut is_finalized);
            if is_initialized != 0
                && is_finalized == 0
                && (self.get_group)(communicator, group) == MPI_SUCCESS
                && (self.get_group)((self.convert_communicator)(MPI_COMM_WORLD), world_group)
                    == MPI_SUCCESS
                && (self.subtract_groups)(*group, *world_group, foreign_group) == MPI_SUCCESS
            {
                (self.get_group_size)(*foreign_group, &mut foreign_count);
            }
            for group in groups.iter_mut().filter(|group| !group.is_null()) {
                (self.free_group)(group);
            }
        }
        // A BTL that fails to start unregisters its parameters.
        foreign_count == 0 && mca::find_parameter::<c_int>(c"btl_sm_major_version").is_some()
    }

    /// Whether `condition` is true in every rank.
    ///
    /// # Safety
    /// `communicator` must be valid, and all its ranks must make this call.
    unsafe fn is_unanimous(&self, communicator: MpiHandle, condition: bool) -> bool {
        let mut result = 0;
        // SAFETY: guaranteed by the caller, and both buffers are one byte.
        let status = unsafe {
            let (datatype, operation) =
                ((self.convert_datatype)(MPI_BYTE), (self.convert_operation)(MPI_BAND));
            (self.allreduce)(&condition.into(), &mut result, 1, datatype, operation, communicator)
        };
        status == MPI_SUCCESS && result != 0
    }
}

unsafe extern "C" fn select(
    window: MpiHandle,
    base: *mut c_void,
    size: usize,
    displacement_unit: c_int,
    communicator: MpiHandle,
    info: *mut c_void,
    flavor: c_int,
    model: *mut c_int,
) -> c_int {
    let functions = FUNCTIONS.get().expect("they are stored before this function is installed");
    // SAFETY: this function replaces the stored one, which is collective over `communicator`.
    unsafe {
        let create_window = || {
            (functions.original_select)(
                window,
                base,
                size,
                displacement_unit,
                communicator,
                info,
                flavor,
                model,
            )
        };
        // After the barrier, a writer waits only for ranks that wait for no lock, so readers cannot
        // deadlock with it.
        if functions.is_on_one_node(communicator)
            && (functions.barrier)(communicator) == MPI_SUCCESS
        {
            let writer = MODULE_LOCK.try_write();
            let can_demote = writer.is_ok() && functions.can_use_shared_memory(communicator);
            if functions.is_unanimous(communicator, can_demote) {
                let module = MODULE.load(Relaxed);
                let (flags, latency) = ((*module).flags, (*module).latency);
                ((*module).flags, (*module).latency) =
                    (flags & !FETCHING_ATOMIC_FLAG, DEMOTED_LATENCY);
                let status = create_window();
                ((*module).flags, (*module).latency) = (flags, latency);
                return status;
            }
        }
        let _reader = MODULE_LOCK.read().unwrap_or_else(PoisonError::into_inner);
        create_window()
    }
}
