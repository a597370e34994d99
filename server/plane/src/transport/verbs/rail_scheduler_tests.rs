//! The scheduler and the meter on modelled rails.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::cache::RegistrationState;
use super::rail_scheduler::{ChunkLocation, RailScheduler, SpeedMeter};
use super::rails::BulkLaneId;

const CHUNK_BYTES: usize = 512 << 10;
const REGISTRATION_TIME: Duration = Duration::from_micros(150);
const WINDOW_CHUNKS: usize = 16;

struct ModelChunk<'a> {
    index: usize,
    numa_node: u32,
    registrations: &'a HashSet<(usize, usize)>,
}

impl ChunkLocation for ModelChunk<'_> {
    fn get_len(&self) -> usize {
        CHUNK_BYTES
    }

    fn get_registration_state(&self, device: usize) -> RegistrationState {
        let is_registered = self.registrations.contains(&(self.index, device));
        if is_registered { RegistrationState::Ready } else { RegistrationState::Absent }
    }

    fn find_numa_node(&self) -> Option<u32> {
        Some(self.numa_node)
    }
}

struct RailModel {
    scheduler: RailScheduler,
    now: Instant,
    /// Each rail's meter, and the completion times of its writes.
    rails: Vec<(SpeedMeter, VecDeque<Instant>)>,
    registrations: HashSet<(usize, usize)>,
}

impl RailModel {
    /// Rails of 400 Gbit/s, of which the even ones are on NUMA node 0.
    fn new(rail_count: usize) -> Self {
        let (scheduler, rails, registrations) = Default::default();
        let mut model = Self { scheduler, now: Instant::now(), rails, registrations };
        (0..rail_count).for_each(|_| model.add_rail());
        model
    }

    fn add_rail(&mut self) {
        let index = self.rails.len() as u32;
        let lane = (BulkLaneId(index), index as usize);
        self.scheduler.add_lane(lane, Some(index % 2), 400_000, self.now);
        self.rails.push((SpeedMeter::new(self.now), VecDeque::new()));
    }

    fn select_rail(&mut self, index: usize, numa_node: u32) -> usize {
        let chunk = ModelChunk { index, numa_node, registrations: &self.registrations };
        let choice = self.scheduler.select_lane(&chunk, REGISTRATION_TIME, self.now);
        self.registrations.extend(choice.replica_device.map(|device| (index, device)));
        if self.registrations.insert((index, choice.device)) {
            self.now += REGISTRATION_TIME;
        }
        choice.device
    }

    /// Moves `count` chunks from a buffer of 32, on rails that really have `speeds`. Returns the
    /// throughput as a fraction of their sum.
    fn run_transfer(&mut self, speeds: &[f64], count: usize) -> f64 {
        let (start, mut next_chunk, mut outstanding_count) = (self.now, 0, 0);
        while next_chunk < count || outstanding_count > 0 {
            if next_chunk < count && outstanding_count < WINDOW_CHUNKS {
                let rail = self.select_rail(next_chunk % 32, next_chunk as u32 % 2);
                self.scheduler.record_grant(BulkLaneId(rail as u32), CHUNK_BYTES, self.now);
                let (meter, writes) = &mut self.rails[rail];
                meter.record_post(self.now);
                let duration = Duration::from_secs_f64(CHUNK_BYTES as f64 / speeds[rail]);
                writes
                    .push_back(writes.back().map_or(self.now, |end| self.now.max(*end)) + duration);
                (next_chunk, outstanding_count) = (next_chunk + 1, outstanding_count + 1);
                continue;
            }
            let ends = (0..).zip(&self.rails).flat_map(|(id, rail)| Some((*rail.1.front()?, id)));
            let (end, id) = ends.min().unwrap();
            let (meter, writes) = &mut self.rails[id as usize];
            (self.now, outstanding_count) = (self.now.max(end), outstanding_count - 1);
            writes.pop_front();
            if let Some(speed) = meter.record_completion(CHUNK_BYTES, self.now) {
                self.scheduler.set_speed(BulkLaneId(id), speed);
            }
            self.scheduler.record_end(BulkLaneId(id), CHUNK_BYTES, self.now);
        }
        (count * CHUNK_BYTES) as f64 / (self.now - start).as_secs_f64() / speeds.iter().sum::<f64>()
    }
}

#[test]
fn slow_rail_takes_less_and_is_used_again_when_it_recovers() {
    for (unit, count) in [(5e5, 1000), (12.5e9, 20_000)] {
        let mut model = RailModel::new(4);
        for shares in [[4.0, 4.0, 4.0, 1.0], [4.0, 0.1, 4.0, 4.0], [4.0; 4]] {
            let speeds = shares.map(|share| share * unit);
            model.run_transfer(&speeds, count);
            let efficiency = model.run_transfer(&speeds, count);
            assert!(efficiency > 0.85, "{efficiency} with {speeds:?}");
        }
    }
}

#[test]
fn added_rail_takes_its_share_of_registered_chunks() {
    let mut model = RailModel::new(2);
    model.run_transfer(&[50e9; 2], 1000);
    model.add_rail();
    let efficiency = model.run_transfer(&[50e9; 3], 20_000);
    assert!(efficiency > 0.85, "{efficiency}");
}

#[test]
fn new_chunks_go_to_near_adapters_unless_those_fall_behind() {
    let mut model = RailModel::new(8);
    for index in 0..256 {
        let numa_node = index as u32 / 16 % 2;
        assert_eq!(model.select_rail(index, numa_node) as u32 % 2, numa_node);
    }
    let rails: HashSet<_> = (256..512).map(|index| model.select_rail(index, 0)).collect();
    assert_eq!(rails.len(), 8);
}
