//! The MPI functions that this library interposes, for the ABIs of Open MPI and MPICH.
//!
//! Imports go down this list only:
//!
//! | Modules | Responsibility |
//! |---|---|
//! | `exports` | The `MPI_` and `PMPI_` functions that programs call |
//! | `start` | Agrees in `MPI_Init` on what all ranks will do, and joins the collectives' job |
//! | `send_buffers` | Tells the allocator of large sends |
//! | `collectives` | Selects the calls that Trunkline runs, and converts their arguments |
//! | `wait` | Tracks which kind of call a thread is in, and puts it to sleep |
//! | `library` | Finds the program's MPI library, and calls it |

mod collectives;
mod exports;
mod library;
mod send_buffers;
mod start;
mod wait;
