//! The element types of buffers.

use std::ffi::CStr;
use std::fmt;

/// An element's kind, with its size in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Datatype {
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Complex(usize),
    Bfloat16,
    Bool,
    /// Anything else, which can be moved but not reduced.
    Opaque,
}

impl Datatype {
    /// From a format of the `struct` module.
    pub(super) fn from_format(format: &CStr, item_bytes: usize) -> Self {
        let native_order = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let code = match format.to_bytes() {
            [order, code @ ..] if [b'@', b'=', native_order].contains(order) => code,
            code => code,
        };
        match code {
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => Self::Unsigned(item_bytes),
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Self::Signed(item_bytes),
            [b'e' | b'f' | b'd'] => Self::Float(item_bytes),
            [b'Z', b'e' | b'f' | b'd'] | [b'F' | b'D'] => Self::Complex(item_bytes),
            [b'?'] => Self::Bool,
            _ => Self::Opaque,
        }
    }

    /// From a `DLDataTypeCode`.
    pub(super) fn from_dlpack_code(code: u8, item_bytes: usize) -> Self {
        match code {
            0 => Self::Signed(item_bytes),
            1 => Self::Unsigned(item_bytes),
            2 => Self::Float(item_bytes),
            4 if item_bytes == 2 => Self::Bfloat16,
            5 => Self::Complex(item_bytes),
            6 if item_bytes == 1 => Self::Bool,
            _ => Self::Opaque,
        }
    }
}

impl fmt::Display for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsigned(bytes) => write!(f, "uint{}", 8 * bytes),
            Self::Signed(bytes) => write!(f, "int{}", 8 * bytes),
            Self::Float(bytes) => write!(f, "float{}", 8 * bytes),
            Self::Complex(bytes) => write!(f, "complex{}", 8 * bytes),
            Self::Bfloat16 => f.write_str("bfloat16"),
            Self::Bool => f.write_str("bool"),
            Self::Opaque => f.write_str("the buffer's element type"),
        }
    }
}
