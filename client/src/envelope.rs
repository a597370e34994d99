//! Peers, tags and channels, and the status of a completed operation.

use std::fmt;

/// Another endpoint, or this one.
///
/// In a ranked job it is the rank, and a `usize` converts to it. In an open job it is a number
/// that [`Endpoint::connect`](crate::Endpoint::connect) or a message's arrival assigned. Those
/// count up from zero, so a peer that has been forgotten is never confused with a later one.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub(crate) u32);

impl Peer {
    /// The rank, or the number.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<usize> for Peer {
    #[inline]
    fn from(rank: usize) -> Self {
        Self(rank.try_into().unwrap_or(u32::MAX))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The senders that a receive matches. A rank or a [`Peer`] converts to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// Any endpoint.
    Any,
    /// One endpoint.
    Peer(Peer),
}

impl From<Peer> for Source {
    #[inline]
    fn from(peer: Peer) -> Self {
        Self::Peer(peer)
    }
}

impl From<usize> for Source {
    #[inline]
    fn from(rank: usize) -> Self {
        Self::Peer(rank.into())
    }
}

/// A separate tag space, for a library on top of [`raw`](crate::raw).
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Channel(pub(crate) u8);

impl Channel {
    /// The channel of a message that specifies none.
    pub const DEFAULT: Self = Self(0);
    /// The reply to a request to reconnect.
    pub(crate) const RECONNECT: Self = Self(12);
    /// The messages of collectives.
    pub(crate) const COLLECTIVE: Self = Self(13);
    /// A put to heap memory: the tag is the window and the immediate data the offset.
    pub(crate) const PUT: Self = Self(14);
    /// The data for a get from heap memory: the tag is the operation that waits for it.
    pub(crate) const GET_REPLY: Self = Self(15);

    /// One of the channels 0 to 7.
    pub const fn new(number: u8) -> Self {
        assert!(number < 8);
        Self(number)
    }
}

/// A message's tag, and how it is sent. A plain `u64` converts to it.
///
/// ```
/// # use trunkline::SendTag;
/// let tag = SendTag::new(7).immediate(0xfeed).synchronous();
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SendTag {
    pub(crate) tag: u64,
    pub(crate) immediate: Option<u64>,
    pub(crate) synchronous: bool,
    pub(crate) is_polled: bool,
    pub(crate) channel: Channel,
}

impl SendTag {
    /// An ordinary message with this tag.
    #[inline]
    pub const fn new(tag: u64) -> Self {
        Self {
            tag,
            immediate: None,
            synchronous: false,
            is_polled: false,
            channel: Channel::DEFAULT,
        }
    }

    /// Adds 64 bits that the receiver finds in [`Status::immediate`].
    #[inline]
    #[must_use]
    pub const fn immediate(self, data: u64) -> Self {
        Self { immediate: Some(data), ..self }
    }

    /// Makes the send complete only once a receive has matched it.
    #[inline]
    #[must_use]
    pub const fn synchronous(self) -> Self {
        Self { synchronous: true, ..self }
    }

    /// Declares that the sender polls until the send is complete. A large payload may then be
    /// written by reference, after which its receiver waits for the sender's confirmation.
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub const fn polled(self) -> Self {
        Self { is_polled: true, ..self }
    }

    /// Sends on another channel.
    #[inline]
    #[must_use]
    pub const fn channel(self, channel: Channel) -> Self {
        Self { channel, ..self }
    }
}

impl From<u64> for SendTag {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::new(tag)
    }
}

/// The tags that a receive matches. A plain `u64` converts to it.
///
/// ```
/// # use trunkline::RecvTag;
/// let from_0x100_to_0x1ff = RecvTag::new(0x100).ignoring(0xff);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecvTag {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) channel: Channel,
}

impl RecvTag {
    /// Every tag.
    pub const ANY: Self = Self::new(0).ignoring(u64::MAX);

    /// Exactly this tag.
    #[inline]
    pub const fn new(tag: u64) -> Self {
        Self { tag, ignore: 0, channel: Channel::DEFAULT }
    }

    /// Excludes the bits of `mask` from the comparison.
    #[inline]
    #[must_use]
    pub const fn ignoring(self, mask: u64) -> Self {
        Self { ignore: mask, ..self }
    }

    /// Receives on another channel.
    #[inline]
    #[must_use]
    pub const fn channel(self, channel: Channel) -> Self {
        Self { channel, ..self }
    }
}

impl From<u64> for RecvTag {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::new(tag)
    }
}

/// The result of a successful operation.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Status {
    /// The other endpoint: a received message's sender, or else the operation's target.
    pub source: Peer,
    /// The message's tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Its immediate data. For an atomic, the previous value.
    pub immediate: Option<u64>,
}

impl Status {
    #[inline(always)]
    pub(crate) fn for_send(to: Peer, tag: SendTag, len: usize) -> Self {
        Self { source: to, tag: tag.tag, len, immediate: tag.immediate }
    }

    /// The length in elements of `T`.
    pub fn count<T>(&self) -> usize {
        self.len / size_of::<T>()
    }
}
