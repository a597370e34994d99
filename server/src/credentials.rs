//! The credentials of callers.

use tonic::Status;

/// A process of this node, as `SO_PEERCRED` identifies it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Caller {
    pub uid: u32,
    pub pid: u32,
}

/// Whether `uid` is root or the service's own user.
pub(crate) fn is_administrator(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}

/// The user on whose behalf a call is made, on this node or through the service of another.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Principal {
    pub uid: u32,
    /// Whether the user is an administrator of the node on which the call began.
    pub is_administrator: bool,
}

impl From<Caller> for Principal {
    fn from(Caller { uid, .. }: Caller) -> Self {
        Self { uid, is_administrator: is_administrator(uid) }
    }
}

impl Principal {
    pub(crate) fn may_see_user(self, uid: u32) -> bool {
        self.is_administrator || self.uid == uid
    }

    pub(crate) fn require_administrator(self) -> Result<(), Status> {
        if self.is_administrator {
            return Ok(());
        }
        Err(Status::permission_denied(format!(
            "only root and the service's own user may do that, not user {}",
            self.uid
        )))
    }
}
