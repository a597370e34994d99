//! The connection from an engine to itself, by which two jobs of one node reach each other.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustc_hash::FxHashMap;
use trunkline_proto::shm::{Bytes, Shared};

use super::{
    Chunk, ChunkId, ConnectionId, EventSink, Grant, Lane, PinError, ReceiveBuffers, Route,
    Transport, TransportKind,
};

/// A transport with one connection, on which every frame comes back to its sender.
#[derive(Default)]
pub struct Loopback {
    connection: Option<ConnectionId>,
    closed: Vec<ConnectionId>,
    /// Frames, one after another. It keeps its length, so that it is zeroed only once.
    frames: Vec<u8>,
    /// Where each of them ends.
    ends: Vec<usize>,
    granted: FxHashMap<ChunkId, Shared<Bytes>>,
    copied: Vec<ChunkId>,
}

impl Loopback {
    /// Its one class of frame sizes.
    pub const FRAME_BYTES: usize = 64 << 10;

    fn get_used_bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }
}

impl Transport for Loopback {
    fn kind(&self) -> TransportKind {
        TransportKind::Loopback
    }

    fn add_connection(
        &mut self,
        connection: ConnectionId,
        _lanes: Box<dyn Any + Send>,
    ) -> Result<(), String> {
        *self = Self {
            connection: Some(connection),
            closed: std::mem::take(&mut self.closed),
            ..Self::default()
        };
        Ok(())
    }

    fn close(&mut self, connection: ConnectionId) {
        self.connection.take_if(|own| *own == connection);
        self.closed.push(connection);
    }

    /// It has no lane that could fail.
    fn inject_failure(&mut self, _connection: ConnectionId) {}

    fn poll(&mut self, _now: Instant, sink: &mut dyn EventSink) -> bool {
        if self.prepare_sleep() {
            return false;
        }
        if let Some(connection) = self.connection {
            let mut start = 0;
            for &end in &self.ends {
                sink.on_frame(connection, Some(Lane(0)), &self.frames[start..end]);
                start = end;
            }
            for &chunk_id in &self.copied {
                sink.on_write_completed(connection, chunk_id);
                sink.on_chunk_received(connection, chunk_id);
            }
        }
        self.ends.clear();
        self.copied.clear();
        self.closed.drain(..).for_each(|connection| sink.on_closed(connection));
        true
    }

    fn get_receive_buffers(&self, _connection: ConnectionId, _lane: Lane) -> ReceiveBuffers {
        ReceiveBuffers::Unlimited
    }

    fn reserve(&mut self, _connection: ConnectionId, len: usize) -> Option<&mut [u8]> {
        let start = self.get_used_bytes();
        self.frames.resize(self.frames.len().max(start + len), 0);
        Some(&mut self.frames[start..])
    }

    fn send(&mut self, _connection: ConnectionId, _lane: Lane, len: usize) -> Route {
        self.ends.push(self.get_used_bytes() + len);
        Route::Loopback
    }

    fn grant(
        &mut self,
        _connection: ConnectionId,
        chunk_id: ChunkId,
        target: &Chunk,
    ) -> Result<Grant, PinError> {
        self.granted.insert(chunk_id, target.bytes.clone());
        Ok(Grant::default())
    }

    fn revoke_grant(&mut self, _connection: ConnectionId, chunk_id: ChunkId) {
        self.granted.remove(&chunk_id);
    }

    fn write(
        &mut self,
        _connection: ConnectionId,
        chunk_id: ChunkId,
        _grant: Grant,
        source: &[Chunk],
    ) -> Result<(), PinError> {
        let target = self.granted.remove(&chunk_id).expect("the core writes what it has granted");
        let mut start = 0;
        for chunk in source {
            target.slice(start, chunk.bytes.len()).copy_from_at(&chunk.bytes, 0);
            start += chunk.bytes.len();
        }
        self.copied.push(chunk_id);
        Ok(())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn prepare_sleep(&mut self) -> bool {
        self.ends.is_empty() && self.copied.is_empty() && self.closed.is_empty()
    }

    fn memory_bytes(&self) -> u64 {
        self.frames.capacity() as u64
    }
}
