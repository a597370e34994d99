//! Resource accounting that keeps one user or one destination from starving the others.

mod accept_table;
mod blocking;
mod budget;
mod call_pacer;
mod keyed;
mod quota;

pub(crate) use self::accept_table::AcceptTable;
pub(crate) use self::blocking::BlockingCalls;
pub(crate) use self::budget::{Admission, Budgets, Charge, Charges, get_descriptor_limit};
pub(crate) use self::call_pacer::CallPacer;
pub(crate) use self::keyed::{Entry, KeyedSemaphore, KeyedState, Permit, TimedPermit};
pub(crate) use self::quota::{QuotaGuard, QuotaTable, RateLimiter, Resource, check_byte_quotas};
