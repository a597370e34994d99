//! The attributes that `fi_getinfo` returns, and their negotiation with the application's hints.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::Once;
use std::time::Duration;

use trunkline::raw::{ArrayAtomic, Driver};

use crate::abi::*;
use crate::error::{ErrorCode, Result, print_diagnostic, require};

/// The name of the provider, its one fabric and its one domain.
pub const PROVIDER_NAME: &CStr = c"trunkline";
pub const MAX_INJECT_BYTES: usize = 8 << 10;
/// A longer inject is refused while its receiver is above `unexpected_limit`.
const DEFAULT_INJECT_BYTES: usize = 4 << 10;
pub const MAX_MESSAGE_BYTES: usize = 1 << 41;
/// The most buffers that one operation may have.
pub const IOV_LIMIT: usize = 4;
/// The value of `addr_format` and of `protocol`.
const PROVIDER_FORMAT: u32 = FI_PROV_SPECIFIC | u32::from_be_bytes(*b"\0trl");
/// The maximum size of an error entry's text.
pub const ERROR_TEXT_BYTES: usize = 256;
/// The size reported for CQs, contexts and tables, all of which grow as needed.
const REPORTED_CAPACITY: usize = 1 << 20;

const MESSAGE_CAPS: u64 = FI_MSG | FI_TAGGED;
const ONE_SIDED_CAPS: u64 = FI_RMA | FI_ATOMIC;
pub const REMOTE_ACCESS: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
pub const LOCAL_ACCESS: u64 = FI_READ | FI_WRITE;
const COMM_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TRANSMIT_CAPS: u64 = MESSAGE_CAPS | ONE_SIDED_CAPS | FI_SEND | LOCAL_ACCESS | FI_FENCE;
const RECEIVE_CAPS: u64 = MESSAGE_CAPS
    | ONE_SIDED_CAPS
    | FI_RECV
    | REMOTE_ACCESS
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_RMA_EVENT;
const SUPPORTED_CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | COMM_CAPS;
const MESSAGE_ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
/// A receive satisfies all of these, as it completes when the message is in its buffer.
pub const COMPLETION_LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// The flags that an endpoint may have as its defaults.
pub const TRANSMIT_FLAGS: u64 = FI_COMPLETION | FI_INJECT | COMPLETION_LEVELS;
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | COMPLETION_LEVELS;

/// An `fi_info` without its names and addresses. In hints, zero means "any".
#[derive(Clone, Copy)]
pub struct Attributes {
    pub caps: u64,
    pub addr_format: u32,
    pub transmit: fi_tx_attr,
    pub receive: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
}

/// Returns the attributes for `hints`, or `FI_ENODATA` if they request something unsupported.
pub fn negotiate_attributes(hints: &Attributes) -> Result<Attributes> {
    let caps = select_caps(hints.caps | hints.transmit.caps | hints.receive.caps);
    let attributes = Attributes {
        caps,
        addr_format: PROVIDER_FORMAT,
        transmit: fi_tx_attr {
            caps: caps & TRANSMIT_CAPS,
            mode: 0,
            op_flags: hints.transmit.op_flags & TRANSMIT_FLAGS,
            msg_order: MESSAGE_ORDER,
            comp_order: 0,
            inject_size: hints.transmit.inject_size.clamp(DEFAULT_INJECT_BYTES, MAX_INJECT_BYTES),
            size: REPORTED_CAPACITY,
            iov_limit: IOV_LIMIT,
            rma_iov_limit: 1,
        },
        receive: fi_rx_attr {
            caps: caps & RECEIVE_CAPS,
            mode: 0,
            op_flags: hints.receive.op_flags & RECEIVE_FLAGS,
            msg_order: MESSAGE_ORDER,
            comp_order: 0,
            total_buffered_recv: 0,
            size: REPORTED_CAPACITY,
            iov_limit: IOV_LIMIT,
        },
        endpoint: select_endpoint_attributes(&hints.endpoint),
        domain: select_domain_attributes(&hints.domain),
    };
    require(attributes.satisfies_hints(hints), FI_ENODATA).map(|()| attributes)
}

