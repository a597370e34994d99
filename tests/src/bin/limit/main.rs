//! Measures the hardware limit of a workload, without a messaging library: `limit KIND NUMBER`.
//!
//! It times and prints as `trunkline bench` does, and does the same work: the receiver gets every
//! byte in a buffer of its own, and streams cycle over a window of buffers.

mod cores;
mod memory;
mod pages;
mod processes;
mod sockets;

use anyhow::{Context, bail};

const USAGE: &str = "usage: limit cache-line|copy|pipeline|socket|sendfile BYTES, \
                     or limit switch|start PROCESSES";

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [kind, number] = &arguments[..] else { bail!(USAGE) };
    if kind == processes::CHILD_OPTION {
        return processes::run_child(number);
    }
    let number = number.parse().ok().filter(|number| *number > 0).context(USAGE)?;
    let figure = match kind.as_str() {
        "cache-line" => memory::measure_cache_line(number),
        "copy" => memory::measure_copy(number),
        "pipeline" => memory::measure_pipeline(number),
        "socket" => sockets::measure_ping_pong(number),
        "sendfile" => sockets::measure_sendfile(number),
        "switch" => processes::measure_context_switch(number),
        "start" => return processes::start_processes(number),
        _ => bail!(USAGE),
    }?;
    println!("{kind} {number}: {figure}");
    Ok(())
}
