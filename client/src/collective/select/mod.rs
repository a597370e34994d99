//! Argument checks and algorithm selection for each collective.

pub(crate) mod alltoall;
pub(crate) mod broadcast;
pub(crate) mod data_phase;
pub(crate) mod gather;
pub(crate) mod reduce;
