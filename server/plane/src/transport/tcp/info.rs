//! The kernel's counters of a TCP socket.
#![allow(unsafe_code)]

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::transport::SegmentCounts;

const TCP_ESTABLISHED: u8 = 1;

/// The fields of Linux's `struct tcp_info` that are used here. `libc` lacks most of them.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct TcpInfo {
    state: u8,
    _timers: [u8; 67],
    rtt_microseconds: u32,
    _congestion_state: [u32; 7],
    total_retrans: u32,
    _pacing_rates: [u64; 2],
    bytes_acked: u64,
    bytes_received: u64,
    _segment_counts: [u32; 3],
    min_rtt_microseconds: u32,
    _data_segs_in: u32,
    data_segs_out: u32,
    _delivery_counts: [u64; 7],
    dsack_dups: u32,
    _reord_seen: u32,
}

/// What the kernel reports of a socket.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct SocketSample {
    /// Whether it is connected.
    pub is_established: bool,
    /// The bytes that the other end has acknowledged.
    pub sent_bytes: u64,
    /// The bytes that have arrived.
    pub received_bytes: u64,
    /// Zero until there is a measurement.
    pub min_round_trip_time: Duration,
    /// The smoothed round-trip time.
    pub round_trip_time: Duration,
    /// Its segments.
    pub segments: SegmentCounts,
}

impl SocketSample {
    /// Reads `TCP_INFO`, which blocks while another thread holds the socket's lock. After a failure
    /// every field is zero.
    pub fn read(stream: &TcpStream) -> Self {
        let mut info = TcpInfo::new_zeroed();
        let (bytes, mut len) = (info.as_mut_bytes(), size_of::<TcpInfo>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe {
            let (socket, value) = (stream.as_raw_fd(), bytes.as_mut_ptr().cast());
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut len);
        }
        Self {
            is_established: info.state == TCP_ESTABLISHED,
            sent_bytes: info.bytes_acked,
            received_bytes: info.bytes_received,
            min_round_trip_time: match info.min_rtt_microseconds {
                u32::MAX => Duration::ZERO,
                microseconds => Duration::from_micros(microseconds.into()),
            },
            round_trip_time: Duration::from_micros(info.rtt_microseconds.into()),
            segments: SegmentCounts {
                sent: info.data_segs_out,
                retransmitted: info.total_retrans,
                duplicates: info.dsack_dups,
            },
        }
    }
}
