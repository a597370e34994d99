//! `trunkline top`: samples the status of one node or of many periodically, and displays rates.

mod screen;
mod view;

use std::io::IsTerminal;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio::signal::unix::{SignalKind, signal};
use trunkline_proto::grpc::StatusRequest;

use self::screen::Screen;
use self::view::{SampledNodes, StatusSample};
use crate::cluster::hosts::{HostList, fetch_summaries};
use crate::process::print;
use crate::service_client;

const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct TopArguments {
    /// The time between two views
    #[arg(long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Print this many views as plain text [default: 1, unless on a terminal]
    #[arg(long, value_name = "VIEWS")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    hosts: HostList,
    #[command(flatten)]
    socket: service_client::SocketOption,
}

/// The nodes that are watched.
struct Sampler {
    socket: PathBuf,
    /// `None` for this node alone.
    hosts: Option<Vec<String>>,
    timeout: Duration,
}

impl Sampler {
    async fn take_sample(&self) -> anyhow::Result<StatusSample> {
        // Nodes that do not answer delay the end of a sample, but not the others' counters.
        let timestamp = Instant::now();
        let nodes = match &self.hosts {
            Some(hosts) => {
                SampledNodes::Cluster(fetch_summaries(&self.socket, hosts, "", self.timeout).await?)
            }
            None => {
                let status = service_client::fetch_status(&self.socket, StatusRequest::default());
                SampledNodes::Local(Box::new(status.await?))
            }
        };
        Ok(StatusSample { nodes, timestamp })
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(
    TopArguments { interval, count, hosts, socket }: TopArguments,
) -> anyhow::Result<ExitCode> {
    ensure!(
        interval >= MIN_INTERVAL,
        "--interval must be at least {MIN_INTERVAL:?}, not {interval:?}"
    );
    let sampler = Sampler {
        socket: socket.resolve_path(),
        hosts: hosts.read_hosts()?,
        timeout: hosts.timeout,
    };
    let mut previous = sampler.take_sample().await?;
    if count.is_none() && std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
        let mut sigterm = signal(SignalKind::terminate())?;
        let mut sigint = signal(SignalKind::interrupt())?;
        let screen = Screen::enter()?;
        tokio::select! {
            result = run_display_loop(&screen, &sampler, previous, interval) => result?,
            () = screen.wait_for_quit_key() => {}
            _ = sigterm.recv() => {}
            _ = sigint.recv() => {}
        }
        return Ok(ExitCode::SUCCESS);
    }
    for index in 0..count.map_or(1, NonZeroU64::get) {
        tokio::time::sleep(interval).await;
        let current_sample = sampler.take_sample().await?;
        let separator = if index == 0 { "" } else { "\n" };
        print(&format!(
            "{separator}{}",
            view::render_view(&previous, &current_sample, usize::MAX)
        ))?;
        previous = current_sample;
    }
    Ok(ExitCode::SUCCESS)
}

/// Redraws every `interval`. While the service is unreachable, it displays the error and retries.
async fn run_display_loop(
    screen: &Screen,
    sampler: &Sampler,
    mut previous: StatusSample,
    interval: Duration,
) -> anyhow::Result<()> {
    let mut sigwinch = signal(SignalKind::window_change())?;
    screen.draw_frame(|height| view::render_view(&previous, &previous, height))?;
    loop {
        tokio::time::timeout(interval, sigwinch.recv()).await.ok();
        match sampler.take_sample().await {
            Ok(current) => {
                screen.draw_frame(|height| view::render_view(&previous, &current, height))?;
                previous = current;
            }
            Err(error) => screen.draw_frame(|_| format!("{error:#}"))?,
        }
    }
}
