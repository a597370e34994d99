//! A ranked job's collectives, which run without blocking beside its other traffic.
//!
//! Even rounds are an allreduce by which the ranks agree when to stop. Odd rounds move data.

use rand::RngExt;
use trunkline::{Collective, Max, Running, Sum};
use trunkline_tests::pattern;

use super::buffers::{Memory, choose_length, verify_bytes};
use super::session::Session;
use crate::history::{Event, Operation, record_event};

const MAX_BLOCK_BYTES: usize = 40 << 10;

pub struct Collectives {
    round: u64,
    /// With its expected output, which a vote on stopping does not have.
    running_collective: Option<(Running<Memory>, Option<Vec<u8>>)>,
    is_done: bool,
}

impl Collectives {
    pub fn new(is_enabled: bool) -> Self {
        Self { round: 0, running_collective: None, is_done: !is_enabled }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn advance(&mut self, session: &mut Session, is_finishing: bool) {
        if let Some((running_collective, expected)) = self
            .running_collective
            .take_if(|(running_collective, _)| session.get_job().is_finished(running_collective))
        {
            let operation = Operation::Collective { round: self.round };
            let result = session.get_job().finish(running_collective);
            self.round += 1;
            match session.complete(operation, result) {
                Some(output) => {
                    match expected {
                        Some(expected) => verify_bytes(&output, &expected, operation),
                        None => self.is_done = output[0] != 0,
                    }
                    session.quarantine.add(output, operation, true);
                }
                None => self.is_done = true,
            }
        }
        if self.running_collective.is_none() && !self.is_done {
            let (collective, expected) = if self.round.is_multiple_of(2) {
                let vote = Memory::Heap(vec![is_finishing.into()]);
                (Collective::allreduce(&session.get_job().world(), vote, Max), None)
            } else {
                let (collective, expected) = prepare_collective(session, self.round);
                (collective, Some(expected))
            };
            record_event(Event::Started(Operation::Collective { round: self.round }));
            self.running_collective = Some((session.get_job().start(collective), expected));
        }
    }
}

/// This rank's part in the collective of `round`, and its expected output.
fn prepare_collective(session: &mut Session, round: u64) -> (Collective<Memory>, Vec<u8>) {
    let (rank, size, world) = (session.rank, session.plan.nodes.len(), session.get_job().world());
    let random = &mut session.plan.derive_random(&[u64::MAX, round]);
    let (block_len, root) =
        (choose_length(random).clamp(1, MAX_BLOCK_BYTES), random.random_range(0..size));
    let kind = random.random_range(0..6);
    // The first kinds take one block from each rank, and the others a block for each rank.
    let input_len = if kind < 3 { block_len } else { size * block_len };
    let inputs: Vec<_> = (0..size).map(|_| pattern::generate(input_len, random.random())).collect();
    let get_own_block = |bytes: &[u8]| bytes[rank * block_len..][..block_len].to_vec();
    let sum_inputs = || {
        let sum_column =
            |index| inputs.iter().fold(0u8, |sum, input: &Vec<u8>| sum.wrapping_add(input[index]));
        (0..input_len).map(sum_column).collect::<Vec<u8>>()
    };
    let mut input = session.allocate(input_len);
    input.copy_from_slice(&inputs[rank]);
    match kind {
        0 => (Collective::allreduce(&world, input, Sum), sum_inputs()),
        1 => (Collective::broadcast(&world, root, input), inputs[root].clone()),
        2 => (
            Collective::allgather(&world, input, session.allocate(size * block_len)),
            inputs.concat(),
        ),
        3 => (
            Collective::alltoall(&world, input, session.allocate(input_len)),
            inputs.iter().flat_map(|input| get_own_block(input)).collect(),
        ),
        4 => (
            Collective::reduce_scatter(&world, input, session.allocate(block_len), Sum),
            get_own_block(&sum_inputs()),
        ),
        _ => (
            Collective::scatter(&world, root, input, session.allocate(block_len)),
            get_own_block(&inputs[root]),
        ),
    }
}
