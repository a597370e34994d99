//! One-sided access: exposing a buffer, and accessing peers' windows.

use trunkline_proto::atomic::{Atomic, AtomicKind, Width};
use zerocopy::IntoBytes;

use crate::driver::{Driver, DroppedHandle, OwnerId};
use crate::memory::{InFlightBuffer, WindowBuffer};
use crate::protocol::WindowId;
use crate::{AccessError, Element, Endpoint, Handle, Readable, Result, Status, Writable};

/// A buffer that the job's endpoints can access through its [`Handle`].
///
/// In a [`Buffer`](crate::Buffer) that needs no call by its owner. Any other is served as the
/// owner makes progress. Dropping the window revokes it, at the owner's next call.
///
/// ```
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// let counters = job.alloc::<u64>(4)?;
/// let window = job.expose_mut(counters)?;
/// let handle = window.handle(); // Send this to the others.
///
/// job.put(&handle, 8, &[40u64])?;
/// assert_eq!(job.fetch_add(&handle, 8, 2u64)?, 40);
///
/// assert_eq!(job.revoke(window)?[..], [0, 42, 0, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping a window revokes it"]
pub struct Window<B: Readable> {
    owner: OwnerId,
    id: WindowId,
    handle: Handle,
    buffer: WindowBuffer,
    /// `None` once the window has been revoked.
    in_flight: Option<InFlightBuffer<B>>,
}

impl<B: Readable> Window<B> {
    fn new(
        driver: &mut Driver,
        in_flight: InFlightBuffer<B>,
        buffer: WindowBuffer,
    ) -> Result<Self> {
        match driver.expose_buffer(buffer) {
            Ok((id, handle)) => Ok(Self {
                owner: driver.owner_id(),
                id,
                handle,
                buffer,
                in_flight: Some(in_flight),
            }),
            Err(error) => {
                in_flight.into_inner();
                Err(error)
            }
        }
    }

    /// The handle with which peers access it.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Copies from `offset` bytes into `target`. A put in progress may be partly visible.
    pub fn read<T: Element>(&self, offset: usize, target: &mut [T]) -> Result<()> {
        let part = self
            .buffer
            .as_readable()
            .get(offset, size_of_val(target))
            .ok_or(AccessError::OutOfRange)?;
        part.read(0, target.as_mut_bytes());
        Ok(())
    }

    pub(crate) fn id(&self) -> WindowId {
        self.id
    }

    /// Starts the revocation as a request, which returns the buffer.
    pub(crate) fn into_revocation(mut self, driver: &mut Driver) -> crate::Request<B> {
        driver.owner_id().assert_owns(self.owner);
        let in_flight = self.in_flight.take().expect("a window is revoked once");
        crate::Request::new(in_flight, driver.start_revoke(self.id), self.owner)
    }
}

impl<B: Writable> Window<B> {
    /// Copies `data` to `offset` bytes. A get in progress may see it in part.
    pub fn write<T: Element>(&mut self, offset: usize, data: &[T]) -> Result<()> {
        let buffer =
            self.in_flight.as_mut().expect("a window has its buffer").get_writable(self.buffer);
        let part = buffer.get(offset, size_of_val(data)).ok_or(AccessError::OutOfRange)?;
        part.bytes().write(0, data.as_bytes());
        Ok(())
    }
}

impl<B: Readable> Drop for Window<B> {
    fn drop(&mut self) {
        if let Some(in_flight) = self.in_flight.take() {
            self.owner.defer_drop(DroppedHandle::Window(self.id, Box::new(in_flight.into_inner())));
        }
    }
}

/// An integer that atomics work on: 32 or 64 bits, signed or not.
pub trait Word: Element {
    #[doc(hidden)]
    const WIDTH: Width;
    #[doc(hidden)]
    fn to_u64(self) -> u64;
    #[doc(hidden)]
    fn from_u64(word: u64) -> Self;
}

