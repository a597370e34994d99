//! Open adapters: what they can do, the state of their ports, and their events.

use std::ffi::{CStr, c_int};
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use super::abi as ffi;
use super::library::get_verbs;
use super::port_table::{Gid, GidKind, LinkInfo, PortState};
use super::{VerbsHandle, check_status, set_nonblocking};

/// An asynchronous device event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceEvent {
    /// A port went up or down, or its addresses or partition keys changed.
    PortChanged,
    /// The queue pair with this number failed.
    QueuePairFailed(u32),
    /// The failed queue pair with this number takes nothing more from its SRQ.
    LastWqeReached(u32),
    /// The adapter, or a queue that all its lanes share, failed.
    Fatal,
    /// An event that the transport ignores.
    Other,
}

/// An adapter's identity and limits.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct DeviceLimits {
    /// The firmware's version.
    pub firmware: String,
    /// The vendor's IEEE id.
    pub vendor_id: u32,
    /// The vendor's id of the model.
    pub part_id: u32,
    /// The maximum depth of an SRQ, or 0 if the adapter has no SRQs.
    pub max_shared_receives: u32,
    /// The maximum depth of a queue pair's own queues.
    pub max_work_requests: u32,
    /// The maximum depth of a completion queue.
    pub max_cq_entries: u32,
    /// The maximum number of queue pairs.
    pub max_queue_pairs: u32,
    /// The maximum number of memory regions.
    pub max_memory_regions: u32,
}

/// An open adapter and its one protection domain.
pub struct Context {
    pub(super) raw: VerbsHandle<ffi::ibv_context>,
    pub(super) domain: VerbsHandle<ffi::ibv_pd>,
    attributes: ffi::ibv_device_attr,
}

/// An adapter's name, and the result of opening it.
type DiscoveredDevice = (String, io::Result<Arc<Context>>);

/// Opens each adapter that libibverbs lists and for whose name `is_requested` returns true. An
/// adapter of an unsupported kind gives [`io::ErrorKind::Unsupported`].
pub fn open_devices(is_requested: impl Fn(&str) -> bool) -> Vec<DiscoveredDevice> {
    let mut count = 0;
    // SAFETY: it writes only `count`. The list is null if the kernel has no RDMA support.
    let Ok(list) = VerbsHandle::new(unsafe { (get_verbs().ibv_get_device_list)(&mut count) })
    else {
        return Vec::new();
    };
    let devices = (0..count as usize).filter_map(|index| {
        // SAFETY: the list holds `count` devices until it is freed.
        unsafe {
            let device = *list.get().add(index);
            let name = decode_string(&(*device).name);
            is_requested(&name).then(|| (name, Context::open(device).map(Arc::new)))
        }
    });
    let devices = devices.collect();
    // SAFETY: devices that were opened outlive their list.
    unsafe { (get_verbs().ibv_free_device_list)(list.get()) };
    devices
}

fn decode_string(characters: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(characters).unwrap_or_default();
    text.to_string_lossy().into_owned()
}

impl Context {
    /// # Safety
    /// `device` must be in a list that has not been freed.
    unsafe fn open(device: *mut ffi::ibv_device) -> io::Result<Self> {
        let verbs = get_verbs();
        let refuse = |reason| Err(io::Error::new(io::ErrorKind::Unsupported, reason));
        // SAFETY: the caller vouches for the device, and the context is closed only on failure.
        unsafe {
            match (*device).transport_type {
                ffi::IBV_TRANSPORT_IB => {}
                ffi::IBV_TRANSPORT_IWARP => return refuse("iWARP is not supported"),
                _ => return refuse("it has no reliable connected queue pairs, like EFA and usNIC"),
            }
            let raw = VerbsHandle::new((verbs.ibv_open_device)(device))?;
            let domain = VerbsHandle::new((verbs.ibv_alloc_pd)(raw.get())).inspect_err(|_| {
                (verbs.ibv_close_device)(raw.get());
            })?;
            let mut context = Self { raw, domain, attributes: Default::default() };
            check_status((verbs.ibv_query_device)(context.raw.get(), &mut context.attributes))?;
            set_nonblocking(context.as_fd())?;
            Ok(context)
        }
    }

    pub fn get_limits(&self) -> DeviceLimits {
        let attributes = &self.attributes;
        DeviceLimits {
            firmware: decode_string(&attributes.fw_ver),
            vendor_id: attributes.vendor_id,
            part_id: attributes.vendor_part_id,
            max_shared_receives: if attributes.max_srq > 0 {
                attributes.max_srq_wr as _
            } else {
                0
            },
            max_work_requests: attributes.max_qp_wr as _,
            max_cq_entries: attributes.max_cqe as _,
            max_queue_pairs: attributes.max_qp as _,
            max_memory_regions: attributes.max_mr as _,
        }
    }

    /// The sysfs directory of its `uverbs` device, which disappears when it is being removed.
    pub fn get_uverbs_path(&self) -> PathBuf {
        // SAFETY: the device outlives its context.
        decode_string(unsafe { &(*(*self.raw.get()).device).dev_path }).into()
    }

    pub(super) fn get_vector_count(&self) -> usize {
        // SAFETY: the field does not change while the context is open.
        unsafe { (*self.raw.get()).num_comp_vectors.max(1) as usize }
    }

    /// The attributes of its ports, with one verb for each.
    pub fn query_links(&self) -> io::Result<Vec<LinkInfo>> {
        (1..=self.attributes.phys_port_cnt).map(|number| self.query_link(number)).collect()
    }

