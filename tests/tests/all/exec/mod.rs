//! `trunkline exec` and its preloaded library.

mod allocator;
mod collectives;
mod command;
