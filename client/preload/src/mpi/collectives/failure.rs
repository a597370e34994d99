//! Why a collective that Trunkline has started has no result.

use trunkline::Error;

pub enum Failure {
    /// All ranks get this before any data has moved, and pass the call on.
    Declined,
    /// `MPI_Pack` or `MPI_Unpack` has failed.
    Packing,
    Trunkline(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            // MPI libraries tolerate some mismatches, such as a receive buffer that is too long.
            Error::Mismatch(_) => Self::Declined,
            error => Self::Trunkline(error),
        }
    }
}
