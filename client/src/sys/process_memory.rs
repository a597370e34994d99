//! Reads the memory of another process, and verifies that it is the intended process.
//!
//! A process id can be reused. So each process has a random token in private memory that `fork`
//! clears, and one system call reads both the data and that token from one address space.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use trunkline_proto::shm::{Bytes, HeapToken};

use super::fork::map_page;

/// The calling process's token.
pub(crate) fn get_heap_token() -> io::Result<HeapToken> {
    static WORD: OnceLock<rustix::io::Result<&'static AtomicU64>> = OnceLock::new();
    let word = (*WORD.get_or_init(map_page))?;
    // Forked children inherit the keys of `RandomState`, but differ in process id or in time.
    let random = RandomState::new().hash_one((std::process::id(), std::time::Instant::now()));
    let _ = word.compare_exchange(0, random.max(1), Relaxed, Relaxed);
    Ok(HeapToken { address: word.as_ptr().addr() as u64, value: word.load(Relaxed) })
}

/// Fills `target` from `address` in process `pid`, which must hold `token`. After a failure the
/// contents of `target` are unspecified.
pub(crate) fn read_process_memory(
    pid: i32,
    token: HeapToken,
    address: u64,
    target: &Bytes,
) -> io::Result<()> {
    let mut value = 0u64;
    let build_iovec = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
    let to_pointer = |address: u64| std::ptr::without_provenance_mut(address as usize);
    let local = [
        build_iovec(target.as_ptr(), target.len()),
        build_iovec((&raw mut value).cast(), size_of::<u64>()),
    ];
    let remote = [
        build_iovec(to_pointer(address), target.len()),
        build_iovec(to_pointer(token.address), size_of::<u64>()),
    ];
    // SAFETY: the kernel writes only the ranges in `local`, which are valid for the call, and it
    // checks those in `remote`.
    if unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // A partial read ends before the token, which is never zero.
    if value == token.value { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_requires_the_token_and_the_whole_range() {
        let (source, mut target) = ([7u8; 100], [0; 100]);
        let (pid, token) = (std::process::id() as i32, get_heap_token().unwrap());
        let address = source.as_ptr().expose_provenance() as u64;
        let mut read =
            |token, address| read_process_memory(pid, token, address, Bytes::from_mut(&mut target));
        assert!(read(HeapToken { value: token.value ^ 2, ..token }, address).is_err());
        assert!(read(token, 8).is_err());
        read(token, address).unwrap();
        assert_eq!(target, source);
    }
}
