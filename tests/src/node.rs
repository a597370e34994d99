//! One `trunkline serve` process, and access to its status, metrics, log and gRPC interface.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tonic::transport::{Channel, Endpoint};
use trunkline_proto::grpc::BreakLaneRequest;
use trunkline_proto::grpc::node_client::NodeClient;

use crate::{Process, WAIT_TIMEOUT, find_program, run_command};

pub struct Node {
    pub socket: PathBuf,
    pub peer_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    /// The settings for the next start, as `KEY=VALUE`. Later entries override earlier ones.
    pub settings: Vec<String>,
    pub process: Process,
    /// The arguments before `trunkline`, such as an `nsenter` command.
    prefix: Vec<String>,
}

impl Node {
    /// Starts a service on free ports of loopback, unless `settings` name others.
    pub fn start(socket: &Path, settings: &[&str]) -> Self {
        Self::start_with_prefix(&[], socket, settings)
    }

    /// As [`Node::start`], through a wrapper command such as `prlimit --nofile=64`.
    pub fn start_with_prefix(prefix: &[&str], socket: &Path, settings: &[&str]) -> Self {
        let key = format!("key_file={}", socket.with_file_name("cluster.key").display());
        let defaults = ["peer_listen=127.0.0.1:0", "metrics_listen=127.0.0.1:0", &key];
        let settings = defaults.iter().chain(settings).map(|setting| setting.to_string());
        Self::spawn_service(
            prefix.iter().map(|argument| argument.to_string()).collect(),
            socket,
            settings.collect(),
        )
    }

    fn spawn_service(prefix: Vec<String>, socket: &Path, mut settings: Vec<String>) -> Self {
        let mut command = build_prefixed_command(&prefix, find_program("trunkline"));
        command.args(["serve", "--config", "/dev/null", "--announce", "--until-stdin-closes"]);
        command.arg("--socket").arg(socket);
        command.args(settings.iter().flat_map(|setting| ["--set", setting]));
        let mut process = Process::start(&mut command);
        let announcement: Value =
            serde_json::from_str(&process.wait_for_output("\n", 1)).expect("JSON");
        let mut pin_address = |field: &str, setting: &str| {
            let address = announcement[field].as_str()?;
            settings
                .retain(|existing_setting| !existing_setting.starts_with(&format!("{setting}=")));
            settings.push(format!("{setting}={address}"));
            Some(address.parse().expect("an address"))
        };
        let peer_address = pin_address("peer_address", "peer_listen");
        let metrics_address = pin_address("metrics_address", "metrics_listen");
        Self { socket: socket.into(), peer_address, metrics_address, settings, process, prefix }
    }

    /// Sends `signal` and waits for the service to exit.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) {
        self.process.send_signal(signal);
        assert!(self.process.wait_for_exit(WAIT_TIMEOUT).is_some(), "the service did not stop");
    }

    /// Starts a new service on the same socket and ports, after killing this one if it still runs.
    pub fn restart(&mut self) {
        self.stop(Signal::KILL);
        *self = Self::spawn_service(self.prefix.clone(), &self.socket, self.settings.clone());
    }

    /// A command for `program` with `TRUNKLINE_SOCKET` set to this service.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("TRUNKLINE_SOCKET", &self.socket);
        command
    }

    /// `trunkline` with `arguments`, as a client of this service.
    pub fn build_cli_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.build_command(find_program("trunkline"));
        command.args(arguments);
        command
    }

    /// The output of `trunkline status --json`.
    #[track_caller]
    pub fn get_status(&self) -> Value {
        let text = run_command(&mut self.build_cli_command(&["status", "--json"])).expect_success();
        serde_json::from_str(&text).expect("JSON")
    }

    /// Calls its gRPC interface, on a connection that the calling thread makes.
    pub fn call_grpc<Reply>(
        &self,
        call: impl AsyncFnOnce(NodeClient<Channel>) -> tonic::Result<tonic::Response<Reply>>,
    ) -> tonic::Result<Reply> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let target = format!("unix://{}", self.socket.display());
            let channel = Endpoint::from_shared(target).unwrap().connect().await.unwrap();
            call(NodeClient::new(channel)).await.map(tonic::Response::into_inner)
        })
    }

    /// Injects a failure into one lane of each trunk. Returns the number of trunks affected.
    pub fn break_lane(&self) -> u32 {
        self.call_grpc(async |mut node| node.break_lane(BreakLaneRequest::default()).await)
            .unwrap()
            .trunks
    }

    /// One scrape of `/metrics`.
    pub fn scrape_metrics(&self) -> String {
        let (head, body) = self.request_metrics("");
        assert!(head.contains(" 200 "), "{head}");
        body
    }

    /// The head and the body of the reply to a scrape. Each of `headers` ends with CR LF.
    pub fn request_metrics(&self, headers: &str) -> (String, String) {
        let mut stream =
            TcpStream::connect(self.metrics_address.expect("metrics_listen is not off")).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        stream.write_all(format!("GET /metrics HTTP/1.0\r\n{headers}\r\n").as_bytes()).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").expect("an HTTP reply");
        (head.to_owned(), body.to_owned())
    }

    /// The sum of the series called `name` that have all of `labels`.
    pub fn get_metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let parse_value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let has_label =
                |(key, value): &(&str, &str)| series.contains(&format!("{key}=\"{value}\""));
            let is_selected =
                series.split('{').next() == Some(name) && labels.iter().all(has_label);
            is_selected.then(|| value.parse::<f64>().expect("a number"))
        };
        self.scrape_metrics().lines().filter_map(parse_value).sum()
    }

    /// The output of `trunkline config --metrics-token` for this service's key.
    pub fn get_metrics_token(&self) -> String {
        let mut command = self.build_cli_command(&["config", "/dev/null", "--metrics-token"]);
        command.args(self.settings.iter().flat_map(|setting| ["--set", setting]));
        run_command(&mut command).expect_success().trim().to_owned()
    }

    pub fn read_log(&self) -> String {
        self.process.stderr()
    }
}

pub(crate) fn build_prefixed_command(prefix: &[String], program: impl AsRef<OsStr>) -> Command {
    let mut arguments = prefix.iter().map(OsStr::new).chain([program.as_ref()]);
    let mut command = Command::new(arguments.next().expect("there is a program"));
    command.args(arguments);
    command
}
