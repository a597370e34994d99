//! The limits of context switching and process creation.

use std::io::{self, PipeReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use trunkline_tests::method::{Figure, measure_seconds_per_step};

use crate::cores::{CORES, pin_to_core};

/// The first argument of this program's child processes. The second is their role.
pub const CHILD_OPTION: &str = "--child";

pub fn run_child(role: &str) -> anyhow::Result<()> {
    match role {
        "wait" => Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?),
        "yield" => {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            println!();
            loop {
                std::thread::yield_now();
            }
        }
        _ => bail!("{role:?} is not a child's role"),
    }
}

/// The time in which each of `count` processes, spread over the cores, runs and yields once.
pub fn measure_context_switch(count: usize) -> anyhow::Result<Figure> {
    let start = |rank| {
        pin_to_core(rank);
        build_child_command("yield")?.stdout(Stdio::piped()).spawn()
    };
    let mut children = (1..count).map(start).collect::<io::Result<Vec<_>>>()?;
    pin_to_core(0);
    for child in &mut children {
        child.stdout.take().expect("stdout is piped").read_exact(&mut [0])?;
    }
    let seconds = measure_seconds_per_step(|steps| {
        let start = Instant::now();
        (0..steps).for_each(|_| std::thread::yield_now());
        Ok(start.elapsed().as_secs_f64())
    });
    for mut child in children {
        child.kill()?;
        child.wait()?;
    }
    seconds.map(Figure::from_seconds)
}

/// Starts `count` processes from all cores, and lets them exit once all exist. The caller times it.
pub fn start_processes(count: usize) -> anyhow::Result<()> {
    let (reader, writer) = io::pipe()?;
    let spawn_batch = |reader: &PipeReader, first: usize| -> io::Result<Vec<Child>> {
        let ranks = (first..count).step_by(CORES.len());
        ranks.map(|_| build_child_command("wait")?.stdin(reader.try_clone()?).spawn()).collect()
    };
    let batches = std::thread::scope(|threads| {
        let reader = &reader;
        let spawners: Vec<_> = (0..CORES.len())
            .map(|first| threads.spawn(move || spawn_batch(reader, first)))
            .collect();
        spawners
            .into_iter()
            .map(|spawner| spawner.join().expect("a spawner thread panicked"))
            .collect::<io::Result<Vec<_>>>()
    })?;
    drop(writer);
    for mut child in batches.into_iter().flatten() {
        let status = child.wait()?;
        ensure!(status.success(), "a child ended with {status}");
    }
    Ok(())
}

fn build_child_command(role: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([CHILD_OPTION, role]);
    Ok(command)
}
