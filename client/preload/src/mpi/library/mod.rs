//! The program's MPI library: its symbols, its ABI, and the calls that this library makes itself.

pub mod abi;
mod calls;
pub mod symbol;

pub use self::abi::{Abi, Handle};
pub use self::calls::{Derivation, Library, TypedBuffer};
