//! [`Handshaker`] runs the calls that establish a connection, as initiator and as listener.
//!
//! `Open` negotiates the transport, `Probe` finds the RDMA paths that work, and `Finish` completes
//! the lanes. `OfferRails` and `Probe` add rails to a connection that is in use.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tonic::{Code, Status};
use trunkline_proto::grpc::open_reply::Answer;
use trunkline_proto::grpc::open_request::Rdma;
use trunkline_proto::grpc::{
    FinishRequest, OfferRailsRequest, OpenReply, OpenRequest, ProbeRequest, RdmaLanes, TcpLanes,
};
use trunkline_proto::ids::NodeId;

use super::dial_limits::DialClass;
use super::dialer::{Dialer, PeerChannel};
use super::lanes::{ConnectedLanes, EstablishedConnection, PeerIdentity, PendingLanes};
use super::peer_port::{AUTHENTICATION_TIMEOUT, PeerPort, build_missing_key_error, dial_lane};
use super::trunk_table::{DialGoal, TrunkTable};
use crate::config::Transport;
use crate::engine_pool::EnginePool;
use crate::node::NodeContext;
use crate::transport::{tcp, verbs};

/// How long an inbound attempt keeps this node from starting its own.
const INBOUND_PRIORITY_DURATION: Duration = Duration::from_secs(3);
/// The attempts before a trunk falls back to TCP. All but the first probe every path.
const MAX_RDMA_ATTEMPTS: usize = 3;

pub(super) struct Handshaker {
    node: Arc<NodeContext>,
    engines: Arc<EnginePool>,
    dialer: Arc<Dialer>,
    /// `None` without a cluster key.
    peer_port: Option<Arc<PeerPort>>,
    trunks: Arc<TrunkTable>,
}

fn to_unavailable(error: impl Display) -> Status {
    Status::unavailable(error.to_string())
}

impl Handshaker {
    pub(super) fn new(
        node: Arc<NodeContext>,
        engines: Arc<EnginePool>,
        dialer: Arc<Dialer>,
        peer_port: Option<Arc<PeerPort>>,
        trunks: Arc<TrunkTable>,
    ) -> Self {
        Self { node, engines, dialer, peer_port, trunks }
    }

