//! Adopts replay logs: the messages that an endpoint wrote to a direct connection join their flow,
//! and are sent through the trunk. The receiver drops those that it has already.

use trunkline_proto::Malformed;
use trunkline_proto::ids::{EndpointId, FlowId, SequenceNumber};
use trunkline_proto::limits::MAX_DIRECT_CONNECTIONS;
use trunkline_proto::shm::{LogState, REPLAY_LOG_CAPACITY};

use super::outbound::OutboundFlowTable;
use super::tables::Tables;
use crate::core::common::keys::PortKey;

/// Freezes the logs of the flows from `port` to `receiver`, or with `None` those of all its flows.
///
/// The caller must then execute the port's queued commands, whose messages precede those of the
/// logs, and call [`adopt_frozen_logs`].
pub(crate) fn freeze_logs(
    port: PortKey,
    receiver: Option<EndpointId>,
    outbound: &OutboundFlowTable,
    tables: &mut Tables,
) {
    let Tables { ports, trunks, .. } = tables;
    for index in 0..MAX_DIRECT_CONNECTIONS {
        let Some(state) = ports[port].get_replay_log(index).read_state() else { continue };
        let flow = ports[port].find_flow(state.flow).and_then(|key| outbound.get(key));
        let is_selected = receiver.is_none_or(|receiver| {
            flow.is_some_and(|flow| flow.get_receiver_id(trunks) == receiver)
        });
        if is_selected {
            ports[port].get_replay_log(index).freeze();
        }
    }
}

/// Adopts the logs that [`freeze_logs`] has frozen, unless a command has done so since.
pub(crate) fn adopt_frozen_logs(
    port: PortKey,
    outbound: &mut OutboundFlowTable,
    tables: &mut Tables,
) -> Result<(), Malformed> {
    for index in 0..MAX_DIRECT_CONNECTIONS {
        if tables.ports[port].get_replay_log(index).is_frozen() {
            adopt_log(port, index, outbound, tables)?;
        }
    }
    Ok(())
}

/// Executes `Command::Resync`. If this engine has adopted the log by itself, the endpoint may be
/// using it again, for another flow or with a later `end`.
pub(crate) fn resync_flow(
    port: PortKey,
    (flow, end): (FlowId, SequenceNumber),
    index: usize,
    outbound: &mut OutboundFlowTable,
    tables: &mut Tables,
) -> Result<(), Malformed> {
    // The endpoint can release and reuse the log of a closed flow at any time.
    let is_open = tables.ports[port].find_flow(flow).is_some();
    match tables.ports[port].get_replay_log(index).read_state() {
        Some(state) if is_open && (state.flow, state.get_end()) == (flow, end) => {
            adopt_log(port, index, outbound, tables)
        }
        _ => Ok(()),
    }
}

fn adopt_log(
    port: PortKey,
    index: usize,
    outbound: &mut OutboundFlowTable,
    tables: &mut Tables,
) -> Result<(), Malformed> {
    let Some(LogState { flow, first, count }) = tables.ports[port].get_replay_log(index).freeze()
    else {
        return Ok(());
    };
    if count > REPLAY_LOG_CAPACITY {
        return Err(Malformed::new("the number of messages in a replay log", count));
    }
    // The endpoint releases the log of a flow that has ended.
    let Some(key) = tables.ports[port].find_flow(flow) else { return Ok(()) };
    outbound.skip_delivered_messages(key, first);
    for sequence in (0..count).map(|distance| first.wrapping_add(distance)) {
        let message = tables.ports[port].get_replay_log(index).read_message(sequence)?;
        outbound.submit_message(port, flow, message, true, tables)?;
    }
    tables.ports[port].get_replay_log(index).release();
    Ok(())
}
