//! The receiving half of the transports: the rings that lead to this endpoint.

mod direct;
mod service;
mod shm;
mod sink;

use self::direct::DirectReceiver;
use self::service::ServiceReceiver;
use self::shm::ShmReceiver;
pub(crate) use self::sink::{MessageSink, PollBudget};
use super::router::Router;
use crate::session::Session;

pub(crate) struct ReceiveQueues {
    shm: ShmReceiver,
    service: ServiceReceiver,
    direct: DirectReceiver,
}

impl ReceiveQueues {
    pub(crate) fn new(session: &Session, router: &Router) -> Self {
        let (inbox, area) = (router.shm().own_inbox(), router.shm().own_area());
        Self {
            shm: ShmReceiver::new(session, inbox.clone(), area.clone()),
            service: ServiceReceiver::new(area.clone(), router.service().engine_count()),
            direct: DirectReceiver::default(),
        }
    }

    /// Passes waiting messages to `sink`. Returns whether there were any.
    #[inline(always)]
    pub(crate) fn poll(&mut self, sink: &mut impl MessageSink, budget: PollBudget) -> bool {
        let has_local_messages = self.shm.poll(sink, budget);
        // The inboxes come first, as a socket's next message may follow one of theirs.
        has_local_messages
            | self.service.poll(sink, budget)
            | (sink.router_mut().direct().has_connections()
                && self.poll_sockets(sink, budget, has_local_messages))
    }

    #[inline(never)]
    fn poll_sockets(
        &mut self,
        sink: &mut impl MessageSink,
        budget: PollBudget,
        has_local_messages: bool,
    ) -> bool {
        let has_progress = self.direct.poll(sink, budget, has_local_messages);
        if has_progress {
            // Duplicates of what was read must not fill an inbox, as the caller may not poll again.
            self.service.poll(sink, PollBudget::Unlimited);
        }
        has_progress
    }

    /// Makes the next poll read the direct connections. While the endpoint `is_oversubscribed`,
    /// every poll does.
    pub(crate) fn schedule_socket_read(&mut self, is_oversubscribed: bool) {
        self.direct.schedule_read(is_oversubscribed);
    }

    #[inline(always)]
    pub(crate) fn shm(&self) -> &ShmReceiver {
        &self.shm
    }

    #[inline(always)]
    pub(crate) fn shm_mut(&mut self) -> &mut ShmReceiver {
        &mut self.shm
    }

    /// Marks the ports' inboxes, which have been read, as empty for `engine_count` new engines.
    pub(crate) fn reset_ports(&mut self, engine_count: usize) {
        self.service.reset(engine_count);
    }
}
