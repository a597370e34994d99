//! The calls of this library into the MPI library. They bypass profilers and the interposed functions.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, OsString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use super::abi::*;
use super::symbol::{Symbol, find_variable};

/// The largest `MPI_MAX_LIBRARY_VERSION_STRING`.
const VERSION_BYTES: usize = 8192;
/// The largest `MPI_MAX_INFO_VAL`.
const MAX_INFO_BYTES: usize = 1024;

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// Calls `PMPI_$name`, and evaluates to whether that exists and succeeded.
macro_rules! pmpi {
    ($name:ident($($argument:expr),*)) => {{
        static SYMBOL: Symbol = Symbol::new(concat!("PMPI_", stringify!($name), "\0"));
        let arguments = [$($argument as usize),*];
        match SYMBOL.resolve() {
            // SAFETY: each use passes the arguments that the MPI standard lists. Pointers refer to
            // variables of at least the right size, and handles to live objects.
            Some(function) => is_success(unsafe { function.call(arguments) }),
            None => false,
        }
    }};
}

#[inline]
fn is_success(code: c_int) -> bool {
    code == SUCCESS
}

/// The buffer, count and datatype of a call that is in progress.
#[derive(Debug, Clone, Copy)]
pub struct TypedBuffer {
    pub address: usize,
    pub count: i64,
    pub datatype: Handle,
}

/// What a datatype consists of.
pub enum Derivation {
    Predefined,
    /// Consecutive elements of this datatype, which the caller must free unless it is predefined.
    Repetition(Handle),
    Other,
}

/// An MPI library that has been initialized.
pub struct Library {
    abi: Abi,
    world: Handle,
    /// A duplicate of `MPI_COMM_SELF` that returns errors.
    private_communicator: Handle,
    byte: Handle,
    null_communicator: Handle,
    null_datatype: Handle,
    null_request: Handle,
}

