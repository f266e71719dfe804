//! The network interface of a link: made or taken over, configured, and followed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::config::{Files, Saved};
use crate::failure::Failure;
use crate::netdev::{DeviceMonitor, LinkInfo, Namespace, Netlink, Tun};
use crate::packet::Offloads;

pub(super) struct Interface {
    pub(super) tun: Tun,
    pub(super) info: LinkInfo,
    pub(super) offloads: Offloads,
    pub(super) files: Files,
    pub(super) monitor: DeviceMonitor,
    pub(super) namespace: Namespace,
    netlink: Netlink,
    /// The addresses and routes that we may have given the device.
    addresses: Vec<IpNet>,
    routes: Vec<(IpNet, IpAddr)>,
    /// Whether the device and its files outlive this daemon.
    kept: bool,
    _lock: File,
}

impl Interface {
    /// Makes the device, or takes over the one that a daemon left. `plan` is given that one's
    /// saved state, and says what the link is to be.
    pub(super) fn claim(
        name: &str,
        netns: Option<&str>,
        plan: impl FnOnce(Option<Saved>) -> Result<Saved, Failure>,
    ) -> Result<(Self, Saved), Failure> {
        let lost = Failure::namespace(netns.unwrap_or("."));
        let namespace = netns.map_or_else(Namespace::current, Namespace::open).map_err(&lost)?;
        let sockets = namespace.within(|| Ok((Netlink::open()?, DeviceMonitor::open()?)));
        let (netlink, monitor) = sockets.map_err(&lost)?;
        let find = || netlink.index(name).map_err(Failure::cannot(format!("look up {name}")));
        let lock = |files: &Files| {
            files.lock()?.ok_or_else(|| {
                Failure::refused(format!(
                    "the link {name} exists; choose another name, or `ibtun link del {name}`"
                ))
            })
        };
        let gone = || Failure::mistake(format!("the device {name} is gone"));

        let existing = find()?.map(|index| Files::of(&netlink, index)).transpose()?;
        let (kept, mut addresses, mut routes) = (existing.is_some(), Vec::new(), Vec::new());
        let (tun, files, lock, saved) = match existing {
            Some(files) if files.exist() => {
                let (lock, mut saved) = (lock(&files)?, files.load()?);
                if let Ok(Some(info)) = netlink.link(files.index) {
                    saved.settings.mtu = info.mtu;
                }
                addresses.clone_from(&saved.settings.address);
                routes.extend(saved.routes.clone());
                let saved = plan(Some(saved))?;
                let tun = namespace.within(|| Tun::take_over(name, saved.settings.queues));
                (tun.map_err(|error| unopened(name, &error))?, files, lock, saved)
            }
            Some(_) => return Err(unopened(name, &io::ErrorKind::ResourceBusy.into())),
            None => {
                let saved = plan(None)?;
                let tun = namespace.within(|| Tun::create(name, saved.settings.queues));
                let tun = tun.map_err(|error| unopened(name, &error))?;
                let files = Files::of(&netlink, find()?.ok_or_else(gone)?)?;
                let lock = lock(&files)?;
                Files::sweep(&netlink);
                (tun, files, lock, saved)
            }
        };
        let (info, offloads) = (LinkInfo::default(), Offloads::None);
        let mut interface = Self {
            tun,
            info,
            offloads,
            files,
            monitor,
            namespace,
            netlink,
            addresses,
            routes,
            kept,
            _lock: lock,
        };
        if interface.refresh() { Ok((interface, saved)) } else { Err(gone()) }
    }

    /// Asks the kernel how the device stands. False if it is gone.
    pub(super) fn refresh(&mut self) -> bool {
        match self.netlink.link(self.files.index) {
            Ok(Some(info)) => self.info = info,
            Ok(None) => return false,
            Err(error) => tracing::warn!("cannot read the device's state: {error}"),
        }
        true
    }

