//! The network interface of a link: made or taken over, and given its settings.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::device::{self, Existing};
use crate::config::{Directory, Files, Saved, Settings, store};
use crate::netdev::{
    Anchor, DeviceMonitor, DeviceNews, Item, LinkInfo, Namespace, Netlink, Step, Tun, difference,
    mark, present_items,
};
use crate::packet::{MacAddress, Offloads};
use crate::util::failure::Failure;
use crate::util::shell_quote;

/// Which addresses and routes a change must be able to give, or else fail. The failure of any other
/// is only logged: the link was working without it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Required {
    Nothing,
    /// Those that the link had not been given before.
    New,
    /// Those, and every address.
    NewAndAddresses,
}

/// A device, with the lock on its files.
pub(super) struct Interface {
    tun: Arc<Tun>,
    info: LinkInfo,
    offloads: Offloads,
    files: Files,
    monitor: DeviceMonitor,
    namespace: Namespace,
    netlink: Netlink,
    /// The addresses and routes that we may have given the device.
    given: BTreeSet<Item>,
    /// The MAC address that ibtun last gave the device, or else the one that it was created with.
    own_mac: Option<MacAddress>,
    /// The `mac` setting that was last applied.
    mac_setting: Option<MacAddress>,
    /// Whether the device is someone else's, and stays in any case.
    is_adopted: bool,
    /// Whether the device and its files outlive this daemon. Only the main thread sets it, and another
    /// thread reads it only if the start fails, so it orders nothing.
    is_kept: Arc<AtomicBool>,
    _lock: File,
}

/// An interface, and what its link is to be.
pub(super) struct Claim {
    pub interface: Interface,
    pub saved: Saved,
    /// What the last daemon saved, if the device was taken over.
    pub loaded: Option<Saved>,
}

impl Interface {
    /// Makes the device, adopts it, or takes over the one that a daemon left. `plan` is given that
    /// one's saved state and any device of this name, and says what the link is to be.
    pub(super) fn claim(
        name: &str,
        namespace: Namespace,
        anchor: Option<Anchor>,
        plan: impl FnOnce(Option<&Saved>, Option<&LinkInfo>) -> Result<Saved, Failure>,
    ) -> Result<Claim, Failure> {
        let which = namespace.path().map_or(".".into(), |path| path.to_string_lossy());
        let sockets = namespace.within(|| Ok((Netlink::open()?, DeviceMonitor::open()?)));
        let (netlink, monitor) = sockets.map_err(Failure::namespace(&which))?;
        let find = || {
            let index = netlink.index(name).map_err(Failure::cannot(format!("look up {name}")))?;
            index.map(|index| Files::of(&netlink, index)).transpose()
        };
        let gone = || Failure::mistake(format!("the device {name} is gone"));

        let found = find()?;
        if found.is_none() {
            crate::config::link_name::check_new(name)?;
        }
        let device = found.as_ref().and_then(|files| netlink.link(files.index()).ok()?);
        // The lock is free for a moment while a daemon executes its successor.
        let is_open = device.as_ref().and_then(|it| it.tun).is_some_and(|it| it.descriptors > 0);
        if is_open && anchor.is_none() && found.as_ref().is_some_and(Files::is_restarting) {
            return Err(exists(name));
        }
        let (held, mut loaded) = match found.as_ref().filter(|files| files.exist()) {
            Some(files) => (Some(lock(files, name)?), Some(store::load(files)?)),
            None => (None, None),
        };
        if let Some((loaded, device)) = loaded.as_mut().zip(device.as_ref()) {
            loaded.settings.mtu = device.mtu;
        }
        let saved = plan(loaded.as_ref(), device.as_ref())?;
        loaded.iter().try_for_each(|old| old.settings.check_same_device(&saved.settings))?;
        let has_state = loaded.is_some();
        let existing = device.as_ref().map(|info| Existing { info, has_state, anchor });
        let open = || device::open(name, &saved.settings, existing, &netlink);
        let tun = namespace.within(|| Ok(open())).map_err(Failure::namespace(&which))??;
        let files = found.map_or_else(|| find()?.ok_or_else(gone), Ok)?;
        let lock = held.map_or_else(|| lock(&files, name), Ok)?;
        files.sweep(&netlink);
        let mut interface = Self {
            tun: Arc::new(tun),
            info: LinkInfo::default(),
            offloads: Offloads::None,
            files,
            monitor,
            namespace,
            netlink,
            given: loaded.iter().flat_map(Saved::items).collect(),
            own_mac: None,
            mac_setting: loaded.as_ref().and_then(|old| old.settings.mac),
            is_adopted: saved.settings.adopt,
            is_kept: Arc::new(has_state.into()),
            _lock: lock,
        };
        if !interface.refresh() {
            return Err(gone());
        }
        if device.is_none() {
            interface.own_mac = interface.info.mac;
            let done = interface.netlink.set_operstate_up(interface.files.index());
            done.map_err(Failure::cannot("set the device's operstate"))?;
        } else {
            interface.own_mac = mark::mac(&interface.info);
        }
        interface.mark()?;
        Ok(Claim { interface, saved, loaded })
    }

