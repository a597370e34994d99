use trunkline::{Job, Source, Sum};

fn main() -> trunkline::Result<()> {
    let mut job = Job::join()?; // rank, size and root come from the launcher
    job.send((job.rank() + 1) % job.size(), 7, b"hello")?;
    let status = job.recv(Source::Any, 7, &mut [0u8; 16])?;

    let mut field = job.alloc::<f64>(1 << 20)?; // a region: it travels without staging
    field.fill(1.0);
    job.allreduce(&mut field, Sum)?;
    println!("rank {} heard from {} and summed {}", job.rank(), status.source, field[0]);
    job.close()
}
