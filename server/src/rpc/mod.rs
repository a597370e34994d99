//! The service's servers. They identify callers and decode requests, and own no job or trunk state.

mod authority;
mod call_limits;
mod handoff;
mod health;
mod link_test;
mod local_listener;
mod node_calls;
mod node_service;
mod peer_service;
mod server;

pub(crate) use self::handoff::serve_handoffs;
pub(crate) use self::health::HealthMonitor;
pub use self::link_test::{LinkTestEndpoint, OpenLinkTest};
pub(crate) use self::local_listener::LocalListener;
pub(crate) use self::node_calls::NodeCallRouter;
pub(crate) use self::node_service::NodeService;
pub(crate) use self::peer_service::PeerService;
pub(crate) use self::server::GrpcServer;
