//! The driver's matching channels that the provider uses. A receive matches only its own channel.

use trunkline::raw::Channel;

use crate::abi::FI_MSG;

const TAGGED: Channel = Channel::DEFAULT;
const UNTAGGED: Channel = Channel::new(1);
/// Carries the remote CQ data of RMA writes.
pub const REMOTE_CQ_DATA: Channel = Channel::new(2);
/// Carries the notices of [`BacklogControl`](crate::workarounds::open_mpi::BacklogControl). The tag
/// is 1 while their sender is congested.
pub const BACKLOG_NOTICES: Channel = Channel::new(3);
pub const ALL_CHANNELS: [Channel; 3] = [TAGGED, UNTAGGED, REMOTE_CQ_DATA];

/// `message_kind` is `FI_MSG` or `FI_TAGGED`.
#[inline]
pub const fn get_channel(message_kind: u64) -> Channel {
    if message_kind == FI_MSG { UNTAGGED } else { TAGGED }
}
