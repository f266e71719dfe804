//! Listing next-hop objects. With `net.ipv4.nexthop_compat_mode=0`, a route that uses such an
//! object is listed with only the object's number.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use netlink_sys::{Socket, SocketAddr};

use super::dump::NextHop;
use crate::netdev::netlink::read_dump;

const RTM_GETNEXTHOP: u16 = 106;
/// The lengths of `struct nlmsghdr`, `struct nhmsg` and `struct nexthop_grp`.
const NETLINK_HEADER: u8 = 16;
const HEADER: u8 = 8;
const MEMBER: usize = 8;
/// The attributes `NHA_*`.
const ID: u16 = 1;
const GROUP: u16 = 2;
const OIF: u16 = 5;
const GATEWAY: u16 = 6;

/// One next hop, or a group of them.
#[derive(Default)]
pub(super) struct NextHopObject {
    id: u32,
    device: Option<u32>,
    gateway: Option<IpAddr>,
    /// The members, if the object is a group.
    members: Vec<GroupMember>,
}

struct GroupMember {
    id: u32,
    weight: u16,
}

impl NextHopObject {
    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let mut object = Self::default();
        for attribute in NlasIterator::new(payload.get(HEADER.into()..)?).map_while(Result::ok) {
            let value = attribute.value();
            match attribute.kind() {
                ID => object.id = u32::from_ne_bytes(value.try_into().ok()?),
                OIF => object.device = Some(u32::from_ne_bytes(value.try_into().ok()?)),
                GATEWAY => {
                    let v4 = <[u8; 4]>::try_from(value).map(IpAddr::from);
                    object.gateway = v4.or(<[u8; 16]>::try_from(value).map(IpAddr::from)).ok();
                }
                GROUP => {
                    object.members = value.as_chunks().0.iter().map(|it| member(*it)).collect();
                }
                _ => {}
            }
        }
        Some(object)
    }

    /// Whether the object may lead through the device with this index. Any group may.
    pub(super) fn may_use(&self, index: u32) -> bool {
        self.device.is_none_or(|device| device == index)
    }
}

fn member([id @ .., low, high, _, _]: [u8; MEMBER]) -> GroupMember {
    let weight = u16::from_le_bytes([low, high]).saturating_add(1);
    GroupMember { id: u32::from_ne_bytes(id), weight }
}

/// All next-hop objects of a namespace.
pub(super) struct NextHopObjects(BTreeMap<u32, NextHopObject>);

impl NextHopObjects {
    /// Lists the objects through a `NETLINK_ROUTE` socket.
    pub(super) fn dump(socket: &Socket) -> io::Result<Self> {
        let mut bytes = [0; (NETLINK_HEADER + HEADER) as usize];
        let mut request = NetlinkBuffer::new(&mut bytes);
        request.set_length((NETLINK_HEADER + HEADER).into());
        request.set_message_type(RTM_GETNEXTHOP);
        request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
        socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
        let mut objects = BTreeMap::new();
        read_dump(socket, |payload| {
            objects.extend(NextHopObject::parse(payload).map(|it| (it.id, it)));
        })?;
        Ok(Self(objects))
    }

    /// The next hops of the object with this id. A group cannot contain another group.
    pub(super) fn hops(&self, id: u32) -> Vec<NextHop> {
        let members = self.0.get(&id).map(|it| it.members.as_slice()).unwrap_or_default();
        let hop = |&GroupMember { id, weight }: &GroupMember| {
            let NextHopObject { device, gateway, .. } = *self.0.get(&id)?;
            Some(NextHop { device: device?, gateway, weight, is_dead: false })
        };
        members.iter().chain(&[GroupMember { id, weight: 1 }]).filter_map(hop).collect()
    }
}
