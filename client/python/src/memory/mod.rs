//! The memory of Python objects, and regions as Python objects.

mod buffer;
mod datatype;
mod dlpack;
mod region;

pub(crate) use self::buffer::{Access, Pointer, PythonBuffer, RawBytes};
pub(crate) use self::datatype::Datatype;
pub(crate) use self::region::Region;
