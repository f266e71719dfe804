//! A link's network interface: claiming it at the start, reading its state, and releasing it.

mod addresses_routes;
mod mtu_mac_offloads;
mod open;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) use addresses_routes::Required;
use open::ExistingDevice;

use crate::config::{RuntimeFiles, Saved, store};
use crate::netdev::{
    CarrierHolder, DeviceEvent, DeviceMonitor, IpConfigItem, LinkInfo, Namespace, Netlink, Tun,
    owner_tag,
};
use crate::packet::{MacAddress, Offloads};
use crate::util::error::Failure;
use crate::util::shell_quote;

/// A link's TUN or TAP device, together with the lock on the link's run-time files.
pub(crate) struct Interface {
    tun: Arc<Tun>,
    info: LinkInfo,
    offloads: Offloads,
    files: RuntimeFiles,
    monitor: DeviceMonitor,
    namespace: Namespace,
    netlink: Netlink,
    /// The addresses and routes that ibtun may have assigned to the device.
    assigned: BTreeSet<IpConfigItem>,
    /// The MAC address that ibtun last gave the device, or else the one that it was created with.
    own_mac: Option<MacAddress>,
    /// The `mac` setting that was last applied.
    mac_setting: Option<MacAddress>,
    /// Whether someone else created the device. ibtun never deletes such a device.
    is_adopted: bool,
    /// Whether the device and its files outlive this daemon. Relaxed ordering is enough, because
    /// the flag guards no other data: only the main thread sets it, and another thread reads it
    /// only if the start fails.
    is_kept: Arc<AtomicBool>,
    _lock: File,
}

/// A claimed interface, and the state that its link should have.
pub(crate) struct Claim {
    pub interface: Interface,
    pub state: Saved,
    /// What the last daemon saved, if the device was taken over.
    pub previous: Option<Saved>,
}

impl Interface {
    /// Creates the device, adopts it, or takes over the device that an earlier daemon left.
    ///
    /// `plan` returns the state that the link should have. It is given the earlier daemon's saved
    /// state, and any device that already has this name.
    pub(crate) fn claim(
        name: &str,
        namespace: Namespace,
        anchor: Option<CarrierHolder>,
        plan: impl FnOnce(Option<&Saved>, Option<&LinkInfo>) -> Result<Saved, Failure>,
    ) -> Result<Claim, Failure> {
        let which = namespace.path().map_or(".".into(), |path| path.to_string_lossy());
        let sockets = namespace.within(|| Ok((Netlink::open()?, DeviceMonitor::open()?)));
        let (netlink, monitor) = sockets.map_err(Failure::namespace(&which))?;
        let find = || {
            let index = netlink.index(name).map_err(Failure::cannot(format!("look up {name}")))?;
            index.map(|index| RuntimeFiles::of(&netlink, index)).transpose()
        };
        let gone = || Failure::mistake(format!("the device {name} is gone"));

        let found = find()?;
        if found.is_none() {
            crate::config::link_name::check_new(name)?;
        }
        let device = found.as_ref().and_then(|files| netlink.link(files.index()).ok()?);
        // The lock is free for a moment while a daemon executes its successor.
        let is_open = device.as_ref().and_then(|it| it.tun).is_some_and(|it| it.descriptors > 0);
        if is_open && anchor.is_none() && found.as_ref().is_some_and(RuntimeFiles::is_restarting) {
            return Err(link_exists(name));
        }
        let (held_lock, mut previous) = match found.as_ref().filter(|files| files.exist()) {
            Some(files) => (Some(lock(files, name)?), Some(store::load(files)?)),
            None => (None, None),
        };
        // The MTU may have been changed with `ip` while no daemon ran.
        if let Some((previous, device)) = previous.as_mut().zip(device.as_ref()) {
            previous.settings.mtu = device.mtu;
        }
        let state = plan(previous.as_ref(), device.as_ref())?;
        if let Some(previous) = &previous {
            previous.settings.check_same_device(&state.settings)?;
        }
        let has_state = previous.is_some();
        let existing = device.as_ref().map(|info| ExistingDevice { info, has_state, anchor });
        let open = || open::open_device(name, &state.settings, existing, &netlink);
        let tun = namespace.within(|| Ok(open())).map_err(Failure::namespace(&which))??;
        let files = found.map_or_else(|| find()?.ok_or_else(gone), Ok)?;
        let lock = held_lock.map_or_else(|| lock(&files, name), Ok)?;
        files.sweep(&netlink);
        let mut interface = Self {
            tun: Arc::new(tun),
            info: LinkInfo::default(),
            offloads: Offloads::NONE,
            files,
            monitor,
            namespace,
            netlink,
            assigned: previous.iter().flat_map(Saved::items).collect(),
            own_mac: None,
            mac_setting: previous.as_ref().and_then(|old| old.settings.mac),
            is_adopted: state.settings.adopt,
            is_kept: Arc::new(has_state.into()),
            _lock: lock,
        };
        if !interface.refresh() {
            return Err(gone());
        }
        if device.is_none() {
            interface.own_mac = interface.info.mac;
            let outcome = interface.netlink.set_operstate_up(interface.files.index());
            outcome.map_err(Failure::cannot("set the device's operstate"))?;
        } else {
            interface.own_mac = owner_tag::mac(&interface.info);
        }
        interface.mark()?;
        Ok(Claim { interface, state, previous })
    }

