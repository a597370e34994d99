//! Which entry of `job_weights` or `user_weights` applies to a job.
//!
//! Anyone can give a job any name, so a name has a weight only together with a user.

use super::Config;
use crate::credentials::is_administrator;

impl Config {
    pub(crate) fn get_weight(&self, uid: u32, job_name: &str) -> Option<u32> {
        let user_entry = self.job_weights.get(&format!("{uid}/{job_name}"));
        let job_name_entry = self.job_weights.get(job_name).filter(|_| is_administrator(uid));
        user_entry.or(job_name_entry).or(self.user_weights.get(&uid)).copied()
    }

    pub(crate) fn warn_of_weights_without_user(&self) {
        let has_user =
            |key: &&String| key.split_once('/').is_some_and(|(uid, _)| uid.parse::<u32>().is_ok());
        for key in self.job_weights.keys().filter(|key| !has_user(key)) {
            tracing::warn!(
                "job_weights entry {key:?} names no user, so it applies only to jobs of root and \
                 of the service's user; for another user, write {:?}",
                format!("UID/{key}")
            );
        }
    }
}