    /// Gives the device these settings and routes, and takes away those that we gave it before.
    pub(super) fn configure(
        &mut self,
        Saved { settings, routes, .. }: &Saved,
    ) -> Result<(), Failure> {
        let index = self.files.index;
        let unwanted: Vec<_> =
            self.addresses.iter().copied().filter(|it| !settings.address.contains(it)).collect();
        self.addresses = [&unwanted[..], &settings.address].concat();
        self.routes.retain(|(prefix, gateway)| routes.get(prefix) != Some(gateway));
        let detours = self.routes.clone();
        self.routes.extend(routes.clone());

        self.offloads =
            self.tun.set_offloads(settings.offload).map_err(Failure::cannot("set offloads"))?;
        self.netlink.set_mtu(index, settings.mtu).map_err(Failure::cannot("set the MTU"))?;
        // A device that is without an address for a moment loses its routes.
        self.add_addresses(settings.possible_addresses())?;
        if !unwanted.is_empty() {
            // Or deleting the first address of a subnet deletes the others too. A container may
            // not allow it, and then those that are ours are added again below.
            let promote = format!("/proc/sys/net/ipv4/conf/{}/promote_secondaries", self.info.name);
            let _ = self.namespace.within(|| std::fs::write(promote, "1"));
        }
        for address in unwanted {
            let deleted = self.netlink.delete_address(index, address);
            deleted.map_err(Failure::cannot(format!("delete the address {address}")))?;
        }
        self.add_addresses(settings.possible_addresses())?;
        self.addresses.clone_from(&settings.address);

        self.add_routes(routes)?;
        for (prefix, gateway) in detours {
            let deleted = self.netlink.delete_route(index, prefix, gateway);
            deleted.map_err(Failure::cannot(format!("delete the route to {prefix}")))?;
        }
        self.routes = routes.clone().into_iter().collect();
        Ok(())
    }

    /// Puts back what going down erases, as does a small MTU: IPv6 addresses, and routes.
    pub(super) fn restore(&self, saved: &Saved) -> Result<(), Failure> {
        self.add_addresses(saved.settings.possible_addresses().filter(|it| it.addr().is_ipv6()))?;
        self.add_routes(&saved.routes)
    }

    fn add_routes(&self, routes: &BTreeMap<IpNet, IpAddr>) -> Result<(), Failure> {
        routes.iter().filter(|_| self.info.is_up()).try_for_each(|(&prefix, &gateway)| {
            let added = self.netlink.add_route(self.files.index, prefix, gateway);
            added.map_err(Failure::cannot(format!("add the route to {prefix} via {gateway}")))
        })
    }

    fn add_addresses(&self, mut addresses: impl Iterator<Item = IpNet>) -> Result<(), Failure> {
        addresses.try_for_each(|address| {
            self.netlink.add_address(self.files.index, address).map_err(|error| {
                if address.addr().is_ipv6() && error.raw_os_error() == Some(libc::EACCES) {
                    return Failure::refused(format!(
                        "cannot add {address}, as IPv6 is off; see `sysctl -a -r disable_ipv6`"
                    ));
                }
                Failure::cannot(format!("add the address {address}"))(error)
            })
        })
    }

    pub(super) fn set_up(&self, up: bool) -> Result<(), Failure> {
        self.netlink
            .set_up(self.files.index, up)
            .map_err(Failure::cannot("set the device up or down"))
    }

    /// Lets the device and its files outlive this daemon.
    pub(super) fn keep(&mut self) -> Result<(), Failure> {
        self.tun.set_persistent(true).map_err(Failure::cannot("make the device persistent"))?;
        self.kept = true;
        Ok(())
    }

    /// Has the device and its files go with this daemon.
    pub(super) fn give_up(&mut self) {
        // This fails if the device is gone already.
        let _ = self.tun.set_persistent(false);
        self.kept = false;
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        if !self.kept {
            self.files.remove();
        }
    }
}

fn unopened(name: &str, error: &io::Error) -> Failure {
    Failure::refused(match error.kind() {
        io::ErrorKind::ResourceBusy => {
            format!("another device is named {name}; choose another name")
        }
        io::ErrorKind::PermissionDenied => {
            format!("no permission to create {name}; run as root, or with CAP_NET_ADMIN")
        }
        io::ErrorKind::NotFound => "/dev/net/tun is missing; run `modprobe tun`".into(),
        _ => format!("cannot open the TUN device {name}: {error}"),
    })
}
