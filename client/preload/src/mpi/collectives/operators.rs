//! The predefined datatypes and operators that Trunkline can reduce.

use trunkline::raw::{ByteOperator, TypedOperator};
use trunkline::{BitAnd, BitOr, BitXor, Max, Min, Operator, Product, Sum};

use crate::mpi::library::abi::Predefined;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TypeClass {
    Signed,
    Unsigned,
    /// A signed integer for which MPI has no logical operators.
    FortranInteger,
    Real,
    Complex,
    Byte,
}

/// The most common come first. Their sizes are asked of the library.
pub const DATATYPES: [(Predefined, TypeClass); 38] = {
    use TypeClass::*;
    [
        (Predefined(c"ompi_mpi_double", 0x4c00_080b), Real),
        (Predefined(c"ompi_mpi_int", 0x4c00_0405), Signed),
        (Predefined(c"ompi_mpi_byte", 0x4c00_010d), Byte),
        (Predefined(c"ompi_mpi_float", 0x4c00_040a), Real),
        (Predefined(c"ompi_mpi_char", 0x4c00_0101), Byte),
        (Predefined(c"ompi_mpi_dblprec", 0x4c00_081f), Real),
        (Predefined(c"ompi_mpi_integer", 0x4c00_041b), FortranInteger),
        (Predefined(c"ompi_mpi_long", 0x4c00_0807), Signed),
        (Predefined(c"ompi_mpi_long_long_int", 0x4c00_0809), Signed),
        (Predefined(c"ompi_mpi_real", 0x4c00_041c), Real),
        (Predefined(c"ompi_mpi_real4", 0x4c00_0427), Real),
        (Predefined(c"ompi_mpi_real8", 0x4c00_0829), Real),
        (Predefined(c"ompi_mpi_unsigned", 0x4c00_0406), Unsigned),
        (Predefined(c"ompi_mpi_unsigned_long", 0x4c00_0808), Unsigned),
        (Predefined(c"ompi_mpi_unsigned_long_long", 0x4c00_0819), Unsigned),
        (Predefined(c"ompi_mpi_short", 0x4c00_0203), Signed),
        (Predefined(c"ompi_mpi_unsigned_short", 0x4c00_0204), Unsigned),
        (Predefined(c"ompi_mpi_signed_char", 0x4c00_0118), Signed),
        (Predefined(c"ompi_mpi_unsigned_char", 0x4c00_0102), Unsigned),
        (Predefined(c"ompi_mpi_int8_t", 0x4c00_0137), Signed),
        (Predefined(c"ompi_mpi_int16_t", 0x4c00_0238), Signed),
        (Predefined(c"ompi_mpi_int32_t", 0x4c00_0439), Signed),
        (Predefined(c"ompi_mpi_int64_t", 0x4c00_083a), Signed),
        (Predefined(c"ompi_mpi_uint8_t", 0x4c00_013b), Unsigned),
        (Predefined(c"ompi_mpi_uint16_t", 0x4c00_023c), Unsigned),
        (Predefined(c"ompi_mpi_uint32_t", 0x4c00_043d), Unsigned),
        (Predefined(c"ompi_mpi_uint64_t", 0x4c00_083e), Unsigned),
        (Predefined(c"ompi_mpi_integer1", 0x4c00_012d), FortranInteger),
        (Predefined(c"ompi_mpi_integer2", 0x4c00_022f), FortranInteger),
        (Predefined(c"ompi_mpi_integer4", 0x4c00_0430), FortranInteger),
        (Predefined(c"ompi_mpi_integer8", 0x4c00_0831), FortranInteger),
        (Predefined(c"ompi_mpi_cplex", 0x4c00_081e), Complex),
        (Predefined(c"ompi_mpi_dblcplex", 0x4c00_1022), Complex),
        (Predefined(c"ompi_mpi_complex16", 0x4c00_102a), Complex),
        (Predefined(c"ompi_mpi_c_float_complex", 0x4c00_0840), Complex),
        (Predefined(c"ompi_mpi_c_double_complex", 0x4c00_1041), Complex),
        (Predefined(c"ompi_mpi_cxx_cplex", 0x4c00_0834), Complex),
        (Predefined(c"ompi_mpi_cxx_dblcplex", 0x4c00_1035), Complex),
    ]
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Sum,
    Max,
    Min,
    Product,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    BitAnd,
    BitOr,
    BitXor,
}

