//! The channel from a rank to the proxy of MPICH's launcher: the socket whose number is in
//! `PMI_FD`, or with `mpiexec -pmi-port` the TCP address in `PMI_PORT`.
#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;

use super::process::{read_arguments, read_parent};

/// Starts the name of a job of `mpiexec.gforker`, whose ranks are all on one node.
pub(super) const GFORKER_PREFIX: &str = "gforker-";
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Names the job after the address at which `mpiexec` listens, which is its own while it runs.
/// The proxy has that address among its arguments, on every node. With `mpiexec.gforker` the
/// process at the socket's other end is the launcher itself, and its id names the job.
///
/// Nothing is sent. After any PMI request, the launcher treats an exit without `finalize` as a
/// crash and kills the job; and after `finalize`, no MPI library can start on that socket.
pub(super) fn read_job_name(channel: &str) -> Option<String> {
    // An MPI library closes the socket when it has finished.
    static NAME: OnceLock<Option<String>> = OnceLock::new();
    let find_name = || {
        if channel.contains(':') {
            let ancestors =
                std::iter::successors(Some(std::process::id()), |pid| read_parent(*pid));
            return ancestors.skip(1).find_map(read_proxy_job_name);
        }
        let proxy = socket_peercred(duplicate_descriptor(channel)?).ok()?.pid.as_raw_nonzero();
        let program = std::fs::read_link(format!("/proc/{proxy}/exe")).unwrap_or_default();
        if program.ends_with("mpiexec.gforker") {
            return Some(format!("{GFORKER_PREFIX}{proxy}"));
        }
        read_proxy_job_name(proxy.get() as u32)
    };
    NAME.get_or_init(find_name).clone()
}

fn read_proxy_job_name(pid: u32) -> Option<String> {
    let arguments = read_arguments(pid)?;
    let get_value = |option| arguments.iter().skip_while(|argument| *argument != option).nth(1);
    let group = get_value("--pgid").map_or("0", String::as_str);
    Some(format!("mpich-{}.{group}", get_value("--control-port")?))
}

/// Asks the proxy at `address` for the rank and the size of the process with `id`, once.
pub(super) fn query_rank_and_size(address: &str, id: &str) -> Result<[String; 2], String> {
    static REPLY: OnceLock<Result<[String; 2], String>> = OnceLock::new();
    REPLY.get_or_init(|| run_session(address, id).map_err(|error| error.to_string())).clone()
}

fn run_session(address: &str, id: &str) -> io::Result<[String; 2]> {
    // The proxy confuses a rank's second session with the first one of that or another rank.
    let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
    if String::from_utf8_lossy(&mappings).contains("/libmpi") {
        return Err(io::Error::other("the program's MPI library needs that port; omit -pmi-port"));
    }
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    let mut lines = BufReader::new(stream.try_clone()?).lines();
    let mut read_reply = |prefix: &str| loop {
        let line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        if let Some(value) = line.strip_prefix(prefix) {
            return io::Result::Ok(value.to_owned());
        }
    };
    stream.write_all(format!("cmd=initack pmiid={id}\n").as_bytes())?;
    let (size, rank) = (read_reply("cmd=set size=")?, read_reply("cmd=set rank=")?);
    stream.write_all(b"cmd=finalize\n")?;
    read_reply("cmd=finalize_ack")?;
    Ok([rank, size])
}

fn duplicate_descriptor(descriptor: &str) -> Option<OwnedFd> {
    // SAFETY: the call touches no memory, and fails if the number is not an open descriptor.
    let new_descriptor = unsafe { libc::fcntl(descriptor.parse().ok()?, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: the copy is new, so nothing else owns it.
    (new_descriptor >= 0).then(|| unsafe { OwnedFd::from_raw_fd(new_descriptor) })
}
