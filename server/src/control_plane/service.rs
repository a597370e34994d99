//! A running service, on a thread of its own. It installs no signal handler and nothing global.

use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tempfile::TempDir;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::ControlPlane;
use super::error::StartError;
use super::private_services::check_socket_allowed;
use crate::config::{Config, ConfigError};
use crate::connection::{bind_listener, choose_contact};
use crate::key::ClusterKey;
use crate::node::{SocketLock, get_default_socket};
use crate::rpc::OpenLinkTest;

/// How long a stopping service waits for a name lookup or an RDMA probe that is under way.
const BLOCKING_SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(100);
/// Threads start on demand. This is many times what `BlockingCalls` allows one user.
const MAX_BLOCKING_THREADS: usize = 512;

/// A node's service. Dropping it stops it; jobs that still run can continue under the next one.
pub struct Service {
    control: Arc<ControlPlane>,
    runtime: Handle,
    metrics_address: Option<SocketAddr>,
    control_thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    socket_lock: SocketLock,
    directory: Option<TempDir>,
}

impl Service {
    /// Starts a service, and returns once it listens.
    pub fn start(config: Config) -> Result<Self, StartError> {
        config.check()?;
        let socket = config.socket.clone().unwrap_or_else(get_default_socket);
        check_socket_allowed(&socket)?;
        let socket_lock = SocketLock::acquire(&socket)
            .map_err(StartError::from_listen_error(socket.display()))?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .thread_keep_alive(Duration::from_secs(1))
            .build()
            .map_err(StartError::Threads)?;
        let handle = runtime.handle().clone();
        let (control, metrics_address) = match start_control_plane(&handle, config, &socket_lock) {
            Ok(started) => started,
            Err(error) => {
                // An ordinary drop would panic in a caller that is itself asynchronous.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let ((stop_sender, stop_receiver), stop_control) = (oneshot::channel(), control.clone());
        let thread = std::thread::Builder::new().name("control".into()).spawn(move || {
            runtime.block_on(async {
                let _ = stop_receiver.await;
                stop_control.shut_down().await;
            });
            runtime.shutdown_timeout(BLOCKING_SHUTDOWN_TIMEOUT);
        });
        let control_thread = Some((stop_sender, thread.map_err(StartError::Threads)?));
        Ok(Self {
            control,
            runtime: handle,
            metrics_address,
            control_thread,
            socket_lock,
            directory: None,
        })
    }

    /// Fails if this user could not start a service with `config`, for a reason in the settings or
    /// the cluster key. It takes no lock or configured port, so another service may be running.
    pub fn check_start(config: &Config) -> Result<(), StartError> {
        config.check()?;
        // The service's cgroup may differ from the caller's, so only sysfs is consulted.
        let exists = |cpu: &usize| Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}")).exists();
        if let Some(cpu) = config.engine_cpus.iter().find(|cpu| exists(&0) && !exists(cpu)) {
            let message = format!("engine_cpus lists CPU {cpu}, which this node does not have");
            return Err(StartError::Threads(std::io::Error::other(message)));
        }
        let check_address = |address: SocketAddr, setting: &str, is_advertised: bool| {
            let check = || {
                if !address.ip().is_unspecified() {
                    std::net::TcpListener::bind((address.ip(), 0))?;
                }
                is_advertised.then(|| choose_contact(config, address)).transpose().map(drop)
            };
            check().map_err(StartError::from_listen_error(format!("{address} ({setting})")))
        };
        if let Some(address) = config.metrics_listen {
            check_address(address, "metrics_listen", false)?;
        }
        match ClusterKey::read(&config.key_file) {
            Ok(_) => check_address(config.peer_listen, "peer_listen", true),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(StartError::Key { path: config.key_file.clone(), error }),
        }
    }

    /// Starts a service for this node alone, in a temporary directory that only this user can
    /// enter.
    pub fn private() -> Result<Self, StartError> {
        let directory = tempfile::Builder::new()
            .prefix("trunkline-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .map_err(StartError::from_listen_error(std::env::temp_dir().display()))?;
        let mut service = Self::start(Config::private(&directory))?;
        service.directory = Some(directory);
        Ok(service)
    }

    /// The socket for this node's programs.
    pub fn socket(&self) -> &Path {
        self.socket_lock.socket()
    }

    /// Where the peer port is bound, if there is a cluster key.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.control.peer_address()
    }

    /// Where `/metrics` is served, unless that is off.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics_address
    }

    /// Lets administrators measure this node's links through the service, with endpoints from `open`.
    pub fn enable_link_tests(&self, open: OpenLinkTest) {
        self.control.router.link_tester().enable(open, self.socket().into());
    }

    /// Applies the quotas and weights of `config`, and reads the cluster key again. Returns the other keys that differ, which
    /// wait for a restart.
    pub fn reload(&self, config: &Config) -> Result<Vec<&'static str>, ConfigError> {
        config.check()?;
        Ok(self.control.reload_config(config))
    }

    /// Returns once the control plane and every engine have answered, with whether all still run.
    pub async fn check_engines(&self) -> bool {
        let control = self.control.clone();
        self.runtime.spawn(async move { control.check_engines().await }).await.unwrap_or(false)
    }
}

fn start_control_plane(
    runtime: &Handle,
    config: Config,
    socket_lock: &SocketLock,
) -> Result<(Arc<ControlPlane>, Option<SocketAddr>), StartError> {
    let _context = runtime.enter();
    let bind_metrics_listener = |address: SocketAddr| {
        let bind_result =
            bind_listener(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
        bind_result.map_err(StartError::from_listen_error(format!("{address} (metrics_listen)")))
    };
    let (metrics_address, metrics_listener) =
        config.metrics_listen.map(bind_metrics_listener).transpose()?.unzip();
    Ok((Arc::new(ControlPlane::start(config, socket_lock, metrics_listener)?), metrics_address))
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.control_thread.take() {
            drop(stop_sender);
            let _ = thread.join();
        }
    }
}
