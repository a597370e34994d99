//! The tests between two nodes, which make the same calls in step.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;
use trunkline::Job;
use trunkline_proto::grpc::{StatusReply, StatusRequest};

use super::results::{Measurement, NodeResults, RailResult};
use super::{RailOptions, receive_value, send_value};
use crate::agent::service::NodeService;
use crate::protocol::messages::PrivateServiceConfig;
use crate::service_client::fetch_status;

/// Rails that the first probes have missed are added within this time.
const REPAIR_DELAY: Duration = Duration::from_secs(3);
/// The timeouts end a test on a dead rail sooner than the defaults would.
const FIXED_SETTINGS: [&str; 3] = ["peer_listen=[::]:0", "link_timeout=20s", "join_timeout=60s"];
/// The lines of a failed test's output that the report keeps.
const MAX_ERROR_LINES: usize = 6;

/// Starts this node's services.
pub struct ServiceFactory {
    pub runtime: Runtime,
    pub key: String,
    pub settings: Vec<String>,
}

impl ServiceFactory {
    fn start_service(&self, extra_settings: &[String]) -> anyhow::Result<NodeService> {
        let settings = FIXED_SETTINGS
            .into_iter()
            .map(String::from)
            .chain(self.settings.iter().chain(extra_settings).cloned());
        let config =
            PrivateServiceConfig { key: Some(self.key.clone()), settings: settings.collect() };
        self.runtime.block_on(NodeService::start(config))
    }

    fn read_status(&self, service: &NodeService) -> anyhow::Result<StatusReply> {
        self.runtime.block_on(fetch_status(service.socket(), StatusRequest::default()))
    }
}

pub struct PairTest<'a> {
    pub job: &'a mut Job,
    pub peer: usize,
    pub services: &'a ServiceFactory,
    pub options: &'a RailOptions,
}

/// A rail's ports, of the lower rank first, and its nominal speed in Mbit/s.
type Rail = ([String; 2], u32);

