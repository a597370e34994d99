//! Reads the messages of direct connections, and decides how often that is worth a system call.

use trunkline_proto::message::unpack;

use super::sink::{MessageSink, PollBudget};

/// After this many polls that found messages only in shared memory,
const LOCAL_PHASE_LENGTH: u32 = 16;
/// one poll in this many reads the sockets.
const LOCAL_PHASE_INTERVAL: u32 = 256;

#[derive(Default)]
pub(super) struct DirectReceiver {
    /// The polls with messages from this node since a socket last had data.
    local_poll_count: u32,
    /// The polls until the sockets are read again.
    skip_count: u32,
    /// Whether polls are separated by yields, which cost more than a read.
    is_oversubscribed: bool,
}

impl DirectReceiver {
    pub(super) fn schedule_read(&mut self, is_oversubscribed: bool) {
        (self.skip_count, self.is_oversubscribed) = (0, is_oversubscribed);
    }

    /// `has_local_messages` says whether this poll has found messages from this node.
    #[inline]
    pub(super) fn poll(
        &mut self,
        sink: &mut impl MessageSink,
        budget: PollBudget,
        has_local_messages: bool,
    ) -> bool {
        self.local_poll_count = self.local_poll_count.saturating_add(has_local_messages.into());
        if self.skip_count > 0 {
            self.skip_count -= 1;
            return false;
        }
        let mut has_progress = false;
        for key in sink.router_mut().direct().list_readable() {
            has_progress |= drain_connection(sink, key, budget);
        }
        if has_progress {
            self.local_poll_count = 0;
        } else if self.local_poll_count >= LOCAL_PHASE_LENGTH && !self.is_oversubscribed {
            // The phase lasts only while local messages keep coming.
            (self.skip_count, self.local_poll_count) =
                (LOCAL_PHASE_INTERVAL, LOCAL_PHASE_LENGTH - 1);
        }
        has_progress
    }
}

#[inline]
fn drain_connection(sink: &mut impl MessageSink, key: usize, budget: PollBudget) -> bool {
    let checkpoint = sink.get_checkpoint();
    let (peer, mut pass) = sink.router_mut().direct_mut().start_pass(key);
    while let (direct, service) = sink.router_mut().split_remote()
        && let Some(range) = direct.read_message(key, &mut pass, service)
    {
        if let Ok((header, payload)) = unpack(&mut pass.buffer.get_bytes(range)) {
            sink.handle_message(peer, &header, payload);
        }
        if budget == PollBudget::UntilSatisfied && sink.is_satisfied(checkpoint) {
            pass.stop_reading();
        }
    }
    let (direct, service) = sink.router_mut().split_remote();
    direct.finish_pass(key, pass, service)
}
