//! Exactly-once application of atomics.
//!
//! Each result is recorded in the target's port, which outlives the service, until the origin
//! acknowledges it. A repeated atomic gets the recorded result from the table of whichever engine
//! applied it, because a restart can change the number of engines. The status is `Unknown` only if
//! a service died while applying the atomic, or if its record was evicted from a full set.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use trunkline_proto::atomic::Atomic;
use trunkline_proto::ids::EndpointId;
use trunkline_proto::shm::{OperationStatus, RemoteTarget};
use twox_hash::XxHash3_64;
use zerocopy::IntoBytes;

use crate::core::common::context::Context;
use crate::core::job::JobTable;
use crate::core::port::Port;

/// The size of one set of the set-associative table: rows of three words, and an eviction counter.
const SET_WORDS: usize = 64;
const APPLYING: u64 = 1;
const APPLIED: u64 = 2;

#[derive(Clone, Copy)]
pub(crate) struct AtomicId {
    /// The result of `hash_origin` for the requesting endpoint.
    pub origin: u64,
    pub serial: u32,
}

/// Identifies an endpoint in the table. It is never zero, which marks a free row.
pub(crate) fn hash_origin(id: EndpointId) -> u64 {
    XxHash3_64::oneshot([id.node.0, id.job.0, id.number.0.into()].as_bytes()).max(1)
}

struct ResultSet<'a> {
    /// Each row is an origin, a serial number with its state, and a result.
    rows: &'a [[AtomicU64; 3]],
    eviction_count: &'a AtomicU64,
}

impl<'a> ResultSet<'a> {
    fn for_origin(table: &'a [AtomicU64], origin: u64) -> Self {
        let (sets, _) = table.as_chunks::<SET_WORDS>();
        let (rows, remainder) = sets[(origin % sets.len() as u64) as usize].as_chunks();
        Self { rows, eviction_count: &remainder[0] }
    }

    fn find_row(&self, origin: u64) -> Option<&'a [AtomicU64; 3]> {
        self.rows.iter().find(|[origin_word, ..]| origin_word.load(SeqCst) == origin)
    }

    /// The result of atomic `id`, or `None` if it was certainly not applied through this table.
    fn find_result(&self, id: AtomicId) -> Option<Result<u64, OperationStatus>> {
        let Some([_, state, result]) = self.find_row(id.origin) else {
            return (self.eviction_count.load(SeqCst) != 0)
                .then_some(Err(OperationStatus::Unknown));
        };
        match state.load(SeqCst) {
            state if state == encode_state(id.serial, APPLIED) => Some(Ok(result.load(SeqCst))),
            state if state == encode_state(id.serial, APPLYING) => {
                Some(Err(OperationStatus::Unknown))
            }
            _ => None,
        }
    }

    /// Records the result of `apply`. The row is accurate even if the process is killed at any
    /// point.
    fn record_result(&self, id: AtomicId, apply: impl FnOnce() -> Option<u64>) -> Option<u64> {
        let [origin_word, state, result] =
            self.find_row(id.origin).or_else(|| self.find_row(0)).unwrap_or_else(|| {
                let index = self.eviction_count.fetch_add(1, SeqCst) as usize % self.rows.len();
                self.rows[index][0].store(0, SeqCst);
                &self.rows[index]
            });
        state.store(encode_state(id.serial, APPLYING), SeqCst);
        origin_word.store(id.origin, SeqCst);
        let Some(value) = apply() else {
            origin_word.store(0, SeqCst);
            return None;
        };
        result.store(value, SeqCst);
        state.store(encode_state(id.serial, APPLIED), SeqCst);
        Some(value)
    }
}

fn encode_state(serial: u32, state: u64) -> u64 {
    u64::from(serial) << 32 | state
}

/// Applies `atomic` to `target` in the memory of `port`, and returns the previous value. If
/// `is_repeated`, a recorded result is returned instead.
pub(crate) fn apply_atomic_once(
    port: &Port,
    target: RemoteTarget,
    atomic: Atomic,
    id: AtomicId,
    is_repeated: bool,
    jobs: &mut JobTable,
    context: &mut Context,
) -> Result<u64, OperationStatus> {
    if is_repeated {
        let sets = port.iter_atomic_tables().map(|table| ResultSet::for_origin(table, id.origin));
        // An eviction in one table does not invalidate the result in another.
        if let Some(result) = sets.filter_map(|set| set.find_result(id)).max_by_key(Result::is_ok) {
            return result;
        }
    }
    if port.has_ended() {
        return Err(OperationStatus::PeerUnavailable);
    }
    let len = atomic.width as u64;
    let offset = port.resolve_target(target, len, true)?;
    let word = port.map_range(offset, len, jobs, context.settings());
    let job = &mut jobs[port.job()];
    let word = word.map_err(|error| job.report_memory_error(error.to_string(), context))?;
    let set = ResultSet::for_origin(port.get_atomic_table(), id.origin);
    let value =
        set.record_result(id, || word.apply_atomic(atomic)).ok_or(OperationStatus::Misaligned)?;
    job.counts_mut().atomics += 1;
    Ok(value)
}

/// Frees the record of atomic `id`, whose origin has the result.
pub(crate) fn release_result(port: &Port, id: AtomicId) {
    let set = ResultSet::for_origin(port.get_atomic_table(), id.origin);
    if let Some([origin_word, state, _]) = set.find_row(id.origin)
        && state.load(SeqCst) == encode_state(id.serial, APPLIED)
    {
        origin_word.store(0, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_table() -> Vec<AtomicU64> {
        (0..SET_WORDS).map(|_| AtomicU64::new(0)).collect()
    }

    fn make_id(origin: u64, serial: u32) -> AtomicId {
        AtomicId { origin, serial }
    }

    #[test]
    fn result_is_unknown_only_while_being_applied() {
        let table = create_table();
        let set = ResultSet::for_origin(&table, 1);
        assert_eq!(set.find_result(make_id(1, 5)), None);
        set.record_result(make_id(1, 5), || {
            assert_eq!(set.find_result(make_id(1, 5)), Some(Err(OperationStatus::Unknown)));
            Some(42)
        });
        assert_eq!(set.find_result(make_id(1, 5)), Some(Ok(42)));
        assert_eq!(set.find_result(make_id(1, 6)), None);
    }

    #[test]
    fn evicted_result_is_unknown() {
        let table = create_table();
        let set = ResultSet::for_origin(&table, 1);
        for origin in 1..=set.rows.len() as u64 + 1 {
            set.record_result(make_id(origin, 0), || Some(origin));
        }
        assert_eq!(set.find_result(make_id(1, 0)), Some(Err(OperationStatus::Unknown)));
        assert_eq!(set.find_result(make_id(2, 0)), Some(Ok(2)));
    }
}
