//! The files through which the workers of an open job exchange their addresses.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use trunkline::Address;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

fn get_address_path(directory: &Path, rank: usize) -> PathBuf {
    directory.join(format!("address{rank}"))
}

/// Tells an open job's other workers not to wait for the address of `rank`.
pub fn withdraw_address(directory: &Path, rank: usize) {
    let mut options = fs::File::options();
    options.create(true).append(true).open(get_address_path(directory, rank)).unwrap();
}

/// Waits for the address of `rank`, unless that is withdrawn.
pub fn read_address(directory: &Path, rank: usize) -> Option<Address> {
    loop {
        if let Ok(bytes) = fs::read(get_address_path(directory, rank)) {
            return Address::from_bytes(&bytes).ok();
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Renames a complete file into place, as a reader takes a short one for a withdrawal.
pub fn write_address(directory: &Path, rank: usize, address: Address) {
    let temporary_path = directory.join(format!("new-address{rank}"));
    fs::write(&temporary_path, address.to_bytes()).unwrap();
    fs::rename(temporary_path, get_address_path(directory, rank)).unwrap();
}
