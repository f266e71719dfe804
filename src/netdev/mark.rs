//! The mark by which a daemon recognises a device that ibtun has created, even without saved state.
//!
//! It is an alternative name of the device, such as `created-by-ibtun-7`. The number is the interface
//! index, since names must be unique. On a TAP device, the MAC address that ibtun last gave the device
//! follows, or else the random address from the kernel. Any other address was set by someone else.
//!
//! A second name says that the link has a key, so that a daemon without saved state does not drop it.

use std::io;

use super::{LinkInfo, Netlink};
use crate::packet::MacAddress;

/// It is longer than a device's main name can be, so it never takes a name that a user wants.
const PREFIX: &str = "created-by-ibtun-";
const KEY_PREFIX: &str = "ibtun-link-with-key-";

fn marks(device: &LinkInfo) -> impl Iterator<Item = &String> {
    device.alternative_names.iter().filter(|name| name.starts_with(PREFIX))
}

/// Whether ibtun has created the device.
pub fn is_marked(device: &LinkInfo) -> bool {
    marks(device).next().is_some()
}

/// The MAC address in the device's newest mark.
pub fn mac(device: &LinkInfo) -> Option<MacAddress> {
    let (_index, mac) = marks(device).last()?.strip_prefix(PREFIX)?.split_once('-')?;
    mac.parse().ok()
}

/// Marks the device with this MAC address. The device is never without a mark meanwhile.
pub fn set(netlink: &Netlink, device: &LinkInfo, mac: Option<MacAddress>) -> io::Result<()> {
    // The kernel takes a colon in a name for the start of an address label.
    let suffix = mac.map(|mac| format!("-{mac}").replace(':', "-")).unwrap_or_default();
    let new = format!("{PREFIX}{}{suffix}", device.index);
    if !device.alternative_names.contains(&new) {
        netlink.add_alternative_name(device.index, &new)?;
    }
    let mut old = marks(device).filter(|&old| *old != new);
    old.try_for_each(|old| netlink.delete_alternative_name(device.index, old))
}

fn key_mark(device: &LinkInfo) -> String {
    format!("{KEY_PREFIX}{}", device.index)
}

/// Whether the device's link had a key when a daemon last served it.
pub fn has_key(device: &LinkInfo) -> bool {
    device.alternative_names.contains(&key_mark(device))
}

/// Records that the device's link has gained its key, or has lost it.
pub fn set_has_key(netlink: &Netlink, device: &LinkInfo, has_key: bool) -> io::Result<()> {
    if has_key {
        netlink.add_alternative_name(device.index, &key_mark(device))
    } else {
        netlink.delete_alternative_name(device.index, &key_mark(device))
    }
}
