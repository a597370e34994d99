//! Pushes a payload to another node, as fragments that directly follow its RTS.
//!
//! They take the path of eager messages, so they arrive on the first network crossing. The receiver
//! charges those of an unexpected message to `unexpected_limit`, and a paused sender pushes
//! nothing.

use trunkline_proto::message::Header;
use zerocopy::IntoBytes;

use super::context::ProtocolContext;
use super::wire::{FRAGMENT, Rts};
use crate::memory::SendBuffer;
use crate::transport::{Payload, PeerIndex, Transport};

/// The fragments of one message. Three of the largest size fit an inbox and the window of a flow.
pub(super) const MAX_FRAGMENTS: usize = 3;

/// The offset and length of each fragment of `len` bytes.
fn split_fragments(
    len: usize,
    fragment_bytes: usize,
) -> impl Iterator<Item = (usize, usize)> + Clone {
    (0..len).step_by(fragment_bytes).map(move |offset| (offset, fragment_bytes.min(len - offset)))
}

/// Whether an RTS and `len` pushed bytes can be written now. Fragments are never queued, so they
/// need no state, and the caller's buffer is not read after [`push_payload`].
pub(super) fn can_push<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    len: usize,
) -> bool {
    let lens = split_fragments(len, context.settings.inline_bytes)
        .map(|(_, len)| len)
        .chain([size_of::<Rts>()]);
    !context.queues.has_messages(peer)
        && !context.transport.is_paused_by(peer)
        && context.transport.has_space_for(peer, lens)
}

/// Writes `rts` and `data`, after [`can_push`] has allowed it.
pub(super) fn push_payload<T: Transport>(
    context: &mut ProtocolContext<T>,
    peer: PeerIndex,
    header: Header,
    rts: Rts,
    data: SendBuffer,
) {
    let fragment_count = (rts.pushed_len as usize).div_ceil(context.settings.inline_bytes);
    context.transport.cork_messages(peer, fragment_count);
    let mut is_written = context.try_write(
        peer,
        header,
        Payload { prefix: rts.as_bytes(), data: SendBuffer::EMPTY },
    );
    let header = Header { kind: FRAGMENT, tag: rts.send_id, ..Header::default() };
    for (offset, len) in split_fragments(data.len(), context.settings.inline_bytes) {
        is_written &=
            context.try_write(peer, header, Payload { prefix: &[], data: data.slice(offset, len) });
    }
    assert!(is_written, "the transport refused {} bytes that it had space for", rts.pushed_len);
}
