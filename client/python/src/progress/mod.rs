//! One endpoint that Python's threads share with a progress thread. Nothing here needs the GIL.

mod notifier;
mod shared_endpoint;
mod table;

pub(crate) use self::notifier::Notifier;
pub(crate) use self::shared_endpoint::SharedEndpoint;
pub(crate) use self::table::{Operation, Outcome, Owners, Task};
