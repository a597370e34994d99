//! Two real engines over loopback TCP.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use trunkline_proto::address::Contact;
use trunkline_proto::ids::{FlowId, JobInstance, NodeId};
use trunkline_proto::limits::{MAX_PAYLOAD_BYTES, REGIONS_START};
use trunkline_proto::shm::{Command, JobKind, OperationStatus, RemoteTarget, Segment};

use super::Engine;
use crate::core::tests::raw_client::{REGION_BYTES, RawClient, generate_pattern};
use crate::core::{EngineCommand, EngineEvent, NewConnection, NewJob, Settings, Share};
use crate::transport::TransportKind;
use crate::transport::tcp::{FRAME_BYTES, Lanes};

const FLOW: FlowId = FlowId(0);

fn create_settings(node: usize) -> Settings {
    Settings::new(NodeId(node as u64), Contact::default())
}

fn connect_sockets() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

/// Two engines, each with an endpoint that has a flow to the other's.
struct EnginePair {
    engines: [Engine; 2],
    clients: [RawClient; 2],
    events: mpsc::Receiver<EngineEvent>,
    failure_reasons: Vec<String>,
    epoch: u64,
}

impl EnginePair {
    fn new() -> Self {
        let (event_sender, events) = mpsc::channel();
        let engines = [0, 1].map(|node| {
            let event_sender = event_sender.clone();
            Engine::spawn(0, create_settings(node), None, None, move |event| {
                drop(event_sender.send(event))
            })
            .unwrap()
        });
        let mut clients = [0, 1].map(|node| {
            let segment = Arc::new(Segment::create(JobKind::Ranked(1)).unwrap());
            let job = NewJob { job: JobInstance(7), segment, uid: 0, share: Share::default() };
            let doorbell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
            engines[node].add_job(job.clone(), doorbell.clone());
            let signal_doorbell =
                move || assert_eq!(rustix::io::write(&doorbell, &1u64.to_ne_bytes()), Ok(8));
            let client = RawClient::new(NodeId(node as u64), &job, Box::new(signal_doorbell));
            client.allocate_pages(REGION_BYTES);
            engines[node].send_command(EngineCommand::AddPort(client.port.clone()));
            client
        });
        for node in 0..2 {
            clients[node].open_flow(clients[1 - node].address);
        }
        Self { engines, clients, events, failure_reasons: Vec::new(), epoch: 0 }
    }

    fn add_connection(&self, node: usize, lanes: Lanes) {
        self.engines[node].send_command(EngineCommand::AddConnection(NewConnection {
            node: NodeId(1 - node as u64),
            contact: Contact::default(),
            incarnation: 1,
            epoch: self.epoch,
            transport: TransportKind::Tcp,
            lanes: Box::new(lanes),
            frame_bytes: vec![FRAME_BYTES],
            chunk_bytes: create_settings(node).chunk_bytes,
        }));
    }

    /// Runs the endpoints, and connects whenever engine 0 requests a trunk.
    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "the condition is false after 60 s");
            self.clients.iter_mut().for_each(RawClient::poll_port);
            match self.events.recv_timeout(Duration::from_micros(50)) {
                Ok(EngineEvent::TrunkRequested { node: NodeId(1), .. }) => {
                    self.epoch += 1;
                    for (node, (frames, bulk)) in
                        connect_sockets().into_iter().zip(connect_sockets()).enumerate()
                    {
                        self.add_connection(node, Lanes { frames, bulk });
                    }
                }
                Ok(EngineEvent::ConnectionFailed { reason, .. }) => {
                    self.failure_reasons.push(reason)
                }
                _ => {}
            }
        }
    }

    fn count_received_messages(&self, node: usize) -> u32 {
        self.clients[node].count_received_from(self.clients[1 - node].address)
    }
}

#[test]
fn tcp_transfers_survive_lane_failures() {
    let mut pair = EnginePair::new();
    pair.clients[1].region.write(0, &generate_pattern(3, REGION_BYTES));
    for round in 1..=20 {
        pair.clients[0].region.write(0, &vec![0; REGION_BYTES]);
        let source = RemoteTarget { window: RemoteTarget::AREA, offset: REGIONS_START + 11 };
        let pull =
            pair.clients[0].start_transfer(Command::Pull, FLOW, 0, source, REGION_BYTES - 11);
        for (index, node) in (0..100).flat_map(|index| [(index, 0), (index, 1)]) {
            pair.clients[node].send_message(FLOW, index * index * 7 % MAX_PAYLOAD_BYTES);
            if index == round * 4 && node == round % 2 {
                pair.engines[node].send_command(EngineCommand::BreakLane { node: None });
            }
        }
        pair.run_until(|pair| {
            (0..2).all(|node| pair.count_received_messages(node) == round as u32 * 100)
                && pair.clients[0].completions.contains_key(&pull)
        });
        assert_eq!(pair.clients[0].completions[&pull].0, OperationStatus::Success);
        assert!(
            pair.clients[0].read_region(0, REGION_BYTES - 11)
                == generate_pattern(3, REGION_BYTES)[11..]
        );
    }
    assert!(pair.epoch > 10);
}

#[test]
fn sleeping_engines_wake_for_a_message() {
    let mut pair = EnginePair::new();
    for count in 1..=200 {
        std::thread::sleep(Duration::from_micros(u64::from(count) * 10));
        pair.clients[0].send_message(FLOW, 8);
        pair.run_until(|pair| pair.count_received_messages(1) == count);
    }
    assert!(pair.failure_reasons.is_empty());
}

#[test]
fn invalid_frame_or_ungranted_chunk_fails_connection() {
    for (is_bulk, bytes, expected) in [
        (false, &b"GET / HTTP/1.1\r\n"[..], "a frame of"),
        (false, &[1, 0, 0, 0, 9], "a frame's length is 1"),
        (true, &[9; 8], "not granted"),
    ] {
        let mut pair = EnginePair::new();
        pair.run_until(|pair| pair.epoch == 1);
        let ([frames, peer_frames], [bulk, peer_bulk]) = (connect_sockets(), connect_sockets());
        pair.add_connection(1, Lanes { frames, bulk });
        (if is_bulk { &peer_bulk } else { &peer_frames }).write_all(bytes).unwrap();
        // `run_until` is not used, as it would replace the connection.
        let mut events =
            std::iter::from_fn(|| pair.events.recv_timeout(Duration::from_secs(60)).ok());
        assert!(events.any(
            |event| matches!(event, EngineEvent::ConnectionFailed { reason, .. } if reason.contains(expected))
        ));
        assert!(pair.engines.iter().all(Engine::is_running));
    }
}

#[test]
fn spawn_fails_for_nonexistent_cpu() {
    let error = Engine::spawn(0, create_settings(0), Some(1 << 20), None, drop).err().unwrap();
    assert!(error.to_string().starts_with("engine 0 cannot run on CPU 1048576"));
}
