//! The messages between the launcher and an agent, framed on the agent's standard input and output.
//!
//! The agent prints [`HANDSHAKE`]. Then `Probe`, `Serve`, `FindRoot` and `Start` are answered by
//! `Probed`, `Serving`, `RootFound` and `Done`. The launcher closes the agent's input when every node is done.

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::check::{CheckResult, CheckTask};

/// Marks the end of a login script's output, and gives the agent's version.
pub const HANDSHAKE: &str = concat!("trunkline agent ", env!("CARGO_PKG_VERSION"), "\n");
/// The start of the handshake line in every version.
pub const HANDSHAKE_PREFIX: &str = "trunkline agent ";
const MAX_FRAME_BYTES: u32 = 64 << 20;

/// From the launcher to an agent.
#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// Look for the node's service, at this socket if the user named one.
    Probe {
        socket: Option<OsString>,
    },
    /// Start a private service, or with `None` use the one that was found.
    Serve(Option<PrivateServiceConfig>),
    /// Find the address at which this node reaches the given service of the root.
    FindRoot(ServiceSummary),
    Start(Start),
    /// Standard input for rank 0, sent after `InputConsumed` for the previous chunk. Empty means
    /// EOF.
    Input(Vec<u8>),
    /// Forward a signal to the ranks.
    Signal(i32),
    /// A step of `trunkline check`, which starts no ranks. `Checked` answers it.
    Check(CheckTask),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PrivateServiceConfig {
    /// The job's own cluster key, if it has several nodes.
    pub key: Option<String>,
    /// `KEY=VALUE` arguments for `trunkline serve --set`.
    pub settings: Vec<String>,
}

/// The parameters that all ranks share.
#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub job: String,
    pub size: u32,
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub preconnect: bool,
    pub working_directory: OsString,
    /// The user's soft limit, from before the launcher raised its own.
    pub descriptor_limit: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub program: Program,
    pub ranks: Vec<u32>,
    pub root: String,
    /// Pin the ranks to the node's cores in turn, starting with this one.
    pub first_core: Option<u32>,
    /// Buffer each line of output until it is complete.
    pub is_line_buffered: bool,
    /// Send `Progress` while the bootstrap waits for ranks.
    pub report_progress: bool,
}

/// From an agent to the launcher.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Probed(Option<ServiceSummary>),
    Serving(Serving),
    RootFound(SocketAddr),
    Output(Output),
    InputConsumed,
    /// `None` when the bootstrap has finished.
    Progress(Option<Progress>),
    Failed(Failure),
    /// All of the node's ranks have ended.
    Done,
    Checked(CheckResult),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceSummary {
    pub node_id: String,
    /// What it advertises, best first. Empty if it serves only its own node.
    pub peer_addresses: Vec<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
pub struct Serving {
    pub service: ServiceSummary,
    /// The user id that the node's ranks will have.
    pub uid: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Output {
    pub rank: u32,
    pub stream: Stream,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    pub joined: u32,
    pub missing_ranks: String,
}

/// Why a job ends early.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    /// Absent if the node as a whole failed.
    pub rank: Option<u32>,
    pub message: String,
    /// The launcher's exit code.
    pub exit_code: u8,
}

impl Failure {
    pub fn from_node_error(error: &anyhow::Error) -> Self {
        Self { rank: None, message: format!("{error:#}"), exit_code: 1 }
    }
}

pub async fn write_frame(
    writer: &mut (impl AsyncWrite + Unpin),
    frame: &impl Serialize,
) -> io::Result<()> {
    const HEADER_BYTES: usize = size_of::<u32>();
    let mut bytes = postcard::to_extend(frame, vec![0; HEADER_BYTES]).map_err(io::Error::other)?;
    let len = (bytes.len() - HEADER_BYTES) as u32;
    bytes[..HEADER_BYTES].copy_from_slice(&len.to_le_bytes());
    writer.write_all(&bytes).await
}

/// Reads a frame, or returns `None` at EOF. Not cancellation safe.
pub async fn read_frame<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<Option<T>> {
    let len = match reader.read_u32_le().await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        len => len?,
    };
    if len > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!(
            "frame length {len} exceeds {MAX_FRAME_BYTES} bytes; another process may be writing \
             to the agent's connection"
        )));
    }
    let mut bytes = vec![0; len as usize];
    reader.read_exact(&mut bytes).await?;
    postcard::from_bytes(&bytes).map(Some).map_err(io::Error::other)
}
