//! The lowest layer of the core: the types that every component uses.

pub(super) mod command;
pub(super) mod context;
pub(super) mod event;
pub(super) mod keys;
pub(super) mod rate_cap;
pub(super) mod report;
pub(super) mod settings;
pub(super) mod timers;
