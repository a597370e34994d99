//! The thread that owns the [`DeviceTable`]. It forwards the adapters' asynchronous events to the
//! engines, and publishes every change of the table.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Adapters;
use super::command_queue::{VerbsCommand, WakeEvent};
use super::device::OpenDevice;
use super::device_table::DeviceTable;
use super::sys::DeviceEvent;

/// How often it looks for changes that raise no event.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Its thread ends when it is dropped.
pub struct Monitor(Arc<WakeEvent>);

impl Monitor {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(WakeEvent::new()?)))
    }

    pub fn start(&self, adapters: &Arc<Adapters>, table: DeviceTable) -> io::Result<()> {
        let (adapters, stop_event) = (Arc::downgrade(adapters), self.0.clone());
        let thread_main = move || monitor_devices(&adapters, table, &stop_event);
        std::thread::Builder::new().name("rdma-monitor".into()).spawn(thread_main).map(drop)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.0.signal_event();
    }
}

fn monitor_devices(adapters: &Weak<Adapters>, mut table: DeviceTable, stop_event: &WakeEvent) {
    let mut refresh_time = Instant::now() + REFRESH_INTERVAL;
    loop {
        let devices = table.list_devices();
        let poll_fds = devices.iter().map(|device| PollFd::new(&*device.context, PollFlags::IN));
        let mut poll_fds: Vec<_> =
            poll_fds.chain([PollFd::new(stop_event, PollFlags::IN)]).collect();
        let timeout = Timespec::try_from(refresh_time.saturating_duration_since(Instant::now()));
        // After EINTR no descriptor is ready, which is harmless.
        let _ = poll(&mut poll_fds, timeout.ok().as_ref());
        let Some(adapters) = adapters.upgrade() else { return };
        let mut needs_refresh = Instant::now() >= refresh_time;
        for (device, poll_fd) in devices.iter().zip(&poll_fds) {
            if poll_fd.revents().intersects(PollFlags::ERR | PollFlags::HUP) {
                device.failure_flag.store(true, Relaxed);
            }
            if !poll_fd.revents().is_empty() && forward_events(device, &adapters) {
                table.mark_stale(device.id);
                needs_refresh = true;
            }
        }
        if needs_refresh {
            table.refresh();
            adapters.publish_devices(&table);
            refresh_time = Instant::now() + REFRESH_INTERVAL;
        }
    }
}

/// Returns whether the adapter has failed, or its ports have changed.
fn forward_events(device: &OpenDevice, adapters: &Adapters) -> bool {
    let mut have_ports_changed = false;
    while !device.failure_flag.load(Relaxed) {
        match device.context.take_event() {
            Ok(None) => return have_ports_changed,
            Ok(Some(DeviceEvent::Other)) => {}
            Ok(Some(DeviceEvent::PortChanged)) => have_ports_changed = true,
            Ok(Some(DeviceEvent::Fatal)) | Err(_) => device.failure_flag.store(true, Relaxed),
            Ok(Some(event)) => adapters.broadcast_command(|| VerbsCommand::Event(device.id, event)),
        }
    }
    true
}