    pub(crate) fn tun(&self) -> &Arc<Tun> {
        &self.tun
    }

    /// The device's state at the last [`Self::refresh`].
    pub(crate) fn info(&self) -> &LinkInfo {
        &self.info
    }

    pub(crate) fn offloads(&self) -> Offloads {
        self.offloads
    }

    pub(crate) fn files(&self) -> &RuntimeFiles {
        &self.files
    }

    /// The device's index, if the device is in the same namespace as the underlay.
    pub(crate) fn index_in_underlay(&self) -> Option<u32> {
        self.namespace().is_current().then(|| self.info().index)
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Reads the kernel's notifications about the device since the last call.
    pub(crate) fn take_events(&self) -> DeviceEvent {
        self.monitor.take_event(self.files.index())
    }

    /// Reads the device's state from the kernel. Returns false if the device is gone.
    pub(crate) fn refresh(&mut self) -> bool {
        match self.netlink.link(self.files.index()) {
            Ok(Some(info)) => self.info = info,
            Ok(None) => return false,
            Err(error) => tracing::warn!("cannot read the device's state: {error}"),
        }
        true
    }

    pub(crate) fn set_up(&mut self, up: bool) -> Result<(), Failure> {
        // Without CAP_NET_ADMIN, the kernel refuses even a request that changes nothing.
        if self.is_adopted && self.refresh() && self.info.is_up() == up {
            return Ok(());
        }
        let outcome = self.netlink.set_up(self.files.index(), up);
        self.refresh();
        outcome.map_err(Failure::cannot("set the device up or down"))
    }

    /// Records in the device's alternative names that ibtun created it, and which MAC address ibtun
    /// gave it.
    fn mark(&self) -> Result<(), Failure> {
        if self.is_adopted {
            return Ok(());
        }
        let marked = owner_tag::set(&self.netlink, &self.info, self.own_mac);
        marked.map_err(Failure::cannot("give the device an alternative name"))
    }

    /// Records in the device's alternative names whether its link has a key or a certificate.
    pub(crate) fn mark_key(&mut self, has_key: bool) {
        if self.is_adopted || owner_tag::has_key(&self.info) == has_key {
            return;
        }
        if let Err(error) = owner_tag::set_has_key(&self.netlink, &self.info, has_key) {
            tracing::warn!("cannot change the device's alternative names: {error}");
        }
        self.refresh();
    }

    /// Returns a function that lets the device and its files outlive this daemon. Until that
    /// function is called, a new device disappears with the process, however the process ends.
    pub(crate) fn make_persistent_later(&self) -> impl FnOnce() + use<> {
        let tun = (!self.is_adopted).then(|| Arc::clone(&self.tun));
        let is_kept = Arc::clone(&self.is_kept);
        move || {
            if let Some(Err(error)) = tun.map(|tun| tun.set_persistent(true)) {
                tracing::warn!("cannot make the device persistent: {error}");
            }
            is_kept.store(true, Relaxed);
        }
    }

    /// Arranges for the files to be deleted when this daemon ends, and also the device unless it
    /// was adopted.
    pub(crate) fn remove_at_exit(&mut self) {
        if !self.is_adopted {
            // This fails if the device is gone already.
            let _ = self.tun.set_persistent(false);
        }
        self.is_kept.store(false, Relaxed);
    }
}

impl AsFd for Interface {
    /// This descriptor is readable while [`Interface::take_events`] has something to read.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        let is_kept = self.is_kept.load(Relaxed);
        if self.is_adopted && self.refresh() {
            let _ = self.tun.restore_defaults();
            if !is_kept {
                self.prune(&[]);
            }
        }
        if !is_kept {
            self.files.remove();
        }
    }
}

fn lock(files: &RuntimeFiles, name: &str) -> Result<File, Failure> {
    files.lock()?.ok_or_else(|| link_exists(name))
}

fn link_exists(name: &str) -> Failure {
    Failure::refused(format!(
        "the link {name} exists; choose another name, or `ibtun link del {}`",
        shell_quote::link(name)
    ))
}
