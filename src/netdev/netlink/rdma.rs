//! Queries over the kernel's RDMA netlink interface. The constants are from `rdma/rdma_netlink.h`.

use std::io;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader, NlasIterator,
};
use netlink_sys::{Socket, protocols::NETLINK_RDMA};

use super::read_dump;

const GET_DEVICES: u16 = (5 << 10) + 1;
const GET_QUEUE_PAIRS: u16 = (5 << 10) + 10;

const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const QUEUE_PAIRS: u16 = 19;
const QUEUE_PAIR: u16 = 20;
const TYPE: u16 = 26;
const STATE: u16 = 27;

/// The QP type `IB_QPT_GSI`, and the QP state `IB_QPS_ERR`.
const GSI: u8 = 1;
const ERROR: u8 = 6;

/// Whether the GSI QP of an RDMA device is in the error state. The kernel sends all connection
/// management messages on that QP, so no program can then connect through the device.
pub fn is_gsi_qp_in_error(device: &str) -> io::Result<bool> {
    let (socket, name) = (Socket::new(NETLINK_RDMA)?, [device.as_bytes(), &[0]].concat());
    let mut filter = Vec::new();
    dump(&socket, GET_DEVICES, &[], |reply| {
        if has(reply, DEVICE_NAME, &name) {
            let indexes = values(reply, DEVICE_INDEX).into_iter();
            filter.extend(indexes.map(|index| DefaultNla::new(DEVICE_INDEX, index)));
        }
    })?;
    let mut is_in_error = false;
    dump(&socket, GET_QUEUE_PAIRS, &filter, |reply| {
        for table in values(reply, QUEUE_PAIRS) {
            let mut pairs = values(&table, QUEUE_PAIR).into_iter();
            is_in_error |= pairs.any(|it| has(&it, TYPE, &[GSI]) && has(&it, STATE, &[ERROR]));
        }
    })?;
    Ok(is_in_error)
}

fn dump(
    socket: &Socket,
    kind: u16,
    filter: &[DefaultNla],
    each: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut bytes = vec![0; NetlinkHeader::default().buffer_len() + filter.buffer_len()];
    let length = bytes.len().try_into().map_err(io::Error::other)?;
    let mut request = NetlinkBuffer::new(&mut bytes);
    request.set_length(length);
    request.set_message_type(kind);
    request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    filter.emit(request.payload_mut());
    socket.send(&bytes, 0)?;
    read_dump(socket, each).map(drop)
}

fn values(attributes: &[u8], kind: u16) -> Vec<Vec<u8>> {
    let all = NlasIterator::new(attributes).map_while(Result::ok);
    all.filter(|it| it.kind() == kind).map(|it| it.value().to_vec()).collect()
}

fn has(attributes: &[u8], kind: u16, value: &[u8]) -> bool {
    values(attributes, kind).iter().any(|it| it == value)
}
