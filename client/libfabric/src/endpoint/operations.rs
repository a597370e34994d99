//! The provider's side of its outstanding operations.
//!
//! An operation's [`CompletionInfo`] is stored with it in the driver's request table. Only the rare
//! completion actions, and the index for `fi_cancel`, are stored here.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;
use trunkline::raw::{Driver, OperationId, UserData};

use super::completion::{CompletionAction, CompletionInfo};
use crate::abi::{FI_RECV, FI_WRITE};

const REPORTS_SUCCESS: u64 = 1;
const IS_DIRECTED: u64 = 2;
/// The bits from here on hold one more than the key of the operation's action, or zero.
const ACTION_SHIFT: u32 = 2;

#[inline(always)]
fn decode_info([context, flags, buffer_address, options]: UserData) -> CompletionInfo {
    CompletionInfo {
        context: context as usize,
        flags,
        buffer_address: buffer_address as usize,
        reports_success: options & REPORTS_SUCCESS != 0,
        is_directed: options & IS_DIRECTED != 0,
    }
}

/// Whether it is a write or an atomic whose success writes no CQ entry.
#[inline(always)]
fn is_unreported_write(info: &CompletionInfo) -> bool {
    info.flags & FI_WRITE != 0 && !info.reports_success
}

/// The application's receives from any source.
pub fn list_undirected_receives(driver: &Driver) -> Vec<OperationId> {
    let operations =
        driver.iterate_reported_operations().map(|(id, user_data)| (id, decode_info(user_data)));
    operations
        .filter(|(_, info)| info.flags & FI_RECV != 0 && !info.is_directed)
        .map(|(id, _)| id)
        .collect()
}

#[derive(Default)]
pub struct OperationTracker {
    actions: Slab<CompletionAction>,
    unreported_write_count: usize,
    /// Receives from peers that have closed, by context. They stay until they are cancelled.
    unmatchable_receives: BTreeMap<usize, Vec<(CompletionInfo, CompletionAction)>>,
    /// Exists only while the application calls `fi_cancel`, so that other applications avoid its cost.
    context_index: Option<ContextIndex>,
}

struct ContextIndex {
    entries: BTreeSet<(usize, OperationId)>,
    /// After this many updates without a lookup, maintaining the index has cost as much as a rebuild.
    updates_until_drop: usize,
}

impl OperationTracker {
    /// Returns what the driver must store with the operation `id`.
    #[inline(always)]
    pub fn record_start(
        &mut self,
        id: OperationId,
        info: CompletionInfo,
        action: CompletionAction,
    ) -> UserData {
        if self.context_index.is_some() {
            self.update_index((info.context, id), true);
        }
        self.unreported_write_count += usize::from(is_unreported_write(&info));
        let action_key = match action {
            CompletionAction::None => 0,
            action => self.actions.insert(action) as u64 + 1,
        };
        let options = action_key << ACTION_SHIFT
            | if info.reports_success { REPORTS_SUCCESS } else { 0 }
            | if info.is_directed { IS_DIRECTED } else { 0 };
        [info.context as u64, info.flags, info.buffer_address as u64, options]
    }

    /// The inverse of [`record_start`](Self::record_start).
    #[inline(always)]
    pub fn record_completion(
        &mut self,
        id: OperationId,
        user_data: UserData,
    ) -> (CompletionInfo, CompletionAction) {
        let (info, [.., options]) = (decode_info(user_data), user_data);
        if self.context_index.is_some() {
            self.update_index((info.context, id), false);
        }
        self.unreported_write_count -= usize::from(is_unreported_write(&info));
        let action_key = (options >> ACTION_SHIFT).checked_sub(1);
        (info, action_key.map_or(CompletionAction::None, |key| self.actions.remove(key as usize)))
    }

    /// The outstanding writes and atomics whose success writes no CQ entry.
    pub fn unreported_write_count(&self) -> usize {
        self.unreported_write_count
    }

    pub fn add_unmatchable_receive(&mut self, info: CompletionInfo, action: CompletionAction) {
        self.unmatchable_receives.entry(info.context).or_default().push((info, action));
    }

    pub fn take_unmatchable_receive(
        &mut self,
        context: usize,
    ) -> Option<(CompletionInfo, CompletionAction)> {
        let receives = self.unmatchable_receives.get_mut(&context)?;
        let receive = receives.pop();
        if receives.is_empty() {
            self.unmatchable_receives.remove(&context);
        }
        receive
    }

    /// An outstanding operation with `context`, which must not be null.
    pub fn find_by_context(&mut self, driver: &Driver, context: usize) -> Option<OperationId> {
        let context_index = self.context_index.get_or_insert_with(|| ContextIndex {
            entries: driver
                .iterate_reported_operations()
                .map(|(id, user_data)| (decode_info(user_data).context, id))
                .collect(),
            updates_until_drop: 0,
        });
        context_index.updates_until_drop = driver.request_capacity() + 1;
        let &(found_context, id) =
            context_index.entries.range((context, OperationId::default())..).next()?;
        (found_context == context).then_some(id)
    }

    #[cold]
    fn update_index(&mut self, entry: (usize, OperationId), is_present: bool) {
        let Some(context_index) = &mut self.context_index else { return };
        context_index.updates_until_drop -= 1;
        if context_index.updates_until_drop == 0 {
            self.context_index = None;
        } else if is_present {
            context_index.entries.insert(entry);
        } else {
            context_index.entries.remove(&entry);
        }
    }
}
