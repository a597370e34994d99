//! What a message matches on, and what a receive accepts.

use crate::{Channel, Peer, RecvTag, Source};

/// What a message matches on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Envelope {
    pub(crate) source: Peer,
    pub(crate) channel: Channel,
    pub(crate) tag: u64,
}

/// The parts of an envelope that a pattern ignores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct WildcardMask {
    is_any_source: bool,
    ignored_tag_bits: u64,
}

impl WildcardMask {
    /// `envelope` with those parts cleared.
    #[inline]
    pub(super) fn apply(self, envelope: Envelope) -> Envelope {
        let source = if self.is_any_source { Peer::default() } else { envelope.source };
        Envelope { source, tag: envelope.tag & !self.ignored_tag_bits, ..envelope }
    }
}

/// The envelopes that a receive accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub(super) mask: WildcardMask,
    pub(super) key: Envelope,
}

impl Pattern {
    #[inline]
    pub(crate) fn new(source: Source, tag: RecvTag) -> Self {
        let (is_any_source, source) = match source {
            Source::Any => (true, Peer::default()),
            Source::Peer(peer) => (false, peer),
        };
        let mask = WildcardMask { is_any_source, ignored_tag_bits: tag.ignore };
        Self { mask, key: mask.apply(Envelope { source, channel: tag.channel, tag: tag.tag }) }
    }

    #[inline]
    pub(crate) fn source(&self) -> Source {
        if self.mask.is_any_source { Source::Any } else { Source::Peer(self.key.source) }
    }

    #[inline]
    pub(crate) fn matches(&self, envelope: Envelope) -> bool {
        self.mask.apply(envelope) == self.key
    }
}
