//! The RDMA connection manager (librdmacm): its event channel, its ids and their events.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem, slice};

use rdma_sys::{
    ibv_context, ibv_ece, ibv_event_type, ibv_path_data, ibv_qp_attr, ibv_qp_state,
    ibv_sa_path_rec, rdma_cm_event_type as kind, rdma_cm_id, rdma_conn_param, rdma_event_channel,
    rdma_port_space,
};
use socket2::SockAddr;

use super::ffi::{check_pointer, check_status, log_destroy_error, set_nonblocking};
use super::open_devices;
use crate::rail::ConnId;

/// The kernel's timeout for resolving an address or a route. The link's own deadline is the one
/// that matters.
const RESOLVE_MS: c_int = 5000;
/// The largest listen backlog that the kernel allows by default.
const BACKLOG: c_int = 1024;
/// How often a lost packet is retransmitted. Soft-RoCE takes 7 to mean without limit.
pub(super) const RETRIES: u8 = 6;
/// Retry without limit while the receiver has no buffer. Such a ring stalls after `peer-timeout`.
pub(super) const RNR_RETRIES: u8 = 7;

pub(super) struct CmChannel(NonNull<rdma_event_channel>);

// SAFETY: a channel is only a descriptor, and librdmacm locks what its calls share.
unsafe impl Send for CmChannel {}
// SAFETY: as above.
unsafe impl Sync for CmChannel {}

/// A copy of a connection manager event. The original has been acknowledged.
pub(super) struct CmEvent {
    pub kind: kind::Type,
    pub status: c_int,
    pub context: ConnId,
    pub data: Vec<u8>,
    /// For a connect request, the id of the new connection.
    pub new_id: Option<CmId>,
}

