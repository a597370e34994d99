//! The settings whose values are enumerations.

use strum::{Display, EnumString};

/// What carries the trunks to other nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = UnknownChoice, parse_err_fn = reject_choice)]
pub enum Transport {
    /// RDMA to each node where it works, and TCP to the others.
    Auto,
    /// RDMA, or an error.
    Rdma,
    /// TCP.
    Tcp,
}

/// The least severe lines that are logged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = UnknownChoice, parse_err_fn = reject_choice)]
#[allow(missing_docs, reason = "the usual levels")]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
}

/// How log lines are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = UnknownChoice, parse_err_fn = reject_choice)]
pub enum LogFormat {
    /// For people.
    Text,
    /// One JSON object on each line.
    Json,
}

/// A value that is not among a setting's choices.
#[derive(Debug, thiserror::Error)]
#[error("there is no such choice")]
pub struct UnknownChoice;

fn reject_choice(_: &str) -> UnknownChoice {
    UnknownChoice
}
