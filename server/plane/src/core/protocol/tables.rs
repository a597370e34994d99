//! The layers below the protocols, as one parameter.

use crate::core::common::context::Context;
use crate::core::connection::ConnectionTable;
use crate::core::job::JobTable;
use crate::core::port::PortTable;
use crate::core::trunk::TrunkTable;

/// It has no logic or state of its own. Each member may call only those declared before it.
pub(crate) struct Tables {
    pub context: Context,
    pub jobs: JobTable,
    pub ports: PortTable,
    pub connections: ConnectionTable,
    pub trunks: TrunkTable,
}
