//! The key-value store of Hydra, the launcher of MPICH and Intel MPI, through the PMI-1 wire protocol.
//!
//! The MPI library uses the same socket, but only within its own calls.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};

pub struct HydraStore {
    socket: BorrowedFd<'static>,
    name: String,
}

impl HydraStore {
    /// Returns `None` unless Hydra has started this process.
    pub fn connect() -> Option<Self> {
        std::env::var_os("MPI_LOCALNRANKS")?;
        let descriptor: u16 = std::env::var("PMI_FD").ok()?.parse().ok()?;
        // SAFETY: the launcher has passed this descriptor, which stays open until `MPI_Finalize`.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor.into()) };
        let mut store = Self { socket, name: String::new() };
        store.call("cmd=init pmi_version=1 pmi_subversion=1")?;
        store.name = find_field(&store.call("cmd=get_my_kvsname")?, "kvsname")?.into();
        Some(store)
    }

    /// Other ranks see `key` after the barrier in `MPI_Init`.
    pub fn put_key(&self, key: &str) {
        self.call(&format!("cmd=put kvsname={} key={key} value=1", self.name));
    }

    pub fn has_key(&self, key: &str) -> bool {
        let reply = self.call(&format!("cmd=get kvsname={} key={key}", self.name));
        reply.is_some_and(|reply| find_field(&reply, "value") == Some("1"))
    }

    /// Sends one line, and returns the line of the reply.
    fn call(&self, request: &str) -> Option<String> {
        let line = format!("{request}\n");
        let sent_bytes = retry_on_intr(|| send(self.socket, line.as_bytes(), SendFlags::NOSIGNAL));
        (sent_bytes == Ok(line.len())).then_some(())?;
        let (mut reply, mut buffer) = (Vec::new(), [0; 512]);
        while !reply.ends_with(b"\n") {
            retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], None)).ok()?;
            match recv(self.socket, &mut buffer, RecvFlags::empty()) {
                Ok((len @ 1.., _)) => reply.extend_from_slice(&buffer[..len]),
                Err(Errno::INTR | Errno::AGAIN) => {}
                _ => return None,
            }
        }
        String::from_utf8(reply).ok()
    }
}

fn find_field<'a>(reply: &'a str, name: &str) -> Option<&'a str> {
    reply.split_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
}
