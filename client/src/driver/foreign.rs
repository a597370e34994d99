//! Progress of another communication library during an endpoint's blocking calls.

use std::time::Duration;

use super::waiter::Sleeper;

/// A library whose operations must advance while the calling thread waits in an endpoint.
///
/// Its methods must not use that endpoint.
pub trait ForeignProgress: Send + Sync {
    /// Called after each yield.
    fn poll(&self);

    /// Whether the thread may sleep, given whether another thread needs its CPU. If not, it yields.
    fn may_sleep(&self, is_cpu_contended: bool) -> bool;

    /// Replaces [`Sleeper::sleep`], and may return early. `threads_per_cpu` is as in
    /// [`Driver::count_threads_per_cpu`](crate::raw::Driver::count_threads_per_cpu).
    fn sleep(&self, sleeper: &Sleeper, timeout: Duration, threads_per_cpu: u32);
}
