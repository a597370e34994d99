//! Decides when a rank sleeps, from the kind of MPI call that it is in.
//!
//! A rank in a blocking call takes *short* sleeps, and only if it shares its CPU. It takes *long*
//! sleeps, which the [`doorbell`] ends, once nothing can happen until another rank makes a call. For
//! that it must be *passive*: it waits only to receive, and has no send in progress. A rank that
//! polls and is not passive keeps ringing the doorbell, as its transfers need their receivers to poll.

mod calls;
mod collective;
mod doorbell;
mod provider;

pub use self::calls::{
    CallKind, configure, enter_call, is_passive_wait, leave_call, record_completions, record_start,
    record_untracked_start, run_call,
};
pub use self::collective::CollectiveWait;
pub use self::doorbell::Doorbell;
pub use self::provider::get_long_sleep_count;
