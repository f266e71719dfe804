//! An IP address of a device, as netlink describes it.

use ipnet::IpNet;
use netlink_packet_core::Parseable;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};

use crate::packet::is_link_local;

/// An address of a device.
#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are the kernel's independent flags")]
pub struct Address {
    /// The device's interface index.
    pub index: u32,
    /// The address, with its prefix length.
    pub net: IpNet,
    /// False until the address has passed IPv6's duplicate address detection.
    pub is_usable: bool,
    /// Whether it is a temporary IPv6 address, generated for privacy.
    pub is_temporary: bool,
    /// Whether it never expires, unlike one from DHCP or from a router advertisement.
    pub is_permanent: bool,
    /// Whether it was added with the address of a point-to-point peer.
    pub has_peer: bool,
    /// Whether IPv6's duplicate address detection has found it on another host.
    pub is_duplicate: bool,
    /// Whether its preferred lifetime is over.
    pub is_deprecated: bool,
    /// Whether it is an additional IPv4 address in a subnet that its device already has.
    pub is_secondary: bool,
}

impl Address {
    /// Whether it is an IPv6 address with a lifetime, as one from a router's advertisement is.
    pub fn is_autoconfigured(&self) -> bool {
        self.net.addr().is_ipv6() && !self.is_permanent
    }

    /// Whether this address can be selected when `local` names a device or a subnet.
    pub(in crate::netdev) fn can_be_chosen(&self) -> bool {
        !self.is_temporary && !is_link_local(self.net.addr())
    }

    pub(in crate::netdev) fn parse(payload: &[u8]) -> Option<Self> {
        let AddressMessage { header, attributes, .. } = AddressMessage::parse(payload).ok()?;
        let (mut local, mut other) = (None, None);
        for attribute in attributes {
            match attribute {
                AddressAttribute::Local(address) => local = Some(address),
                AddressAttribute::Address(address) => other = Some(address),
                _ => {}
            }
        }
        // If the two attributes differ, `IFA_ADDRESS` is the address of a point-to-point peer.
        let address = local.or(other);
        let has = |flag| header.flags.contains(flag);
        let is_checked = !has(AddressHeaderFlags::Tentative) || has(AddressHeaderFlags::Optimistic);
        let is_usable = is_checked && !has(AddressHeaderFlags::Dadfailed);
        let net = IpNet::new(address?, header.prefix_len).ok()?;
        // The same flag means "secondary" in IPv4 and "temporary" in IPv6.
        let is_temporary = net.addr().is_ipv6() && has(AddressHeaderFlags::Secondary);
        Some(Self {
            index: header.index,
            net,
            is_usable,
            is_temporary,
            has_peer: other.is_some() && other != address,
            is_permanent: has(AddressHeaderFlags::Permanent),
            is_duplicate: has(AddressHeaderFlags::Dadfailed),
            is_deprecated: has(AddressHeaderFlags::Deprecated),
            is_secondary: net.addr().is_ipv4() && has(AddressHeaderFlags::Secondary),
        })
    }
}
