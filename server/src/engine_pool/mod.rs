//! [`EnginePool`] owns the engine threads and the RDMA adapters that they share.

mod adapters;
mod affinity;

use std::io;
use std::num::{NonZeroU32, NonZeroU64};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::RwLock;
use rustix::thread::{CpuSet, sched_getaffinity};
use tokio::sync::{mpsc, oneshot};
use trunkline_proto::ids::NodeId;
use trunkline_proto::shm::{Ending, MemoryFile};

pub(crate) use self::adapters::{RdmaResources, open_adapters};
use self::affinity::find_local_cpus;
use crate::config::{self, Config};
use crate::core::{
    EngineCommand, EngineEvent, LinkReport, NewJob, RateCap, Settings, Share, Snapshot, TrunkSender,
};
use crate::engine::Engine;
use crate::node::NodeContext;
use crate::transport::Transport;
use crate::transport::verbs::Adapters;

pub(crate) struct EnginePool {
    engine_count: usize,
    /// Empty once the pool has stopped.
    engines: RwLock<Vec<Engine>>,
    /// The error is why the service uses no RDMA.
    adapters: Result<Arc<Adapters>, String>,
    is_rdma_required: bool,
}

impl EnginePool {
    /// Starts the engines, which send their events to `events`. With `has_lost_records`, endpoints
    /// that the journal does not list may still be alive.
    pub(crate) fn start(
        node: &NodeContext,
        RdmaResources { adapters, transports }: RdmaResources,
        has_lost_records: bool,
        events: &mpsc::UnboundedSender<EngineEvent>,
    ) -> io::Result<Self> {
        if let Err(error) = MemoryFile::create("trunkline-probe", 0)?.has_holes(0, 1) {
            tracing::warn!(
                "cannot tell which pages a job has allocated (cachestat, of Linux 6.5: {error}), \
                 so a hostile job can have pages charged to this service"
            );
        }
        let (config, identity) = (node.config(), node.identity());
        let defaults = Settings::new(identity.id, identity.contact);
        let settings = Settings {
            engines: config.engines,
            chunk_bytes: identity.chunk_bytes,
            chunks_in_flight: adapters
                .as_ref()
                .map_or(config.chunks_ahead(), |adapters| adapters.sizing().chunks_in_flight),
            staging_bytes: config.staging_bytes() / 2,
            link_timeout: config.link_timeout,
            keepalive: defaults.keepalive.min(config.link_timeout / 8),
            idle_timeout: config.trunk_idle_timeout,
            max_trunks: config.max_trunks.div_ceil(config.engines),
            fair_turns: config.fair_turns,
            unknown_endpoint_ending: if has_lost_records { Ending::Lost } else { Ending::Left },
            ..defaults
        };
        let is_rdma_required = config.transport == config::Transport::Rdma;
        let mut transports =
            transports.into_iter().map(|verbs| Box::new(verbs) as Box<dyn Transport>);
        let engines = (0..config.engines).map(|index| {
            let (cpu, events) = (config.engine_cpus.get(index).copied(), events.clone());
            let send_event = move |event| drop(events.send(event));
            Engine::spawn(index, settings.clone(), cpu, transports.next(), send_event)
        });
        let engines = RwLock::new(engines.collect::<Result<_, _>>()?);
        Ok(Self { engine_count: config.engines, engines, adapters, is_rdma_required })
    }

    pub(crate) fn engine_count(&self) -> usize {
        self.engine_count
    }

    /// The error is why the service uses no RDMA.
    pub(crate) fn get_adapters(&self) -> Result<&Arc<Adapters>, &str> {
        self.adapters.as_ref().map_err(String::as_str)
    }

    pub(crate) fn apply_pinned_limits(&self, config: &Config) {
        if let Ok(adapters) = &self.adapters {
            adapters.limit_pinned_bytes(config.max_pinned_per_job, config.max_pinned_per_user);
        }
    }

    /// Binds the engines to the CPUs local to the fastest ports, unless `engine_cpus` is set.
    pub(crate) fn set_default_affinity(&self, config: &Config) -> io::Result<()> {
        let (Ok(adapters), []) = (&self.adapters, &config.engine_cpus[..]) else { return Ok(()) };
        let ports = adapters.status().ports;
        let active_ports = ports.iter().filter(|port| !port.is_standby);
        let devices: Vec<_> = active_ports.filter_map(|port| port.name.split(':').next()).collect();
        let allowed = sched_getaffinity(None)?;
        let allowed = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
        let sysfs = "/sys/class/infiniband".as_ref();
        if let Some(cpus) = find_local_cpus(sysfs, &devices, &allowed, self.engine_count) {
            self.engines.read().iter().try_for_each(|engine| engine.set_affinity(&cpus))?;
            tracing::info!(
                ?devices,
                ?cpus,
                "bound the engines to the CPUs local to their adapters"
            );
        }
        Ok(())
    }

