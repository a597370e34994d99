//! [`LocalListener`] accepts Unix connections, and charges each to its user's descriptor budget.

use std::sync::Arc;

use tokio::net::{UnixListener, UnixStream};

use crate::credentials::Caller;
use crate::limits::{Budgets, Charge};
use crate::node::{NodeContext, accept_with_retry};

pub(crate) struct LocalListener {
    listener: UnixListener,
    node: Arc<NodeContext>,
    budgets: Arc<Budgets>,
}

impl LocalListener {
    pub(crate) fn new(
        listener: UnixListener,
        node: Arc<NodeContext>,
        budgets: Arc<Budgets>,
    ) -> Self {
        Self { listener, node, budgets }
    }

    /// Returns the next connection. Those of a user who is over budget are closed.
    pub(super) async fn accept_caller(&self) -> (UnixStream, Caller, Charge) {
        loop {
            let stream = accept_with_retry(|| self.listener.accept()).await;
            let Ok(credentials) = stream.peer_cred() else { continue };
            let (uid, pid) = (credentials.uid(), credentials.pid().unwrap_or(0) as u32);
            match self.budgets.charge_connection(uid) {
                Ok(charge) => return (stream, Caller { uid, pid }, charge),
                Err(error) if self.node.may_log_for_user(uid) => {
                    tracing::warn!("closed a connection: {}", error.message());
                }
                Err(_) => {}
            }
        }
    }
}