macro_rules! impl_word {
    ($($int:ty: $width:ident),*) => {$(
        impl Word for $int {
            const WIDTH: Width = Width::$width;

            fn to_u64(self) -> u64 {
                self as u64
            }

            fn from_u64(word: u64) -> Self {
                word as Self
            }
        }
    )*};
}

impl_word!(u32: Four, i32: Four, u64: Eight, i64: Eight);

pub(crate) fn build_atomic<W: Word>(kind: AtomicKind, operand: W, expected: W) -> Atomic {
    Atomic { kind, width: W::WIDTH, operand: operand.to_u64(), expected: expected.to_u64() }
}

/// The previous value of an atomic's word.
pub(crate) fn get_previous_word<W: Word>(status: Status) -> W {
    W::from_u64(status.immediate.unwrap_or_default())
}

impl Endpoint {
    /// Lets the job read `buffer`.
    pub fn expose<B: Readable>(&mut self, buffer: B) -> Result<Window<B>> {
        let (in_flight, data) = InFlightBuffer::new(buffer);
        Window::new(&mut self.driver, in_flight, WindowBuffer::ReadOnly(data))
    }

    /// Lets the job read and write `buffer`.
    pub fn expose_mut<B: Writable>(&mut self, buffer: B) -> Result<Window<B>> {
        let (in_flight, buffer) = InFlightBuffer::new_mut(buffer);
        Window::new(&mut self.driver, in_flight, WindowBuffer::Writable(buffer))
    }

    /// Refuses further accesses, waits for those in progress, and returns the buffer.
    pub fn revoke<B: Readable>(&mut self, window: Window<B>) -> Result<B> {
        let (result, buffer) = window.into_revocation(&mut self.driver).finish(&mut self.driver);
        result.map(|_| buffer)
    }

    /// Writes `data` at `offset` bytes into a window, and returns on remote completion.
    ///
    /// [`Scope::put`](crate::Scope::put) takes a batch of ranges and a notification.
    pub fn put<T: Element>(&mut self, window: &Handle, offset: usize, data: &[T]) -> Result<()> {
        self.scope(|scope| scope.put(window, [(offset, data)], None).map(drop))
    }

    /// Fills `buffer` from `offset` bytes into a window.
    pub fn get<T: Element>(
        &mut self,
        window: &Handle,
        offset: usize,
        buffer: &mut [T],
    ) -> Result<()> {
        self.scope(|scope| scope.get(window, [(offset, buffer)], None).map(drop))
    }

    /// Adds to the word at `offset` bytes, wrapping, and returns its previous value.
    ///
    /// Atomics are atomic with each other, from whichever node and over whichever transport.
    pub fn fetch_add<W: Word>(&mut self, window: &Handle, offset: usize, operand: W) -> Result<W> {
        self.run_atomic(window, offset, AtomicKind::FetchAdd, operand, operand)
    }

    /// Replaces the word at `offset` bytes, and returns its previous value.
    pub fn swap<W: Word>(&mut self, window: &Handle, offset: usize, new: W) -> Result<W> {
        self.run_atomic(window, offset, AtomicKind::Swap, new, new)
    }

    /// Replaces the word at `offset` bytes if it is `expected`, and returns its previous value.
    pub fn compare_swap<W: Word>(
        &mut self,
        window: &Handle,
        offset: usize,
        expected: W,
        new: W,
    ) -> Result<W> {
        self.run_atomic(window, offset, AtomicKind::CompareSwap, new, expected)
    }

    fn run_atomic<W: Word>(
        &mut self,
        window: &Handle,
        offset: usize,
        kind: AtomicKind,
        operand: W,
        expected: W,
    ) -> Result<W> {
        let atomic = build_atomic(kind, operand, expected);
        let started = self.driver.start_atomic(window, offset as u64, atomic)?;
        self.driver.wait_for_result(started).map(get_previous_word)
    }
}
