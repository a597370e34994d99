//! The structures that libfabric's calls take and return.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

pub type Pointer = *mut c_void;

structures! {
    fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
    }
    fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }
    fi_ep_attr {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
    }
    fi_domain_attr {
        domain: Pointer,
        name: *mut c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: u64,
        mode: u64,
        auth_key: Pointer,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
    }
    fi_fabric_attr {
        fabric: Pointer,
        name: *mut c_char,
        prov_name: *mut c_char,
    }
    fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Pointer,
        dest_addr: Pointer,
        handle: Pointer,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
    }
    fi_av_attr {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: Pointer,
        flags: u64,
    }
    fi_mr_attr {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: Pointer,
        auth_key_size: usize,
        auth_key: Pointer,
        iface: c_int,
    }
    fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
    }
    fi_cntr_attr {
        events: c_int,
        wait_obj: c_int,
    }
    fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: c_int,
    }
    fi_cq_tagged_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
    }
    fi_cq_err_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_char,
        err_data_size: usize,
    }
    fi_msg {
        msg_iov: *const iovec,
        desc: Pointer,
        iov_count: usize,
        addr: u64,
        context: usize,
        data: u64,
    }
    fi_msg_tagged {
        msg_iov: *const iovec,
        desc: Pointer,
        iov_count: usize,
        addr: u64,
        tag: u64,
        ignore: u64,
        context: usize,
        data: u64,
    }
    fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }
    fi_msg_rma {
        msg_iov: *const iovec,
        desc: Pointer,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: usize,
        data: u64,
    }
    fi_ioc {
        addr: Pointer,
        count: usize,
    }
    fi_rma_ioc {
        addr: u64,
        count: usize,
        key: u64,
    }
    fi_msg_atomic {
        msg_iov: *const fi_ioc,
        desc: Pointer,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize,
        datatype: c_int,
        op: c_int,
        context: usize,
    }
    fi_atomic_attr {
        count: usize,
        size: usize,
    }
}
