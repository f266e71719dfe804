//! The tag by which a daemon recognises a device that ibtun has created, even without saved state.
//!
//! The tag is an alternative name of the device, such as `created-by-ibtun-7`. The number is the
//! interface index, because names must be unique. On a TAP device the tag ends with a MAC address:
//! the last one that ibtun set, or else the random one from the kernel. If the device has a
//! different address, someone else has set it.
//!
//! A second tag records that the link has a key, so that a daemon without saved state does not
//! start the link without one.

use std::io;

use crate::netdev::{LinkInfo, Netlink};
use crate::packet::MacAddress;

/// A tag is longer than a device's main name can be, so it never takes a name that a user wants.
const PREFIX: &str = "created-by-ibtun-";
const KEY_PREFIX: &str = "ibtun-link-with-key-";

fn tags(device: &LinkInfo) -> impl Iterator<Item = &String> {
    device.alternative_names.iter().filter(|name| name.starts_with(PREFIX))
}

/// Whether ibtun has created the device.
pub fn is_tagged(device: &LinkInfo) -> bool {
    tags(device).next().is_some()
}

/// The MAC address in the device's newest tag.
pub fn mac(device: &LinkInfo) -> Option<MacAddress> {
    let (_index, mac) = tags(device).last()?.strip_prefix(PREFIX)?.split_once('-')?;
    mac.parse().ok()
}

/// Tags the device with this MAC address. The new tag is added before the old one is deleted, so
/// the device always has one.
pub fn set(netlink: &Netlink, device: &LinkInfo, mac: Option<MacAddress>) -> io::Result<()> {
    // The kernel treats a colon in a name as the start of an address label.
    let suffix = mac.map(|mac| format!("-{mac}").replace(':', "-")).unwrap_or_default();
    let new = format!("{PREFIX}{}{suffix}", device.index);
    if !device.alternative_names.contains(&new) {
        netlink.add_alternative_name(device.index, &new)?;
    }
    let mut old = tags(device).filter(|&old| *old != new);
    old.try_for_each(|old| netlink.delete_alternative_name(device.index, old))
}

fn key_tag(device: &LinkInfo) -> String {
    format!("{KEY_PREFIX}{}", device.index)
}

/// Whether the device's link had a key when a daemon last served it.
pub fn has_key(device: &LinkInfo) -> bool {
    device.alternative_names.contains(&key_tag(device))
}

/// Records whether the device's link has a key. Call this only when that has changed.
pub fn set_has_key(netlink: &Netlink, device: &LinkInfo, has_key: bool) -> io::Result<()> {
    if has_key {
        netlink.add_alternative_name(device.index, &key_tag(device))
    } else {
        netlink.delete_alternative_name(device.index, &key_tag(device))
    }
}
