//! `trunkline._native`, the extension module under the `trunkline` Python package.
//!
//! `endpoint` and `group` start operations, and return a `request` for each. `progress` shares the
//! library's endpoint between Python's threads and a progress thread. `memory` keeps Python objects'
//! memory valid meanwhile.
//!
//! The endpoint's lock is taken only with the GIL released, and no Python code runs under it.
#![allow(unsafe_code, reason = "it is a foreign interface")]

mod endpoint;
mod error;
mod group;
mod interrupt;
mod memory;
mod operator;
mod progress;
mod request;
mod values;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<memory::Pointer>()?;
    module.add_class::<memory::Region>()?;
    module.add_class::<request::CompletionQueue>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<values::Address>()?;
    module.add_class::<values::Departure>()?;
    module.add_class::<values::Handle>()?;
    module.add_class::<values::Status>()
}
