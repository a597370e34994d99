//! The parts of Open MPI's component interface (MCA) that the series 4.1 and 5.0 have in common.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{offset_of, transmute};
use std::ptr::{NonNull, null_mut};

use crate::sys::LoadedLibrary;

/// The libraries of versions 4 and 5 that hold the MCA parameters.
const LIBRARIES: [&CStr; 2] = [c"libopen-pal.so.40", c"libopen-pal.so.80"];
const SUPPORTED_SERIES: [[c_int; 2]; 2] = [[4, 1], [5, 0]];

const OPAL_ERROR: c_int = -1;

/// `MCA_BTL_FLAGS_ATOMIC_OPS | MCA_BTL_FLAGS_ATOMIC_FOPS`
pub const ATOMIC_FLAGS: u32 = 0x18000;
/// `MCA_BTL_FLAGS_ATOMIC_FOPS`
pub const FETCHING_ATOMIC_FLAG: u32 = 0x10000;
/// The size of the fields with which a component of any framework starts.
pub const COMPONENT_HEADER_BYTES: usize = offset_of!(BtlComponent, init);

pub type Callback = unsafe extern "C" fn() -> c_int;
pub type AddProcs = unsafe extern "C" fn(
    module: *mut BtlModule,
    proc_count: usize,
    procs: *mut c_void,
    endpoints: *mut c_void,
    reachable: *mut c_void,
) -> c_int;

/// `mca_btl_base_component_3_0_0_t`
#[repr(C)]
pub struct BtlComponent {
    mca_version: [c_int; 3],
    project_name: [c_char; 16],
    project_version: [c_int; 3],
    type_name: [c_char; 32],
    type_version: [c_int; 3],
    name: [c_char; 64],
    pub version: [c_int; 3],
    open: Option<Callback>,
    pub close: Option<Callback>,
    query_and_register: [*mut c_void; 2],
    flags_and_reserved: [u32; 8],
    metadata: [u32; 9],
    init: *mut c_void,
    pub progress: Callback,
}

/// The start of `mca_btl_base_module_t`.
#[repr(C)]
pub struct BtlModule {
    pub component: *mut BtlComponent,
    pub eager_limit: usize,
    pub rndv_eager_limit: usize,
    pub max_send_size: usize,
    rdma_pipeline_sizes: [usize; 3],
    exclusivity: u32,
    pub latency: u32,
    bandwidth: u32,
    pub flags: u32,
    atomic_flags: u32,
    registration_handle_size: usize,
    rdma_limits_and_thresholds: [usize; 6],
    pub add_procs: AddProcs,
}

pub type Allocate =
    unsafe extern "C" fn(allocator: *mut c_void, size: usize, alignment: usize) -> *mut c_void;
pub type Free = unsafe extern "C" fn(allocator: *mut c_void, block: *mut c_void);

/// The start of `mca_allocator_base_module_t`.
#[repr(C)]
pub struct Allocator {
    pub allocate: Allocate,
    reallocate: *mut c_void,
    pub free: Free,
}

/// The start of `opal_class_t`.
#[repr(C)]
pub struct Class {
    pub name: *const c_char,
}

/// The module from which the `ofi` BTL copies its modules, if a supported version has loaded it.
pub fn find_module_template() -> Option<NonNull<BtlModule>> {
    // SAFETY: both parameters are integers, and `mca_btl_base_param_register` stores the
    // exclusivity in the template.
    unsafe {
        let read_parameter = |name| Some(find_parameter::<c_int>(name)?.read());
        let series =
            [read_parameter(c"btl_ofi_major_version")?, read_parameter(c"btl_ofi_minor_version")?];
        let exclusivity = find_parameter::<BtlModule>(c"btl_ofi_exclusivity")?;
        SUPPORTED_SERIES
            .contains(&series)
            .then(|| exclusivity.byte_sub(offset_of!(BtlModule, exclusivity)))
    }
}

/// The allocator in which the `ob1` PML keeps the payloads of unexpected messages.
pub fn find_unexpected_allocator() -> Option<NonNull<Allocator>> {
    let before = find_parameter::<*mut Allocator>(c"pml_ob1_allocator")?.as_ptr();
    let after = find_parameter::<*mut Allocator>(c"pml_ob1_unexpected_limit")?.as_ptr();
    // SAFETY: in `mca_pml_ob1_t` it is the only field between those of these two parameters.
    NonNull::new((before.wrapping_add(2) == after).then(|| unsafe { before.add(1).read() })?)
}

/// Returns the storage of the MCA parameter `name`, if it is registered.
pub fn find_parameter<T>(name: &CStr) -> Option<NonNull<T>> {
    type FindByName = unsafe extern "C" fn(name: *const c_char, index: *mut c_int) -> c_int;
    type GetParameter = unsafe extern "C" fn(index: c_int, parameter: *mut *mut c_void) -> c_int;
    type GetValue = unsafe extern "C" fn(
        index: c_int,
        storage: *mut *mut c_void,
        source: *mut c_void,
        source_file: *mut c_void,
    ) -> c_int;
    let library = LIBRARIES.into_iter().find_map(LoadedLibrary::find_by_name)?;
    // SAFETY: `mca_base_var.h` declares these signatures.
    unsafe {
        // Only this function checks that the parameter system is initialized. The others crash
        // before `MPI_Init` and after `MPI_Finalize`.
        let get_parameter: GetParameter = transmute(library.find_symbol(c"mca_base_var_get")?);
        if get_parameter(0, &mut null_mut()) == OPAL_ERROR {
            return None;
        }
        let find_by_name: FindByName =
            transmute(library.find_symbol(c"mca_base_var_find_by_name")?);
        let get_value: GetValue = transmute(library.find_symbol(c"mca_base_var_get_value")?);
        let (mut index, mut storage) = (0, null_mut());
        let is_found = find_by_name(name.as_ptr(), &mut index) == 0
            && get_value(index, &mut storage, null_mut(), null_mut()) == 0;
        NonNull::new(storage.cast()).filter(|_| is_found)
    }
}