/// Primary capabilities, and those with a cost, are enabled only if requested or if none is.
fn select_caps(requested_caps: u64) -> u64 {
    let mut caps = requested_caps & SUPPORTED_CAPS | COMM_CAPS;
    if requested_caps & (MESSAGE_CAPS | ONE_SIDED_CAPS) == 0 {
        caps |= MESSAGE_CAPS | ONE_SIDED_CAPS | FI_DIRECTED_RECV | FI_FENCE | FI_RMA_EVENT;
    }
    for (kinds, directions) in
        [(MESSAGE_CAPS, FI_SEND | FI_RECV), (ONE_SIDED_CAPS, LOCAL_ACCESS | REMOTE_ACCESS)]
    {
        if caps & kinds != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    if caps & FI_MSG != 0 { caps | FI_MULTI_RECV } else { caps }
}

fn select_endpoint_attributes(hints: &fi_ep_attr) -> fi_ep_attr {
    // Each bit is a field of its own. An application's own format is kept, and made full width.
    let tag_format =
        if hints.mem_tag_format == 0 { u64::MAX / 3 * 2 } else { hints.mem_tag_format };
    fi_ep_attr {
        r#type: FI_EP_RDM,
        protocol: PROVIDER_FORMAT,
        protocol_version: 0,
        max_msg_size: MAX_MESSAGE_BYTES,
        msg_prefix_size: 0,
        max_order_raw_size: ArrayAtomic::MAX_BYTES,
        max_order_war_size: ArrayAtomic::MAX_BYTES,
        max_order_waw_size: ArrayAtomic::MAX_BYTES,
        mem_tag_format: tag_format | !(u64::MAX >> tag_format.leading_zeros()),
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        auth_key_size: 0,
    }
}

fn select_domain_attributes(hints: &fi_domain_attr) -> fi_domain_attr {
    let get_hint_or_default = |hint: c_int, default| if hint == 0 { default } else { hint };
    fi_domain_attr {
        domain: hints.domain,
        name: null_mut(),
        threading: get_hint_or_default(hints.threading, FI_THREAD_SAFE),
        control_progress: get_hint_or_default(hints.control_progress, FI_PROGRESS_AUTO),
        data_progress: get_hint_or_default(hints.data_progress, FI_PROGRESS_MANUAL),
        resource_mgmt: get_hint_or_default(hints.resource_mgmt, FI_RM_ENABLED),
        // Unspecified means that both types are available.
        av_type: hints.av_type,
        mr_mode: match hints.mr_mode {
            FI_MR_BASIC | FI_MR_SCALABLE => hints.mr_mode,
            mode => mode & (FI_MR_VIRT_ADDR | FI_MR_PROV_KEY),
        },
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u64>(),
        cq_cnt: REPORTED_CAPACITY,
        ep_cnt: REPORTED_CAPACITY,
        tx_ctx_cnt: REPORTED_CAPACITY,
        rx_ctx_cnt: REPORTED_CAPACITY,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        max_ep_stx_ctx: 0,
        max_ep_srx_ctx: 0,
        cntr_cnt: REPORTED_CAPACITY,
        mr_iov_limit: 1,
        caps: COMM_CAPS,
        mode: 0,
        auth_key: null_mut(),
        auth_key_size: 0,
        max_err_data: ERROR_TEXT_BYTES,
        mr_cnt: REPORTED_CAPACITY,
    }
}

impl Attributes {
    /// Adjusts `mr_mode` for `fi_getinfo`, whose caller supports `offered_mode`.
    ///
    /// The provider needs no mode. It keeps `FI_MR_VIRT_ADDR` and `FI_MR_PROV_KEY` because programs
    /// written for RDMA adapters assume them. One that also offers `FI_MR_RAW` is generic, and gets none.
    pub fn select_default_mr_mode(&mut self, offered_mode: c_int, api_version: u32) {
        if offered_mode & FI_MR_RAW != 0 {
            self.domain.mr_mode = 0;
        }
        if self.domain.mr_mode == 0 && api_version < make_version(1, 5) {
            self.domain.mr_mode = FI_MR_SCALABLE;
        }
    }

    fn satisfies_hints(&self, hints: &Self) -> bool {
        macro_rules! all_fields {
            ($group:ident: $($field:ident),* => $predicate:expr) => {
                $($predicate(hints.$group.$field, self.$group.$field))&&*
            };
        }
        let is_subset = |requested: u64, supported: u64| requested & !supported == 0;
        let is_within_limit = |requested: usize, supported: usize| requested <= supported;
        // `FI_REMOTE_CQ_DATA` is not a capability, but some applications request it as one.
        is_subset(hints.caps & !FI_REMOTE_CQ_DATA, self.caps)
            && is_subset(hints.transmit.caps | hints.receive.caps, self.caps)
            && is_subset(hints.domain.caps, self.domain.caps)
            && matches!(hints.addr_format, 0 | PROVIDER_FORMAT)
            && matches!(hints.endpoint.r#type, 0 | FI_EP_RDM)
            && matches!(hints.endpoint.protocol, 0 | PROVIDER_FORMAT)
            && all_fields!(transmit: op_flags, msg_order, comp_order => is_subset)
            && all_fields!(receive: op_flags, msg_order, comp_order => is_subset)
            && all_fields!(transmit: inject_size, size, iov_limit, rma_iov_limit => is_within_limit)
            && all_fields!(receive: size, iov_limit => is_within_limit)
            && all_fields!(endpoint: max_msg_size, tx_ctx_cnt, rx_ctx_cnt, auth_key_size => is_within_limit)
            && all_fields!(endpoint: max_order_raw_size, max_order_war_size, max_order_waw_size => is_within_limit)
            && all_fields!(domain: cq_data_size, mr_iov_limit, auth_key_size => is_within_limit)
            && all_fields!(domain: max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx => is_within_limit)
    }
}

/// Whether `FI_PROVIDER` names this provider and no other.
pub fn is_only_visible_provider() -> bool {
    std::env::var("FI_PROVIDER").is_ok_and(|names| names.as_bytes() == PROVIDER_NAME.to_bytes())
}

/// Fails with `FI_ENODATA` while no service runs, and prints why if this provider was requested.
pub fn check_service(is_named_in_hints: bool) -> Result<()> {
    /// Delays the other ranks' failure, so that local rank 0 prints before the launcher kills it.
    const DIAGNOSTIC_DELAY: Duration = Duration::from_secs(1);
    const LOCAL_RANK_VARIABLES: [&str; 3] =
        ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];
    static PRINT_ONCE: Once = Once::new();
    let Err(error) = Driver::check_service_running() else { return Ok(()) };
    if is_named_in_hints || is_only_visible_provider() {
        PRINT_ONCE.call_once(|| match LOCAL_RANK_VARIABLES.iter().find_map(std::env::var_os) {
            Some(rank) if rank != "0" => std::thread::sleep(DIAGNOSTIC_DELAY),
            _ => print_diagnostic(error),
        });
    }
    Err(ErrorCode(FI_ENODATA))
}
