//! The numbered stream of messages from one rank to another. An empty message ends it.

use std::collections::VecDeque;
use std::time::Instant;

use rand::RngExt;
use trunkline::{Buffer, Endpoint, RecvTag, Request, SendTag, Status};
use trunkline_tests::pattern;

use super::buffers::{Memory, choose_length, verify_pattern};
use super::session::Session;
use crate::history::{Event, Operation, record_event};
use crate::plan::{JobPlan, choose_millis};

/// A message's tag is its sequence number, with this bit in the last one.
const END_FLAG: u64 = 1 << 32;
/// Matches every tag of a stream, so that a gap, a duplicate or a reordering shows.
const STREAM_TAGS: RecvTag = RecvTag::new(0).ignoring(2 * END_FLAG - 1);
/// The sends, and the receives, that a stream has pending at most.
const MAX_PENDING: usize = 3;

/// What both sides derive from the job, the sender, the receiver and the sequence number.
struct Message {
    len: usize,
    pattern_seed: u64,
    immediate: Option<u64>,
    is_synchronous: bool,
}

impl Message {
    fn from_sequence(plan: &JobPlan, sender: usize, receiver: usize, sequence: u64) -> Self {
        let random = &mut plan.derive_random(&[sender as u64, receiver as u64, sequence]);
        Self {
            len: choose_length(random),
            pattern_seed: random.random(),
            immediate: random.random_bool(0.3).then(|| random.random()),
            is_synchronous: random.random_bool(0.15),
        }
    }
}

enum AnyRequest {
    Heap(Request<Vec<u8>>),
    Region(Request<Buffer<u8>>),
}

/// Requests with their sequence numbers, oldest first.
#[derive(Default)]
struct Pending(VecDeque<(u64, AnyRequest)>);

impl Pending {
    fn pop_completed_request(
        &mut self,
        endpoint: &mut Endpoint,
    ) -> Option<(u64, trunkline::Result<Status>, Memory)> {
        let is_complete = match &self.0.front()?.1 {
            AnyRequest::Heap(request) => endpoint.test(request),
            AnyRequest::Region(request) => endpoint.test(request),
        };
        Some(match is_complete.then(|| self.0.pop_front())?? {
            (sequence, AnyRequest::Heap(request)) => {
                let (result, buffer) = endpoint.wait(request);
                (sequence, result, Memory::Heap(buffer))
            }
            (sequence, AnyRequest::Region(request)) => {
                let (result, buffer) = endpoint.wait(request);
                (sequence, result, Memory::Region(buffer))
            }
        })
    }

    fn cancel_all_requests(&self, endpoint: &mut Endpoint) {
        self.0.iter().for_each(|(_, request)| match request {
            AnyRequest::Heap(request) => endpoint.cancel(request),
            AnyRequest::Region(request) => endpoint.cancel(request),
        });
    }
}

pub struct Sender {
    peer: usize,
    next_sequence: u64,
    pending: Pending,
    /// Whether the last message has been started, or a send has failed.
    has_ended: bool,
}

impl Sender {
    pub fn new(peer: usize) -> Self {
        Self { peer, next_sequence: 0, pending: Pending::default(), has_ended: false }
    }

    pub fn is_done(&self) -> bool {
        self.has_ended && self.pending.0.is_empty()
    }

    pub fn advance(&mut self, session: &mut Session, is_finishing: bool) {
        while let Some((sequence, result, memory)) =
            self.pending.pop_completed_request(session.get_endpoint())
        {
            let operation = Operation::Send { peer: self.peer, sequence };
            let has_succeeded = session.complete(operation, result).is_some();
            self.has_ended |= !has_succeeded;
            session.quarantine.add(memory, operation, has_succeeded);
        }
        while !self.has_ended
            && self.pending.0.len() < MAX_PENDING
            && (is_finishing || session.random.random_bool(0.35))
        {
            self.start_send(session, is_finishing);
        }
    }

