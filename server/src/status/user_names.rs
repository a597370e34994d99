//! [`UserNames`] caches the names of user ids. A directory service can take seconds to answer, so
//! no caller waits for a look-up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const REFRESH_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct UserNames {
    /// Each name, and when its last look-up started.
    names: Arc<Mutex<HashMap<u32, (String, Instant)>>>,
    /// A directory service that hangs then holds only one thread.
    lookup_lock: Arc<tokio::sync::Mutex<()>>,
}

impl UserNames {
    /// The cached name of `uid`, which is empty until the look-up that this starts has found one.
    pub(super) fn get_name(&self, uid: u32) -> String {
        let mut names = self.names.lock();
        let entry = names.get(&uid);
        let name = entry.map(|(name, _)| name.clone()).unwrap_or_default();
        if entry.is_none_or(|(_, time)| time.elapsed() > REFRESH_INTERVAL) {
            names.insert(uid, (name.clone(), Instant::now()));
            let (names, lookup_lock) = (self.names.clone(), self.lookup_lock.clone());
            tokio::spawn(async move {
                let _guard = lookup_lock.lock().await;
                let user = tokio::task::spawn_blocking(move || uzers::get_user_by_uid(uid)).await;
                if let Ok(Some(user)) = user {
                    names
                        .lock()
                        .insert(uid, (user.name().to_string_lossy().into(), Instant::now()));
                }
            });
        }
        name
    }
}