impl Library {
    /// Call it after `MPI_Init`. If the library's ABI is unknown, it returns a description of that.
    pub fn initialize() -> Result<&'static Self, String> {
        static INIT: Symbol = Symbol::new("PMPI_Init\0");
        let mut text = vec![0u8; VERSION_BYTES + 1];
        let mut len: c_int = 0;
        pmpi!(Get_library_version(text.as_mut_ptr(), &raw mut len));
        let version = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        let path = INIT.resolve().and_then(|init| init.get_object_path()).unwrap_or_default();
        // The standard ABI of MPI 5 has other handles, whichever library implements it.
        let is_standard_abi = path.to_string_lossy().contains("libmpi_abi");
        let abi = Abi::from_version(&version).filter(|_| !is_standard_abi);
        let library = abi.and_then(Self::new).ok_or_else(|| path.to_string_lossy())?;
        Ok(LIBRARY.get_or_init(|| library))
    }

    fn new(abi: Abi) -> Option<Self> {
        let mut private_communicator = 0usize;
        let (own, errors_return) = (abi.find_handle(COMM_SELF)?, abi.find_handle(ERRORS_RETURN)?);
        let is_created = pmpi!(Comm_dup(own.0, &raw mut private_communicator))
            && pmpi!(Comm_set_errhandler(private_communicator, errors_return.0));
        is_created.then_some(Self {
            abi,
            world: abi.find_handle(COMM_WORLD)?,
            private_communicator: Handle(private_communicator),
            byte: abi.find_handle(BYTE)?,
            null_communicator: abi.find_handle(COMM_NULL)?,
            null_datatype: abi.find_handle(DATATYPE_NULL)?,
            null_request: abi.find_handle(REQUEST_NULL)?,
        })
    }

    /// Returns `None` before `MPI_Init`, and for an unknown ABI.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        LIBRARY.get()
    }

    #[inline]
    pub fn abi(&self) -> Abi {
        self.abi
    }

    #[inline]
    pub fn world(&self) -> Handle {
        self.world
    }

    pub fn private_communicator(&self) -> Handle {
        self.private_communicator
    }

    /// Whether `handle` is a null pointer, `MPI_COMM_NULL` or `MPI_DATATYPE_NULL`.
    pub fn is_null(&self, handle: Handle) -> bool {
        [Handle(0), self.null_communicator, self.null_datatype].contains(&handle)
    }

    /// Counts the elements of an array of requests that are not `MPI_REQUEST_NULL`.
    ///
    /// # Safety
    /// `requests` must be null, or the address of `count` requests.
    #[inline]
    pub unsafe fn count_requests(&self, requests: usize, count: usize) -> usize {
        /// # Safety
        /// As above.
        unsafe fn count_unequal<T: Copy + Eq>(first: *const T, count: usize, null: T) -> usize {
            // SAFETY: guaranteed by the caller.
            (0..count).filter(|&index| unsafe { first.add(index).read_unaligned() } != null).count()
        }
        let Handle(null) = self.null_request;
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self.abi {
                _ if requests == 0 => 0,
                Abi::OpenMpi => count_unequal(requests as *const usize, count, null),
                Abi::Mpich => count_unequal(requests as *const u32, count, null as u32),
            }
        }
    }

    /// # Safety
    /// `array` must be the address of more than `index` handles.
    pub unsafe fn read_handle(&self, array: usize, index: usize) -> Handle {
        // SAFETY: guaranteed by the caller.
        Handle(unsafe {
            match self.abi {
                Abi::OpenMpi => *(array as *const usize).add(index),
                Abi::Mpich => *(array as *const u32).add(index) as usize,
            }
        })
    }

    pub fn get_info_value(&self, info: Handle, key: &CStr) -> Option<OsString> {
        let (mut value, mut flag) = ([0u8; MAX_INFO_BYTES + 1], 0 as c_int);
        if info != Handle(0) && Some(info) != self.abi.find_handle(INFO_NULL) {
            pmpi!(Info_get(
                info.0,
                key.as_ptr(),
                MAX_INFO_BYTES,
                value.as_mut_ptr(),
                &raw mut flag
            ));
        }
        let text = CStr::from_bytes_until_nul(&value).ok().filter(|_| flag != 0)?;
        Some(OsStr::from_bytes(text.to_bytes()).into())
    }

    pub fn get_world_rank(&self) -> c_int {
        self.get_rank(self.world)
    }

    pub fn get_rank(&self, communicator: Handle) -> c_int {
        let mut rank = -1;
        pmpi!(Comm_rank(communicator.0, &raw mut rank));
        rank
    }

    pub fn get_size(&self, communicator: Handle) -> usize {
        let mut size: c_int = 0;
        pmpi!(Comm_size(communicator.0, &raw mut size));
        size as usize
    }

    pub fn is_thread_multiple(&self) -> bool {
        let mut level: c_int = THREAD_MULTIPLE;
        pmpi!(Query_thread(&raw mut level));
        level == THREAD_MULTIPLE
    }

    /// Whether Open MPI runs with `--with-ft ulfm`.
    pub fn is_fault_tolerant(&self) -> bool {
        // SAFETY: the variable is a C `bool`.
        find_variable(c"ompi_ftmpi_enabled")
            .is_some_and(|flag| unsafe { *(flag as *const u8) } != 0)
    }

    /// Sends `data` to `rank` of `MPI_COMM_WORLD`.
    pub fn send(&self, data: &[u8], rank: usize, tag: c_int) {
        pmpi!(Send(data.as_ptr(), data.len(), self.byte.0, rank, tag, self.world.0));
    }

    pub fn recv(&self, buffer: &mut [u8], rank: usize, tag: c_int) {
        let status = self.abi.get_status_ignore();
        pmpi!(Recv(
            buffer.as_mut_ptr(),
            buffer.len(),
            self.byte.0,
            rank,
            tag,
            self.world.0,
            status
        ));
    }

    /// Whether a message with `tag` has arrived from `rank` of `MPI_COMM_WORLD`.
    pub fn probe(&self, rank: usize, tag: c_int) -> bool {
        let mut flag: c_int = 0;
        pmpi!(Iprobe(rank, tag, self.world.0, &raw mut flag, self.abi.get_status_ignore()));
        flag != 0
    }

    /// Runs the library's progress engine once.
    pub fn make_progress(&self) {
        // A probe makes progress only if it finds nothing, and MPICH's never does on a communicator
        // with one rank.
        let rank = self.get_world_rank() as usize;
        (0..=MAX_PORTABLE_TAG).rev().find(|&tag| !self.probe(rank, tag));
    }

    /// Calls the error handler of `communicator`, and returns the error code.
    pub fn raise_error(&self, communicator: Handle) -> c_int {
        pmpi!(Comm_call_errhandler(communicator.0, self.abi.get_other_error()));
        self.abi.get_other_error()
    }

    /// Runs `action` while errors on `MPI_COMM_WORLD` only return their code. Open MPI raises some
    /// errors there, whatever the call's communicator is.
    pub fn run_without_error_handler<T>(&self, action: impl FnOnce() -> T) -> T {
        let (mut handler, errors_return) = (0usize, self.abi.find_handle(ERRORS_RETURN));
        pmpi!(Comm_get_errhandler(self.world.0, &raw mut handler));
        pmpi!(Comm_set_errhandler(self.world.0, errors_return.map_or(handler, |handle| handle.0)));
        let result = action();
        pmpi!(Comm_set_errhandler(self.world.0, handler));
        pmpi!(Errhandler_free(&raw mut handler));
        result
    }

    /// Returns `None` if `communicator` is invalid.
    pub fn is_intercommunicator(&self, communicator: Handle) -> Option<bool> {
        let mut flag: c_int = 0;
        pmpi!(Comm_test_inter(communicator.0, &raw mut flag)).then_some(flag != 0)
    }

    /// Returns each member's rank in `MPI_COMM_WORLD`, or `None` if one has none.
    pub fn list_world_ranks(&self, communicator: Handle) -> Option<Vec<u32>> {
        let ranks: Vec<c_int> = (0..self.get_size(communicator) as c_int).collect();
        let mut world_ranks: Vec<c_int> = vec![-1; ranks.len()];
        let (mut group, mut world_group) = (0usize, 0usize);
        pmpi!(Comm_group(communicator.0, &raw mut group));
        pmpi!(Comm_group(self.world.0, &raw mut world_group));
        // Open MPI translates in quadratic time.
        if group == world_group {
            world_ranks.copy_from_slice(&ranks);
        } else {
            let output = world_ranks.as_mut_ptr();
            pmpi!(Group_translate_ranks(group, ranks.len(), ranks.as_ptr(), world_group, output));
        }
        pmpi!(Group_free(&raw mut group));
        pmpi!(Group_free(&raw mut world_group));
        // `MPI_UNDEFINED` is negative.
        world_ranks.into_iter().map(|rank| rank.try_into().ok()).collect()
    }

    /// Creates the key of an attribute that is not copied. `on_delete` gets its communicator.
    pub fn create_key(&self, on_delete: extern "C" fn(usize) -> c_int) -> Option<c_int> {
        type Opaque = *mut c_void;
        extern "C" fn skip_copy(
            _: usize,
            _: c_int,
            _: Opaque,
            _: Opaque,
            _: Opaque,
            is_copied: &mut c_int,
        ) -> c_int {
            *is_copied = 0;
            SUCCESS
        }
        let mut key = 0;
        pmpi!(Comm_create_keyval(skip_copy as *const (), on_delete as *const (), &raw mut key, 0))
            .then_some(key)
    }

    /// Returns whether it succeeded.
    pub fn set_attribute(&self, communicator: Handle, key: c_int) -> bool {
        pmpi!(Comm_set_attr(communicator.0, key, 0))
    }

    /// The bytes of data in one element.
    pub fn get_type_size(&self, datatype: Handle) -> Option<usize> {
        let mut size = -1i64;
        pmpi!(Type_size_x(datatype.0, &raw mut size));
        size.try_into().ok()
    }

    pub fn get_type_extent(&self, datatype: Handle) -> isize {
        let (mut lower_bound, mut extent) = (0isize, 0isize);
        pmpi!(Type_get_extent(datatype.0, &raw mut lower_bound, &raw mut extent));
        extent
    }

    pub fn get_derivation(&self, datatype: Handle) -> Derivation {
        // The functions of MPI 3 reject a datatype that was constructed with large counts.
        let mut counts = [0i64; 4];
        let (a, mut combiner): (_, c_int) = (counts.as_mut_ptr(), -1);
        let [b, c, d] = [1, 2, 3].map(|index| a.wrapping_add(index));
        let has_large_counts = self.abi == Abi::Mpich
            && pmpi!(Type_get_envelope_c(datatype.0, a, b, c, d, &raw mut combiner));
        if !has_large_counts {
            pmpi!(Type_get_envelope(datatype.0, a, b, c, &raw mut combiner));
        }
        let mut inner = 0usize;
        match self.abi.to_combiner(combiner) {
            Combiner::Named => return Derivation::Predefined,
            Combiner::Other => return Derivation::Other,
            Combiner::Repetition if has_large_counts => {
                pmpi!(Type_get_contents_c(datatype.0, 1, 1, 1, 1, a, b, c, &raw mut inner))
            }
            Combiner::Repetition => {
                pmpi!(Type_get_contents(datatype.0, 1, 1, 1, a, b, &raw mut inner))
            }
        };
        if inner == 0 { Derivation::Other } else { Derivation::Repetition(Handle(inner)) }
    }

    pub fn free_type(&self, Handle(mut datatype): Handle) {
        pmpi!(Type_free(&raw mut datatype));
    }

    /// Whether `datatype` may be used for communication, which requires that it is committed.
    pub fn is_committed(&self, datatype: Handle) -> bool {
        let (mut input, mut output, mut position) = (0u8, 0u8, 0 as c_int);
        let (input, output, own) = (&raw mut input, &raw mut output, self.private_communicator.0);
        pmpi!(Pack(input, 0, datatype.0, output, 1, &raw mut position, own))
    }

    /// Runs `action` on an equivalent of `buffer` whose address is not `MPI_BOTTOM`, which
    /// `MPI_Pack` and `MPI_Unpack` of MPICH 4.0 and 4.1 reject.
    fn run_with_base(&self, buffer: TypedBuffer, action: impl FnOnce(TypedBuffer) -> bool) -> bool {
        const BASE_ADDRESS: isize = 4096;
        if buffer.address != 0 {
            return action(buffer);
        }
        let (count, displacement, mut shifted) = (buffer.count as c_int, -BASE_ADDRESS, 0usize);
        let Handle(datatype) = buffer.datatype;
        if !pmpi!(Type_create_hindexed(
            1,
            &raw const count,
            &raw const displacement,
            datatype,
            &raw mut shifted
        )) {
            return false;
        }
        let is_done = pmpi!(Type_commit(&raw mut shifted))
            && action(TypedBuffer {
                address: BASE_ADDRESS as usize,
                count: 1,
                datatype: Handle(shifted),
            });
        self.free_type(Handle(shifted));
        is_done
    }

    /// Copies the data of `source` to `bytes`, which has its length. Returns whether it succeeded.
    ///
    /// # Safety
    /// `source` must be readable.
    pub unsafe fn pack(&self, source: TypedBuffer, bytes: &mut [u8]) -> bool {
        let (mut position, own) = (0 as c_int, self.private_communicator.0);
        let (output, len) = (bytes.as_mut_ptr(), bytes.len());
        self.run_with_base(source, |TypedBuffer { address, count, datatype }| {
            pmpi!(Pack(address, count, datatype.0, output, len, &raw mut position, own))
        })
    }

    /// The inverse of [`pack`](Self::pack).
    ///
    /// # Safety
    /// `target` must be writable.
    pub unsafe fn unpack(&self, bytes: &[u8], target: TypedBuffer) -> bool {
        let (mut position, own) = (0 as c_int, self.private_communicator.0);
        let (input, len) = (bytes.as_ptr(), bytes.len());
        self.run_with_base(target, |TypedBuffer { address, count, datatype }| {
            pmpi!(Unpack(input, len, &raw mut position, address, count, datatype.0, own))
        })
    }
}
