//! The immutable values that Python sees: addresses, handles, statuses and departures.

use std::hash::{Hash, Hasher};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};
use trunkline::Ending;

use crate::error::convert_error;

/// Defines the methods of a class that converts to and from bytes and text.
macro_rules! define_serializable {
    ($class:ident { $($methods:tt)* }) => {
        #[pymethods]
        impl $class {
            #[new]
            fn new(value: &Bound<'_, PyAny>) -> PyResult<Self> {
                let result = match value.extract::<String>() {
                    Ok(text) => text.parse::<trunkline::$class>(),
                    Err(_) => trunkline::$class::from_bytes(&value.extract::<Vec<u8>>()?),
                };
                result.map(Self).map_err(|error| convert_error(value.py(), error.into()))
            }

            fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
                PyBytes::new(py, &self.0.to_bytes())
            }

            fn __str__(&self) -> String {
                self.0.to_text()
            }

            fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
                (py.get_type::<Self>(), (self.0.to_text(),))
            }

            $($methods)*
        }
    };
}

/// Identifies an endpoint on any node. `Address(text)` and `Address(data)` read what `str` and
/// `bytes` return for it.
#[pyclass(frozen, eq, hash, module = "trunkline")]
#[derive(PartialEq, Hash)]
pub(crate) struct Address(pub(crate) trunkline::Address);

define_serializable!(Address {
    /// The id of its node's service.
    #[getter]
    fn node_id(&self) -> u64 {
        self.0.id().node.0
    }

    /// The hosts and ports at which other nodes reach that service, best first.
    #[getter]
    fn service_addresses(&self) -> Vec<(String, u16)> {
        self.0.contact().sockets().map(|socket| (socket.ip().to_string(), socket.port())).collect()
    }

    fn __repr__(&self) -> String {
        format!("<Address of {}>", self.0)
    }
});

/// Gives access to a window. `Handle(text)` and `Handle(data)` read what `str` and `bytes` return
/// for it.
#[pyclass(frozen, eq, hash, module = "trunkline")]
#[derive(PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) trunkline::Handle);

impl Hash for Handle {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bytes().hash(state);
    }
}

define_serializable!(Handle {
    /// The endpoint that exposed the window.
    #[getter]
    fn owner(&self) -> Address {
        Address(self.0.owner())
    }

    /// The window's length in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<Handle for {} bytes of {}>", self.0.len(), self.0.owner())
    }
});

/// Describes a message.
#[pyclass(frozen, get_all, module = "trunkline")]
pub(crate) struct Status {
    /// The other endpoint: the sender of a received message.
    source: usize,
    tag: u64,
    /// The message's length in bytes.
    nbytes: usize,
    immediate: Option<u64>,
}

impl From<trunkline::Status> for Status {
    fn from(trunkline::Status { source, tag, len, immediate }: trunkline::Status) -> Self {
        Self { source: source.index(), tag, nbytes: len, immediate }
    }
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        let Self { source, tag, nbytes, immediate } = self;
        let immediate = immediate.map_or("None".into(), |immediate| immediate.to_string());
        format!("Status(source={source}, tag={tag}, nbytes={nbytes}, immediate={immediate})")
    }
}

/// The event that a peer of an open job is gone.
#[pyclass(frozen, module = "trunkline")]
pub(crate) struct Departure(pub(crate) trunkline::Departure);

#[pymethods]
impl Departure {
    #[getter]
    fn peer(&self) -> usize {
        self.0.peer.index()
    }

    #[getter]
    fn ending(&self) -> &'static str {
        match self.0.ending {
            Ending::Left => "left",
            Ending::Died => "died",
            Ending::Lost => "unreachable",
        }
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Departure: {}>", self.0)
    }
}