    pub(super) fn tun(&self) -> &Arc<Tun> {
        &self.tun
    }

    /// How the device stood at the last [`Self::refresh`].
    pub(super) fn info(&self) -> &LinkInfo {
        &self.info
    }

    pub(super) fn offloads(&self) -> Offloads {
        self.offloads
    }

    pub(super) fn files(&self) -> &Files {
        &self.files
    }

    /// Its index, if it is in the namespace of the underlay.
    pub(super) fn index_in_underlay(&self) -> Option<u32> {
        self.namespace().is_current().then(|| self.info().index)
    }

    pub(super) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// What others have done to the device since the last call.
    pub(super) fn news(&self) -> DeviceNews {
        self.monitor.news(self.files.index())
    }

    /// Asks the kernel how the device stands. False if it is gone.
    pub(super) fn refresh(&mut self) -> bool {
        match self.netlink.link(self.files.index()) {
            Ok(Some(info)) => self.info = info,
            Ok(None) => return false,
            Err(error) => tracing::warn!("cannot read the device's state: {error}"),
        }
        true
    }

    pub(super) fn set_up(&mut self, up: bool) -> Result<(), Failure> {
        // Without a capability, even a request that changes nothing is refused.
        if self.is_adopted && self.refresh() && self.info.is_up() == up {
            return Ok(());
        }
        let done = self.netlink.set_up(self.files.index(), up);
        self.refresh();
        done.map_err(Failure::cannot("set the device up or down"))
    }

    /// Gives the device the MAC address of these settings. An address that someone else has set, as a
    /// bond does, is replaced only when the `mac` setting changes.
    pub(super) fn set_mac(
        &mut self,
        settings: &Settings,
        directory: &Directory,
    ) -> Result<(), Failure> {
        let mac = settings.mac_address(directory.first());
        if let Some(new) = mac.filter(|_| mac != self.own_mac)
            && self.refresh()
            && (settings.mac != self.mac_setting
                || self.info.mac == self.own_mac
                || self.info.mac == mac)
        {
            if self.info.mac != mac {
                let done = self.netlink.set_mac(self.files.index(), new);
                done.map_err(Failure::cannot("set the MAC address"))?;
            }
            self.own_mac = mac;
            self.mark()?;
        }
        self.mac_setting = settings.mac;
        Ok(())
    }

    /// Records on the device that it is ibtun's, and which MAC address is.
    fn mark(&self) -> Result<(), Failure> {
        if self.is_adopted {
            return Ok(());
        }
        let marked = mark::set(&self.netlink, &self.info, self.own_mac);
        marked.map_err(Failure::cannot("give the device an alternative name"))
    }

