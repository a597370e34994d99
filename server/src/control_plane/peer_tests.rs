//! A peer that presents what a previous service gave it.

use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use trunkline_proto::grpc::open_reply::Answer;
use trunkline_proto::grpc::{FinishRequest, Identity, OpenRequest};

use super::ControlPlane;
use crate::config::Transport;
use crate::connection::dial_lane;
use crate::node::SocketLock;
use crate::{ClusterKey, Config};

const PEER: u64 = 7;

fn start_service(directory: &TempDir) -> (ControlPlane, SocketLock) {
    let config = Config { transport: Transport::Tcp, ..Config::private(directory) };
    let socket_lock = SocketLock::acquire(config.socket.as_ref().unwrap()).unwrap();
    (ControlPlane::start(config, &socket_lock, None).unwrap(), socket_lock)
}

/// Returns the tokens for two lanes.
async fn request_lane_tokens(control: &ControlPlane, attempt: u64) -> [Vec<u8>; 2] {
    let initiator = Some(Identity { node: PEER, ..control.node.identity().to_message() });
    let request = OpenRequest { initiator, attempt, accepts_tcp: true, ..Default::default() };
    match control.connections.handle_open(request).await.unwrap().answer {
        Some(Answer::Tcp(lanes)) => [lanes.frames_token, lanes.bulk_token],
        other => panic!("{other:?}"),
    }
}

#[test]
fn restarted_service_rejects_previous_lane_tokens_and_attempt() {
    let directory = tempfile::tempdir().unwrap();
    ClusterKey::generate().write(&Config::private(&directory).key_file).unwrap();
    let build_runtime =
        || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let old_tokens = build_runtime().block_on(async {
        let (control, _socket_lock) = start_service(&directory);
        request_lane_tokens(&control, 1).await
    });
    build_runtime().block_on(async {
        let (control, _socket_lock) = start_service(&directory);
        let (address, new_tokens) =
            (control.peer_address().unwrap(), request_lane_tokens(&control, 2).await);
        let call_finish = |attempt| {
            control.connections.handle_finish(FinishRequest { node: PEER, attempt, rdma: None })
        };
        for token in &old_tokens {
            let lane = dial_lane(address, token).await.unwrap();
            let mut lane = tokio::net::TcpStream::from_std(lane).unwrap();
            assert_eq!(lane.read(&mut [0]).await.unwrap(), 0);
        }
        assert_eq!(control.peer_port.as_ref().unwrap().dropped_count(), 2);
        assert!(call_finish(1).await.is_err());

        let _lanes = tokio::try_join!(
            dial_lane(address, &new_tokens[0]),
            dial_lane(address, &new_tokens[1])
        )
        .unwrap();
        call_finish(2).await.unwrap();
    });
}
