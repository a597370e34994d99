//! Selects a reduction operator by its name and a buffer's element type.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use trunkline::raw::{ByteOperator, TypedOperator};
use trunkline::{BitAnd, BitOr, BitXor, Max, Min, Operator, Product, Sum};
use zerocopy::IntoBytes;

use crate::memory::Datatype;

const OPERATOR_NAMES: [&str; 7] = ["sum", "product", "min", "max", "band", "bor", "bxor"];
/// The elements that are converted to `f32` at a time.
const BLOCK_ELEMENTS: usize = 256;

/// Applies `O` to `bfloat16` values as `f32`. The conversions are shifts, so the loop is vectorized.
struct Bfloat16Operator<O>(O);

impl<O: Operator<f32>> Operator<u16> for Bfloat16Operator<O> {
    /// The element type after that of floats.
    const CODE: u8 = O::CODE + 8;

    #[inline]
    fn apply(&self, left: u16, right: u16) -> u16 {
        let widen = |bits| f32::from_bits(u32::from(bits) << 16);
        bf16::from_f32(self.0.apply(widen(left), widen(right))).to_bits()
    }
}

/// Applies `O` to `float16` values as `f32`. The CPU converts them faster in blocks.
struct Float16Operator<O>(O);

impl<O: Operator<f32>> ByteOperator for Float16Operator<O> {
    fn code(&self) -> u8 {
        O::CODE
    }

    fn element_bytes(&self) -> usize {
        size_of::<u16>()
    }

    fn combine(&self, target: &mut [u8], left: Option<&[u8]>, right: &[u8]) {
        let (mut bits, mut operands) = ([0u16; BLOCK_ELEMENTS], [[0f32; BLOCK_ELEMENTS]; 2]);
        let block_bytes = size_of_val(&bits);
        for (index, target) in target.chunks_mut(block_bytes).enumerate() {
            let (range, count) =
                (index * block_bytes..index * block_bytes + target.len(), target.len() / 2);
            let inputs = [left.map_or(&*target, |left| &left[range.clone()]), &right[range]];
            // The bytes need not be aligned.
            let bits = &mut bits[..count];
            for (input, values) in inputs.into_iter().zip(&mut operands) {
                bits.as_mut_bytes().copy_from_slice(input);
                bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut values[..count]);
            }
            let [results, right_values] = &mut operands;
            for (result, &right_value) in results[..count].iter_mut().zip(&*right_values) {
                *result = self.0.apply(*result, right_value);
            }
            bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&results[..count]);
            target.copy_from_slice(bits.as_bytes());
        }
    }
}

/// The operators of a type, in the order of [`OPERATOR_NAMES`].
macro_rules! list_operators {
    (integer $type:ty) => { list_operators!($type: Sum, Product, Min, Max, BitAnd, BitOr, BitXor) };
    (float $type:ty) => { list_operators!($type: Sum, Product, Min, Max) };
    (float16 $($operator:ident),*) => {
        const { &[$(&Float16Operator($operator) as &dyn ByteOperator),*] }
    };
    (bfloat16 $($operator:ident),*) => { list_operators!(u16: $(Bfloat16Operator($operator)),*) };
    ($type:ty: $($operator:expr),*) => {
        const { &[$(&TypedOperator::<$type, _>::new($operator) as &dyn ByteOperator),*] }
    };
}

pub(crate) fn select_operator(
    name: &str,
    datatype: Datatype,
) -> Result<&'static dyn ByteOperator, String> {
    let index = OPERATOR_NAMES.iter().position(|&known_name| known_name == name);
    let index =
        index.ok_or_else(|| format!("op is {name:?}, but must be one of {OPERATOR_NAMES:?}"))?;
    let operators: &[&dyn ByteOperator] = match datatype {
        Datatype::Unsigned(1) => list_operators!(integer u8),
        Datatype::Unsigned(2) => list_operators!(integer u16),
        Datatype::Unsigned(4) => list_operators!(integer u32),
        Datatype::Unsigned(8) => list_operators!(integer u64),
        Datatype::Signed(1) => list_operators!(integer i8),
        Datatype::Signed(2) => list_operators!(integer i16),
        Datatype::Signed(4) => list_operators!(integer i32),
        Datatype::Signed(8) => list_operators!(integer i64),
        Datatype::Float(2) => list_operators!(float16 Sum, Product, Min, Max),
        Datatype::Bfloat16 => list_operators!(bfloat16 Sum, Product, Min, Max),
        Datatype::Float(4) => list_operators!(float f32),
        Datatype::Float(8) => list_operators!(float f64),
        Datatype::Complex(4) => list_operators!(float16 Sum),
        Datatype::Complex(8) => list_operators!(f32: Sum),
        Datatype::Complex(16) => list_operators!(f64: Sum),
        Datatype::Bool => list_operators!(u8: BitOr, BitAnd, BitAnd, BitOr, BitAnd, BitOr, BitXor),
        _ => &[],
    };
    operators
        .get(index)
        .copied()
        .ok_or_else(|| format!("op {name:?} is not defined for {datatype}"))
}
