//! [`JobIndex`] maps job keys and endpoint tokens to job instances.

use std::sync::Arc;

use dashmap::DashMap;
use trunkline_proto::handoff::TOKEN_BYTES;
use trunkline_proto::ids::{EndpointNumber, JobInstance};

use super::spec::{JobKey, JobSpec};

pub(super) type Token = [u8; TOKEN_BYTES];
type TokenMap = Arc<DashMap<Token, (JobInstance, EndpointNumber)>>;

#[derive(Default)]
pub(super) struct JobIndex {
    /// The jobs that a new endpoint can still join.
    joinable_jobs: DashMap<JobKey, JobInstance>,
    tokens: TokenMap,
}

/// Keeps a token valid until it is dropped.
pub(super) struct TokenGuard {
    token: Token,
    tokens: TokenMap,
}

impl TokenGuard {
    pub(super) fn token(&self) -> Token {
        self.token
    }
}

impl Drop for TokenGuard {
    fn drop(&mut self) {
        self.tokens.remove(&self.token);
    }
}

impl JobIndex {
    pub(super) fn find_joinable_job(&self, key: &JobKey) -> Option<JobInstance> {
        self.joinable_jobs.get(key).map(|instance| *instance)
    }

    pub(super) fn insert_joinable_job(&self, spec: &JobSpec) {
        self.joinable_jobs.insert(spec.key.clone(), spec.instance);
    }

    /// Makes the next endpoint that requests this job's key start a new job.
    pub(super) fn remove_joinable_job(&self, spec: &JobSpec) {
        self.joinable_jobs.remove_if(&spec.key, |_, instance| *instance == spec.instance);
    }

    pub(super) fn register_token(
        &self,
        token: Token,
        job: JobInstance,
        number: EndpointNumber,
    ) -> TokenGuard {
        self.tokens.insert(token, (job, number));
        TokenGuard { token, tokens: self.tokens.clone() }
    }

    pub(super) fn find_token(&self, token: &[u8]) -> Option<(JobInstance, EndpointNumber)> {
        self.tokens.get(&Token::try_from(token).ok()?).map(|entry| *entry)
    }
}
