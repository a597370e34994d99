//! Agreement among the ranks of `MPI_COMM_WORLD`, by messages up and down a tree.
//!
//! It runs before `MPI_Init` returns, so each of its messages precedes the program's messages between
//! the same two ranks. A rank without this library splits the tree, and gets no message. Each
//! remaining part is adjacent to such a rank, so all parts learn that the tree is incomplete.

use std::time::{Duration, Instant};

use super::presence::Presence;
use crate::mpi::library::Library;
use crate::mpi::library::abi::MAX_PORTABLE_TAG as TAG;
use crate::report::print_line;

const RADIX: usize = 8;
/// After this time without a message, a rank names the one that it waits for.
const WARNING_DELAY: Duration = Duration::from_secs(30);

pub struct StartTree {
    library: &'static Library,
    parent: Option<usize>,
    children: Vec<usize>,
    /// Whether this rank and all of its neighbours have the library.
    has_all_neighbours: bool,
}

impl StartTree {
    pub fn new(library: &'static Library, presence: &Presence, rank: usize, size: usize) -> Self {
        let parent = rank.checked_sub(1).map(|index| index / RADIX);
        let children = (rank * RADIX + 1..size).take(RADIX);
        let neighbour_count = children.len() + usize::from(parent.is_some());
        let is_included = presence.includes(rank);
        let is_present = |neighbour: &usize| is_included && presence.includes(*neighbour);
        let (parent, children) =
            (parent.filter(is_present), Vec::from_iter(children.filter(is_present)));
        let has_all_neighbours = children.len() + usize::from(parent.is_some()) == neighbour_count;
        Self { library, parent, children, has_all_neighbours }
    }

    pub fn has_all_neighbours(&self) -> bool {
        self.has_all_neighbours
    }

    /// Replaces `bytes` by the bitwise AND of those of this rank's subtree.
    pub fn reduce(&self, bytes: &mut [u8]) {
        let mut received = bytes.to_vec();
        for &child in &self.children {
            self.receive(&mut received, child);
            bytes.iter_mut().zip(&received).for_each(|(own, other)| *own &= other);
        }
        self.parent.inspect(|&parent| self.library.send(bytes, parent, TAG));
    }

    /// Replaces `bytes` by those of the root.
    pub fn broadcast(&self, bytes: &mut [u8]) {
        self.parent.inspect(|&parent| self.receive(bytes, parent));
        self.children.iter().for_each(|&child| self.library.send(bytes, child, TAG));
    }

    /// Returns for each of `conditions` whether it holds on all ranks.
    pub fn check_all<const N: usize>(&self, conditions: [bool; N]) -> [bool; N] {
        let mut bytes = conditions.map(u8::from);
        self.reduce(&mut bytes);
        self.broadcast(&mut bytes);
        bytes.map(|byte| byte != 0)
    }

    fn receive(&self, buffer: &mut [u8], rank: usize) {
        let deadline = Instant::now() + WARNING_DELAY;
        while !self.library.probe(rank, TAG) {
            if Instant::now() >= deadline {
                print_line(format_args!(
                    "MPI_Init has waited {WARNING_DELAY:?} for rank {rank}; \
                     check that all ranks run under `trunkline exec`"
                ));
                break;
            }
            std::thread::yield_now();
        }
        self.library.recv(buffer, rank, TAG);
    }
}