impl CmChannel {
    pub(super) fn open() -> io::Result<Arc<Self>> {
        // SAFETY: the call takes nothing.
        let channel = Self(check_pointer(unsafe { rdma_sys::rdma_create_event_channel() })?);
        set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    pub(super) fn event(self: &Arc<Self>) -> io::Result<CmEvent> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is open, and `raw` is a place for the result.
        check_status(unsafe { rdma_sys::rdma_get_cm_event(self.0.as_ptr(), &raw mut raw) })?;
        // SAFETY: the event, its private data and its id stay valid until it is acknowledged,
        // as `rdma_destroy_id` on another thread waits for that. Nothing of them is kept after,
        // except a request's new id, which is ours from now on.
        unsafe {
            let (event, param) = (&*raw, &(*raw).param.conn);
            let data = match param.private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => slice::from_raw_parts(data, param.private_data_len.into()).to_vec(),
            };
            let id = NonNull::new(event.id);
            let context = ConnId(id.map_or(0, |id| (*id.as_ptr()).context as u64));
            let new_id = id.filter(|_| event.event == kind::RDMA_CM_EVENT_CONNECT_REQUEST);
            let new_id = new_id.map(|raw| CmId { raw, _channel: Arc::clone(self) });
            let copy = CmEvent { kind: event.event, status: event.status, context, data, new_id };
            rdma_sys::rdma_ack_cm_event(raw);
            Ok(copy)
        }
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: we own it, and each of its ids held a reference to us.
        unsafe { rdma_sys::rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// An `rdma_cm_id`. No QP is ever attached to it, so fetching its events cannot touch a QP that
/// another thread is destroying.
pub(super) struct CmId {
    raw: NonNull<rdma_cm_id>,
    _channel: Arc<CmChannel>,
}

// SAFETY: librdmacm lets any thread use or destroy an id.
unsafe impl Send for CmId {}
// SAFETY: the id is shared only with a thread that is in `connect` or `resolve_route`. Those calls
// write nothing that another call reads, and the kernel serialises calls on an id.
unsafe impl Sync for CmId {}

impl CmId {
    pub(super) fn new(channel: &Arc<CmChannel>, conn_id: ConnId) -> io::Result<Self> {
        let (mut raw, space) = (ptr::null_mut(), rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the channel is open, and the context is a number that is never dereferenced.
        check_status(unsafe {
            rdma_sys::rdma_create_id(
                channel.0.as_ptr(),
                &raw mut raw,
                conn_id.0 as *mut c_void,
                space,
            )
        })?;
        Ok(Self { raw: check_pointer(raw)?, _channel: Arc::clone(channel) })
    }

    /// Stores the [`ConnId`] of a new inbound connection. Call this before fetching the id's next
    /// event.
    pub(super) fn set_context(&mut self, conn_id: ConnId) {
        // SAFETY: the id is alive, and only this thread reads its context.
        unsafe { (*self.raw.as_ptr()).context = conn_id.0 as *mut c_void };
    }

    /// The device and port that the id is bound to.
    pub(super) fn device(&self) -> Option<(NonNull<ibv_context>, u8)> {
        // SAFETY: the id is alive.
        let (verbs, port) = unsafe { ((*self.raw.as_ptr()).verbs, (*self.raw.as_ptr()).port_num) };
        Some((NonNull::new(verbs)?, port))
    }

    pub(super) fn peer_address(&self) -> Option<IpAddr> {
        // SAFETY: the id is alive, and each member of the union is plain data within its storage.
        unsafe {
            let peer = &(*self.raw.as_ptr()).route.addr.dst_addr_union;
            match c_int::from(peer.dst_addr.sa_family) {
                libc::AF_INET => Some(Ipv4Addr::from(peer.dst_sin.sin_addr.s_addr.to_be()).into()),
                libc::AF_INET6 => Some(Ipv6Addr::from(peer.dst_sin6.sin6_addr.s6_addr).into()),
                _ => None,
            }
        }
    }

    pub(super) fn bind(&self, local: SocketAddr) -> io::Result<()> {
        let local = SockAddr::from(local);
        // SAFETY: the id is alive, and the address is only read.
        check_status(unsafe {
            rdma_sys::rdma_bind_addr(self.raw.as_ptr(), local.as_ptr() as *mut _)
        })?;
        if let Some((context, _)) = self.device() {
            // SAFETY: the context is open while the id is bound to it.
            unsafe { open_devices::note(context) };
        }
        Ok(())
    }

    pub(super) fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check_status(unsafe { rdma_sys::rdma_listen(self.raw.as_ptr(), BACKLOG) })
    }

    /// Sets the traffic class. Any value, even zero, overrides the host's `default_roce_tos`.
    pub(super) fn set_tos(&self, mut tos: u8) -> io::Result<()> {
        const OPTION_ID: c_int = 0;
        const OPTION_ID_TOS: c_int = 0;
        let value = (&raw mut tos).cast();
        // SAFETY: the id is alive, and this option is one byte.
        check_status(unsafe {
            rdma_sys::rdma_set_option(self.raw.as_ptr(), OPTION_ID, OPTION_ID_TOS, value, 1)
        })
    }

    pub(super) fn resolve_address(&self, from: IpAddr, to: SocketAddr) -> io::Result<()> {
        let addresses = [SocketAddr::new(from, 0), to].map(SockAddr::from);
        let [from, to] = addresses.each_ref().map(|address| address.as_ptr() as *mut _);
        // SAFETY: the id is alive, and the addresses are only read.
        check_status(unsafe {
            rdma_sys::rdma_resolve_addr(self.raw.as_ptr(), from, to, RESOLVE_MS)
        })
    }

    /// The peer's GID, once its address is resolved.
    pub(super) fn peer_gid(&self) -> [u8; 16] {
        // SAFETY: the id is alive, and both unions are plain data.
        unsafe { (*self.raw.as_ptr()).route.addr.addr.ibaddr.dgid.raw }
    }

    /// The path to the peer, once the route is resolved. iWARP has none.
    pub(super) fn path(&self) -> Option<ibv_sa_path_rec> {
        // SAFETY: the id is alive, and owns the record if it has one. Only the thread that fetches
        // events writes the pointer, and that is this thread. The record is plain data.
        unsafe { NonNull::new((*self.raw.as_ptr()).route.path_rec).map(|record| record.read()) }
    }

    /// Resolves the route with a path that is already known. The event is the same as for a lookup.
    pub(super) fn set_path(&self, mut path: ibv_path_data) -> io::Result<()> {
        const OPTION_IB: c_int = 1;
        const OPTION_IB_PATH: c_int = 1;
        let (value, size) = ((&raw mut path).cast(), size_of::<ibv_path_data>());
        // SAFETY: the id is alive, and the value has that size.
        check_status(unsafe {
            rdma_sys::rdma_set_option(self.raw.as_ptr(), OPTION_IB, OPTION_IB_PATH, value, size)
        })
    }

    /// The ECE options in the peer's request or reply, if it has sent any.
    pub(super) fn remote_ece(&self) -> Option<ibv_ece> {
        let mut ece = ibv_ece { vendor_id: 0, options: 0, comp_mask: 0 };
        // SAFETY: the id is alive, and `ece` is a place for the result.
        let status = unsafe { rdma_sys::rdma_get_remote_ece(self.raw.as_ptr(), &raw mut ece) };
        (status == 0 && ece.vendor_id != 0).then_some(ece)
    }

    pub(super) fn set_local_ece(&self, mut ece: ibv_ece) -> io::Result<()> {
        // SAFETY: the id is alive, and `ece` outlives the call.
        check_status(unsafe { rdma_sys::rdma_set_local_ece(self.raw.as_ptr(), &raw mut ece) })
    }

    /// Looks up the route. This blocks for as long as `ibacm` takes to answer.
    pub(super) fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check_status(unsafe { rdma_sys::rdma_resolve_route(self.raw.as_ptr(), RESOLVE_MS) })
    }

    /// The attributes and the attribute mask that move this connection's QP to `state`.
    pub(super) fn attributes(&self, state: ibv_qp_state::Type) -> io::Result<(ibv_qp_attr, c_int)> {
        // SAFETY: the struct is plain data.
        let mut attr = ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } };
        let mut mask = 0;
        // SAFETY: the id is alive, and the other two are places for the result.
        check_status(unsafe {
            rdma_sys::rdma_init_qp_attr(self.raw.as_ptr(), &raw mut attr, &raw mut mask)
        })?;
        Ok((attr, mask))
    }

    pub(super) fn connect(&self, qp_num: u32, request: &[u8]) -> io::Result<()> {
        let mut param = parameters(qp_num, request)?;
        // SAFETY: the id is alive, and `request` outlives the call.
        check_status(unsafe { rdma_sys::rdma_connect(self.raw.as_ptr(), &raw mut param) })
    }

    pub(super) fn accept(&self, qp_num: u32, has_srq: bool, reply: &[u8]) -> io::Result<()> {
        let mut param = rdma_conn_param { srq: has_srq.into(), ..parameters(qp_num, reply)? };
        // SAFETY: the id is alive, and `reply` outlives the call.
        check_status(unsafe { rdma_sys::rdma_accept(self.raw.as_ptr(), &raw mut param) })
    }

    pub(super) fn reject(&self, reply: &[u8]) -> io::Result<()> {
        let param = parameters(0, reply)?;
        // SAFETY: the id is alive, and `reply` outlives the call.
        check_status(unsafe {
            rdma_sys::rdma_reject(self.raw.as_ptr(), param.private_data, param.private_data_len)
        })
    }

    /// Completes the handshake on the active side.
    pub(super) fn establish(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check_status(unsafe { rdma_sys::rdma_establish(self.raw.as_ptr()) })
    }

    /// Completes the handshake on the passive side, when a message has arrived before the
    /// handshake's last packet.
    pub(super) fn notify_established(&self) {
        // SAFETY: the id is alive. The call fails only if the handshake has ended meanwhile.
        unsafe { rdma_sys::rdma_notify(self.raw.as_ptr(), ibv_event_type::IBV_EVENT_COMM_EST) };
    }

    /// Tells the peer, if one has been resolved, that the connection is over.
    pub(super) fn disconnect(&self) {
        if self.device().is_some() {
            // SAFETY: the id is alive. It has a device, which this call dereferences without a
            // check.
            unsafe { rdma_sys::rdma_disconnect(self.raw.as_ptr()) };
        }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: we own it, and its events are acknowledged as they are fetched.
        log_destroy_error(
            "connection id",
            check_status(unsafe { rdma_sys::rdma_destroy_id(self.raw.as_ptr()) }),
        );
    }
}

/// The connection parameters. They allow no RDMA reads or atomics in either direction.
fn parameters(qp_num: u32, data: &[u8]) -> io::Result<rdma_conn_param> {
    Ok(rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len().try_into().map_err(io::Error::other)?,
        responder_resources: 0,
        initiator_depth: 0,
        flow_control: 0,
        retry_count: RETRIES,
        rnr_retry_count: RNR_RETRIES,
        srq: 0,
        qp_num,
    })
}
