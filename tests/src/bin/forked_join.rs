//! One of two ranks whose forked children must not affect their endpoints. Once its input closes, a
//! child polls the join. Later, a child drops the job in the middle of a collective.

use std::io::Read;

use rustix::process::{Pid, WaitOptions, waitpid};
use trunkline::launcher::Placement;
use trunkline::{Collective, Error, Job};
use trunkline_proto::socket::find_socket;

fn main() -> anyhow::Result<()> {
    let mut pending_join = Job::start_joining(find_socket(), &Placement::from_env()?)?;
    println!("attached");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    let Some(child) = trunkline_tests::fork() else {
        for _ in 0..50 {
            assert!(matches!(pending_join.is_ready(), Err(Error::Forked)));
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        return Ok(());
    };
    wait_for_child(child)?;
    let mut job = pending_join.wait()?;
    if job.rank() == 0 {
        let region = job.alloc::<u64>(1)?;
        let window = job.expose_mut(region)?;
        // It stays pending, as rank 1 first waits for the handle.
        let world = job.world();
        let barrier = job.start(Collective::barrier(&world));
        let Some(child) = trunkline_tests::fork() else { return Ok(()) };
        wait_for_child(child)?;
        job.send(1, 0, &[window.handle()])?;
        job.finish(barrier)?;
    } else {
        // A handle of its own, as a buffer to receive into.
        let mut handle = [job.expose(vec![0u8])?.handle()];
        job.recv(0, 0, &mut handle)?;
        job.put(&handle[0], 0, &[7u64])?;
        job.barrier()?;
    }
    Ok(job.close()?)
}

fn wait_for_child(child: Pid) -> anyhow::Result<()> {
    let status =
        waitpid(Some(child), WaitOptions::empty())?.map(|(_, status)| status.exit_status());
    anyhow::ensure!(status == Some(Some(0)), "the child exited with {status:?}");
    Ok(())
}
