//! Connections to the services of other nodes: everything except the data that they carry.
//!
//! | File | Owns |
//! |---|---|
//! | `manager` | When a trunk is dialled, retried or upgraded; handing connections to engines |
//! | `handshake` | The calls that make a connection or add rails to it, on both sides |
//! | `trunk_table`, `rdma_failures`, `lanes` | Each trunk's state; the values that a handshake produces |
//! | `dialer`, `dial_limits` | Outgoing gRPC connections, and their limits |
//! | `peer_port`, `key_store`, `tls`, `interfaces` | Incoming connections, authentication, advertised addresses |

mod dial_limits;
mod dialer;
mod handshake;
mod interfaces;
mod key_store;
mod lanes;
mod manager;
mod peer_port;
mod rdma_failures;
mod slurm;
mod tls;
mod trunk_table;

pub(crate) use self::dial_limits::DialClass;
pub(crate) use self::dialer::{
    CALL_TIMEOUT, Dialer, MAX_PEER_MESSAGE_BYTES, PeerChannel, RetryBackoff, is_lookup_failure,
};
pub(crate) use self::interfaces::choose_contact;
pub(crate) use self::key_store::KeyStore;
pub(crate) use self::manager::ConnectionManager;
pub(crate) use self::peer_port::{PeerPort, bind_listener, dial_lane};
pub use self::tls::KEY_MISMATCH_REASON;
