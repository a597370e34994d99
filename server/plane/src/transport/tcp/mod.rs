//! The TCP transport: one socket for a connection's frames, and one for its bulk writes.
//!
//! Connections are found through an epoll, so idle ones cost nothing. While only one is busy it is
//! read directly, which saves a system call for each frame.

mod bulk;
mod frames;
mod info;

use std::any::Any;
use std::io;
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use self::bulk::BulkLane;
use self::frames::{Buffers as FrameBuffers, FrameLane};
pub use self::info::SocketSample;
use crate::transport::{
    Chunk, ChunkId, ConnectionId, EventSink, Grant, Lane, PinError, ReceiveBuffers, Route,
    SocketCounts, Transport, TransportKind,
};

/// The one class of frame sizes that a TCP connection has. The kernel passes a frame of this length
/// down its stack as one packet, even at an MTU of 9000, and one of 64 KiB as two.
pub const FRAME_BYTES: usize = 61 << 10;
/// How long a connection is read directly after its last frame.
const DIRECT_READ_DURATION: Duration = Duration::from_micros(500);
/// How long the other connections may stay unchecked meanwhile.
const EPOLL_INTERVAL: Duration = Duration::from_micros(20);
const MAX_EPOLL_EVENTS: usize = 64;

/// A connection's sockets, from which exactly their tokens have been read. The engine sets their
/// options.
#[derive(Debug)]
pub struct Lanes {
    /// Carries frames.
    pub frames: TcpStream,
    /// Carries bulk writes.
    pub bulk: TcpStream,
}

struct TcpConnection {
    frames: FrameLane,
    bulk: BulkLane,
    /// Whether the epoll waits for send buffer space on each of the two.
    awaits_writable: [bool; 2],
    has_failed: bool,
}

/// One engine's TCP connections.
pub struct Tcp {
    epoll: OwnedFd,

    connections: Vec<Option<TcpConnection>>,
    buffers: FrameBuffers,
    /// The connection that is read directly, and until when.
    busy: Option<(ConnectionId, Instant)>,
    /// Until when no connection is read directly, because several sockets are busy.
    epoll_only_until: Option<Instant>,
    /// When the epoll is checked next; at once if `None`.
    next_epoll_at: Option<Instant>,
    /// Connections whose bulk lanes have been given something to write.
    writing: Vec<ConnectionId>,
    failed: Vec<(ConnectionId, String)>,
    closed: Vec<ConnectionId>,
}

impl Tcp {
    /// Starts with no connections.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,

