//! Commands from other threads to an engine's verbs transport: a standard channel plus an eventfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::Error;
use super::cache::EntryId;
use super::connection::ConnectionSerial;
use super::lane::RdmaLane;
use super::layout::PoolKind;
use super::path::Path;
use super::port_selection::PortSelection;
use super::queues::{DeviceQueues, PoolBlock};
use super::rails::{BulkLaneId, BulkLaneState};
use super::sys::{DeviceEvent, MemoryRegion};

pub enum VerbsCommand {
    /// Adds a connection whose handshake is in progress. The engine owns its lanes from their
    /// creation, because their completions arrive on the engine's completion queues.
    AddPending(ConnectionSerial),
    /// The handshake of this pending connection was abandoned.
    CancelPending(ConnectionSerial),
    AddFrameLanes(ConnectionSerial, Vec<RdmaLane>, Box<Path>),
    AddBulkLane(ConnectionSerial, Box<RdmaLane>, Arc<BulkLaneState>),
    /// The verdict on probed bulk lanes, which both nodes have.
    ActivateLanes {
        serial: ConnectionSerial,
        active_ids: Vec<BulkLaneId>,
        unused_ids: Vec<BulkLaneId>,
    },
    /// These bulk lanes have got no verdict here, though they may have on the peer.
    AbandonLanes(ConnectionSerial, Vec<BulkLaneId>),
    /// For each queue pair of this closing group, whether it has been stopped.
    Stopped(usize, Vec<bool>),
    /// The queue pairs of this closing group have been destroyed.
    Destroyed(usize),
    /// With the time that the registration took.
    Registered(EntryId, io::Result<MemoryRegion>, Duration),
    PoolGrown(Arc<DeviceQueues>, PoolKind, Result<PoolBlock, Error>),
    /// An event of the adapter with this id.
    Event(usize, DeviceEvent),
    /// The usable ports have changed, or an adapter has failed.
    PortsChanged(Arc<PortSelection>),
    /// Another thread has found no memory to pin.
    EvictIdleChunks,
    /// Sets the maximum number of cached chunks for each job and each user.
    SetCacheLimits {
        job: usize,
        user: usize,
    },
}

/// An eventfd that one thread signals to wake another.
pub struct WakeEvent(OwnedFd);

impl WakeEvent {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn signal_event(&self) {
        // The write fails only if the eventfd is already signalled.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for WakeEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Clone)]
pub struct CommandSender {
    sender: mpsc::Sender<VerbsCommand>,
    pub wake_event: Arc<WakeEvent>,
}

impl CommandSender {
    pub fn new() -> io::Result<(Self, mpsc::Receiver<VerbsCommand>)> {
        let (sender, receiver) = mpsc::channel();
        Ok((Self { sender, wake_event: Arc::new(WakeEvent::new()?) }, receiver))
    }

    /// Queues `command` and wakes the engine. The command is dropped if the engine has stopped.
    pub fn send(&self, command: VerbsCommand) {
        if self.sender.send(command).is_ok() {
            self.wake_event.signal_event();
        }
    }
}
