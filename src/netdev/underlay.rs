//! The kernel's view of the underlay: which device has the `local` address, and how it stands.
//!
//! All of it comes from netlink. A socket can be bound to an address that the host does not have,
//! and says nothing of carrier.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use netlink_packet_route::route::{RouteHeader, RouteMessage, RouteProtocol, RouteType};

use super::monitor::Monitor;
use super::route_list::{self, KernelRoute};
use super::{Address, LinkInfo, Netlink};
use crate::mail::Post;

/// How often a missing address is looked for. A local route can give it, and those are not watched.
const RECHECK: Duration = Duration::from_secs(1);
/// The kernel stacks devices no higher than this.
const MOST_STACKED: usize = 8;

/// The underlay device that has an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Its interface index.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Its MTU.
    pub mtu: u32,
    /// Whether it is administratively up.
    pub is_up: bool,
    /// Whether it is up and has carrier.
    pub has_carrier: bool,
    /// The bond that it is, or is a VLAN, macvlan or ipvlan on.
    pub bond: Option<Bond>,
}

impl Port {
    /// Whether a change of the device with this index may change it.
    fn depends_on(&self, index: u32) -> bool {
        self.index == index || self.bond.is_some_and(|bond| bond.index == index)
    }
}

/// A bond in the underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bond {
    /// Its interface index.
    pub index: u32,
    /// That of the port that it uses, unless it uses several or none.
    pub active_port: Option<u32>,
}

fn bond_under(netlink: &Netlink, mut link: LinkInfo) -> io::Result<Option<Bond>> {
    for _ in 0..MOST_STACKED {
        if link.is_bond {
            return Ok(Some(Bond { index: link.index, active_port: link.active_port }));
        }
        let Some(index) = link.lower else { break };
        let Some(lower) = netlink.link(index)? else { break };
        link = lower;
    }
    Ok(None)
}

/// The device that has `local`, unless none has or the address cannot be used yet. Of several, it
/// is one with carrier.
pub fn port_of(netlink: &Netlink, local: IpAddr) -> io::Result<Option<Port>> {
    Ok(best(ports_of(netlink, local)?))
}

fn best(ports: Vec<Port>) -> Option<Port> {
    ports.into_iter().min_by_key(|port| (!port.has_carrier, port.index))
}

fn ports_of(netlink: &Netlink, local: IpAddr) -> io::Result<Vec<Port>> {
    let addresses = netlink.addresses()?.into_iter();
    let holders = addresses.filter(|address| address.net.addr() == local && address.is_usable);
    let mut indexes: Vec<u32> = holders.map(|address| address.index).collect();
    if indexes.is_empty() {
        indexes = routed_here(netlink, local)?;
    }
    let mut ports = Vec::new();
    for index in indexes {
        if let Some(link) = netlink.link(index)? {
            let (is_up, has_carrier) = (link.is_up(), link.has_carrier());
            let bond = bond_under(netlink, link.clone())?;
            ports.push(Port { index, name: link.name, mtu: link.mtu, is_up, has_carrier, bond });
        }
    }
    Ok(ports)
}

/// The devices whose local route covers `local`, as that of 127.0.0.0/8 covers 127.0.0.2.
fn routed_here(netlink: &Netlink, local: IpAddr) -> io::Result<Vec<u32>> {
    const LOCAL_TABLE: u8 = 255;
    let mut filter = RouteMessage::default();
    filter.header =
        RouteHeader { table: LOCAL_TABLE, kind: RouteType::Local, ..RouteHeader::default() };
    let mut indexes = Vec::new();
    route_list::dump(netlink, &filter, |KernelRoute { prefix, protocol, hops, .. }| {
        // An address's own route outlasts the news of its deletion for a moment.
        let is_of_an_address =
            protocol == RouteProtocol::Kernel && prefix.prefix_len() == prefix.max_prefix_len();
        if prefix.contains(&local) && !is_of_an_address {
            indexes.extend(hops.iter().map(|hop| hop.device));
        }
    })?;
    Ok(indexes)
}

/// Follows the device that has one address.
pub struct UnderlayWatcher {
    netlink: Netlink,
    monitor: Monitor,
    local: IpAddr,
    /// Every device that has it.
    ports: Vec<Port>,
}

impl UnderlayWatcher {
    /// Opens one in this thread's namespace.
    pub fn open(local: IpAddr) -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        // Before the first reading, so that no change falls between the two.
        let monitor = Monitor::open(groups)?;
        let netlink = Netlink::open()?;
        let ports = ports_of(&netlink, local)?;
        Ok(Self { netlink, monitor, local, ports })
    }

    /// How it stands.
    pub fn port(&self) -> Option<Port> {
        best(self.ports.clone())
    }

    /// Starts a thread that posts each change. An address that was gone for however short a time is
    /// posted as gone. The thread lasts as long as the process.
    pub fn start(mut self, post: Post<Option<Port>>) -> io::Result<()> {
        let follow = move || {
            let (mut told, mut has_failed) = (self.port(), false);
            loop {
                let recheck = (told.is_none() || has_failed).then(|| Instant::now() + RECHECK);
                if self.wait_for_change(told.as_ref(), recheck) == Change::AddressDeleted {
                    told = None;
                    post.send(None);
                }
                let ports = ports_of(&self.netlink, self.local);
                has_failed = ports.is_err();
                match ports {
                    Ok(ports) => self.ports = ports,
                    Err(error) => tracing::warn!("cannot read the underlay's state: {error}"),
                }
                if !has_failed && told != self.port() {
                    told = self.port();
                    post.send(told.clone());
                }
            }
        };
        std::thread::Builder::new().name("ibtun-underlay".into()).spawn(follow).map(drop)
    }

    fn wait_for_change(&self, port: Option<&Port>, deadline: Option<Instant>) -> Change {
        let mut change = Change::None;
        while change == Change::None {
            self.monitor.wait(deadline);
            let is_complete = self.monitor.read(|notification| {
                let of_this = match notification.link() {
                    Some(link) if self.ports.iter().any(|it| it.depends_on(link.index)) => {
                        Change::Some
                    }
                    Some(_) => Change::None,
                    None => match Address::parse(notification.payload) {
                        Some(address) => self.effect_of(notification.kind, &address, port),
                        None => Change::None,
                    },
                };
                change = change.max(of_this);
            });
            if !is_complete || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                change = change.max(Change::Some);
            }
        }
        change
    }

    fn effect_of(&self, kind: u16, address: &Address, port: Option<&Port>) -> Change {
        let is_ours =
            address.net.addr() == self.local && port.is_some_and(|it| it.index == address.index);
        if is_ours && kind == libc::RTM_DELADDR {
            Change::AddressDeleted
        } else if address.net.contains(&self.local) {
            Change::Some
        } else {
            Change::None
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    None,
    Some,
    AddressDeleted,
}
