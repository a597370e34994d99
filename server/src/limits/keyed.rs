//! State that exists for each key, such as a user or a destination, only while it is in use.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

/// How long a [`TimedPermit`] counts against its semaphore. A responsive peer needs a few
/// milliseconds.
const TIMED_PERMIT_DURATION: Duration = Duration::from_millis(100);

pub(crate) trait Key: Clone + Eq + Hash + Send + Sync + 'static {}
impl<T: Clone + Eq + Hash + Send + Sync + 'static> Key for T {}

type Entries<K, V> = Arc<Mutex<HashMap<K, Weak<Entry<K, V>>>>>;

/// A map whose entries are removed with their last reference.
pub(crate) struct KeyedState<K: Key, V>(Entries<K, V>);

pub(crate) struct Entry<K: Key, V> {
    key: K,
    value: V,
    entries: Entries<K, V>,
}

impl<K: Key, V> Default for KeyedState<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Key, V> KeyedState<K, V> {
    pub(crate) fn get_or_create(
        &self,
        key: K,
        create_value: impl FnOnce() -> V,
    ) -> Arc<Entry<K, V>> {
        let mut entries = self.0.lock();
        entries.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let entry = Arc::new(Entry {
                key: key.clone(),
                value: create_value(),
                entries: self.0.clone(),
            });
            entries.insert(key, Arc::downgrade(&entry));
            entry
        })
    }
}

impl<K: Key, V> Deref for Entry<K, V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.value
    }
}

impl<K: Key, V> Drop for Entry<K, V> {
    fn drop(&mut self) {
        let mut entries = self.entries.lock();
        // A new entry may have replaced this one since its last reference was dropped.
        if entries.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            entries.remove(&self.key);
        }
    }
}

/// A separate first-in, first-out semaphore for each key.
pub(crate) struct KeyedSemaphore<K: Key> {
    permits_per_key: usize,
    semaphores: KeyedState<K, Arc<Semaphore>>,
}

pub(crate) struct Permit {
    _permit: OwnedSemaphorePermit,
    _semaphore: Arc<dyn Send + Sync>,
}

impl<K: Key> KeyedSemaphore<K> {
    pub(crate) fn new(permits_per_key: usize) -> Self {
        Self { permits_per_key, semaphores: KeyedState::default() }
    }

    pub(crate) async fn acquire(&self, key: K) -> Permit {
        let create_semaphore = || Arc::new(Semaphore::new(self.permits_per_key));
        let semaphore = self.semaphores.get_or_create(key, create_semaphore);
        let permit = Arc::clone(&semaphore.value).acquire_owned().await;
        Permit { _permit: permit.expect("it is never closed"), _semaphore: semaphore }
    }
}

/// Holds permits until it is dropped or [`TIMED_PERMIT_DURATION`] has passed. It paces work that is
/// normally fast, without letting a peer that stalls keep others waiting.
pub(crate) struct TimedPermit {
    _timer: AbortOnDropHandle<()>,
}

impl TimedPermit {
    pub(crate) fn start(permits: impl Send + 'static) -> Self {
        let timer = tokio::spawn(async move {
            tokio::time::sleep(TIMED_PERMIT_DURATION).await;
            drop(permits);
        });
        Self { _timer: AbortOnDropHandle::new(timer) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn keys_are_independent_and_removed_when_unused() {
        let semaphore = KeyedSemaphore::new(1);
        let permit = semaphore.acquire(1).await;
        assert!(tokio::time::timeout(Duration::ZERO, semaphore.acquire(1)).await.is_err());
        drop(semaphore.acquire(2).await);
        let _timed_permit = TimedPermit::start(permit);
        drop(semaphore.acquire(1).await);
        assert!(semaphore.semaphores.0.lock().is_empty());
    }
}
