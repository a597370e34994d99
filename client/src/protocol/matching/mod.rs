//! Pairs messages with receives, in order, at a cost that does not grow with unrelated ones.
//!
//! Both queues are plain lists while entries match in arrival order. Only skipped entries are
//! indexed, by a hash of the bits that a pattern compares. Programs use few wildcard masks, so a
//! look-up is a few hash probes.

mod index;
mod matcher;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub(super) use self::matcher::UnexpectedMessage;
pub(crate) use self::{
    matcher::{Matcher, MessageOrigin},
    posted::PostedReceives,
    unexpected::MatchPosition,
};
