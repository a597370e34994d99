//! The constants in which the two supported ABIs differ.

use std::ffi::{CStr, c_int};

use super::symbol::find_variable;

/// A communicator, group, datatype, operator or request: a pointer in Open MPI, and an `int` in MPICH.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle(pub usize);

/// A predefined handle: the variable that it points to in Open MPI, and its value in MPICH.
#[derive(Clone, Copy)]
pub struct Predefined(pub &'static CStr, pub u32);

pub const COMM_NULL: Predefined = Predefined(c"ompi_mpi_comm_null", 0x0400_0000);
pub const COMM_WORLD: Predefined = Predefined(c"ompi_mpi_comm_world", 0x4400_0000);
pub const COMM_SELF: Predefined = Predefined(c"ompi_mpi_comm_self", 0x4400_0001);
pub const DATATYPE_NULL: Predefined = Predefined(c"ompi_mpi_datatype_null", 0x0c00_0000);
pub const REQUEST_NULL: Predefined = Predefined(c"ompi_request_null", 0x2c00_0000);
pub const INFO_NULL: Predefined = Predefined(c"ompi_mpi_info_null", 0x1c00_0000);
pub const ERRORS_RETURN: Predefined = Predefined(c"ompi_mpi_errors_return", 0x5400_0001);
pub const BYTE: Predefined = Predefined(c"ompi_mpi_byte", 0x4c00_010d);

pub const SUCCESS: c_int = 0;
pub const ERR_COUNT: c_int = 2;
/// The largest tag that every MPI library accepts.
pub const MAX_PORTABLE_TAG: c_int = 32767;
pub const THREAD_MULTIPLE: c_int = 3;

/// How a datatype was constructed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Combiner {
    Named,
    /// `MPI_Type_dup` or `MPI_Type_contiguous`.
    Repetition,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    OpenMpi,
    /// Also that of Intel MPI, MVAPICH and Cray MPICH.
    Mpich,
}

impl Abi {
    /// Identifies the ABI by the result of `MPI_Get_library_version`.
    pub fn from_version(version: &str) -> Option<Self> {
        if version.contains("Open MPI") {
            return Some(Self::OpenMpi);
        }
        ["MPICH", "MVAPICH", "Intel(R) MPI"]
            .iter()
            .any(|name| version.contains(name))
            .then_some(Self::Mpich)
    }

    pub fn find_handle(self, Predefined(variable, value): Predefined) -> Option<Handle> {
        match self {
            Self::OpenMpi => find_variable(variable).map(Handle),
            Self::Mpich => Some(Handle(value as usize)),
        }
    }

    /// Converts an argument, whose upper half is undefined if handles are `int`s.
    #[inline]
    pub fn to_handle(self, argument: usize) -> Handle {
        Handle(if self == Self::Mpich { argument as u32 as usize } else { argument })
    }

    /// `MPI_IN_PLACE`
    #[inline]
    pub fn get_in_place(self) -> usize {
        if self == Self::Mpich { usize::MAX } else { 1 }
    }

    /// `MPI_STATUS_IGNORE`
    pub fn get_status_ignore(self) -> usize {
        usize::from(self == Self::Mpich)
    }

    /// `MPI_ERR_OTHER`
    pub fn get_other_error(self) -> c_int {
        if self == Self::Mpich { 15 } else { 16 }
    }

    pub fn to_combiner(self, value: c_int) -> Combiner {
        match value - c_int::from(self == Self::Mpich) {
            // The types of `MPI_Type_create_f90_*` are predefined too.
            0 | 14..=16 => Combiner::Named,
            1 | 2 => Combiner::Repetition,
            _ => Combiner::Other,
        }
    }
}
