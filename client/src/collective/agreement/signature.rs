//! The call signature, which must match on all ranks before a collective transfers data.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::collective::operator::{ByteOperator, describe_operator};

#[derive(Debug, Clone, Copy)]
pub(crate) enum CollectiveKind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Gather,
    Scatter,
    Allgather,
    ReduceScatter,
    Alltoall,
    Alltoallv,
    Split,
}

/// Indexed by [`CollectiveKind`].
const KIND_NAMES: [&str; 11] = [
    "barrier",
    "broadcast",
    "reduce",
    "allreduce",
    "gather",
    "scatter",
    "allgather",
    "reduce_scatter",
    "alltoall",
    "alltoallv",
    "split",
];
const NO_ROOT: u32 = u32::MAX;

/// The arguments of one rank's call. With up to two 8-byte values it fits in one ring cell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct CallSignature {
    /// The bytes of the data, or of one rank's block.
    len: u64,
    root: u32,
    kind: u8,
    operator: u8,
    /// 0 unless the collective is a reduction.
    element_bytes: u16,
}

impl CallSignature {
    pub(crate) fn new(kind: CollectiveKind, len: usize) -> Self {
        Self { len: len as u64, root: NO_ROOT, kind: kind as u8, operator: 0, element_bytes: 0 }
    }

    pub(crate) fn with_root(self, root: usize) -> Self {
        Self { root: root as u32, ..self }
    }

    pub(crate) fn with_operator(self, operator: &dyn ByteOperator) -> Self {
        let element_bytes = operator.element_bytes().try_into().unwrap_or(u16::MAX);
        Self { operator: operator.code(), element_bytes, ..self }
    }

    pub(crate) fn name(&self) -> &'static str {
        KIND_NAMES.get(usize::from(self.kind)).unwrap_or(&"an unknown collective")
    }
}

impl fmt::Display for CallSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if self.len > 0 {
            write!(f, " of {} bytes", self.len)?;
        }
        if self.element_bytes > 0 {
            write!(f, " with {}", describe_operator(self.operator, self.element_bytes))?;
        }
        if self.root != NO_ROOT {
            write!(f, " at root {}", self.root)?;
        }
        Ok(())
    }
}
