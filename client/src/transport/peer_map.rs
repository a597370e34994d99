//! The index of a peer, and a table of per-peer state by that index.

/// A peer's index in the peer table. It is also the id of its flow, and is reused once the peer
/// has been forgotten.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct PeerIndex(pub(crate) u32);

/// One component's state for each peer.
pub(crate) struct PeerMap<T>(Vec<Option<T>>);

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PeerMap<T> {
    #[inline(always)]
    pub(crate) fn get(&self, peer: PeerIndex) -> Option<&T> {
        self.0.get(peer.0 as usize)?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, peer: PeerIndex) -> Option<&mut T> {
        self.0.get_mut(peer.0 as usize)?.as_mut()
    }

    #[inline]
    pub(crate) fn get_or_default(&mut self, peer: PeerIndex) -> &mut T
    where
        T: Default,
    {
        self.get_entry(peer).get_or_insert_default()
    }

    pub(crate) fn insert(&mut self, peer: PeerIndex, value: T) {
        *self.get_entry(peer) = Some(value);
    }

    pub(crate) fn remove(&mut self, peer: PeerIndex) -> Option<T> {
        self.0.get_mut(peer.0 as usize)?.take()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (PeerIndex, &T)> {
        (0..).zip(&self.0).filter_map(|(index, entry)| Some((PeerIndex(index), entry.as_ref()?)))
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (PeerIndex, &mut T)> {
        let entries = (0..).zip(&mut self.0);
        entries.filter_map(|(index, entry)| Some((PeerIndex(index), entry.as_mut()?)))
    }

    #[inline]
    fn get_entry(&mut self, peer: PeerIndex) -> &mut Option<T> {
        let index = peer.0 as usize;
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        &mut self.0[index]
    }
}

/// Like [`PeerMap`], for large state that few of the peers have. A vacant index takes one word.
pub(crate) struct SparsePeerMap<T>(PeerMap<Box<T>>);

impl<T> Default for SparsePeerMap<T> {
    fn default() -> Self {
        Self(PeerMap::default())
    }
}

impl<T> SparsePeerMap<T> {
    #[inline(always)]
    pub(crate) fn get(&self, peer: PeerIndex) -> Option<&T> {
        self.0.get(peer).map(Box::as_ref)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, peer: PeerIndex) -> Option<&mut T> {
        self.0.get_mut(peer).map(Box::as_mut)
    }

    pub(crate) fn insert(&mut self, peer: PeerIndex, value: T) {
        self.0.insert(peer, Box::new(value));
    }

    pub(crate) fn remove(&mut self, peer: PeerIndex) -> Option<T> {
        self.0.remove(peer).map(|value| *value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (PeerIndex, &T)> {
        self.0.iter().map(|(peer, value)| (peer, value.as_ref()))
    }
}
