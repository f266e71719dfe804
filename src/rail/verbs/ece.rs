//! Enhanced connection establishment (ECE), by which two adapters of one vendor agree on optional
//! features of a connection.
//!
//! librdmacm negotiates ECE only for the QPs that it creates itself, and ibtun creates its own.
//! These functions make the same calls in the same order. An error leaves the QP with its default
//! options, and never fails a connection.

use rdma_sys::ibv_ece;

use super::cm::CmId;
use super::qp::Qp;

/// Puts the QP's options into the request or the reply that the id sends next.
pub(super) fn offer(id: &CmId, qp: &Qp) {
    if let Some(ours) = qp.ece()
        && let Err(error) = id.set_local_ece(ours)
    {
        tracing::debug!("cannot offer ECE options: {error}");
    }
}

/// Gives the QP the options in the peer's request. A request without ECE changes nothing.
pub(super) fn take_request(id: &CmId, qp: &Qp) {
    if let Some(theirs) = id.remote_ece() {
        apply(qp, Some(theirs));
    }
}

/// Gives the QP the options in the peer's reply. A reply without ECE declines all of them.
pub(super) fn take_reply(id: &CmId, qp: &Qp) {
    apply(qp, id.remote_ece());
}

/// Sets the peer's options on the QP. The adapter drops any that it does not support, at the QP's
/// next change of state.
fn apply(qp: &Qp, theirs: Option<ibv_ece>) {
    let Some(ours) = qp.ece() else { return };
    let options = theirs.filter(|it| it.vendor_id == ours.vendor_id).map_or(0, |it| it.options);
    if let Err(error) = qp.set_ece(ibv_ece { options, ..ours })
        && error.raw_os_error() != Some(libc::EOPNOTSUPP)
    {
        tracing::debug!("cannot set ECE options: {error}");
    }
}
