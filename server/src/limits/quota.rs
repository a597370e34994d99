//! Per-user usage counters for the configured quotas, and the request rate limit.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use dashmap::DashMap;
use tonic::Status;

/// What is counted for each user.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Resource {
    Endpoints,
    Jobs,
    Names,
    Calls,
    RegionBytes,
}

type UsageMap = Arc<DashMap<(u32, Resource), usize>>;

/// Units of a resource that count against a user until the guard is dropped.
pub(crate) struct QuotaGuard {
    usage: UsageMap,
    key: (u32, Resource),
    units: usize,
}

impl QuotaGuard {
    pub(crate) fn units(&self) -> usize {
        self.units
    }
}

impl Drop for QuotaGuard {
    fn drop(&mut self) {
        self.usage.remove_if_mut(&self.key, |_, count| {
            *count -= self.units;
            *count == 0
        });
    }
}

#[derive(Default)]
pub(crate) struct QuotaTable {
    usage: UsageMap,
    request_limiters: DashMap<u32, RateLimiter>,
}

impl QuotaTable {
    pub(crate) fn get_usage(&self, uid: u32, resource: Resource) -> usize {
        self.usage.get(&(uid, resource)).map_or(0, |count| *count)
    }

    /// Acquires one unit, unless user `uid` already holds `limit`.
    pub(crate) fn try_acquire(
        &self,
        uid: u32,
        resource: Resource,
        limit: usize,
    ) -> Result<QuotaGuard, Status> {
        let count = self.get_usage(uid, resource);
        if count >= limit {
            return Err(Status::resource_exhausted(format!(
                "user {uid} has {count} {resource} on this node, and max_{resource}_per_user is \
                 {limit}"
            )));
        }
        Ok(self.acquire_unchecked(uid, resource, 1))
    }

    /// Acquires `units` that the caller has checked, or that a previous service granted.
    pub(crate) fn acquire_unchecked(
        &self,
        uid: u32,
        resource: Resource,
        units: usize,
    ) -> QuotaGuard {
        *self.usage.entry((uid, resource)).or_default() += units;
        QuotaGuard { usage: self.usage.clone(), key: (uid, resource), units }
    }

    /// Counts a request, and fails if user `uid` has exceeded `limit` in this second.
    pub(crate) fn check_request_rate(&self, uid: u32, limit: u32) -> Result<(), Status> {
        if self.request_limiters.entry(uid).or_default().try_acquire(limit) {
            return Ok(());
        }
        Err(Status::resource_exhausted(format!(
            "user {uid} has reached max_requests_per_second, which is {limit}"
        )))
    }
}

/// Fails if a job or its user would exceed a quota on `resource`. Each usage is `(bytes, limit)`.
pub(crate) fn check_byte_quotas(
    job_name: &str,
    uid: u32,
    resource: &str,
    job_usage: (u64, Option<u64>),
    user_usage: (u64, Option<u64>),
) -> Result<(), Status> {
    let check = |scope: &str, name: &dyn Debug, (bytes, limit): (u64, Option<u64>)| match limit {
        Some(limit) if bytes > limit => Err(Status::resource_exhausted(format!(
            "{scope} {name:?} would have {} of {resource} on this node, and max_{resource}_per_{scope} is {}",
            ByteSize(bytes),
            ByteSize(limit),
        ))),
        _ => Ok(()),
    };
    check("job", &job_name, job_usage).and_then(|()| check("user", &uid, user_usage))
}

/// A fixed-window rate limiter, with windows of one second.
#[derive(Default)]
pub(crate) struct RateLimiter {
    window_start: Option<Instant>,
    count: u32,
}

impl RateLimiter {
    /// Counts an event, and returns whether it is among the window's first `limit`.
    pub(crate) fn try_acquire(&mut self, limit: u32) -> bool {
        if self
            .window_start
            .is_none_or(|window_start| window_start.elapsed() >= Duration::from_secs(1))
        {
            *self = Self { window_start: Some(Instant::now()), count: 0 };
        }
        self.count = self.count.saturating_add(1);
        self.count <= limit
    }
}
