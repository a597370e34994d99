//! Atomic arithmetic on each element of an array in this process's memory.
//!
//! An aligned element of up to 8 bytes is updated with the CPU's compare-and-swap. Any other is
//! updated under a lock, and so is atomic only with respect to this module in this process.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Mutex, PoisonError};

use trunkline_proto::shm::Bytes;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::{Element, WindowBuffer};

static ELEMENT_LOCK: Mutex<()> = Mutex::new(());

/// The type of an [`ArrayAtomic`]'s elements. A complex number is its real part, then its imaginary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
#[allow(missing_docs, reason = "the variants have the names of Rust's types")]
pub enum AtomicDatatype {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    I128,
    U128,
    F32,
    F64,
    ComplexF32,
    ComplexF64,
}

/// Evaluates `$body` with `$name` as the Rust type of `$datatype`.
macro_rules! with_datatype {
    ($datatype:expr, $name:ident => $body:expr) => {
        with_datatype!($datatype, $name, $body, I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32,
            I64 i64, U64 u64, I128 i128, U128 u128, F32 f32, F64 f64,
            ComplexF32 [f32; 2], ComplexF64 [f64; 2])
    };
    ($datatype:expr, $name:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $datatype {
            $(AtomicDatatype::$variant => {
                type $name = $type;
                $body
            })*
        }
    };
}

impl AtomicDatatype {
    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        with_datatype!(self, T => size_of::<T>())
    }
}

/// How an [`ArrayAtomic`] combines a target element with its operand.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum AtomicOperator {
    /// The lesser of the two.
    Min,
    /// The greater of the two.
    Max,
    /// Integers wrap around.
    Sum,
    /// Integers wrap around.
    Product,
    /// One if either is nonzero, and otherwise zero.
    LogicalOr,
    /// One if both are nonzero, and otherwise zero.
    LogicalAnd,
    /// One if exactly one is nonzero, and otherwise zero.
    LogicalXor,
    /// Bitwise or.
    BitOr,
    /// Bitwise and.
    BitAnd,
    /// Bitwise exclusive or.
    BitXor,
    /// The target is unchanged. There is no operand.
    Read,
    /// The operand.
    Write,
    /// The operand if `compare == target`.
    SwapIfEqual,
    /// The operand if `compare != target`.
    SwapIfNotEqual,
    /// The operand if `compare <= target`.
    SwapIfLessOrEqual,
    /// The operand if `compare < target`.
    SwapIfLess,
    /// The operand if `compare >= target`.
    SwapIfGreaterOrEqual,
    /// The operand if `compare > target`.
    SwapIfGreater,
    /// The operand's bits where `compare` has ones, and the target's elsewhere.
    SwapMasked,
}

impl AtomicOperator {
    /// The arrays that it takes: none, the operands, or the operands and the compare values.
    pub fn count_input_arrays(self) -> usize {
        match self {
            Self::Read => 0,
            _ if self as u8 >= Self::SwapIfEqual as u8 => 2,
            _ => 1,
        }
    }

    /// Bitwise operators need integers, and complex numbers have no order.
    pub fn supports_datatype(self, datatype: AtomicDatatype) -> bool {
        use AtomicDatatype::{ComplexF32, ComplexF64, F32, F64};
        let is_complex = matches!(datatype, ComplexF32 | ComplexF64);
        match self {
            Self::BitOr | Self::BitAnd | Self::BitXor | Self::SwapMasked => {
                !is_complex && !matches!(datatype, F32 | F64)
            }
            Self::Min
            | Self::Max
            | Self::SwapIfLessOrEqual
            | Self::SwapIfLess
            | Self::SwapIfGreaterOrEqual
            | Self::SwapIfGreater => !is_complex,
            _ => true,
        }
    }

    #[inline(always)]
    fn combine<T: Number>(self, target: T, operand: T, compare: T) -> T {
        let select = |condition: bool| if condition { operand } else { target };
        let from_bool = |condition: bool| if condition { T::ONE } else { T::default() };
        let (is_target_set, is_operand_set) = (target != T::default(), operand != T::default());
        let combine_bytes = |combine_byte: fn(u8, u8, u8) -> u8| {
            let mut value = target;
            for (index, byte) in value.as_mut_bytes().iter_mut().enumerate() {
                *byte = combine_byte(*byte, operand.as_bytes()[index], compare.as_bytes()[index]);
            }
            value
        };
        match self {
            Self::Min => select(operand < target),
            Self::Max => select(operand > target),
            Self::Sum => target.add(operand),
            Self::Product => target.multiply(operand),
            Self::LogicalOr => from_bool(is_target_set || is_operand_set),
            Self::LogicalAnd => from_bool(is_target_set && is_operand_set),
            Self::LogicalXor => from_bool(is_target_set != is_operand_set),
            Self::BitOr => combine_bytes(|target, operand, _| target | operand),
            Self::BitAnd => combine_bytes(|target, operand, _| target & operand),
            Self::BitXor => combine_bytes(|target, operand, _| target ^ operand),
            Self::Read => target,
            Self::Write => operand,
            Self::SwapIfEqual => select(compare == target),
            Self::SwapIfNotEqual => select(compare != target),
            Self::SwapIfLessOrEqual => select(compare <= target),
            Self::SwapIfLess => select(compare < target),
            Self::SwapIfGreaterOrEqual => select(compare >= target),
            Self::SwapIfGreater => select(compare > target),
            Self::SwapMasked => {
                combine_bytes(|target, operand, mask| operand & mask | target & !mask)
            }
        }
    }
}

