//! Tests of the protocols: two or three stacks on a fake transport, which run only when stepped.

mod arena;
mod close;
mod cluster;
mod eager;
mod fake_transport;
mod flow_control;
mod heap_reads;
mod peer_failure;
mod push;
mod rendezvous;
mod rma;
