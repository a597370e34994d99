//! Reliable connected queue pairs.

use std::io;
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi as ffi;
use super::library::get_verbs;
use super::{
    CompletionQueue, Context, RemoteAddress, ScatterGatherEntry, SharedReceiveQueue, VerbsHandle,
    WorkRequestId, check_status,
};

/// The code for 0.64 ms, the sender's delay after an RNR NAK. Code 0 would be 655 ms.
const RNR_TIMER: u8 = 12;
/// The retry count that means "for ever": an empty SRQ is back-pressure, not a failure.
const RNR_RETRY_COUNT: u8 = 7;
const HOP_LIMIT: u8 = 64;

/// The addressing and retry attributes of a queue pair.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PathAttributes {
    pub port: u8,
    pub gid_index: u8,
    pub partition_key_index: u16,
    pub remote_gid: Ipv6Addr,
    pub remote_lid: u16,
    /// Whether packets carry GIDs. Within an InfiniBand subnet, LIDs are mostly enough.
    pub is_global: bool,
    pub mtu_bytes: u32,
    pub service_level: u8,
    pub traffic_class: u8,
    pub timeout: u8,
    pub retry_count: u8,
}

/// Where a queue pair finds buffers for what it receives.
#[derive(Clone)]
pub enum ReceiveQueueKind {
    Shared(Arc<SharedReceiveQueue>),
    /// In a queue of its own, of this depth.
    Private(u32),
}

/// The local bytes of a work request.
#[derive(Clone, Copy)]
pub enum LocalBuffer<'a> {
    /// Copied while it is posted. At most [`QueuePair::inline_bytes`]; may be empty.
    Inline(&'a [u8]),
    Registered(ScatterGatherEntry<'a>),
}

#[derive(Debug, Clone, Copy)]
pub enum SendOperation {
    /// Into a remote receive buffer, with immediate data.
    Send(u32),
    Write(RemoteAddress),
    /// An RDMA write with immediate data, which consumes a remote receive buffer.
    WriteAndNotify(RemoteAddress, u32),
    /// An RDMA read into the local buffer, which must be registered.
    Read(RemoteAddress),
}

#[derive(Clone, Copy)]
pub struct WorkRequest<'a> {
    pub id: WorkRequestId,
    pub local_buffer: LocalBuffer<'a>,
    pub operation: SendOperation,
    /// Whether success gives a completion. Failure always does.
    pub is_signalled: bool,
}

pub struct QueuePair {
    pub(super) raw: VerbsHandle<ffi::ibv_qp>,
    inline_bytes: usize,
    completions: Arc<CompletionQueue>,
    _receives: ReceiveQueueKind,
}

