//! The epoll on which an engine sleeps: completion channels, the command eventfd and a timer.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::command_queue::WakeEvent;

/// The epoll token of a completion channel is its adapter's id.
const COMMAND_TOKEN: u64 = u64::MAX;
const TIMER_TOKEN: u64 = u64::MAX - 1;

pub struct WaitSet {
    command_event: Arc<WakeEvent>,
    timer: OwnedFd,
    epoll: OwnedFd,
}

impl WaitSet {
    pub fn new(command_event: Arc<WakeEvent>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let set = Self { command_event, timer, epoll };
        set.add_descriptor(COMMAND_TOKEN, set.command_event.as_fd())?;
        set.add_descriptor(TIMER_TOKEN, set.timer.as_fd())?;
        Ok(set)
    }

    fn add_descriptor(&self, token: u64, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let data = epoll::EventData::new_u64(token);
        Ok(epoll::add(&self.epoll, descriptor, data, epoll::EventFlags::IN)?)
    }

    pub fn add_channel(&self, device: usize, channel: BorrowedFd<'_>) -> io::Result<()> {
        self.add_descriptor(device as u64, channel)
    }

    /// The channel of a removed adapter is in error for ever, and would end every sleep.
    pub fn remove_channel(&self, channel: BorrowedFd<'_>) {
        // It fails if the channel has been removed already.
        let _ = epoll::delete(&self.epoll, channel);
    }

    /// Makes the set readable once, after `timeout`.
    pub fn start_timer(&self, timeout: Duration) -> io::Result<()> {
        let it_value = Timespec::try_from(timeout).expect("the timeout fits in a timespec");
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }

    /// Resets the eventfd and the timer, and calls `on_channel_ready` with the id of each adapter
    /// whose completion channel is ready, and whether that is in error. It does not block.
    pub fn consume_events(&self, mut on_channel_ready: impl FnMut(usize, bool)) {
        let mut buffer = [MaybeUninit::uninit(); 16];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut buffer, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            let descriptor = match event.data.u64() {
                COMMAND_TOKEN => self.command_event.as_fd(),
                TIMER_TOKEN => self.timer.as_fd(),
                device => {
                    let (flags, errors) =
                        (event.flags, epoll::EventFlags::ERR | epoll::EventFlags::HUP);
                    on_channel_ready(device as usize, flags.intersects(errors));
                    continue;
                }
            };
            // The value is not needed: the next poll finds the command or the expired drain.
            let _ = rustix::io::read(descriptor, &mut [0; 8]);
        }
    }
}

impl AsFd for WaitSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