    fn start_send(&mut self, session: &mut Session, is_last: bool) {
        let (peer, sequence) = (session.get_peer(self.peer), self.next_sequence);
        let message = Message::from_sequence(session.plan, session.rank, self.peer, sequence);
        let mut tag = SendTag::new(if is_last { sequence | END_FLAG } else { sequence });
        tag = message.immediate.map_or(tag, |data| tag.immediate(data));
        tag = if message.is_synchronous { tag.synchronous() } else { tag };
        let mut memory = session.allocate(if is_last { 0 } else { message.len });
        pattern::fill(&mut memory, message.pattern_seed);
        record_event(Event::Started(Operation::Send { peer: self.peer, sequence }));
        let endpoint = session.get_endpoint();
        let request = match memory {
            Memory::Heap(buffer) => AnyRequest::Heap(endpoint.isend(peer, tag, buffer)),
            Memory::Region(buffer) => AnyRequest::Region(endpoint.isend(peer, tag, buffer)),
        };
        self.pending.0.push_back((sequence, request));
        (self.next_sequence, self.has_ended) = (sequence + 1, is_last);
    }
}

pub struct Receiver {
    peer: usize,
    next_sequence: u64,
    pending: Pending,
    /// Until then it posts no receive, so that messages are unexpected and large ones stay pending.
    resume_time: Instant,
    has_last_message: bool,
    consecutive_failures: usize,
}

impl Receiver {
    pub fn new(peer: usize) -> Self {
        Self {
            peer,
            next_sequence: 0,
            pending: Pending::default(),
            resume_time: Instant::now(),
            has_last_message: false,
            consecutive_failures: 0,
        }
    }

    /// Small messages that arrived before a departure may follow as many failed large ones as the
    /// sender can have pending.
    fn has_ended(&self) -> bool {
        self.has_last_message || self.consecutive_failures > MAX_PENDING
    }

    pub fn is_done(&self) -> bool {
        self.has_ended() && self.pending.0.is_empty()
    }

    pub fn advance(&mut self, session: &mut Session, is_finishing: bool) {
        loop {
            while let Some((sequence, result, memory)) =
                self.pending.pop_completed_request(session.get_endpoint())
            {
                self.complete_receive(session, sequence, result, memory);
            }
            let is_paused = !is_finishing && Instant::now() < self.resume_time;
            if is_paused || self.has_ended() || self.pending.0.len() == MAX_PENDING {
                return;
            }
            self.start_receive(session);
            if session.random.random_bool(0.15) {
                self.resume_time = Instant::now() + choose_millis(&mut session.random, 50..400);
            }
        }
    }

    fn start_receive(&mut self, session: &mut Session) {
        let (peer, sequence) = (session.get_peer(self.peer), self.next_sequence);
        let message = Message::from_sequence(session.plan, self.peer, session.rank, sequence);
        let memory = session.allocate(message.len);
        record_event(Event::Started(Operation::Receive { peer: self.peer, sequence }));
        let endpoint = session.get_endpoint();
        let request = match memory {
            Memory::Heap(buffer) => AnyRequest::Heap(endpoint.irecv(peer, STREAM_TAGS, buffer)),
            Memory::Region(buffer) => AnyRequest::Region(endpoint.irecv(peer, STREAM_TAGS, buffer)),
        };
        self.pending.0.push_back((sequence, request));
        self.next_sequence += 1;
    }

    fn complete_receive(
        &mut self,
        session: &mut Session,
        sequence: u64,
        result: trunkline::Result<Status>,
        memory: Memory,
    ) {
        let (operation, has_succeeded) =
            (Operation::Receive { peer: self.peer, sequence }, result.is_ok());
        if self.has_last_message {
            assert!(!has_succeeded, "{operation:?} got {result:?} after the last message");
            record_event(Event::Unused(operation));
        } else if let Some(status) = session.complete(operation, result) {
            let message = Message::from_sequence(session.plan, self.peer, session.rank, sequence);
            assert_eq!(
                (status.source, status.tag & !END_FLAG, status.immediate),
                (session.get_peer(self.peer), sequence, message.immediate),
                "wrong source, sequence number or immediate data from {operation:?}"
            );
            (self.has_last_message, self.consecutive_failures) = (status.tag & END_FLAG != 0, 0);
            let len = if self.has_last_message { 0 } else { message.len };
            verify_pattern(&memory[..status.len], len, message.pattern_seed, operation);
            if self.has_last_message {
                self.pending.cancel_all_requests(session.get_endpoint());
            }
        } else {
            self.consecutive_failures += 1;
        }
        session.quarantine.add(memory, operation, has_succeeded);
    }
}