            connections: Vec::new(),
            buffers: FrameBuffers::default(),
            busy: None,
            epoll_only_until: None,
            next_epoll_at: None,
            writing: Vec::new(),
            failed: Vec::new(),
            closed: Vec::new(),
        })
    }

    fn get_working_connection(&mut self, id: ConnectionId) -> Option<&mut TcpConnection> {
        self.connections[id.0].as_mut().filter(|connection| !connection.has_failed)
    }

    /// Runs `action` on a working connection, and handles what remains: an error, or bytes that
    /// wait for send buffer space.
    #[inline]
    fn run_on_connection<T: Default>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut TcpConnection, &mut FrameBuffers) -> io::Result<T>,
    ) -> T {
        let Some(connection) =
            self.connections[id.0].as_mut().filter(|connection| !connection.has_failed)
        else {
            return T::default();
        };
        let result = action(connection, &mut self.buffers).and_then(|result| {
            let lanes = [
                (&connection.frames.stream, connection.frames.has_backlog()),
                (&connection.bulk.stream, connection.bulk.has_backlog()),
            ];
            for (index, (stream, has_backlog)) in lanes.into_iter().enumerate() {
                if std::mem::replace(&mut connection.awaits_writable[index], has_backlog)
                    != has_backlog
                {
                    let writable = if has_backlog { EventFlags::OUT } else { EventFlags::empty() };
                    epoll::modify(
                        &self.epoll,
                        stream,
                        build_event_data(id, index),
                        EventFlags::IN | writable,
                    )?;
                }
            }
            Ok(result)
        });
        result.unwrap_or_else(|error| {
            connection.has_failed = true;
            self.failed.push((id, format!("TCP: {error}")));
            T::default()
        })
    }

    fn poll_epoll(&mut self, now: Instant, sink: &mut dyn EventSink) -> bool {
        let mut event_buffer = [MaybeUninit::uninit(); MAX_EPOLL_EVENTS];
        // It fails only when a signal interrupts it.
        let (events, _) = epoll::wait(&self.epoll, &mut event_buffer, Some(&Timespec::default()))
            .unwrap_or_default();
        let (previous_busy, has_events) = (self.busy.map(|(id, _)| id), !events.is_empty());
        for event in events {
            let (data, flags) = (event.data.u64() as usize, event.flags);
            let (id, is_bulk) = (ConnectionId(data / 2), data % 2 == 1);
            let (is_writable, has_input) =
                (flags.contains(EventFlags::OUT), flags != EventFlags::OUT);
            self.run_on_connection(id, |connection, buffers| {
                match (is_bulk, is_writable) {
                    (true, true) => connection.bulk.flush(id, sink)?,
                    (false, true) => connection.frames.flush()?,
                    _ => {}
                }
                match (is_bulk, has_input) {
                    (true, true) => connection.bulk.receive(id, sink),
                    (false, true) => connection.frames.receive(id, buffers, sink).map(drop),
                    _ => Ok(()),
                }
            });
            if is_bulk || previous_busy.is_some_and(|busy| busy != id) {
                // With more than one socket busy, the epoll is faster than reading each.
                self.epoll_only_until = Some(now + DIRECT_READ_DURATION);
            } else {
                self.busy = Some((id, now + DIRECT_READ_DURATION));
            }
        }

        has_events
    }
}

fn build_event_data(id: ConnectionId, lane: usize) -> EventData {
    EventData::new_u64((id.0 * 2 + lane) as u64)
}

/// Sets the options of a socket that carries job data.
pub fn configure_socket(stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    // Within a cluster, pacing by a model of the path costs more than it gains. Cubic needs the
    // administrator's permission, and reno does not; if both fail, the default stays.
    if socket2::SockRef::from(stream).tcp_congestion()?.starts_with(b"bbr") {
        let set = |name| rustix::net::sockopt::set_tcp_congestion(stream, name);
        let _ = set("cubic").or_else(|_| set("reno"));
    }
    Ok(())
}

/// The bytes that a call on a socket moved; none if it has to be tried later.
fn check_transferred_len(result: rustix::io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"))
        }
        Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => Ok(0),
        result => Ok(result?),
    }
}

impl Transport for Tcp {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    fn add_connection(
        &mut self,
        id: ConnectionId,
        lanes: Box<dyn Any + Send>,
    ) -> Result<(), String> {
        let lanes = *lanes.downcast::<Lanes>().map_err(|_| "the lanes are not TCP sockets")?;
        for (index, stream) in [&lanes.frames, &lanes.bulk].into_iter().enumerate() {
            configure_socket(stream)
                .and_then(|()| {
                    Ok(epoll::add(
                        &self.epoll,
                        stream,
                        build_event_data(id, index),
                        EventFlags::IN,
                    )?)
                })
                .map_err(|error| format!("TCP: {error}"))?;
        }
        self.connections.resize_with(self.connections.len().max(id.0 + 1), || None);
        self.connections[id.0] = Some(TcpConnection {
            frames: FrameLane::new(lanes.frames),
            bulk: BulkLane::new(lanes.bulk),
            awaits_writable: [false; 2],
            has_failed: false,
        });
        Ok(())
    }

    fn close(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections[id.0].take() {
            // A child that is being started holds copies, which would keep them in the epoll.
            let _ = epoll::delete(&self.epoll, &connection.frames.stream);
            let _ = epoll::delete(&self.epoll, &connection.bulk.stream);
            connection.bulk.discard();
        }
        self.failed.retain(|(failed, _)| *failed != id);
        self.closed.push(id);
    }

    fn inject_failure(&mut self, id: ConnectionId) {
        self.run_on_connection(id, |connection, _| {
            connection.frames.stream.shutdown(Shutdown::Both)
        });
    }