/// An operation on an array, which is atomic for each element.
#[derive(Debug, Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ArrayAtomic {
    /// What it does to each element.
    pub operator: AtomicOperator,
    /// The type of the elements.
    pub datatype: AtomicDatatype,
    /// The number of elements.
    pub count: u16,
}

impl ArrayAtomic {
    /// The size of the longest array in bytes.
    pub const MAX_BYTES: usize = 16 << 10;

    /// The size of the array in bytes.
    pub fn array_bytes(self) -> usize {
        usize::from(self.count) * self.datatype.size()
    }

    /// The size of all [input arrays](AtomicOperator::count_input_arrays) in bytes.
    pub fn input_bytes(self) -> usize {
        self.array_bytes() * self.operator.count_input_arrays()
    }

    pub(crate) fn is_valid(self) -> bool {
        self.operator.supports_datatype(self.datatype) && self.array_bytes() <= Self::MAX_BYTES
    }

    /// Stores the elements' previous values in `previous`, unless that is empty.
    pub(crate) fn apply(self, target: WindowBuffer, inputs: &[u8], previous: &mut [u8]) {
        let is_permitted = self.operator == AtomicOperator::Read || target.as_writable().is_some();
        let target = target.as_readable();
        assert!(is_permitted && target.len() == self.array_bytes(), "{self:?} on {target:?}");
        // SAFETY: a window's memory is valid, and `Read` stores nothing.
        let target = unsafe { Bytes::from_raw(target.as_ptr(), target.len()) };
        with_datatype!(self.datatype, T => update_array::<T>(self.operator, target, inputs, previous));
    }
}

trait Number: Element + Default + PartialOrd {
    const ONE: Self;
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
}

macro_rules! impl_number {
    ($($type:ty),*; $one:expr, $add:expr, $multiply:expr) => {$(
        impl Number for $type {
            const ONE: Self = $one;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                let add: fn(Self, Self) -> Self = $add;
                add(self, other)
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                let multiply: fn(Self, Self) -> Self = $multiply;
                multiply(self, other)
            }
        }
    )*};
}

impl_number!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128; 1, Self::wrapping_add, Self::wrapping_mul);
impl_number!(f32, f64; 1.0, |a, b| a + b, |a, b| a * b);
impl_number!([f32; 2], [f64; 2]; [1.0, 0.0],
    |a, b| [a[0] + b[0], a[1] + b[1]],
    |a, b| [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]);

fn update_array<T: Number>(
    operator: AtomicOperator,
    target: &Bytes,
    inputs: &[u8],
    previous: &mut [u8],
) {
    let size = size_of::<T>();
    let is_lock_free = size <= size_of::<u64>() && target.as_ptr().addr().is_multiple_of(size);
    let _guard =
        (!is_lock_free).then(|| ELEMENT_LOCK.lock().unwrap_or_else(PoisonError::into_inner));
    // An input that the operator lacks is zero.
    let read_input = |offset| inputs.get(offset..offset + size).map_or_else(T::default, read_value);
    for offset in (0..target.len()).step_by(size) {
        let (operand, compare) = (read_input(offset), read_input(target.len() + offset));
        // `None` if the element is unchanged, as its memory may then be read-only.
        let update = |current: T| {
            Some(operator.combine(current, operand, compare))
                .filter(|new| new.as_bytes() != current.as_bytes())
        };
        let element = target.slice(offset, size);
        macro_rules! compare_and_swap {
            ($atomic:ty) => {{
                // SAFETY: the element is valid, and has the size and alignment of this type.
                let word = unsafe { <$atomic>::from_ptr(element.as_ptr().cast()) };
                let (Ok(bits) | Err(bits)) = word.fetch_update(SeqCst, SeqCst, |bits| {
                    update(read_value(bits.as_bytes())).map(|new| read_value(new.as_bytes()))
                });
                read_value(bits.as_bytes())
            }};
        }
        let value: T = match size {
            _ if !is_lock_free => {
                let mut value = T::default();
                element.read(0, value.as_mut_bytes());
                update(value).inspect(|new| element.write(0, new.as_bytes()));
                value
            }
            1 => compare_and_swap!(AtomicU8),
            2 => compare_and_swap!(AtomicU16),
            4 => compare_and_swap!(AtomicU32),
            _ => compare_and_swap!(AtomicU64),
        };
        if let Some(result) = previous.get_mut(offset..offset + size) {
            result.copy_from_slice(value.as_bytes());
        }
    }
}

#[inline(always)]
fn read_value<T: Element>(bytes: &[u8]) -> T {
    T::read_from_bytes(bytes).expect("the bytes have the size of the type")
}