    /// Runs a step of the RDMA handshake on a blocking thread. Its error is `DataLoss` if RDMA does
    /// not work, or `Aborted` if another attempt might.
    async fn run_rdma_step<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Arc<verbs::Adapters>) -> Result<T, verbs::Error> + Send + 'static,
    ) -> Result<T, Status> {
        let build_error = |code, reason: &dyn Display| {
            Status::new(code, format!("on {}, {reason}", self.node.host()))
        };
        let adapters = self
            .engines
            .get_adapters()
            .map_err(|reason| build_error(Code::DataLoss, &reason))?
            .clone();
        let result = tokio::task::spawn_blocking(move || step(&adapters)).await;
        result.map_err(to_unavailable)?.map_err(|error| {
            build_error(if error.is_transient() { Code::Aborted } else { Code::DataLoss }, &error)
        })
    }

    /// Like `run_rdma_step`, for a step that returns the message for the other node.
    async fn advance_handshake(
        &self,
        mut handshake: Box<verbs::Handshake>,
        step: impl FnOnce(&mut verbs::Handshake) -> Result<RdmaLanes, verbs::Error> + Send + 'static,
    ) -> Result<(Box<verbs::Handshake>, RdmaLanes), Status> {
        self.run_rdma_step(move |_| step(&mut handshake).map(|lanes| (handshake, lanes))).await
    }

    async fn begin_handshake(&self, node: NodeId) -> Result<Box<verbs::Handshake>, Status> {
        let engine_index = node.engine(self.engines.engine_count());
        self.run_rdma_step(move |adapters| Ok(adapters.begin_handshake(engine_index).into())).await
    }

    fn has_adapters(&self) -> bool {
        self.engines.get_adapters().is_ok_and(|adapters| adapters.has_devices())
    }

    fn is_tcp_allowed(&self) -> bool {
        self.node.config().transport != Transport::Rdma
    }

    /// The initiator's side. Returns `None` if `dial_goal` is obsolete or the other node's attempt
    /// wins.
    pub(super) async fn initiate_handshake(
        &self,
        node: NodeId,
        dial_goal: DialGoal,
    ) -> Result<Option<EstablishedConnection>, Status> {
        let accepts_tcp = dial_goal == DialGoal::Connect && self.is_tcp_allowed();
        let suspension = self.trunks.get_rdma_suspension(node);
        let Some(plan) = self.trunks.plan_dial(node) else { return Ok(None) };
        if dial_goal == DialGoal::Upgrade && suspension.is_some() {
            return Ok(None);
        }
        let channel = self.dialer.dial_trunk(node, &plan.contacts, plan.class).await;
        self.trunks.set_dial_failed(node, channel.is_err());
        let (mut channel, mut attempt_count) = (channel?, 0);
        let mut offer = match plan.rdma_error.or(suspension).filter(|_| accepts_tcp) {
            Some(reason) => Err(Status::data_loss(reason)),
            None => self.run_rdma_step(|adapters| adapters.create_offer(false)).await,
        };
        loop {
            let rdma = match &offer {
                Ok(offer) => Rdma::Offer(offer.clone()),
                Err(error) => Rdma::NoRdmaReason(error.message().into()),
            };
            let Some(attempt) = self.trunks.allocate_attempt(node, dial_goal, self.node.id())
            else {
                return Ok(None);
            };
            let request = OpenRequest {
                initiator: Some(self.node.identity().to_message()),
                attempt,
                accepts_tcp,
                rdma: Some(rdma),
                has_adapters: self.has_adapters(),
            };
            attempt_count += 1;
            // Boxed, so that a trunk that waits for its dial takes little memory.
            let error = match Box::pin(self.run_attempt(&mut channel, node, request)).await {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            match error.code() {
                Code::Aborted if attempt_count < MAX_RDMA_ATTEMPTS => {
                    offer = self.run_rdma_step(|adapters| adapters.create_offer(true)).await;
                }
                Code::Aborted | Code::DataLoss if accepts_tcp && offer.is_ok() => {
                    self.trunks.record_rdma_error(node, error.message());
                    offer = Err(error);
                }
                _ => return Err(error),
            }
        }
    }

    async fn run_attempt(
        &self,
        channel: &mut PeerChannel,
        node: NodeId,
        request: OpenRequest,
    ) -> Result<Option<EstablishedConnection>, Status> {
        let (attempt, address) = (request.attempt, channel.address());
        let OpenReply { listener, answer } = channel.client().open(request).await?.into_inner();
        let peer = PeerIdentity::from_message(listener)?;
        let answer = answer.ok_or_else(|| {
            to_unavailable(format!("the reply of {} to Open is empty", peer.host))
        })?;
        let (lanes, rdma, may_upgrade) = match answer {
            Answer::SupersededBy(higher_attempt) => {
                self.trunks.record_higher_attempt(node, higher_attempt);
                return Ok(None);
            }
            Answer::Tcp(TcpLanes { frames_token, bulk_token, no_rdma_reason, may_upgrade }) => {
                let connect_lane =
                    |token| timeout(AUTHENTICATION_TIMEOUT, dial_lane(address, token));
                let frames = connect_lane(&frames_token)
                    .await
                    .map_err(to_unavailable)?
                    .map_err(to_unavailable)?;
                let bulk = connect_lane(&bulk_token)
                    .await
                    .map_err(to_unavailable)?
                    .map_err(to_unavailable)?;
                (
                    ConnectedLanes::from_tcp(tcp::Lanes { frames, bulk }, no_rdma_reason),
                    None,
                    may_upgrade,
                )
            }
            Answer::Rdma(remote_lanes) => {
                let handshake = self.begin_handshake(node).await?;
                let (handshake, frame_lanes) =
                    self.connect_routes(channel, attempt, handshake, remote_lanes).await?;
                (ConnectedLanes::from_rdma(handshake.into_lanes()), Some(frame_lanes), false)
            }
        };
        channel.client().finish(FinishRequest { node: self.node.id().0, attempt, rdma }).await?;
        Ok(Some(EstablishedConnection { peer, epoch: attempt, lanes, may_upgrade }))
    }

    /// Connects the listener's `routes`, has them probed, and keeps those that it has chosen.
    async fn connect_routes(
        &self,
        channel: &mut PeerChannel,
        attempt: u64,
        handshake: Box<verbs::Handshake>,
        routes: RdmaLanes,
    ) -> Result<(Box<verbs::Handshake>, RdmaLanes), Status> {
        let (handshake, lanes) =
            self.advance_handshake(handshake, move |it| it.accept_answer(&routes)).await?;
        let request = ProbeRequest { node: self.node.id().0, attempt, lanes: Some(lanes) };
        let verdict = channel.client().probe(request).await?.into_inner();
        self.advance_handshake(handshake, move |it| it.apply_verdict(&verdict)).await
    }

    /// The initiator's side of a repair of the connection that `attempt` has made.
    pub(super) async fn repair_rails(
        &self,
        node: NodeId,
        attempt: u64,
        handshake: verbs::Handshake,
    ) -> Result<(), Status> {
        let Some(plan) = self.trunks.plan_dial(node) else { return Ok(()) };
        let offer = Some(self.run_rdma_step(|adapters| adapters.create_offer(true)).await?);
        let mut channel = self.dialer.dial_trunk(node, &plan.contacts, DialClass::Retry).await?;
        let request = OfferRailsRequest { node: self.node.id().0, attempt, offer };
        let routes = channel.client().offer_rails(request).await?.into_inner();
        self.connect_routes(&mut channel, attempt, handshake.into(), routes).await.map(drop)
    }

    /// The listener's side of `OfferRails`.
    pub(super) async fn handle_rail_offer(
        &self,
        request: OfferRailsRequest,
    ) -> Result<RdmaLanes, Status> {
        let (node, offer) = (NodeId(request.node), request.offer.unwrap_or_default());
        let rails = self.trunks.get_rails(node, request.attempt);
        let handshake =
            rails.and_then(|rails| self.engines.get_adapters().ok()?.begin_repair(&rails));
        let handshake = handshake.ok_or_else(|| {
            to_unavailable(format!("the connection to node {node} has ended or is in a handshake"))
        })?;
        let (handshake, routes) =
            self.advance_handshake(handshake.into(), move |it| it.answer_offer(&offer)).await?;
        self.trunks.store_repair(node, handshake, Instant::now() + AUTHENTICATION_TIMEOUT);
        Ok(routes)
    }

    /// The listener's side of `Probe`.
    pub(super) async fn handle_probe(&self, request: ProbeRequest) -> Result<RdmaLanes, Status> {
        let (node, attempt) = (NodeId(request.node), request.attempt);
        let routes = request.lanes.unwrap_or_default();
        let probe =
            |handshake| self.advance_handshake(handshake, move |it| it.probe_routes(&routes));
        if let Some(handshake) = self.trunks.take_repair(node, attempt) {
            return Ok(probe(handshake).await?.1);
        }
        let (peer, PendingLanes::Rdma(handshake)) = self.take_pending_lanes(node, attempt)? else {
            return Err(Status::invalid_argument(format!("attempt {attempt} is not on RDMA")));
        };
        let (handshake, verdict) = self.end_step(node, attempt, probe(handshake).await)?;
        self.trunks.store_pending_lanes(attempt, peer, PendingLanes::Rdma(handshake));
        Ok(verdict)
    }

    /// Begins a step of an inbound attempt, which keeps its priority until `end_step`.
    fn take_pending_lanes(
        &self,
        node: NodeId,
        attempt: u64,
    ) -> Result<(PeerIdentity, PendingLanes), Status> {
        // An RDMA probe that gets no reply takes longer than INBOUND_PRIORITY_DURATION.
        self.trunks.renew_priority(node, attempt, AUTHENTICATION_TIMEOUT);
        self.trunks.take_pending_lanes(node, attempt).ok_or_else(|| {
            to_unavailable(format!(
                "attempt {attempt} of node {node} has expired or been superseded"
            ))
        })
    }

    fn end_step<T>(
        &self,
        node: NodeId,
        attempt: u64,
        result: Result<T, Status>,
    ) -> Result<T, Status> {
        // After an RDMA error the initiator immediately retries, and keeps its priority.
        self.trunks.renew_priority(node, attempt, INBOUND_PRIORITY_DURATION);
        if let Some(error) = result.as_ref().err().filter(|error| error.code() == Code::DataLoss) {
            self.trunks.record_rdma_error(node, error.message());
        }
        result
    }

    /// The listener's side of `Open`.
    pub(super) async fn handle_open(&self, mut request: OpenRequest) -> Result<OpenReply, Status> {
        let peer = PeerIdentity::from_message(request.initiator.take())?;
        let (node, attempt) = (peer.node, request.attempt);
        let build_reply = |answer| OpenReply {
            listener: Some(self.node.identity().to_message()),
            answer: Some(answer),
        };
        if let Err(higher_attempt) =
            self.trunks.begin_inbound(node, attempt, INBOUND_PRIORITY_DURATION)
        {
            return Ok(build_reply(Answer::SupersededBy(higher_attempt)));
        }
        let trunks = self.trunks.clone();
        tokio::spawn(async move {
            sleep(2 * AUTHENTICATION_TIMEOUT).await;
            trunks.end_inbound(node, attempt);
        });
        let transport_result = self.choose_transport(node, request).await;
        let (lanes, answer) =
            transport_result.inspect_err(|_| self.trunks.end_inbound(node, attempt))?;
        self.trunks.store_pending_lanes(attempt, peer, lanes);
        Ok(build_reply(answer))
    }

    async fn choose_transport(
        &self,
        node: NodeId,
        request: OpenRequest,
    ) -> Result<(PendingLanes, Answer), Status> {
        let is_tcp_possible = request.accepts_tcp && self.is_tcp_allowed();
        let suspension = self.trunks.get_rdma_suspension(node).filter(|_| is_tcp_possible);
        let no_rdma_reason = match (request.rdma, suspension) {
            (Some(Rdma::NoRdmaReason(reason)), _) | (_, Some(reason)) => reason,
            (None, _) => String::new(),
            (Some(Rdma::Offer(offer)), _) => {
                let answer_offer = async {
                    let handshake = self.begin_handshake(node).await?;
                    self.advance_handshake(handshake, move |it| it.answer_offer(&offer)).await
                };
                match answer_offer.await {
                    Ok((handshake, routes)) => {
                        return Ok((PendingLanes::Rdma(handshake), Answer::Rdma(routes)));
                    }
                    Err(error) => error.message().into(),
                }
            }
        };
        let may_upgrade = request.has_adapters && self.has_adapters();
        if !is_tcp_possible {
            let code = if may_upgrade { Code::Unavailable } else { Code::FailedPrecondition };
            return Err(Status::new(code, format!("transport is \"rdma\", but {no_rdma_reason}")));
        }
        let port = self.peer_port.as_ref().ok_or_else(|| build_missing_key_error(&self.node))?;
        let (frames, bulk) = (port.expect_lane(), port.expect_lane());
        let answer = Answer::Tcp(TcpLanes {
            frames_token: frames.token().into(),
            bulk_token: bulk.token().into(),
            no_rdma_reason: no_rdma_reason.clone(),
            may_upgrade,
        });
        Ok((PendingLanes::Tcp { frames, bulk, no_rdma_reason }, answer))
    }

    /// The listener's side of `Finish`. The caller installs the result and ends the attempt.
    pub(super) async fn handle_finish(
        &self,
        request: FinishRequest,
    ) -> Result<EstablishedConnection, Status> {
        let (node, attempt) = (NodeId(request.node), request.attempt);
        let (peer, pending_lanes) = self.take_pending_lanes(node, attempt)?;
        let result = match pending_lanes {
            PendingLanes::Tcp { frames, bulk, no_rdma_reason } => {
                let streams =
                    async { tokio::try_join!(frames.wait_for_stream(), bulk.wait_for_stream()) };
                let streams = timeout(AUTHENTICATION_TIMEOUT, streams)
                    .await
                    .unwrap_or_else(|elapsed| Err(elapsed.into()));
                let lanes = streams.map(|(frames, bulk)| tcp::Lanes { frames, bulk });
                lanes
                    .map(|lanes| ConnectedLanes::from_tcp(lanes, no_rdma_reason))
                    .map_err(to_unavailable)
            }
            PendingLanes::Rdma(mut handshake) => {
                let remote_lanes = request.rdma.unwrap_or_default();
                let connect = move |_: &_| {
                    handshake.connect_frame_lanes(&remote_lanes)?;
                    Ok(ConnectedLanes::from_rdma(handshake.into_lanes()))
                };
                self.run_rdma_step(connect).await
            }
        };
        let lanes = self.end_step(node, attempt, result)?;
        Ok(EstablishedConnection { peer, epoch: attempt, lanes, may_upgrade: false })
    }
}
