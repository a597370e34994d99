//! The gRPC services, generated from `trunkline/v1/*.proto`.

tonic::include_proto!("trunkline.v1");

/// Their encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
