//! The keys by which components refer to each other's entries.

use slotmap::{Key, KeyData, new_key_type};
use trunkline_proto::wire::Token;

new_key_type! {
    pub(crate) struct JobKey;
    pub(crate) struct PortKey;
    pub(crate) struct FlowKey;
    pub(crate) struct OperationKey;
    pub(crate) struct GatherKey;
    pub(crate) struct TrunkKey;
}

/// Encodes `key` for a peer. Keys have generations, so a stale token matches no entry.
pub(crate) fn encode_token(key: impl Key) -> Token {
    Token(key.data().as_ffi())
}

pub(crate) fn decode_token<K: Key>(token: Token) -> K {
    KeyData::from_ffi(token.0).into()
}
