//! Works around a race on dynamic windows in Open MPI 5.
//!
//! If all ranks of a dynamic window are on one node, `osc/rdma` keeps a pointer into the target's
//! sorted table of regions for the duration of an access, without a lock. A concurrent
//! `MPI_Win_attach` or `MPI_Win_detach` shifts the table, so the access uses another region's key
//! and base address. Open MPI's own shared-memory transport uses neither.
//!
//! With `FI_MR_VIRT_ADDR` the base address is unused too, and the target finds the MR by address
//! if the key does not match. The access must still lie within one MR that permits it.

use std::ffi::{CStr, c_int};

use crate::abi::{FI_MR_PROV_KEY, FI_MR_VIRT_ADDR};
use crate::sys::is_library_loaded;

const LIBRARY: &CStr = c"libopen-pal.so.80";
/// An application that chooses its own keys may rely on them to tell its MRs apart.
const MR_MODE: c_int = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;

/// Whether an endpoint with `mr_mode` finds an MR by address if the key does not match.
pub fn needs_key_fallback(mr_mode: c_int) -> bool {
    mr_mode & MR_MODE == MR_MODE && is_library_loaded(LIBRARY)
}
