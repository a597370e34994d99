//! Blocking calls whose duration a user controls. Each user gets a bounded number of threads.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use super::keyed::KeyedSemaphore;

const LOOKUPS_PER_HOST: usize = 2;
const LOOKUPS_PER_USER: usize = 32;
const SEGMENT_CALLS_PER_USER: usize = 8;

pub(crate) struct BlockingCalls {
    lookups_by_host: KeyedSemaphore<(u32, String)>,
    lookups_by_user: KeyedSemaphore<u32>,
    segment_calls: KeyedSemaphore<u32>,
}

impl Default for BlockingCalls {
    fn default() -> Self {
        Self {
            lookups_by_host: KeyedSemaphore::new(LOOKUPS_PER_HOST),
            lookups_by_user: KeyedSemaphore::new(LOOKUPS_PER_USER),
            segment_calls: KeyedSemaphore::new(SEGMENT_CALLS_PER_USER),
        }
    }
}

impl BlockingCalls {
    pub(crate) async fn look_up_host(
        &self,
        uid: u32,
        host: &str,
        port: u16,
    ) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = host.parse::<IpAddr>() {
            return Ok(vec![(address, port).into()]);
        }
        let target = (host.to_owned(), port);
        self.run_lookup(uid, host, move || Ok(target.to_socket_addrs()?.collect())).await
    }

    /// Runs `call`, which asks a name service about `host` for user `uid`.
    pub(crate) async fn run_lookup<T: Send + 'static>(
        &self,
        uid: u32,
        host: &str,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let host_permit = self.lookups_by_host.acquire((uid, host.into())).await;
        let permits = (host_permit, self.lookups_by_user.acquire(uid).await);
        run_with_permits(permits, call).await
    }

    /// Runs `call`, which opens a segment of user `uid` or frees its pages.
    pub(crate) async fn run_on_segment<T: Send + 'static>(
        &self,
        uid: u32,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        run_with_permits(self.segment_calls.acquire(uid).await, call).await
    }
}

/// The thread owns `permits`, because it keeps running when the caller is cancelled.
async fn run_with_permits<T: Send + 'static>(
    permits: impl Send + 'static,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(move || {
        let _permits = permits;
        call()
    })
    .await?
}
