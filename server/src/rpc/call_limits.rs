//! The bound on the memory that one user's gRPC calls hold, including replies that are not read.

use std::sync::Arc;

use http_body_util::BodyExt;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Bytes;
use tonic::codegen::http::Response;

use crate::limits::{KeyedSemaphore, Permit, QuotaGuard, QuotaTable, Resource};

/// Calls that have begun and whose replies have not been sent. More are refused.
const MAX_CALLS_PER_USER: usize = 4096;
/// Those of them whose replies may be large. More wait.
const MAX_LARGE_REPLIES_PER_USER: usize = 64;

pub(super) struct CallLimits {
    quotas: Arc<QuotaTable>,
    large_replies: KeyedSemaphore<u32>,
}

pub(super) struct CallPermit {
    _call: QuotaGuard,
    _large_reply: Option<Permit>,
}

/// A part of a reply that the HTTP/2 layer has buffered.
struct BufferedData {
    data: Bytes,
    _permit: Arc<(CallPermit, Option<Arc<Permit>>)>,
}

impl AsRef<[u8]> for BufferedData {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl CallLimits {
    pub(super) fn new(quotas: Arc<QuotaTable>) -> Self {
        Self { quotas, large_replies: KeyedSemaphore::new(MAX_LARGE_REPLIES_PER_USER) }
    }

    /// Admits a call of user `uid` to the method at `path`.
    pub(super) async fn admit_call(
        &self,
        uid: u32,
        max_requests_per_second: u32,
        path: &str,
    ) -> Result<CallPermit, Status> {
        self.quotas.check_request_rate(uid, max_requests_per_second)?;
        if self.quotas.get_usage(uid, Resource::Calls) >= MAX_CALLS_PER_USER {
            return Err(Status::resource_exhausted(format!(
                "user {uid} has {MAX_CALLS_PER_USER} calls in progress, which is the limit"
            )));
        }
        let call = self.quotas.acquire_unchecked(uid, Resource::Calls, 1);
        let is_status = path.ends_with("/Status") || path.ends_with("/CallNodes");
        let large_reply = match is_status || path.starts_with("/grpc.reflection.") {
            true => Some(self.large_replies.acquire(uid).await),
            false => None,
        };
        Ok(CallPermit { _call: call, _large_reply: large_reply })
    }
}

impl CallPermit {
    /// Keeps the call counted until every byte of `response` has been written or dropped. A
    /// permit that the handler has put in its extensions is held as long.
    pub(super) fn hold_until_sent(self, mut response: Response<Body>) -> Response<Body> {
        let permit = Arc::new((self, response.extensions_mut().remove::<Arc<Permit>>()));
        let attach_permit =
            move |data| Bytes::from_owner(BufferedData { data, _permit: permit.clone() });
        response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&attach_permit))))
    }
}
