//! The RDMA transport: reliable connected queue pairs on SRQs that all jobs share.
//!
//! | Thread | Work | Modules |
//! |---|---|---|
//! | one monitor | opens adapters, reads their events and ports | `monitor`, `device_table`, `sysfs`, `port_selection` |
//! | control plane | pairs ports; makes, connects and probes lanes | `handshake`, `pairing`, `candidate`, `probe`, `device`, `queues` |
//! | each engine | posts work requests, polls completions, schedules rails | `transport`, which owns `connection_table`, `pools`, `frame_sender`, `ring_table`, `bulk` and `command_handler`, and lends them to `completion_handler` |
//! | each engine's two workers | register memory; stop and destroy queue pairs | `worker` |
//!
//! An engine makes no control verb, as any may be a firmware command. Other threads reach it through
//! its `command_queue`. `sizing`, `layout`, `port_selection`, `path`, `pairing`, `rail_scheduler`,
//! `cache` and `eager` do no I/O, and `sys` contains all `unsafe` code.

mod adapters;
mod budget;
mod bulk;
mod cache;
mod candidate;
mod classes;
mod closing;
mod command_handler;
mod command_queue;
mod completion_handler;
mod connection;
mod connection_table;
mod counters;
mod device;
mod device_table;
mod eager;
mod error;
mod frame_sender;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod inline_test;
mod lane;
mod layout;
mod messages;
mod monitor;
mod pairing;
#[cfg(test)]
mod pairing_tests;
mod parallel;
mod path;
mod pools;
mod port_selection;
mod probe;
mod probe_history;
mod queues;
mod rail_scheduler;
#[cfg(test)]
mod rail_scheduler_tests;
mod rails;
mod receive_pool;
mod ring_table;
mod send_pool;
mod settings;
mod sizing;
mod status;
mod sys;
mod sysfs;
mod transport;
mod wait_set;
mod worker;

pub use self::adapters::Adapters;
pub use self::classes::{Class, ReceiveQueues};
pub use self::error::Error;
pub use self::handshake::{Handshake, Lanes};
pub use self::layout::PinnedEstimate;
pub use self::port_selection::SkippedPort;
pub use self::rails::{RailSet, RailStatus};
pub use self::settings::Settings;
pub use self::sizing::{Sizing, SizingError};
pub use self::status::{ClassStatus, DeviceStatus, PortStatus, Status};
pub use self::sys::{DeviceLimits, allow_destruction_after_removal};
pub use self::transport::{INJECTED_FAILURE, Verbs};