    pub(crate) fn add_job(&self, job: &NewJob, doorbells: &[Arc<OwnedFd>]) {
        for (engine, doorbell) in self.engines.read().iter().zip(doorbells) {
            engine.add_job(job.clone(), doorbell.clone());
        }
    }

    pub(crate) fn broadcast_command(&self, mut build_command: impl FnMut() -> EngineCommand) {
        self.engines.read().iter().for_each(|engine| engine.send_command(build_command()));
    }

    /// Sends `command` to the engine that owns the trunk to `node`.
    pub(crate) fn send_trunk_command(&self, node: NodeId, command: EngineCommand) {
        if let Some(engine) = self.engines.read().get(node.engine(self.engine_count)) {
            engine.send_command(command);
        }
    }

    /// Returns a snapshot from each engine that is running.
    pub(crate) async fn collect_snapshots(&self) -> Vec<Snapshot> {
        self.collect_replies(EngineCommand::Report).await
    }

    /// The counters of each trunk to another node. An engine reports a part of its trunks for each
    /// command, and moves messages in between.
    pub(crate) async fn collect_links(&self) -> Vec<LinkReport> {
        let mut reports = Vec::new();
        for index in 0..self.engine_count {
            let mut after = None;
            loop {
                let (sender, receiver) = oneshot::channel();
                let callback = Box::new(|part| drop(sender.send(part)));
                let command = EngineCommand::ReportLinks { after, callback };
                match self.engines.read().get(index) {
                    Some(engine) => engine.send_command(command),
                    None => break,
                }
                let part: Vec<LinkReport> = receiver.await.unwrap_or_default();
                let Some(last_report) = part.last() else { break };
                after = Some(last_report.node);
                reports.extend(part);
            }
        }
        reports
    }

    /// The last jobs that have sent on each trunk.
    pub(crate) async fn collect_senders(&self) -> Vec<TrunkSender> {
        self.collect_replies(EngineCommand::ReportSenders).await.concat()
    }

    async fn collect_replies<T: Send + 'static>(
        &self,
        build_command: fn(Box<dyn FnOnce(T) + Send>) -> EngineCommand,
    ) -> Vec<T> {
        let (mut receivers, mut replies) = (Vec::new(), Vec::new());
        self.broadcast_command(|| {
            let (sender, receiver) = oneshot::channel();
            receivers.push(receiver);
            build_command(Box::new(|reply| drop(sender.send(reply))))
        });
        for receiver in receivers {
            replies.extend(receiver.await);
        }
        replies
    }

    /// Whether every engine runs and answers a command.
    pub(crate) async fn check_engines_respond(&self) -> bool {
        self.is_running() && self.collect_snapshots().await.len() == self.engine_count
    }

    /// Whether RDMA is required, or has had a usable port. Many servers have an uncabled one.
    pub(crate) fn is_rdma_expected(&self) -> bool {
        self.is_rdma_required || self.adapters.iter().any(|adapters| adapters.has_had_usable_port())
    }

    /// Whether every engine runs and, if RDMA is expected, a port is usable.
    pub(crate) fn is_healthy(&self) -> bool {
        let has_port = self.adapters.iter().all(|adapters| adapters.health().is_ok());
        self.is_running() && (has_port || !self.is_rdma_expected())
    }

    fn is_running(&self) -> bool {
        self.engines.read().iter().all(Engine::is_running)
    }

    /// Returns once no engine accesses any job's memory.
    pub(crate) fn stop_engines(&self) {
        self.engines.write().clear();
    }
}

/// The scheduler weight and rate cap that `config` gives to a job of user `uid`.
pub(crate) fn compute_share(config: &Config, uid: u32, job_name: &str) -> Share {
    let rate = config.job_rate_limit.and_then(NonZeroU64::new);
    Share {
        weight: config
            .get_weight(uid, job_name)
            .and_then(NonZeroU32::new)
            .unwrap_or(NonZeroU32::MIN),
        rate_cap: rate.map(|rate| Arc::new(RateCap::new(rate, Instant::now()))),
    }
}