    #[inline]
    fn poll(&mut self, now: Instant, sink: &mut dyn EventSink) -> bool {
        let mut has_events = !self.prepare_sleep();
        while let Some(id) = self.writing.pop() {
            self.run_on_connection(id, |connection, _| connection.bulk.flush(id, sink));
        }
        self.busy.take_if(|(_, until)| *until <= now);
        self.epoll_only_until.take_if(|until| *until <= now);
        let busy = self.busy.map(|(id, _)| id).filter(|_| self.epoll_only_until.is_none());
        if let Some(id) = busy
            && self.run_on_connection(id, |connection, buffers| {
                connection.frames.receive(id, buffers, sink)
            })
        {
            (self.busy, has_events) = (Some((id, now + DIRECT_READ_DURATION)), true);
        }
        // The frames that have just been read do not wait for this system call, unless it is overdue.
        let epoll_delay = if has_events { EPOLL_INTERVAL } else { Duration::ZERO };
        if !self.connections.is_empty()
            && (busy.is_none() || self.next_epoll_at.is_none_or(|at| at + epoll_delay <= now))
        {
            self.next_epoll_at = Some(now + EPOLL_INTERVAL);
            has_events |= self.poll_epoll(now, sink);
        }
        self.failed.drain(..).for_each(|(id, reason)| sink.on_error(id, reason));
        self.closed.drain(..).for_each(|id| sink.on_closed(id));
        has_events
    }

    fn get_receive_buffers(&self, _id: ConnectionId, _lane: Lane) -> ReceiveBuffers {
        ReceiveBuffers::Unlimited
    }

    #[inline]
    fn reserve(&mut self, id: ConnectionId, _len: usize) -> Option<&mut [u8]> {
        self.get_working_connection(id).filter(|connection| !connection.frames.has_backlog())?;
        Some(self.buffers.get_frame_buffer())
    }

    #[inline]
    fn send(&mut self, id: ConnectionId, _lane: Lane, len: usize) -> Route {
        self.run_on_connection(id, |connection, buffers| connection.frames.send(buffers, len));
        Route::Tcp
    }

    fn grant(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        target: &Chunk,
    ) -> Result<Grant, PinError> {
        self.get_working_connection(id).ok_or(PinError::Retry)?.bulk.add_grant(chunk_id, target);
        Ok(Grant::default())
    }

    fn revoke_grant(&mut self, id: ConnectionId, chunk_id: ChunkId) {
        self.run_on_connection(id, |connection, _| connection.bulk.revoke_grant(chunk_id));
    }

    fn write(
        &mut self,
        id: ConnectionId,
        chunk_id: ChunkId,
        _grant: Grant,
        source: &[Chunk],
    ) -> Result<(), PinError> {
        self.get_working_connection(id).ok_or(PinError::Retry)?.bulk.queue_write(chunk_id, source);
        if self.writing.last() != Some(&id) {
            self.writing.push(id);
        }
        Ok(())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn prepare_sleep(&mut self) -> bool {
        self.writing.is_empty() && self.failed.is_empty() && self.closed.is_empty()
    }

    fn finish_sleep(&mut self) {
        self.next_epoll_at = None;
    }

    fn read_socket_counts(&self, id: ConnectionId) -> Option<SocketCounts> {
        let TcpConnection { frames, bulk, .. } = self.connections[id.0].as_ref()?;
        let [frame_segments, bulk_segments] =
            [&frames.stream, &bulk.stream].map(|stream| SocketSample::read(stream).segments);
        Some(SocketCounts {
            local_address: frames.stream.local_addr().ok()?.ip().to_canonical(),
            segments: frame_segments.wrapping_add(bulk_segments),
        })
    }

    fn memory_bytes(&self) -> u64 {
        let lanes: usize = self
            .connections
            .iter()
            .flatten()
            .map(|connection| connection.frames.memory_bytes())
            .sum();
        (self.buffers.memory_bytes()
            + lanes
            + self.connections.capacity() * size_of::<TcpConnection>()) as u64
    }
}
