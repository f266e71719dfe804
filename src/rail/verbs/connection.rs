//! A reliable connection: a connection manager id, and the QP that is moved through its states.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};

use super::cm::{CmId, RETRIES, RNR_RETRIES};
use super::connect_thread::{CallErrors, ConnectThread};
use super::device::Device;
use super::ece;
use super::qp::{Qp, QpHandle};
use crate::rail::{ConnId, Origin, QpInfo};
use crate::ring::QueuePair;

/// How long a sender waits after finding no receive buffer: 0.64 ms. The default is 655 ms.
const RNR_TIMER: u8 = 12;
/// The RNR timer for Soft-RoCE, 123 ms. There each retry costs the sender the CPU time for a whole
/// window of packets.
const SOFTWARE_RNR_TIMER: u8 = 27;

/// One end of a reliable connection, at any stage of its setup.
pub struct VerbsConnection {
    // The fields are dropped in this order, which matters.
    connect_thread: Option<ConnectThread>,
    qp: Option<Qp>,
    id: Arc<CmId>,
    /// False on iWARP. There, moving the QP to the error state already tells the peer, and
    /// `rdma_disconnect` would only block on a handshake that is in progress.
    must_disconnect: bool,
    qp_info: Option<QpInfo>,
}

/// A worker's reference to the QP of an inbound connection.
pub struct VerbsInbound {
    qp: Arc<QpHandle>,
    origin: Origin,
}

impl VerbsInbound {
    #[inline]
    pub(super) fn qp(&self) -> &QpHandle {
        &self.qp
    }

    pub(super) fn origin(&self) -> Origin {
        self.origin
    }
}

impl VerbsConnection {
    pub(super) fn new(id: CmId, device: &Device) -> Self {
        let must_disconnect = !device.is_iwarp();
        Self { connect_thread: None, qp: None, id: Arc::new(id), must_disconnect, qp_info: None }
    }

    /// Sends the connect request. If the call runs on its own thread, its error goes to `failures`.
    pub(super) fn connect(
        &mut self,
        conn_id: ConnId,
        request: &[u8],
        device: &Device,
        failures: &CallErrors,
    ) -> io::Result<()> {
        let qp = self.qp()?.number();
        if !device.is_software_iwarp() {
            return self.id.connect(qp, request);
        }
        let id = Arc::clone(&self.id);
        self.connect_thread =
            Some(ConnectThread::start(conn_id, id, qp, request.into(), failures)?);
        Ok(())
    }

    /// Joins the connect thread, if there is one. The peer has answered, so its call has returned
    /// or is about to.
    pub(super) fn join_connect_thread(&mut self) {
        if let Some(connect_thread) = self.connect_thread.take() {
            connect_thread.join();
        }
    }

    pub(super) fn id(&self) -> &Arc<CmId> {
        &self.id
    }

    #[inline]
    pub(super) fn qp(&mut self) -> io::Result<&mut Qp> {
        self.qp.as_mut().ok_or(io::ErrorKind::NotConnected.into())
    }

    pub(super) fn inbound(&mut self) -> io::Result<VerbsInbound> {
        let qp = self.qp()?;
        Ok(VerbsInbound { qp: Arc::clone(qp.handle()), origin: Origin(qp.number().into()) })
    }

    /// The QP numbers and the path MTU, once the connection has a QP.
    pub(super) fn qp_info(&self) -> Option<QpInfo> {
        self.qp_info
    }

    /// Takes ownership of a new QP, and moves it to the INIT state.
    pub(super) fn set_qp(&mut self, qp: Qp) -> io::Result<()> {
        self.qp_info = Some(QpInfo { qp: qp.number(), remote_qp: None, path_mtu: None });
        ece::take_request(&self.id, &qp);
        self.qp = Some(qp);
        self.move_to_init()?;
        if let Some(qp) = &self.qp {
            ece::offer(&self.id, qp);
        }
        Ok(())
    }

    /// Initialises the QP again, as the peer's reply may change its partition key and its options.
    pub(super) fn take_reply(&mut self) -> io::Result<()> {
        if let Some(qp) = &self.qp {
            ece::take_reply(&self.id, qp);
        }
        self.move_to_init()
    }

    /// Moves the QP to the INIT state, with the attributes that the connection manager has so far.
    fn move_to_init(&mut self) -> io::Result<()> {
        let (mut attr, mask) = self.id.attributes(IBV_QPS_INIT)?;
        attr.qp_access_flags = 0;
        self.qp()?.modify(&mut attr, mask)
    }

    /// Moves the QP to RTR and then to RTS, once the connection manager knows the peer's QP.
    ///
    /// Only the attributes in the connection manager's mask take effect. On iWARP that excludes all
    /// timers.
    pub(super) fn move_to_rts(&mut self, device: &Device, timeout: Duration) -> io::Result<()> {
        let qp = self.qp.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let (mut attr, mask) = self.id.attributes(IBV_QPS_RTR)?;
        let is_software = device.capabilities().provider.is_software;
        attr.min_rnr_timer = if is_software { SOFTWARE_RNR_TIMER } else { RNR_TIMER };
        attr.qp_access_flags = 0;
        attr.max_dest_rd_atomic = 0;
        qp.modify(&mut attr, mask)?;
        if !device.is_iwarp() {
            let (remote_qp, path_mtu) =
                (Some(attr.dest_qp_num), 128_u32.checked_shl(attr.path_mtu));
            self.qp_info = Some(QpInfo { qp: qp.number(), remote_qp, path_mtu });
        }

        let (mut attr, mask) = self.id.attributes(IBV_QPS_RTS)?;
        attr.timeout = ack_timeout(timeout);
        attr.retry_cnt = RETRIES;
        attr.rnr_retry = RNR_RETRIES;
        attr.max_rd_atomic = 0;
        qp.modify(&mut attr, mask)
    }
}

impl QueuePair for VerbsConnection {
    fn halt(&mut self) {
        // The connection has carried no data, and the connect call in progress is using its QP.
        if self.connect_thread.is_some() {
            return;
        }
        // If this fails, the QP runs until it is destroyed, and no buffer is freed before that.
        if let Some(Err(error)) = self.qp.as_mut().map(Qp::move_to_error) {
            tracing::debug!("cannot halt a queue pair: {error}");
        }
        if self.must_disconnect {
            self.id.disconnect();
        }
    }

    fn destroy(mut self) -> Result<(), (Self, io::Error)> {
        self.connect_thread = None;
        self.qp.as_mut().map_or(Ok(()), Qp::destroy).map_err(|error| (self, error))
    }

    fn is_drained(&self, sends_are_polled: bool) -> bool {
        sends_are_polled
            && self.qp.as_ref().is_none_or(|qp| qp.handle().outstanding().all_completed())
    }
}

/// The QP's ACK timeout, as the exponent `n` in 4.096 µs × 2ⁿ.
///
/// It is chosen so that all attempts fit in half of `timeout`. The other half is a margin for
/// devices whose timers run long.
fn ack_timeout(timeout: Duration) -> u8 {
    let ticks = timeout.as_nanos() / (2 * 4096 * (u128::from(RETRIES) + 1));
    u8::try_from(ticks.max(2).ilog2().min(31)).unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ack_timeout_follows_the_peer_timeout_and_is_never_infinite() {
        let exponents = [0, 1, 3, 3600, u64::MAX].map(|s| ack_timeout(Duration::from_secs(s)));
        assert_eq!(exponents, [1, 14, 15, 25, 31]);
    }
}