    /// Records on the device whether its link has a key.
    pub(super) fn mark_key(&mut self, has_key: bool) {
        if self.is_adopted || mark::has_key(&self.info) == has_key {
            return;
        }
        if let Err(error) = mark::set_has_key(&self.netlink, &self.info, has_key) {
            tracing::warn!("cannot change the device's alternative names: {error}");
        }
        self.refresh();
    }

    /// Gives the device the MAC address, the MTU and the offloads of these settings.
    pub(super) fn configure(
        &mut self,
        settings: &Settings,
        directory: &Directory,
    ) -> Result<(), Failure> {
        self.set_mac(settings, directory)?;
        self.offloads =
            self.tun.set_offloads(settings.offload).map_err(Failure::cannot("set offloads"))?;
        if self.is_adopted && self.refresh() && self.info.mtu == settings.mtu {
            return Ok(());
        }
        let done = self.netlink.set_mtu(self.files.index(), settings.mtu);
        self.refresh();
        done.map_err(Failure::cannot("set the MTU"))
    }

    /// Gives the device those of these addresses and routes that it lacks. Nothing is taken away
    /// before [`Self::prune`], so this can be undone.
    pub(super) fn add(&mut self, wanted: &[Item], required: Required) -> Result<(), Failure> {
        let steps = self.additions(wanted)?;
        let mut failures = self.apply(&steps);
        // The kernel may refuse a gateway that is still an address of the device.
        let going: BTreeSet<IpAddr> = self.addresses_to_delete(wanted).collect();
        let failed: BTreeSet<Item> = failures.iter().map(|(step, _)| item_of(*step)).collect();
        failures.retain(|(step, _)| {
            !matches!(item_of(*step), Item::Route(_, gateway) if going.contains(&gateway))
        });

        let is_required = |item: Item| match (item, required) {
            (_, Required::Nothing) => false,
            (Item::Address(_), Required::NewAndAddresses) => true,
            _ => !self.given.contains(&item),
        };
        let fatal = failures.iter().find(|(step, _)| is_required(item_of(*step)));
        self.given.extend(steps.into_iter().map(item_of).filter(|item| !failed.contains(item)));
        if let Some((step, error)) = fatal {
            return Err(failure(*step, error));
        }
        warn(&failures);
        Ok(())
    }

    /// Takes away the addresses and routes that we gave the device, other than these. It cannot be
    /// undone, as the kernel deletes the user's own routes with the last address. So it comes after
    /// all that can fail, and only logs its own failures.
    pub(super) fn prune(&mut self, wanted: &[Item]) {
        let deletes_address = self.addresses_to_delete(wanted).next().is_some();
        let before = std::mem::replace(&mut self.given, wanted.iter().copied().collect());
        let deletions: Vec<_> = before.difference(&self.given).copied().map(Step::Delete).collect();
        let failures = self.apply(&deletions);
        self.given.extend(failures.iter().map(|(step, _)| item_of(*step)));
        warn(&failures);
        if deletes_address {
            // That may have deleted other addresses, and routes.
            self.add_what_is_missing(wanted);
        }
    }

    fn addresses_to_delete(&self, wanted: &[Item]) -> impl Iterator<Item = IpAddr> {
        self.given.iter().filter_map(|item| match item {
            Item::Address(net) if !wanted.contains(item) => Some(net.addr()),
            _ => None,
        })
    }

    fn add_what_is_missing(&self, wanted: &[Item]) {
        match self.additions(wanted) {
            Ok(steps) => warn(&self.apply(&steps)),
            Err(failure) => tracing::warn!("{failure}"),
        }
    }

    /// Puts back what going down erases, as does a small MTU: IPv6 addresses, and routes.
    pub(super) fn restore(&mut self, mut wanted: Vec<Item>) {
        wanted.retain(|item| item.needs_ipv6() || matches!(item, Item::Route(..)));
        self.add_what_is_missing(&wanted);
        self.given.extend(wanted);
    }