pub const OPERATIONS: [(Predefined, Operation); 10] = [
    (Predefined(c"ompi_mpi_op_sum", 0x5800_0003), Operation::Sum),
    (Predefined(c"ompi_mpi_op_max", 0x5800_0001), Operation::Max),
    (Predefined(c"ompi_mpi_op_min", 0x5800_0002), Operation::Min),
    (Predefined(c"ompi_mpi_op_prod", 0x5800_0004), Operation::Product),
    (Predefined(c"ompi_mpi_op_land", 0x5800_0005), Operation::LogicalAnd),
    (Predefined(c"ompi_mpi_op_lor", 0x5800_0007), Operation::LogicalOr),
    (Predefined(c"ompi_mpi_op_lxor", 0x5800_0009), Operation::LogicalXor),
    (Predefined(c"ompi_mpi_op_band", 0x5800_0006), Operation::BitAnd),
    (Predefined(c"ompi_mpi_op_bor", 0x5800_0008), Operation::BitOr),
    (Predefined(c"ompi_mpi_op_bxor", 0x5800_000a), Operation::BitXor),
];

/// Yields 1 if the number of nonzero operands is in the bit set `TRUE_COUNTS`, and otherwise 0.
struct Logical<const TRUE_COUNTS: u8>;

impl<T: From<bool> + PartialEq, const TRUE_COUNTS: u8> Operator<T> for Logical<TRUE_COUNTS> {
    #[inline]
    fn apply(&self, left: T, right: T) -> T {
        let true_count = u8::from(left != false.into()) + u8::from(right != false.into());
        (TRUE_COUNTS >> true_count & 1 == 1).into()
    }
}

/// Selects the operator for the one of the listed types that has `$size` bytes.
macro_rules! select_by_size {
    ($size:expr, $operator:expr, $($element:ty),+) => {
        match $size {
            $(size if size == size_of::<$element>() => {
                Some(&const { TypedOperator::<$element, _>::new($operator) } as &dyn ByteOperator)
            })+
            _ => None,
        }
    };
}

/// Returns `None` if MPI does not define `operation` for the type, or Trunkline lacks it.
#[inline]
pub fn select_operator(
    class: TypeClass,
    size: usize,
    operation: Operation,
) -> Option<&'static dyn ByteOperator> {
    use TypeClass::*;
    // Wrapping arithmetic and bit operations do not depend on the sign.
    macro_rules! for_unsigned {
        ($operator:expr) => {
            select_by_size!(size, $operator, u8, u16, u32, u64)
        };
    }
    match (operation, class) {
        (Operation::Sum, Real) => select_by_size!(size, Sum, f64, f32),
        (Operation::Sum, Complex) => select_by_size!(size / 2, Sum, f64, f32),
        (Operation::Max, Real) => select_by_size!(size, Max, f64, f32),
        (Operation::Min, Real) => select_by_size!(size, Min, f64, f32),
        (Operation::Product, Real) => select_by_size!(size, Product, f64, f32),
        (_, Real | Complex) => None,
        (Operation::BitAnd, _) => for_unsigned!(BitAnd),
        (Operation::BitOr, _) => for_unsigned!(BitOr),
        (Operation::BitXor, _) => for_unsigned!(BitXor),
        (_, Byte) => None,
        (Operation::Sum, _) => for_unsigned!(Sum),
        (Operation::Product, _) => for_unsigned!(Product),
        (Operation::Max, Unsigned) => for_unsigned!(Max),
        (Operation::Min, Unsigned) => for_unsigned!(Min),
        (Operation::Max, _) => select_by_size!(size, Max, i8, i16, i32, i64),
        (Operation::Min, _) => select_by_size!(size, Min, i8, i16, i32, i64),
        (_, FortranInteger) => None,
        (Operation::LogicalAnd, _) => for_unsigned!(Logical::<0b100>),
        (Operation::LogicalOr, _) => for_unsigned!(Logical::<0b110>),
        (Operation::LogicalXor, _) => for_unsigned!(Logical::<0b010>),
    }
}
