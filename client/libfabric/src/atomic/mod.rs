//! Starts atomic operations, each on an array in a peer's MR.

use std::ffi::c_int;

use trunkline::raw::{ArrayAtomic, AtomicDatatype, AtomicOperator, RecvBuffer, SendBuffer};

use crate::abi::*;
use crate::bounce::{LocalBuffer, copy_parts};
use crate::endpoint::{CompletionInfo, EndpointRef, TransmitFlags};
use crate::error::{ErrorCode, Result, require};
use crate::rma::{RmaTarget, post_access};

/// Inputs of up to this size, such as those of one 64-bit element, need no allocation.
const INLINE_INPUT_BYTES: usize = 16;

/// The three classes of calls in `fi_atomic(3)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AtomicClass {
    Base,
    Fetch,
    Compare,
}

impl AtomicClass {
    /// Returns the driver's equivalents of `operation` and `datatype`, or `FI_EOPNOTSUPP`.
    pub fn translate_operation(
        self,
        datatype: c_int,
        operation: c_int,
    ) -> Result<(AtomicOperator, AtomicDatatype)> {
        let (operator, datatype) = translate_operator(operation)
            .zip(translate_datatype(datatype))
            .ok_or(ErrorCode(FI_EOPNOTSUPP))?;
        let is_in_class = matches!(
            (self, operator.count_input_arrays()),
            (Self::Base, 1) | (Self::Fetch, 0 | 1) | (Self::Compare, 2)
        );
        require(is_in_class && operator.supports_datatype(datatype), FI_EOPNOTSUPP)?;
        Ok((operator, datatype))
    }
}

fn translate_datatype(datatype: c_int) -> Option<AtomicDatatype> {
    Some(match datatype {
        FI_INT8 => AtomicDatatype::I8,
        FI_UINT8 => AtomicDatatype::U8,
        FI_INT16 => AtomicDatatype::I16,
        FI_UINT16 => AtomicDatatype::U16,
        FI_INT32 => AtomicDatatype::I32,
        FI_UINT32 => AtomicDatatype::U32,
        FI_INT64 => AtomicDatatype::I64,
        FI_UINT64 => AtomicDatatype::U64,
        FI_INT128 => AtomicDatatype::I128,
        FI_UINT128 => AtomicDatatype::U128,
        FI_FLOAT => AtomicDatatype::F32,
        FI_DOUBLE => AtomicDatatype::F64,
        FI_FLOAT_COMPLEX => AtomicDatatype::ComplexF32,
        FI_DOUBLE_COMPLEX => AtomicDatatype::ComplexF64,
        _ => return None,
    })
}

fn translate_operator(operation: c_int) -> Option<AtomicOperator> {
    Some(match operation {
        FI_MIN => AtomicOperator::Min,
        FI_MAX => AtomicOperator::Max,
        FI_SUM => AtomicOperator::Sum,
        FI_PROD => AtomicOperator::Product,
        FI_LOR => AtomicOperator::LogicalOr,
        FI_LAND => AtomicOperator::LogicalAnd,
        FI_BOR => AtomicOperator::BitOr,
        FI_BAND => AtomicOperator::BitAnd,
        FI_LXOR => AtomicOperator::LogicalXor,
        FI_BXOR => AtomicOperator::BitXor,
        FI_ATOMIC_READ => AtomicOperator::Read,
        FI_ATOMIC_WRITE => AtomicOperator::Write,
        FI_CSWAP => AtomicOperator::SwapIfEqual,
        FI_CSWAP_NE => AtomicOperator::SwapIfNotEqual,
        FI_CSWAP_LE => AtomicOperator::SwapIfLessOrEqual,
        FI_CSWAP_LT => AtomicOperator::SwapIfLess,
        FI_CSWAP_GE => AtomicOperator::SwapIfGreaterOrEqual,
        FI_CSWAP_GT => AtomicOperator::SwapIfGreater,
        FI_MSWAP => AtomicOperator::SwapMasked,
        _ => return None,
    })
}

pub struct AtomicRequest<'a> {
    pub atomic: ArrayAtomic,
    /// The operands and then the compare values, of `atomic.input_bytes()` in total.
    pub inputs: &'a [SendBuffer],
    /// Receives the target's previous values.
    pub result: Option<LocalBuffer<RecvBuffer>>,
    pub target: RmaTarget,
    pub context: usize,
    pub flags: TransmitFlags,
}

/// The inputs are copied, as if every call had `FI_INJECT`.
pub fn post_atomic(endpoint: &mut EndpointRef<'_>, request: AtomicRequest<'_>) -> Result<()> {
    let AtomicRequest { atomic, inputs, result, target, context, flags } = request;
    let (flags, reports_success) = endpoint.bindings().resolve_transmit_flags(flags, 0)?;
    let direction = if result.is_some() { FI_READ } else { FI_WRITE };
    let info = CompletionInfo::new(context, FI_ATOMIC | direction, reports_success);
    let LocalBuffer { buffer, bounce } = result.unwrap_or(RecvBuffer::EMPTY.into());
    let (len, mut inline_inputs) = (atomic.input_bytes(), [0; INLINE_INPUT_BYTES]);
    let mut heap_inputs = vec![0; if len > INLINE_INPUT_BYTES { len } else { 0 }];
    copy_parts(inputs, inline_inputs.get_mut(..len).unwrap_or(&mut heap_inputs));
    post_access(endpoint, target, flags, info, bounce, move |driver, handle| {
        let inputs = inline_inputs.get(..len).unwrap_or(&heap_inputs);
        driver.start_array_atomic(handle, target.offset, atomic, inputs, buffer)
    })
}
