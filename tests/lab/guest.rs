//! This guest's identity in one test, and its synchronization with the other guest.
//!
//! The guests communicate through the lab's shared directory, because tests disable the network.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

pub struct Guest {
    /// 0 or 1.
    pub index: usize,
    /// The prefix of this test's files in the shared directory.
    path_prefix: PathBuf,
    step_count: Cell<u32>,
    /// The emulation profile that the command line gives this guest.
    requested_profile: Option<String>,
    default_profile: Cell<&'static str>,
}

impl Guest {
    /// `profiles` has one for each guest, separated by a comma.
    pub fn new(test: &str, profiles: Option<&str>) -> Self {
        let variable = |name| std::env::var(name).expect("this runs only in tests/lab/rdma-lab");
        let path_prefix = PathBuf::from(variable("LAB_SHARE")).join(test);
        let index = variable("LAB_NODE").parse().unwrap();
        let requested_profile = profiles.and_then(|it| it.split(',').nth(index)).map(String::from);
        let default_profile = Cell::new("strict");
        Self { index, path_prefix, step_count: Cell::new(0), requested_profile, default_profile }
    }

    pub fn set_default_profiles(&self, profiles: [&'static str; 2]) {
        self.default_profile.set(profiles[self.index]);
    }

    pub fn get_profile(&self) -> &str {
        self.requested_profile.as_deref().unwrap_or(self.default_profile.get())
    }

    /// Returns true in only the first guest that calls it for this test.
    pub fn try_claim_test(&self) -> bool {
        fs::create_dir(&self.path_prefix).is_ok()
    }

    pub fn run_in_lockstep(self, test: fn(&Self)) {
        self.wait_at_barrier();
        test(&self);
        self.wait_at_barrier();
    }

    /// This guest's address on `eth{interface_index}`.
    pub fn get_address(&self, interface_index: usize) -> String {
        format!("198.18.{interface_index}.{}", 1 + self.index)
    }

    /// A barrier that returns each guest's `text`, by guest index.
    #[track_caller]
    pub fn exchange_text(&self, text: &str) -> [String; 2] {
        let step = self.step_count.replace(self.step_count.get() + 1);
        let file = |guest| self.path_prefix.with_extension(format!("{step}.{guest}"));
        fs::write(file(self.index), format!("{text}\n")).unwrap();
        [0, 1].map(|guest| {
            loop {
                let has_failed = self.path_prefix.with_extension("failed").exists();
                match fs::read_to_string(file(guest)).unwrap_or_default().strip_suffix('\n') {
                    Some(text) => break text.to_owned(),
                    None => assert!(!has_failed, "the other guest failed"),
                }
                std::thread::sleep(Duration::from_millis(40));
            }
        })
    }

    #[track_caller]
    pub fn wait_at_barrier(&self) {
        self.exchange_text("");
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = fs::write(self.path_prefix.with_extension("failed"), "");
        }
    }
}
