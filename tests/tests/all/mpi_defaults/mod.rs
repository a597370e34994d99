//! The settings of `trunkline env`: legal programs work under them, and the user's own survive.

mod forwarding;
mod programs;
mod variables;
