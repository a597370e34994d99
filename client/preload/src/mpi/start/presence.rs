//! Which ranks have loaded this library.
//!
//! The answer cannot come through MPI: a rank without the library would take any message for one of
//! the program's own.

use super::hydra::HydraStore;

pub enum Presence {
    /// All ranks were started with the same command.
    Assumed,
    /// The launch has several commands, and its launcher cannot be asked about them.
    Unknown,
    /// Each rank that has the library has put a key.
    Published(HydraStore),
}

impl Presence {
    /// Call it before `MPI_Init`.
    pub fn publish() -> Self {
        let read_number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
        if let Some(command_count) = read_number("OMPI_NUM_APP_CTX") {
            return if command_count > 1 { Self::Unknown } else { Self::Assumed };
        }
        if let Some(rank) = read_number("PMI_RANK")
            && let Some(store) = HydraStore::connect()
        {
            store.put_key(&format_key(rank));
            return Self::Published(store);
        }
        if read_number("SLURM_HET_SIZE") > Some(1) { Self::Unknown } else { Self::Assumed }
    }

    /// Whether `rank` is known to have the library. Call it after `MPI_Init`.
    pub fn includes(&self, rank: usize) -> bool {
        match self {
            Self::Assumed => true,
            Self::Unknown => false,
            Self::Published(store) => store.has_key(&format_key(rank)),
        }
    }
}

fn format_key(rank: usize) -> String {
    format!("trunkline-preload-{rank}")
}
