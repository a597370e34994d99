//! `trunkline serve`: the service as a process, with its signals, logs and systemd's protocol.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};
use trunkline_proto::FORMAT_VERSION;
use trunkline_proto::grpc::{StatusReply, StatusRequest};
use trunkline_server::config::LogFormat;
use trunkline_server::{Config, Service};

use crate::process::{print, raise_descriptor_limit, run_detached};
use crate::service_client;
use crate::settings::SettingOverrides;

/// How often the engines are checked, unless systemd's watchdog needs it more often.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct ServeArguments {
    /// The settings [default: /etc/trunkline/trunkline.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The socket for this node's programs; overrides the `socket` setting
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    overrides: SettingOverrides,
    /// Once listening, print the socket and ports as one line of JSON
    #[arg(long)]
    announce: bool,
    /// Stop when standard input closes, as it does when the parent process exits
    #[arg(long)]
    until_stdin_closes: bool,
    /// Start nothing, and fail unless this program and user could replace the running service
    #[arg(long)]
    check: bool,
}

impl ServeArguments {
    fn load_config(&self) -> anyhow::Result<Config> {
        let config = self.overrides.load_config(self.config.as_deref())?;
        Ok(Config { socket: self.socket.clone().or(config.socket), ..config })
    }
}

type LogFilter = reload::Handle<Targets, Registry>;

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(arguments: ServeArguments) -> anyhow::Result<ExitCode> {
    trunkline_server::transport::verbs::allow_destruction_after_removal();
    let config = arguments.load_config()?;
    if arguments.check {
        return check_replacement(&config).await.map(|()| ExitCode::SUCCESS);
    }
    let log_filter = start_logging(&config);
    raise_descriptor_limit();
    let mut sigterm = signal(SignalKind::terminate())?;
    let mut sigint = signal(SignalKind::interrupt())?;
    let mut sighup = signal(SignalKind::hangup())?;
    let mut stdin_closed = std::pin::pin!(wait_for_stdin_close(arguments.until_stdin_closes));
    let service = Service::start(config)?;
    service.enable_link_tests(crate::agent::link_test::open_service_endpoint);
    if arguments.announce {
        let listen_addresses = serde_json::json!({
            "socket": service.socket().to_string_lossy(),
            "peer_address": service.peer_address(),
            "metrics_address": service.metrics_address(),
        });
        print(&format!("{listen_addresses}\n"))?;
    }
    notify_systemd(NotifyState::Ready);
    let mut watchdog = std::pin::pin!(run_watchdog(&service));
    loop {
        tokio::select! {
            _ = sigterm.recv() => break,
            _ = sigint.recv() => break,
            () = &mut stdin_closed => break,
            failure = &mut watchdog => failure?,
            _ = sighup.recv() => {
                if let Err(error) = reload_config(&arguments, &service, &log_filter) {
                    tracing::error!("the reload failed, and the settings are unchanged: {error:#}");
                }
            }
        }
    }
    notify_systemd(NotifyState::Stopping);
    tracing::info!("stopping");
    Ok(ExitCode::SUCCESS)
}

/// Fails if a restart with `config` would leave the node without a service, or end its jobs.
async fn check_replacement(config: &Config) -> anyhow::Result<()> {
    Service::check_start(config)?;
    let socket = config.socket.clone().unwrap_or_else(trunkline_proto::socket::find_socket);
    // A service that is stopped or hung can only gain from a restart.
    let Ok(status) = service_client::fetch_status(&socket, StatusRequest::default()).await else {
        return Ok(());
    };
    check_handover(&status, config)
}

fn check_handover(status: &StatusReply, config: &Config) -> anyhow::Result<()> {
    let StatusReply { format_version, job_count, .. } = *status;
    ensure!(
        job_count == 0 || format_version == u32::from(FORMAT_VERSION),
        "the running service has format version {format_version} and this program \
         {FORMAT_VERSION}, so a restart would end {job_count} jobs; run `trunkline drain` first"
    );
    ensure!(
        status.peer_addresses.is_empty() || config.key_file.exists(),
        "the running service has a cluster key, but there is none at {}, so a restart would \
         disconnect this node from the others",
        config.key_file.display()
    );
    Ok(())
}

fn build_log_targets(config: &Config) -> Targets {
    let level = config.log_level.to_string().parse().unwrap_or(LevelFilter::INFO);
    Targets::new().with_target("trunkline", level).with_default(level.min(LevelFilter::WARN))
}

fn start_logging(config: &Config) -> LogFilter {
    let (filter, handle) = reload::Layer::new(build_log_targets(config));
    let layer = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let layer = match config.log_format {
        LogFormat::Text => layer.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(layer).init();
    handle
}

fn reload_config(
    arguments: &ServeArguments,
    service: &Service,
    log_filter: &LogFilter,
) -> anyhow::Result<()> {
    let config = arguments.load_config()?;
    let deferred_settings = service.reload(&config)?;
    log_filter.reload(build_log_targets(&config))?;
    if !deferred_settings.is_empty() {
        tracing::warn!(
            "these settings change only with a restart: {}",
            deferred_settings.join(", ")
        );
    }
    tracing::info!("reloaded the settings");
    Ok(())
}

/// Sends keepalives to systemd's watchdog while every thread of the service responds.
async fn run_watchdog(service: &Service) -> anyhow::Result<()> {
    let interval =
        sd_notify::watchdog_enabled().map_or(HEALTH_CHECK_INTERVAL, |timeout| timeout / 3);
    loop {
        tokio::time::sleep(interval.min(HEALTH_CHECK_INTERVAL)).await;
        ensure!(
            service.check_engines().await,
            "an engine has failed; jobs resume when the service restarts"
        );
        notify_systemd(NotifyState::Watchdog);
    }
}

fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

async fn wait_for_stdin_close(is_enabled: bool) {
    if !is_enabled {
        return std::future::pending().await;
    }
    run_detached(|| _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink())).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_format_version_is_replaced_only_without_jobs() {
        let check = |format_version, job_count| {
            let status = StatusReply { format_version, job_count, ..StatusReply::default() };
            check_handover(&status, &Config::default()).map_err(|error| error.to_string())
        };
        assert_eq!((check(1, 0), check(FORMAT_VERSION.into(), 2)), (Ok(()), Ok(())));
        assert!(check(1, 2).unwrap_err().contains("would end 2 jobs"));
    }
}
