//! The interface for `async` code, under tokio or any other executor.
//!
//! ```
//! use trunkline::Source;
//! use trunkline::asynchronous::Endpoint;
//!
//! # let service = trunkline_server::Service::private()?;
//! # let socket = service.socket();
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! let server = Endpoint::open_at(socket, "echo").await?;
//! let client = Endpoint::open_at(socket, "echo").await?;
//! let peer = client.connect(&server.address())?;
//! let echo = tokio::spawn(async move {
//!     let (status, mut text) = server.recv(Source::Any, 0, vec![0u8; 64]).await;
//!     let status = status?;
//!     text.truncate(status.len);
//!     server.send(status.source, 1, text).await.0
//! });
//!
//! client.send(peer, 0, &b"hello"[..]).await.0?;
//! let (status, text) = client.recv(peer, 1, vec![0u8; 64]).await;
//! assert_eq!(&text[..status?.len], b"hello");
//! # echo.await??;
//! # Ok::<(), Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An operation starts when its future is first polled. It owns its buffer, and returns that
//! beside its result. Any future may be dropped at any time:
//!
//! | Dropped | What happens |
//! |---|---|
//! | A receive, probe or claim | No message is lost. The next receive that matches gets it, in order. |
//! | A send, put, get or atomic | It continues, and its buffer is freed afterwards. |
//! | A collective | It continues, as the other ranks depend on it. |
//!
//! To get the buffer back instead, use [`Endpoint::with_timeout`] or [`Endpoint::with_cancellation`].
//!
//! A task that waits polls the endpoint itself for as long as the blocking calls would poll before
//! sleeping. After that one progress thread sleeps for all of the endpoint's tasks, and wakes them.

mod endpoint;
mod job;
mod limit;
mod receive;
mod shared_endpoint;
mod state;
mod wait;
mod waiters;
mod window;

pub use tokio_util::sync::CancellationToken;

pub use self::{endpoint::Endpoint, job::Job};