    fn additions(&self, wanted: &[Item]) -> Result<Vec<Step>, Failure> {
        let present = present_items(&self.netlink, self.files.index());
        let present = present.map_err(Failure::cannot("list the addresses and routes"))?;
        let mut steps = difference(wanted, &BTreeSet::new(), &present);
        // A device that is down takes no route.
        steps.retain(|step| self.info.is_up() || !matches!(step, Step::Add(Item::Route(..))));
        Ok(steps)
    }

    /// Takes every step, and returns those that failed.
    fn apply(&self, steps: &[Step]) -> Vec<(Step, io::Error)> {
        if steps.iter().any(|step| matches!(step, Step::Delete(Item::Address(_)))) {
            // Or deleting the first address of a subnet deletes the others too. A container may
            // not allow it, and then those that are ours are added again.
            let promote = format!("/proc/sys/net/ipv4/conf/{}/promote_secondaries", self.info.name);
            let _ = self.namespace.within(|| std::fs::write(promote, "1"));
        }
        let take =
            |&step: &Step| Some((step, step.apply(&self.netlink, self.files.index()).err()?));
        steps.iter().filter_map(take).collect()
    }

    /// Returns a call that lets the device and its files outlive this daemon. Until that is made, a
    /// new device goes with the process, however the process ends.
    pub(super) fn keeper(&self) -> impl FnOnce() + use<> {
        let tun = (!self.is_adopted).then(|| Arc::clone(&self.tun));
        let is_kept = Arc::clone(&self.is_kept);
        move || {
            if let Some(Err(error)) = tun.map(|tun| tun.set_persistent(true)) {
                tracing::warn!("cannot make the device persistent: {error}");
            }
            is_kept.store(true, Relaxed);
        }
    }

    /// Has its files go with this daemon, and the device too unless that is adopted.
    pub(super) fn give_up(&mut self) {
        if !self.is_adopted {
            // This fails if the device is gone already.
            let _ = self.tun.set_persistent(false);
        }
        self.is_kept.store(false, Relaxed);
    }
}

impl AsFd for Interface {
    /// Readable while there is news.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        let is_kept = self.is_kept.load(Relaxed);
        if self.is_adopted && self.refresh() {
            // Its next user may not expect them.
            let _ = self.tun.set_offloads(false);
            if !is_kept {
                self.prune(&[]);
            }
        }
        if !is_kept {
            self.files.remove();
        }
    }
}

fn lock(files: &Files, name: &str) -> Result<File, Failure> {
    files.lock()?.ok_or_else(|| exists(name))
}

fn exists(name: &str) -> Failure {
    Failure::refused(format!(
        "the link {name} exists; choose another name, or `ibtun link del {}`",
        shell_quote::link(name)
    ))
}

fn item_of(step: Step) -> Item {
    let (Step::Add(item) | Step::Delete(item)) = step;
    item
}

fn failure(step: Step, error: &io::Error) -> Failure {
    let error = error.raw_os_error().map_or(error.kind().into(), io::Error::from_raw_os_error);
    match step {
        Step::Add(item) if item.needs_ipv6() && error.raw_os_error() == Some(libc::EACCES) => {
            Failure::refused(format!(
                "cannot add the {item}, as IPv6 is off; see `sysctl -a -r disable_ipv6`"
            ))
        }
        Step::Add(item) => Failure::cannot(format!("add the {item}"))(error),
        Step::Delete(item) => Failure::cannot(format!("delete the {item}"))(error),
    }
}

fn warn(failures: &[(Step, io::Error)]) {
    match failures {
        [] => {}
        [(step, error)] => tracing::warn!("{}", failure(*step, error)),
        [(step, error), more @ ..] => {
            tracing::warn!("{}; {} more have failed too", failure(*step, error), more.len());
        }
    }
}
