//! An engine's thread, and the handle by which the control plane sends it commands.

mod migration;
mod priority;
mod run;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, Pid, sched_setaffinity};

use self::run::{EngineRequest, Runner};
use crate::core::{Core, EngineCommand, EngineEvent, NewJob, Settings};
use crate::transport::Transport;
use crate::transport::tcp::Tcp;

/// A running engine. Dropping it closes its connections and joins its thread.
pub struct Engine {
    requests: mpsc::Sender<EngineRequest>,
    request_doorbell: Arc<OwnedFd>,
    thread: Option<JoinHandle<Core>>,
    thread_id: Pid,
}

impl Engine {
    /// Starts engine number `index`, on `cpu` alone if one is given. It makes its own TCP
    /// transport. `on_event` is called on its thread, and must not block.
    pub fn spawn(
        index: usize,
        settings: Settings,
        cpu: Option<usize>,
        rdma: Option<Box<dyn Transport>>,
        on_event: impl FnMut(EngineEvent) + Send + 'static,
    ) -> io::Result<Self> {
        let request_doorbell =
            Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let tcp: Box<dyn Transport> = Box::new(Tcp::new()?);
        let core = Core::new(index, settings, rdma.into_iter().chain([tcp]), Instant::now());
        let (requests, receiver) = mpsc::channel();
        let runner = Runner::new(core, receiver, &request_doorbell, Box::new(on_event))?;
        let (id_sender, id) = mpsc::sync_channel(1);
        let thread = thread::Builder::new().name(format!("engine-{index}")).spawn(move || {
            let _ = id_sender.send(rustix::thread::gettid());
            runner.run()
        })?;
        let thread_id = id.recv().map_err(io::Error::other)?;
        let engine = Self { requests, request_doorbell, thread: Some(thread), thread_id };
        if let Some(cpu) = cpu {
            engine.set_affinity(&[cpu]).map_err(|error| {
                io::Error::new(
                    error.kind(),
                    format!("engine {index} cannot run on CPU {cpu}: {error}"),
                )
            })?;
        }
        Ok(engine)
    }

    /// Keeps its thread to `cpus`.
    pub fn set_affinity(&self, cpus: &[usize]) -> io::Result<()> {
        if cpus.iter().any(|cpu| *cpu >= CpuSet::MAX_CPU) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut set = CpuSet::new();
        cpus.iter().for_each(|cpu| set.set(*cpu));
        Ok(sched_setaffinity(Some(self.thread_id), &set)?)
    }

    /// Starts to serve a job. `doorbell` is the eventfd that the job's endpoints write to wake
    /// this engine; it is never read.
    pub fn add_job(&self, job: NewJob, doorbell: Arc<OwnedFd>) {
        self.send_request(EngineRequest::AddJob(job, doorbell));
    }

    /// Sends a command, without waiting.
    pub fn send_command(&self, command: EngineCommand) {
        self.send_request(EngineRequest::Command(command));
    }

    /// Whether its thread still runs. Only a bug ends it early.
    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    fn send_request(&self, request: EngineRequest) {
        // Either fails only once the thread has ended, which `is_running` tells.
        let _ = self.requests.send(request);
        let _ = rustix::io::write(&self.request_doorbell, &1u64.to_ne_bytes());
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.send_request(EngineRequest::Stop);
        // Its own callback may hold the last handle, and a thread cannot join itself.
        if let Some(thread) =
            self.thread.take().filter(|it| it.thread().id() != thread::current().id())
        {
            // A panic has been reported where it happened.
            let _ = thread.join();
        }
    }
}
