//! Non-blocking operations on borrowed slices.

use std::marker::PhantomData;

use crate::driver::{AccessRange, Driver};
use crate::memory::{Element, RecvBuffer, SendBuffer};
use crate::protocol::{OperationId, Started};
use crate::{Handle, Peer, RecvTag, Result, SendTag, Source, Status};

/// Starts operations on slices that outlive it, and waits for them all before it ends.
///
/// See [`Endpoint::scope`](crate::Endpoint::scope).
pub struct Scope<'scope, 'env> {
    driver: &'scope mut Driver,
    /// The operations that did not complete at once, until they are waited for.
    pending: &'scope mut Vec<Option<OperationId>>,
    /// Invariant, so that a slice cannot be borrowed for less than the scope, nor a ticket be
    /// taken to another.
    lifetimes: PhantomData<(&'env mut &'env (), &'scope mut &'scope ())>,
}

/// An operation of a [`Scope`]. It may be dropped, as the scope waits for every operation.
#[derive(Debug)]
pub struct Ticket<'scope>(Result<Status, usize>, PhantomData<&'scope mut &'scope ()>);

/// Outlives the closure that holds the scope, however that ends.
struct ScopeGuard<'a> {
    driver: &'a mut Driver,
    pending: &'a mut Vec<Option<OperationId>>,
}

impl ScopeGuard<'_> {
    /// After a failure the rest are cancelled, as what they wait for may never come.
    fn wait_for_all_operations(&mut self, mut is_failing: bool) -> Result<()> {
        let mut result = Ok(());
        let mut is_cancelled = false;
        for index in 0..self.pending.len() {
            if is_failing && !std::mem::replace(&mut is_cancelled, true) {
                self.pending[index..].iter().flatten().for_each(|&id| self.driver.cancel(id));
            }
            if let Some(id) = self.pending[index].take()
                && let Err(error) = self.driver.wait_for_result(Started::Pending(id))
                && !std::mem::replace(&mut is_failing, true)
            {
                result = Err(error);
            }
        }
        self.pending.clear();
        result
    }
}

impl Drop for ScopeGuard<'_> {
    fn drop(&mut self) {
        let _ = self.wait_for_all_operations(true);
    }
}

impl<'env> Scope<'_, 'env> {
    /// `pending` is empty, and is passed in only so that its allocation is kept.
    #[inline]
    pub(crate) fn run<T>(
        driver: &mut Driver,
        pending: &mut Vec<Option<OperationId>>,
        action: impl for<'scope> FnOnce(&mut Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let mut guard = ScopeGuard { driver, pending };
        let value = action(&mut Scope {
            driver: guard.driver,
            pending: guard.pending,
            lifetimes: PhantomData,
        })?;
        guard.wait_for_all_operations(false).map(|()| value)
    }
}

impl<'scope, 'env> Scope<'scope, 'env> {
    /// Starts to send `data`.
    #[inline(always)]
    pub fn send<T: Element>(
        &mut self,
        to: impl Into<Peer>,
        tag: impl Into<SendTag>,
        data: &'env [T],
    ) -> Result<Ticket<'scope>> {
        let (to, tag, data) = (to.into(), tag.into(), Self::borrow_data(data));
        if let Some(status) = self.driver.try_send_eager(to, tag, data) {
            return Ok(self.track_operation(Started::Done(status)));
        }
        let id = self.driver.start_pending_send(to, tag, data)?;
        Ok(self.track_operation(Started::Pending(id)))
    }

    /// Starts to receive into `buffer`.
    #[inline(always)]
    pub fn recv<T: Element>(
        &mut self,
        from: impl Into<Source>,
        tag: impl Into<RecvTag>,
        buffer: &'env mut [T],
    ) -> Result<Ticket<'scope>> {
        self.driver.match_posted_receives();
        let start_result =
            self.driver.start_recv(from.into(), tag.into(), Self::borrow_buffer(buffer))?;
        Ok(self.track_operation(start_result))
    }

    /// Starts to write each slice at its offset, in bytes, in a window. Once all are written,
    /// `notification` is sent to the window's owner as an empty message.
    pub fn put<T: Element>(
        &mut self,
        window: &Handle,
        ranges: impl IntoIterator<Item = (usize, &'env [T])>,
        notification: Option<SendTag>,
    ) -> Result<Ticket<'scope>> {
        let start_result = self.driver.start_put(
            window,
            &collect_ranges(ranges, Self::borrow_data),
            notification,
        )?;
        Ok(self.track_operation(start_result))
    }

    /// Starts to fill each slice from its offset in a window; otherwise like [`put`](Self::put).
    pub fn get<T: Element>(
        &mut self,
        window: &Handle,
        ranges: impl IntoIterator<Item = (usize, &'env mut [T])>,
        notification: Option<SendTag>,
    ) -> Result<Ticket<'scope>> {
        let start_result = self.driver.start_get(
            window,
            &collect_ranges(ranges, Self::borrow_buffer),
            notification,
        )?;
        Ok(self.track_operation(start_result))
    }

    /// Makes progress, and returns whether an operation is complete.
    pub fn test(&mut self, ticket: &Ticket<'scope>) -> bool {
        self.driver.poll();
        ticket
            .0
            .err()
            .and_then(|index| self.pending[index])
            .is_none_or(|id| self.driver.is_complete(id))
    }

    /// Waits for one operation.
    #[inline]
    pub fn wait(&mut self, ticket: Ticket<'scope>) -> Result<Status> {
        ticket.0.or_else(|index| {
            let id = self.pending[index].take().expect("a ticket is used once");
            while self.pending.pop_if(|last| last.is_none()).is_some() {}
            self.driver.wait_for_result(Started::Pending(id))
        })
    }

    #[inline]
    fn track_operation(&mut self, start_result: Started) -> Ticket<'scope> {
        let state = match start_result {
            Started::Done(status) => Ok(status),
            Started::Pending(id) => {
                self.pending.push(Some(id));
                Err(self.pending.len() - 1)
            }
        };
        Ticket(state, PhantomData)
    }

    #[inline]
    fn borrow_data<T: Element>(data: &'env [T]) -> SendBuffer {
        // SAFETY: `'env` outlives the guard, which waits for every operation.
        unsafe { SendBuffer::new(data.as_ptr().cast(), size_of_val(data)) }
    }

    #[inline]
    fn borrow_buffer<T: Element>(buffer: &'env mut [T]) -> RecvBuffer {
        // SAFETY: as in `borrow_data`; the borrow is exclusive, and any bits are a `T`.
        unsafe { RecvBuffer::new(buffer.as_mut_ptr().cast(), size_of_val(buffer)) }
    }
}

fn collect_ranges<S, B>(
    ranges: impl IntoIterator<Item = (usize, S)>,
    borrow_slice: impl Fn(S) -> B,
) -> smallvec::SmallVec<[AccessRange<B>; 4]> {
    ranges
        .into_iter()
        .map(|(offset, slice)| AccessRange { offset: offset as u64, buffer: borrow_slice(slice) })
        .collect()
}