    fn query_link(&self, number: u8) -> io::Result<LinkInfo> {
        let mut port = ffi::ibv_port_attr::default();
        // SAFETY: it fills at most this structure.
        check_status(unsafe { (get_verbs().ibv_query_port)(self.raw.get(), number, &mut port) })?;
        // Some drivers leave a limit zero.
        let limits = [self.attributes.max_mr_size, port.max_msg_sz.into()];
        Ok(LinkInfo {
            number,
            state: match port.state {
                ffi::IBV_PORT_ACTIVE => PortState::Active,
                ffi::IBV_PORT_INIT | ffi::IBV_PORT_ARMED => PortState::Initializing,
                _ => PortState::Down,
            },
            speed_codes: [port.active_width, port.active_speed],
            mtu_bytes: 128 << port.active_mtu.min(ffi::IBV_MTU_4096),
            max_message_bytes: limits.into_iter().filter(|&limit| limit > 0).min(),
            lid: port.lid,
            needs_gids: u32::from(port.flags) & ffi::IBV_QPF_GRH_REQUIRED != 0,
            gid_table_len: port.gid_tbl_len.max(0) as usize,
            partition_table_len: port.pkey_tbl_len,
        })
    }

    /// The GIDs of all ports, each with its port's number. `links` are its ports.
    pub fn query_gids(&self, links: &[LinkInfo]) -> io::Result<Vec<(u8, Gid)>> {
        let capacity = links.iter().map(|link| link.gid_table_len).sum::<usize>().max(1);
        let mut entries = vec![ffi::ibv_gid_entry::default(); capacity];
        let entry_bytes = size_of::<ffi::ibv_gid_entry>();
        // SAFETY: it fills at most `capacity` entries, whose size it is told.
        let count = unsafe {
            let query = get_verbs()._ibv_query_gid_table;
            query(self.raw.get(), entries.as_mut_ptr(), capacity, 0, entry_bytes)
        };
        let count = count.try_into().map_err(|_| io::Error::from_raw_os_error(-count as _))?;
        let convert_entry = |entry: &ffi::ibv_gid_entry| {
            let kind = match entry.gid_type {
                ffi::IBV_GID_TYPE_IB => GidKind::InfiniBand,
                ffi::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                _ => GidKind::RoceV2,
            };
            let address = Ipv6Addr::from(entry.gid.0);
            // A queue pair names its GID in one byte.
            let index = entry.gid_index.try_into().ok()?;
            Some((entry.port_num as u8, Gid { index, kind, address, interface: None }))
        };
        Ok(entries.iter().take(count).filter_map(convert_entry).collect())
    }

    /// The partition keys of a port. On some adapters each takes a firmware command.
    pub fn query_partition_keys(&self, link: &LinkInfo) -> io::Result<Vec<u16>> {
        let query_key = |index| {
            let mut key = 0;
            // SAFETY: it writes only `key`.
            let status = unsafe {
                (get_verbs().ibv_query_pkey)(
                    self.raw.get(),
                    link.number,
                    c_int::from(index),
                    &mut key,
                )
            };
            check_status(status).map(|()| u16::from_be(key))
        };
        (0..link.partition_table_len).map(query_key).collect()
    }

    /// Takes and acknowledges the next event, if there is one.
    pub fn take_event(&self) -> io::Result<Option<DeviceEvent>> {
        let mut event = ffi::ibv_async_event::default();
        // SAFETY: it fills `event`.
        match check_status(unsafe { (get_verbs().ibv_get_async_event)(self.raw.get(), &mut event) })
        {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        }
        // SAFETY: for these types the element is a queue pair, which cannot be
        // destroyed before the acknowledgement.
        unsafe {
            let queue_pair = event.element;
            let device_event = match event.event_type {
                ffi::IBV_EVENT_PORT_ACTIVE
                | ffi::IBV_EVENT_PORT_ERR
                | ffi::IBV_EVENT_LID_CHANGE
                | ffi::IBV_EVENT_PKEY_CHANGE
                | ffi::IBV_EVENT_GID_CHANGE => DeviceEvent::PortChanged,
                ffi::IBV_EVENT_QP_FATAL
                | ffi::IBV_EVENT_QP_REQ_ERR
                | ffi::IBV_EVENT_QP_ACCESS_ERR => {
                    DeviceEvent::QueuePairFailed((*queue_pair).qp_num)
                }
                ffi::IBV_EVENT_QP_LAST_WQE_REACHED => {
                    DeviceEvent::LastWqeReached((*queue_pair).qp_num)
                }
                ffi::IBV_EVENT_DEVICE_FATAL | ffi::IBV_EVENT_CQ_ERR | ffi::IBV_EVENT_SRQ_ERR => {
                    DeviceEvent::Fatal
                }
                _ => DeviceEvent::Other,
            };
            (get_verbs().ibv_ack_async_event)(&mut event);
            Ok(Some(device_event))
        }
    }

    /// The provider's data-path verbs, which `verbs.h` reaches through inline functions.
    pub(super) fn get_context_ops(&self) -> &ffi::ibv_context_ops {
        // SAFETY: the table does not change while the context is open.
        unsafe { &(*self.raw.get()).ops }
    }
}

/// Readable when there is an event.
impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made from it held it, and so is gone.
        unsafe {
            (get_verbs().ibv_dealloc_pd)(self.domain.get());
            (get_verbs().ibv_close_device)(self.raw.get());
        }
    }
}