impl QueuePair {
    /// Fails if the adapter cannot send `inline_bytes` inline.
    pub fn new(
        completions: &Arc<CompletionQueue>,
        receives: ReceiveQueueKind,
        send_depth: u32,
        inline_bytes: u32,
    ) -> io::Result<Self> {
        let (srq, receive_depth) = match &receives {
            ReceiveQueueKind::Shared(queue) => (queue.raw.get(), 0),
            ReceiveQueueKind::Private(depth) => (null_mut(), *depth),
        };
        let mut init_attributes = ffi::ibv_qp_init_attr {
            send_cq: completions.raw.get(),
            recv_cq: completions.raw.get(),
            srq,
            cap: ffi::ibv_qp_cap {
                max_send_wr: send_depth,
                max_recv_wr: receive_depth,
                max_send_sge: 1,
                max_recv_sge: receive_depth.min(1),
                max_inline_data: inline_bytes,
            },
            qp_type: ffi::IBV_QPT_RC,
            ..Default::default()
        };
        let domain = completions.context().domain.get();
        // SAFETY: the domain and both queues are kept for as long as the queue pair.
        let raw = unsafe { (get_verbs().ibv_create_qp)(domain, &mut init_attributes) };
        Ok(Self {
            raw: VerbsHandle::new(raw)?,
            // Some adapters report a limit although they cannot send inline at all.
            inline_bytes: if inline_bytes > 0 {
                init_attributes.cap.max_inline_data as _
            } else {
                0
            },
            completions: completions.clone(),
            _receives: receives,
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the number does not change while it is alive.
        unsafe { (*self.raw.get()).qp_num }
    }

    pub fn inline_bytes(&self) -> usize {
        self.inline_bytes
    }

    /// Binds it to its port, after which it takes receive buffers.
    pub fn transition_to_init(&self, path: &PathAttributes) -> io::Result<()> {
        let attributes = ffi::ibv_qp_attr {
            qp_state: ffi::IBV_QPS_INIT,
            port_num: path.port,
            pkey_index: path.partition_key_index,
            qp_access_flags: ffi::IBV_ACCESS_REMOTE_WRITE | ffi::IBV_ACCESS_REMOTE_READ,
            ..Default::default()
        };
        self.modify_attributes(
            attributes,
            ffi::IBV_QP_PORT | ffi::IBV_QP_PKEY_INDEX | ffi::IBV_QP_ACCESS_FLAGS,
        )
    }

    /// Connects it to queue pair number `remote` over `path`, and moves it to the RTS state.
    pub fn connect(
        &self,
        path: &PathAttributes,
        remote: u32,
        send_psn: u32,
        receive_psn: u32,
    ) -> io::Result<()> {
        let mut attributes = ffi::ibv_qp_attr {
            qp_state: ffi::IBV_QPS_RTR,
            path_mtu: (path.mtu_bytes / 128).ilog2(),
            dest_qp_num: remote,
            rq_psn: receive_psn,
            sq_psn: send_psn,
            // Only the probe reads, one request at a time.
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: RNR_TIMER,
            rnr_retry: RNR_RETRY_COUNT,
            timeout: path.timeout,
            retry_cnt: path.retry_count,
            ah_attr: ffi::ibv_ah_attr {
                grh: ffi::ibv_global_route {
                    dgid: ffi::ibv_gid(path.remote_gid.octets()),
                    flow_label: 0,
                    sgid_index: path.gid_index,
                    hop_limit: HOP_LIMIT,
                    traffic_class: path.traffic_class,
                },
                dlid: path.remote_lid,
                sl: path.service_level,
                is_global: path.is_global.into(),
                port_num: path.port,
                ..Default::default()
            },
            ..Default::default()
        };
        let address_mask = ffi::IBV_QP_AV | ffi::IBV_QP_PATH_MTU | ffi::IBV_QP_DEST_QPN;
        let receive_mask =
            ffi::IBV_QP_RQ_PSN | ffi::IBV_QP_MAX_DEST_RD_ATOMIC | ffi::IBV_QP_MIN_RNR_TIMER;
        self.modify_attributes(attributes, address_mask | receive_mask)?;
        attributes.qp_state = ffi::IBV_QPS_RTS;
        let retry_mask = ffi::IBV_QP_TIMEOUT | ffi::IBV_QP_RETRY_CNT | ffi::IBV_QP_RNR_RETRY;
        self.modify_attributes(
            attributes,
            retry_mask | ffi::IBV_QP_SQ_PSN | ffi::IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    /// Moves it to the error state, which flushes all its work requests.
    pub fn set_error_state(&self) -> io::Result<()> {
        self.modify_attributes(
            ffi::ibv_qp_attr { qp_state: ffi::IBV_QPS_ERR, ..Default::default() },
            0,
        )
    }

    fn modify_attributes(
        &self,
        mut attributes: ffi::ibv_qp_attr,
        attribute_mask: u32,
    ) -> io::Result<()> {
        let attribute_mask = (attribute_mask | ffi::IBV_QP_STATE) as _;
        // SAFETY: it is alive, and the attributes hold no pointers.
        check_status(unsafe {
            (get_verbs().ibv_modify_qp)(self.raw.get(), &mut attributes, attribute_mask)
        })
    }

    /// Whether it has stopped, because of an error or of
    /// [`set_error_state`](Self::set_error_state).
    pub fn has_failed(&self) -> bool {
        let (mut now, mut init_attributes) = (ffi::ibv_qp_attr::default(), Default::default());
        // SAFETY: it fills both structures.
        let status = unsafe {
            (get_verbs().ibv_query_qp)(
                self.raw.get(),
                &mut now,
                ffi::IBV_QP_STATE as _,
                &mut init_attributes,
            )
        };
        status != 0 || now.qp_state == ffi::IBV_QPS_ERR
    }

    #[inline]
    pub fn post(&self, work_request: WorkRequest<'_>) -> io::Result<()> {
        let (mut local, mut flags) = match work_request.local_buffer {
            LocalBuffer::Registered(sge) => (sge.0, 0),
            LocalBuffer::Inline(bytes) => {
                assert!(
                    bytes.len() <= self.inline_bytes
                        && !matches!(work_request.operation, SendOperation::Read(_))
                );
                let addr = bytes.as_ptr().expose_provenance() as u64;
                let local = ffi::ibv_sge { addr, length: bytes.len() as u32, lkey: 0 };
                (local, if bytes.is_empty() { 0 } else { ffi::IBV_SEND_INLINE })
            }
        };
        if work_request.is_signalled {
            flags |= ffi::IBV_SEND_SIGNALED;
        }
        let (opcode, remote, immediate) = match work_request.operation {
            SendOperation::Send(data) => {
                (ffi::IBV_WR_SEND_WITH_IMM, RemoteAddress::default(), data)
            }
            SendOperation::Write(to) => (ffi::IBV_WR_RDMA_WRITE, to, 0),
            SendOperation::WriteAndNotify(to, data) => (ffi::IBV_WR_RDMA_WRITE_WITH_IMM, to, data),
            SendOperation::Read(from) => (ffi::IBV_WR_RDMA_READ, from, 0),
        };
        let mut request = ffi::ibv_send_wr {
            wr_id: work_request.id.to_wr_id(),
            // To some adapters a segment of length zero means 2 GiB.
            num_sge: (local.length > 0).into(),
            sg_list: &mut local,
            opcode,
            send_flags: flags,
            imm_data: immediate.to_be(),
            wr: ffi::SendTarget {
                remote_addr: remote.address,
                rkey: remote.key,
                ..Default::default()
            },
            ..Default::default()
        };
        let post = self.context().get_context_ops().post_send.expect("every provider can send");
        // SAFETY: the request and inline bytes are copied during the call; all else that it names
        // is registered memory.
        check_status(unsafe { post(self.raw.get(), &mut request, &mut null_mut()) })
    }

    pub fn context(&self) -> &Arc<Context> {
        self.completions.context()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its queues are dropped only afterwards.
        unsafe { (get_verbs().ibv_destroy_qp)(self.raw.get()) };
    }
}
