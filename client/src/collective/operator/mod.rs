//! Reduction operators, and their type-erased form on byte slices.

use std::marker::PhantomData;
use std::ops::{Add as _, BitAnd as _, BitOr as _, BitXor as _, Mul as _};

use crate::Element;

/// Combines two elements: one of the operators here, or a closure.
///
/// It must be associative and commutative, except for rounding. The order in which it is applied
/// depends only on the placement of the ranks and on the length.
pub trait Operator<T>: Sync {
    /// Identifies the operator in the call signature.
    #[doc(hidden)]
    const CODE: u8 = 0;

    /// Returns `left` combined with `right`.
    fn apply(&self, left: T, right: T) -> T;
}

impl<T, F: Fn(T, T) -> T + Sync> Operator<T> for F {
    #[inline]
    fn apply(&self, left: T, right: T) -> T {
        self(left, right)
    }
}

/// Indexed by bits 0 to 2 of an operator code.
const OPERATOR_NAMES: [&str; 8] =
    ["a closure", "Sum", "Product", "Min", "Max", "BitAnd", "BitOr", "BitXor"];
/// Indexed by the higher bits of an operator code.
const ELEMENT_TYPE_NAMES: [&str; 5] =
    ["elements", "unsigned integers", "signed integers", "floats", "bfloat16 values"];

/// Formats an operator code for error messages.
pub(crate) fn describe_operator(code: u8, element_bytes: u16) -> String {
    let (name, element_type) = (
        OPERATOR_NAMES[usize::from(code) % 8],
        ELEMENT_TYPE_NAMES[usize::from(code) / 8 % ELEMENT_TYPE_NAMES.len()],
    );
    format!("{name} on {element_bytes}-byte {element_type}")
}

macro_rules! operators {
    ($($(#[$doc:meta])* $code:literal $name:ident: $integer:ident $(, $float:ident)?;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        pub struct $name;

        operators!(@for $name, 8 + $code, $integer: u8, u16, u32, u64, u128, usize);
        operators!(@for $name, 16 + $code, $integer: i8, i16, i32, i64, i128, isize);
        $(operators!(@for $name, 24 + $code, $float: f32, f64);)?
    )*};
    (@for $name:ident, $code:expr, $method:ident: $($number:ty),*) => {$(
        impl Operator<$number> for $name {
            const CODE: u8 = $code;

            #[inline]
            fn apply(&self, left: $number, right: $number) -> $number {
                left.$method(right)
            }
        }
    )*};
}

operators! {
    /// Adds. Integers wrap.
    1 Sum: wrapping_add, add;
    /// Multiplies. Integers wrap.
    2 Product: wrapping_mul, mul;
    /// The minimum. NaN is ignored.
    3 Min: min, min;
    /// The maximum. NaN is ignored.
    4 Max: max, max;
    /// Keeps the bits that are set in all.
    5 BitAnd: bitand;
    /// Keeps the bits that are set in any.
    6 BitOr: bitor;
    /// Keeps the bits that are set in an odd number.
    7 BitXor: bitxor;
}

/// An operator on whole slices of bytes, which need not be aligned.
pub trait ByteOperator: Sync {
    /// Identifies the operator in the call signature.
    fn code(&self) -> u8;

    /// Not zero.
    fn element_bytes(&self) -> usize;

    /// Sets `target` to `left` and `right` combined. Without `left`, that is `target` itself.
    fn combine(&self, target: &mut [u8], left: Option<&[u8]>, right: &[u8]);
}

/// The [`ByteOperator`] that applies the [`Operator`] `O` to elements of type `T`.
pub struct TypedOperator<T, O>(O, PhantomData<T>);

impl<T, O> TypedOperator<T, O> {
    /// Wraps `operator`.
    pub const fn new(operator: O) -> Self {
        Self(operator, PhantomData)
    }
}

impl<T: Element, O: Operator<T>> ByteOperator for TypedOperator<T, O> {
    fn code(&self) -> u8 {
        O::CODE
    }

    fn element_bytes(&self) -> usize {
        const { assert!(size_of::<T>() > 0, "a reduction needs elements that have a size") };
        size_of::<T>()
    }

    fn combine(&self, target: &mut [u8], left: Option<&[u8]>, right: &[u8]) {
        let read = |bytes: &[u8]| T::read_from_bytes(bytes).expect("one element");
        let size = size_of::<T>();
        let pairs = target.chunks_exact_mut(size).zip(right.chunks_exact(size));
        match left {
            Some(left) => pairs.zip(left.chunks_exact(size)).for_each(|((target, right), left)| {
                target.copy_from_slice(self.0.apply(read(left), read(right)).as_bytes());
            }),
            None => pairs.for_each(|(target, right)| {
                let combined_value = self.0.apply(read(target), read(right));
                target.copy_from_slice(combined_value.as_bytes());
            }),
        }
    }
}

/// Merges slices whose nonzero ranges are disjoint, which turns a reduction into a gather.
pub(crate) const MERGE_OPERATOR: TypedOperator<u8, BitOr> = TypedOperator::new(BitOr);

/// The ranks that receive the result of a reduction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResultScope {
    All,
    First,
}
