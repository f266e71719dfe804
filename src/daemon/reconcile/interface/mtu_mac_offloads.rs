//! Sets the device's MTU, MAC address and offloads.

use super::Interface;
use crate::config::{HostTable, Settings};
use crate::util::error::Failure;

impl Interface {
    /// The start, `link set`, a reload and a restart all change these three properties here.
    pub(crate) fn set_mtu_mac_and_offloads(
        &mut self,
        settings: &Settings,
        directory: &HostTable,
    ) -> Result<(), Failure> {
        self.set_mac(settings, directory)?;
        self.offloads =
            self.tun.set_offloads(settings.offload).map_err(Failure::cannot("set offloads"))?;
        self.set_mtu(settings.mtu)
    }

    fn set_mtu(&mut self, mtu: u32) -> Result<(), Failure> {
        // The user of an adopted device may lack CAP_NET_ADMIN. The kernel then refuses even a
        // request that changes nothing.
        if self.is_adopted && self.refresh() && self.info.mtu == mtu {
            return Ok(());
        }
        let outcome = self.netlink.set_mtu(self.files.index(), mtu);
        self.refresh();
        outcome.map_err(Failure::cannot("set the MTU"))
    }

    /// Gives the device the MAC address of these settings. An address that someone else has set, as a
    /// bond does, is replaced only when the `mac` setting changes.
    pub(crate) fn set_mac(
        &mut self,
        settings: &Settings,
        directory: &HostTable,
    ) -> Result<(), Failure> {
        let mac = settings.mac_address(directory.mac_source());
        if let Some(new) = mac.filter(|_| mac != self.own_mac)
            && self.refresh()
            && (settings.mac != self.mac_setting
                || self.info.mac == self.own_mac
                || self.info.mac == mac)
        {
            if self.info.mac != mac {
                let outcome = self.netlink.set_mac(self.files.index(), new);
                outcome.map_err(Failure::cannot("set the MAC address"))?;
            }
            self.own_mac = mac;
            self.mark()?;
        }
        self.mac_setting = settings.mac;
        Ok(())
    }
}
