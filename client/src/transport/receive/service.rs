//! Reads the batches of messages that the service's engines deliver from other nodes.

use trunkline_proto::address::{ADDRESS_BYTES, Address};
use trunkline_proto::shm::{Area, GrowableRing, RING_CELLS, Record, RingReader, Shared};

use super::sink::{MessageSink, PollBudget, drain_ring};

pub(super) struct ServiceReceiver {
    area: Shared<Area>,
    /// One for the inbox of each port.
    readers: Vec<RingReader>,
}

impl ServiceReceiver {
    pub(super) fn new(area: Shared<Area>, engine_count: usize) -> Self {
        let mut receiver = Self { area, readers: Vec::new() };
        receiver.reset(engine_count);
        receiver
    }

    pub(super) fn reset(&mut self, engine_count: usize) {
        for (reader, port) in self.readers.iter_mut().zip(&self.area.ports) {
            reader.publish(&port.inbox);
        }
        let ports = self.area.ports[..engine_count].iter();
        self.readers = ports.map(|port| RingReader::new(&port.inbox, RING_CELLS)).collect();
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, sink: &mut impl MessageSink, budget: PollBudget) -> bool {
        let mut has_records = false;
        for (engine, reader) in self.readers.iter_mut().enumerate() {
            let ring = &self.area.ports[engine].inbox;
            if reader.is_ready(ring) {
                drain_port(sink, ring, reader, engine, budget);
                has_records = true;
            }
        }
        has_records
    }
}

#[inline(never)]
fn drain_port(
    sink: &mut impl MessageSink,
    ring: &GrowableRing,
    reader: &mut RingReader,
    engine: usize,
    budget: PollBudget,
) {
    if drain_ring(sink, ring, reader, budget, |sink, record| {
        handle_batch(sink, &record);
    }) {
        sink.router_mut().service_mut().notify_engine(engine);
    }
}

/// Delivers those messages of a batch that are next in sequence.
fn handle_batch(sink: &mut impl MessageSink, record: &Record<'_>) -> Option<()> {
    let (source, batch) = record.payload.split_at_checked(ADDRESS_BYTES)?;
    let router = sink.router_mut();
    let peer = router.resolve_address(&Address::from_bytes(source).ok()?).ok()?;
    let messages = router.service_mut().accept_batch(peer, &record.header, batch)?;
    if !router.peers().is_ranked() {
        // An open job reports a sender's departure even if nothing is ever sent to it.
        router.service_mut().open_flow(peer);
    }
    for (header, payload) in messages {
        sink.handle_message(peer, &header, payload);
    }
    Some(())
}
