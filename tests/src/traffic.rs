//! A job of the `traffic` program, which runs until its stop file is created.

use std::path::PathBuf;

use crate::{Cluster, Node, Ranks, find_program, wait_until};

pub struct Traffic {
    pub ranks: Ranks,
    name: String,
    stop_file: PathBuf,
}

impl Traffic {
    /// Returns once its first round has passed.
    #[track_caller]
    pub fn start(cluster: &Cluster, name: &str, ranks_per_node: &[usize]) -> Self {
        let stop_file = cluster.directory().join(format!("{name}.stop"));
        let argument = stop_file.to_str().expect("the path is UTF-8");
        let mut ranks =
            cluster.launch_job(name, ranks_per_node, find_program("traffic"), &[argument]);
        ranks.0[0].wait_for_output("running", 1);
        Self { ranks, name: name.into(), stop_file }
    }

    /// Waits until `node` has served more of its atomics, of which a round has one for each pair.
    #[track_caller]
    pub fn wait_for_progress(&mut self, node: &Node) {
        let count_atomics = || {
            let status = node.get_status();
            let jobs = status["jobs"].as_array().expect("a list").iter();
            jobs.filter(|job| job["name"] == self.name)
                .filter_map(|job| job["atomics"].as_u64())
                .sum::<u64>()
        };
        let initial_count = count_atomics();
        wait_until(&format!("job {} has made progress", self.name), || {
            assert!(self.ranks.0.iter_mut().all(|rank| rank.is_running()), "a rank has exited");
            count_atomics() > initial_count
        });
    }

    /// Stops the job, and panics if a rank found a lost, duplicated or reordered message.
    #[track_caller]
    pub fn finish(self) {
        std::fs::write(&self.stop_file, "").expect("the directory is writable");
        assert!(self.ranks.expect_success().contains("rounds checked"));
        std::fs::remove_file(&self.stop_file).expect("the directory is writable");
    }
}