impl PairTest<'_> {
    pub fn run(&mut self, results: &mut NodeResults) -> anyhow::Result<()> {
        let service = self.services.start_service(&[])?;
        let mut measurement = self.measure_speed(&service)?;
        std::thread::sleep(REPAIR_DELAY);
        let status = self.services.read_status(&service)?;
        let trunk = status.trunks.first().cloned().unwrap_or_default();
        let rails = trunk
            .bulk_lanes
            .into_iter()
            .map(|it| ([it.local_port, it.remote_port], it.megabits_per_second));
        let mut rails: Vec<Rail> = rails.collect();
        rails.sort();
        rails.dedup();
        let ports = status.rdma.iter().flat_map(|rdma| &rdma.ports).filter(|port| !port.standby);
        let ports: Vec<_> = ports.map(|port| port.name.clone()).collect();
        let [(rails, first_host, first_ports), (_, second_host, second_ports)] =
            self.exchange_values((rails, status.host.clone(), ports))?;
        results.record_status(status);
        let hosts = [first_host, second_host];
        let mut rail_results = Vec::new();
        let mut add_result = |name, speed, result| {
            rail_results.push(RailResult { name, nominal_megabits_per_second: speed, result });
        };
        if rails.is_empty() {
            let reason = format!("the trunk is not on RDMA: {}", trunk.reason);
            measurement = measurement.and(Err(reason));
        } else if rails.len() > 1 {
            measurement = self.measure_speed(&service)?;
        }
        drop(service);
        if rails.len() != 1 {
            let speed = rails.iter().map(|(_, speed)| u64::from(*speed)).sum();
            add_result(format!("{} to {}, all rails", hosts[0], hosts[1]), speed, measurement);
        }
        for (ports, speed) in &rails {
            let name = format!("{} {} to {} {}", hosts[0], ports[0], hosts[1], ports[1]);
            if self.get_side() == 0 {
                eprintln!("Testing {name}");
            }
            add_result(name, (*speed).into(), self.test_rail(&ports[self.get_side()])?);
        }
        for (side, ports) in [first_ports, second_ports].iter().enumerate() {
            let is_unused = |port: &&String| rails.iter().all(|(ports, _)| ports[side] != **port);
            for port in ports.iter().filter(is_unused).filter(|_| !rails.is_empty()) {
                let reason = format!("it reaches no free port of {}", hosts[1 - side]);
                add_result(format!("{} {port}", hosts[side]), 0, Err(reason));
            }
        }
        results.rails.extend(rail_results.into_iter().filter(|_| self.get_side() == 0));
        Ok(())
    }

    /// 0 on the node with the lower rank, and 1 on the other.
    fn get_side(&self) -> usize {
        usize::from(self.job.rank() > self.peer)
    }

    /// Returns both nodes' values, by side.
    fn exchange_values<T: Serialize + DeserializeOwned>(
        &mut self,
        value: T,
    ) -> anyhow::Result<[T; 2]> {
        if self.get_side() == 0 {
            send_value(self.job, self.peer, &value)?;
            return Ok([value, receive_value(self.job, self.peer)?]);
        }
        let first_value = receive_value(self.job, self.peer)?;
        send_value(self.job, self.peer, &value)?;
        Ok([first_value, value])
    }

    /// Returns the first side's value, or both sides' errors.
    fn merge_results<T: Serialize + DeserializeOwned>(
        &mut self,
        result: anyhow::Result<T>,
    ) -> anyhow::Result<Result<T, String>> {
        Ok(match self.exchange_values(result.map_err(|error| format!("{error:#}")))? {
            [Err(first), Err(second)] => Err(format!("{first}\non the other node: {second}")),
            [first, second] => second.and(first),
        })
    }

    /// The outer error ends the whole check, and the inner one is the rail's result.
    fn test_rail(&mut self, port: &str) -> anyhow::Result<Result<Measurement, String>> {
        let settings = ["transport=rdma".into(), format!("devices={port}")];
        let service = self.services.start_service(&settings)?;
        let mut arguments = vec!["conformance"];
        arguments.extend(self.options.light.then_some("--light"));
        arguments.extend(self.options.cases.iter().map(String::as_str));
        if let Err(error) = self.run_program(&service, &arguments)? {
            return Ok(Err(error));
        }
        let measurement = self.measure_speed(&service)?;
        let trunks = self.services.read_status(&service)?.trunks;
        Ok(measurement.and_then(|measurement| {
            match trunks.iter().map(|it| it.breaks).sum::<u64>() {
                0 => Ok(measurement),
                count => Err(format!("its connection has failed {count} times during the tests")),
            }
        }))
    }

    fn measure_speed(
        &mut self,
        service: &NodeService,
    ) -> anyhow::Result<Result<Measurement, String>> {
        let message_size = if self.options.light { "128KiB" } else { "4MiB" };
        let mut figures = [0.0; 2];
        for (figure, workload) in
            figures.iter_mut().zip([["latency", "8"], ["stream", message_size]])
        {
            let arguments = ["bench", "--buffers=region", workload[0], workload[1]];
            // Rank 0 prints one line, which ends in the figure and its unit.
            *figure = match self.run_program(service, &arguments)? {
                Ok(output) => output.split_whitespace().nth_back(1).unwrap_or_default().parse()?,
                Err(error) => return Ok(Err(error)),
            };
        }
        Ok(Ok(Measurement { latency_microseconds: figures[0], bytes_per_second: figures[1] * 1e9 }))
    }

    /// Runs `trunkline` with `arguments` as a job of two ranks, and returns rank 0's output.
    fn run_program(
        &mut self,
        service: &NodeService,
        arguments: &[&str],
    ) -> anyhow::Result<Result<String, String>> {
        let root = service.get_summary().peer_addresses.first().map(ToString::to_string);
        let [(root, job_number), _] = self.exchange_values((root, rand::random::<u32>()))?;
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        command.env("TRUNKLINE_SOCKET", service.socket()).env("TRUNKLINE_SIZE", "2");
        command.env("TRUNKLINE_RANK", self.get_side().to_string());
        command.env("TRUNKLINE_JOB", format!("check-{job_number:08x}"));
        command.env("TRUNKLINE_ROOT", root.context("a service has no peer address")?);
        let (name, timeout) = (arguments[0], self.options.rail_timeout);
        let result = self.services.runtime.block_on(async {
            let output = tokio::time::timeout(timeout, command.output()).await;
            let output =
                output.with_context(|| format!("{name} has exceeded --rail-timeout"))??;
            let [stdout, stderr] =
                [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
            let lines = stdout.lines().next_back().into_iter().chain(stderr.lines());
            let details = Vec::from_iter(lines.take(MAX_ERROR_LINES)).join("\n");
            ensure!(output.status.success(), "{name} has failed ({})\n{details}", output.status);
            Ok(stdout.into_owned())
        });
        self.merge_results(result)
    }
}
