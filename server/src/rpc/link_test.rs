//! [`LinkTester`] measures the link to another node for `trunkline check`, with one endpoint at each
//! end. The program that embeds the service supplies those, as this crate has no client library.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use tokio::sync::oneshot;
use tonic::Status;
use trunkline_proto::address::Address;
use trunkline_proto::grpc::node_call::Request;
use trunkline_proto::grpc::{EchoReply, EchoRequest, ForwardedCall, MeasureLinkReply, NodeCall};
use trunkline_proto::limits::MAX_NODE_CALL_TIMEOUT;

use crate::connection::PeerChannel;
use crate::node::parse_address;

/// One end of a link test. Its methods, and dropping it, may block.
pub trait LinkTestEndpoint {
    /// The address that the other end uses.
    fn address(&self) -> Address;

    /// The MTU of this node's route to `peer`.
    fn get_route_mtu(&self, peer: Address) -> Option<u32>;

    /// Sends messages to `peer` and measures them, or answers those of `peer`. Each message may take
    /// `timeout`.
    fn run_test(
        &mut self,
        peer: Address,
        is_initiator: bool,
        timeout: Duration,
    ) -> MeasureLinkReply;
}

/// Attaches a [`LinkTestEndpoint`] to the service at a socket.
pub type OpenLinkTest = fn(&Path) -> Result<Box<dyn LinkTestEndpoint>, String>;

/// An endpoint on a thread of its own. Dropping this before the test has started closes it.
struct TestThread {
    address: Address,
    peer_sender: mpsc::Sender<Address>,
    mtu_receiver: oneshot::Receiver<Option<u32>>,
    result_receiver: oneshot::Receiver<MeasureLinkReply>,
}

#[derive(Default)]
pub(crate) struct LinkTester {
    /// The function, and this service's socket.
    opener: OnceLock<(OpenLinkTest, Arc<Path>)>,
}

fn build_thread_error(_: oneshot::error::RecvError) -> Status {
    Status::internal("the thread of the link test has failed")
}

impl LinkTester {
    pub(crate) fn enable(&self, open: OpenLinkTest, socket: PathBuf) {
        let _ = self.opener.set((open, socket.into()));
    }

    /// The initiator's side, with a `channel` to the other node. `uid` is an administrator's.
    pub(super) async fn measure_link(
        &self,
        mut channel: PeerChannel,
        uid: u32,
        timeout_ms: u32,
    ) -> Result<MeasureLinkReply, Status> {
        let thread = self.start_thread(true, timeout_ms).await?;
        let request = EchoRequest { initiator: thread.address.to_bytes().into(), timeout_ms };
        let call = Some(NodeCall { request: Some(Request::Echo(request)) });
        let result = channel.client().forward(ForwardedCall { uid, is_administrator: true, call });
        let echo = result.await?.into_inner().echo.unwrap_or_default();
        drop(channel);
        let _ = thread.peer_sender.send(parse_address(&echo.address)?);
        let mtu_bytes = thread.mtu_receiver.await.map_err(build_thread_error)?;
        let reply = thread.result_receiver.await.map_err(build_thread_error)?;
        Ok(MeasureLinkReply { mtu_bytes, peer_mtu_bytes: echo.mtu_bytes, ..reply })
    }

    /// The responder's side. Its endpoint stays open until the test has ended or timed out.
    pub(super) async fn start_echo(&self, request: EchoRequest) -> Result<EchoReply, Status> {
        let initiator = parse_address(&request.initiator)?;
        let thread = self.start_thread(false, request.timeout_ms).await?;
        let _ = thread.peer_sender.send(initiator);
        let mtu_bytes = thread.mtu_receiver.await.map_err(build_thread_error)?;
        Ok(EchoReply { address: thread.address.to_bytes().into(), mtu_bytes })
    }

    async fn start_thread(
        &self,
        is_initiator: bool,
        timeout_ms: u32,
    ) -> Result<TestThread, Status> {
        let opener = self.opener.get().cloned();
        let (open, socket) =
            opener.ok_or_else(|| Status::unimplemented("this service cannot test links"))?;
        let timeout = Duration::from_millis(timeout_ms.into()).min(MAX_NODE_CALL_TIMEOUT);
        let (address_sender, address_receiver) = oneshot::channel();
        let (peer_sender, peer_receiver) = mpsc::channel();
        let (mtu_sender, mtu_receiver) = oneshot::channel();
        let (result_sender, result_receiver) = oneshot::channel();
        std::thread::Builder::new().name("link-test".into()).spawn(move || {
            let mut endpoint = match open(&socket) {
                Ok(endpoint) => endpoint,
                Err(error) => return drop(address_sender.send(Err(error))),
            };
            let _ = address_sender.send(Ok(endpoint.address()));
            if let Ok(peer) = peer_receiver.recv() {
                let _ = mtu_sender.send(endpoint.get_route_mtu(peer));
                let _ = result_sender.send(endpoint.run_test(peer, is_initiator, timeout));
            }
        })?;
        let address =
            address_receiver.await.map_err(build_thread_error)?.map_err(Status::aborted)?;
        Ok(TestThread { address, peer_sender, mtu_receiver, result_receiver })
    }
}
