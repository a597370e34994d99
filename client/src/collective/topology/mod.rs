//! Group membership and rank placement.

pub(super) mod dedicated;
pub(super) mod layout;
pub(super) mod relays;
pub(super) mod subgroup;
