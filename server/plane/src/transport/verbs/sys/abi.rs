//! The parts of `infiniband/verbs.h` that the transport uses. A test compares them with the header.
//!
//! A structure that ends in `..` has further fields, and is only reached through a pointer.
#![allow(non_camel_case_types, dead_code, reason = "the layouts are the header's")]

use std::ffi::{c_int, c_void};

macro_rules! define_constants {
    ($($name:ident = $value:expr;)+) => {
        $(pub const $name: u32 = $value;)+

        #[cfg(test)]
        const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),+];
    };
}

macro_rules! define_structures {
    ($($name:ident { $($field:ident: $kind:ty),+ $(; $rest:tt)? })+) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $kind),+ }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: it has only integers, and pointers that may be null.
                    unsafe { std::mem::zeroed() }
                }
            }
        )+

        /// C expressions, each with the value that it must have.
        #[cfg(test)]
        fn list_layouts() -> Vec<(String, usize)> {
            let mut layouts = Vec::new();
            $(
                let name = stringify!($name);
                $(layouts.push((
                    format!("offsetof(struct {name}, {})", stringify!($field)),
                    std::mem::offset_of!($name, $field),
                ));)+
                if stringify!($($rest)?).is_empty() {
                    layouts.push((format!("sizeof(struct {name})"), size_of::<$name>()));
                }
            )+
            layouts.retain(|(expression, _)| !expression.contains(", _"));
            layouts
        }
    };
}

define_constants! {
    IBV_ACCESS_LOCAL_WRITE = 1;
    IBV_ACCESS_RELAXED_ORDERING = 1 << 20;
    IBV_ACCESS_REMOTE_READ = 4;
    IBV_ACCESS_REMOTE_WRITE = 2;
    IBV_EVENT_CQ_ERR = 0;
    IBV_EVENT_DEVICE_FATAL = 8;
    IBV_EVENT_GID_CHANGE = 18;
    IBV_EVENT_LID_CHANGE = 11;
    IBV_EVENT_PKEY_CHANGE = 12;
    IBV_EVENT_PORT_ACTIVE = 9;
    IBV_EVENT_PORT_ERR = 10;
    IBV_EVENT_QP_ACCESS_ERR = 3;
    IBV_EVENT_QP_FATAL = 1;
    IBV_EVENT_QP_LAST_WQE_REACHED = 16;
    IBV_EVENT_QP_REQ_ERR = 2;
    IBV_EVENT_SRQ_ERR = 14;
    IBV_GID_TYPE_IB = 0;
    IBV_GID_TYPE_ROCE_V1 = 1;
    IBV_MTU_4096 = 5;
    IBV_PORT_ACTIVE = 4;
    IBV_PORT_ARMED = 3;
    IBV_PORT_INIT = 2;
    IBV_QPF_GRH_REQUIRED = 1;
    IBV_QPS_ERR = 6;
    IBV_QPS_INIT = 1;
    IBV_QPS_RTR = 2;
    IBV_QPS_RTS = 3;
    IBV_QPT_RC = 2;
    IBV_QP_ACCESS_FLAGS = 8;
    IBV_QP_AV = 1 << 7;
    IBV_QP_DEST_QPN = 1 << 20;
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17;
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13;
    IBV_QP_MIN_RNR_TIMER = 1 << 15;
    IBV_QP_PATH_MTU = 1 << 8;
    IBV_QP_PKEY_INDEX = 16;
    IBV_QP_PORT = 1 << 5;
    IBV_QP_RETRY_CNT = 1 << 10;
    IBV_QP_RNR_RETRY = 1 << 11;
    IBV_QP_RQ_PSN = 1 << 12;
    IBV_QP_SQ_PSN = 1 << 16;
    IBV_QP_STATE = 1;
    IBV_QP_TIMEOUT = 1 << 9;
    IBV_SEND_INLINE = 8;
    IBV_SEND_SIGNALED = 2;
    IBV_TRANSPORT_IB = 0;
    IBV_TRANSPORT_IWARP = 1;
    IBV_WC_WITH_IMM = 2;
    IBV_WR_RDMA_READ = 4;
    IBV_WR_RDMA_WRITE = 0;
    IBV_WR_RDMA_WRITE_WITH_IMM = 1;
    IBV_WR_SEND_WITH_IMM = 3;
}

#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

/// The member for RDMA reads and writes of a union.
#[derive(Default, Clone, Copy)]
#[repr(C)]
pub struct SendTarget {
    pub remote_addr: u64,
    pub rkey: u32,
    pub _others: [u32; 5],
}

type Post<Queue, Request> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;

// A field whose name starts with an underscore stands for several that are not used.
define_structures! {
    ibv_device {
        _ops: [usize; 2], node_type: u32, transport_type: u32, name: [u8; 64], dev_name: [u8; 64],
        dev_path: [u8; 256]; ..
    }
    ibv_context_ops {
        _first: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _second: [usize; 7], post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
        _third: [usize; 4], post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>, _last: [usize; 5]
    }
    ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int,
        num_comp_vectors: c_int; ..
    }
    ibv_device_attr {
        fw_ver: [u8; 64], _guids: [u64; 2], max_mr_size: u64, page_size_cap: u64, vendor_id: u32,
        vendor_part_id: u32, hw_ver: u32, max_qp: c_int, max_qp_wr: c_int, _first: [c_int; 4],
        max_cqe: c_int, max_mr: c_int, _second: [c_int; 18], max_srq: c_int, max_srq_wr: c_int,
        max_srq_sge: c_int, max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8
    }
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32, _counters: [u32; 2], pkey_tbl_len: u16, lid: u16, _first: [u8; 7],
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
        _last: [u8; 10]; ..
    }
    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    ibv_async_event { element: *mut ibv_qp, event_type: u32 }
    ibv_pd { context: *mut ibv_context; .. }
    ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32,
        lkey: u32, rkey: u32
    }
    ibv_comp_channel { context: *mut ibv_context, fd: c_int; .. }
    ibv_cq { context: *mut ibv_context; .. }
    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, _last: [u16; 4]
    }
    ibv_srq { context: *mut ibv_context; .. }
    ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    ibv_qp { _pointers: [usize; 6], handle: u32, qp_num: u32; .. }
    ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32
    }
    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int
    }
    ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8
    }
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, _first: [u8; 4], max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, _second: [u8; 2], rate_limit: u32
    }
    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32, wr: SendTarget, _last: [u64; 7]
    }
}

#[test]
fn constants_and_layouts_match_the_header() {
    let constants = CONSTANTS.iter().map(|&(name, value)| (name.to_owned(), value as usize));
    let assertions = constants
        .chain(list_layouts())
        .map(|(expression, value)| format!("_Static_assert({expression} == {value}, \"\");\n"));
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&source, String::from_iter(assertions)).unwrap();
    let mut command = std::process::Command::new("cc");
    command.args(["-fsyntax-only", "-include", "infiniband/verbs.h"]).arg(source.path());
    assert!(command.status().unwrap().success());
}
