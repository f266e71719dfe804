//! Changing a link, all or nothing, for `link set`, a reload, key rotation or a neighbour: first
//! its device, then its saved state, then the control thread.

mod addresses;
mod members;

use super::derivation::Derivation;
use super::discovery::Discovery;
use super::interface::{Interface, Required};
use super::limits;
use super::listing::{self, ListedPeers, tell_neighbours};
use super::loader::Source;
use super::messages::{Applied, Change, ControlThread, Derived, Loaded, Update};
use super::neighbour_order::NeighbourOrder;
use crate::config::store::Store;
use crate::config::{Changes, Directory, Saved, Settings, protection};
use crate::control::NeighbourError;
use crate::netdev::{DeviceNews, Port};
use crate::rail::OpenError;
use crate::util::failure::Failure;
use crate::util::shell_quote;
use crate::wire::Keys;

/// All of a link that its settings decide.
pub(super) struct Configured {
    store: Store,
    /// Or why the key file could not be read.
    keys: Result<Keys, String>,
    discovery: Discovery,
    /// Those that the rails are on.
    ports: Vec<Port>,
    directory: Directory,
    derivation: Derivation,
    /// What the control thread was last told of the derived addresses.
    told: Derived,
    peers: ListedPeers,
    control: ControlThread,
    // Last, so that its lock outlasts the rest.
    interface: Interface,
}

impl Configured {
    /// For a device that has been given what is in the store.
    pub(super) fn new(
        interface: Interface,
        store: Store,
        keys: Result<Keys, String>,
        (discovery, ports): (Discovery, Vec<Port>),
        directory: Directory,
        derivation: Derivation,
        control: ControlThread,
    ) -> Self {
        let peers = ListedPeers::new(directory.peers(&store.saved().settings));
        let told = derivation.derived().clone();
        Self {
            store,
            keys,
            discovery,
            ports,
            directory,
            derivation,
            told,
            peers,
            control,
            interface,
        }
    }

    pub(super) fn interface(&self) -> &Interface {
        &self.interface
    }

    pub(super) fn control(&self) -> &ControlThread {
        &self.control
    }

    pub(super) fn saved(&self) -> &Saved {
        self.store.saved()
    }

    pub(super) fn directory(&self) -> &Directory {
        &self.directory
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.store.saved().settings
    }

    pub(super) fn lacks_keys(&self) -> bool {
        self.keys.is_err()
    }

    pub(super) fn lacks_sockets(&self) -> bool {
        self.discovery.error.is_some()
    }

    /// Ends, with the saved state in its plainest form. The keys are those that go with that state, if
    /// they are known.
    pub(super) fn close(self) -> (Interface, Keys) {
        self.store.close(self.directory.found());
        (self.interface, self.keys.unwrap_or_default())
    }

    /// The file that must be read before a change can be made.
    pub(super) fn source(&self, change: &Change) -> Result<Option<Source>, Failure> {
        let saved = self.store.saved();
        let own_keys = || saved.settings.key_file.clone().map(Source::Keys);
        let config = |path| Source::Config(path, saved.protection());
        let own_files = || saved.config.clone().map(config).or_else(own_keys);
        let new_keys = |changes| Ok(saved.settings.changed(changes)?.key_file.map(Source::Keys));
        match change {
            Change::Set { changes, .. } if names(changes, "key-file") => new_keys(changes),
            Change::Reload(file) => Ok(file.clone().map(config).or_else(own_files)),
            Change::Restart(_, Some(file)) => Ok(Some(config(file.clone()))),
            Change::Restart(changes, None) if changes.is_empty() => Ok(own_files()),
            Change::Restart(changes, None) => new_keys(changes),
            Change::LoadKeys => Ok(own_keys()),
            _ => Ok(None),
        }
    }

    /// Makes a change, given what was read for it.
    pub(super) fn change(&mut self, change: Change, loaded: Loaded) -> Result<(), Failure> {
        match change {
            Change::Set { changes, up } => {
                if !changes.is_empty() {
                    self.set(&changes, &loaded)?;
                }
                up.map_or(Ok(()), |up| self.set_up(up))
            }
            Change::Reload(_) => self.reload(loaded),
            Change::Restart(changes, _) => self.prepare_restart(&changes, loaded),
            Change::AddNeighbour { address, lladdr, replace } => {
                self.add_neighbour(address, lladdr, replace)
            }
            Change::DeleteNeighbour(address, is_known) => self.delete_neighbour(address, is_known),
            Change::AddPeer(endpoint) => self.add_peer(&endpoint),
            Change::DeletePeer(endpoint) => self.delete_peer(&endpoint),
            Change::Delete => Ok(()),
            Change::LoadKeys => {
                self.take_settings(&loaded, None);
                Ok(())
            }
        }
    }

    fn set(&mut self, changes: &Changes, loaded: &Loaded) -> Result<(), Failure> {
        let new = self.store.saved().changed_settings(changes)?;
        self.check_live(&new, false)?;
        self.check_keys(&new, loaded)?;
        let sockets = self.open_new_sockets(&new)?;
        let taken = self.addresses_after(None, &new);
        let (saved, old) = (self.store.saved(), self.settings());
        let names_addresses = names(changes, "address") || names(changes, "subnet");
        let touches_device = names_addresses
            || taken != saved.taken
            || (new.mtu, new.offload, new.mac) != (old.mtu, old.offload, old.mac);
        let items = touches_device.then(|| saved.items_with(&new, &taken));
        let mut done = Ok(());
        if let Some(items) = &items {
            let required = if names_addresses { Required::NewAndAddresses } else { Required::New };
            let configured = self.interface.configure(&new, &self.directory);
            done = configured.and_then(|()| self.interface.add(items, required));
        }
        done = done.and_then(|()| self.store.set(new, taken));
        match (&done, &items) {
            (_, None) => {}
            (Ok(()), Some(items)) => self.interface.prune(items),
            (Err(_), Some(_)) => self.undo(),
        }
        done?;
        self.take_settings(loaded, sockets);
        Ok(())
    }

    fn set_up(&mut self, up: bool) -> Result<(), Failure> {
        self.interface.set_up(up)?;
        self.tell_device();
        if up {
            self.retake_addresses();
            self.restore();
        }
        Ok(())
    }

    fn reload(&mut self, mut loaded: Loaded) -> Result<(), Failure> {
        let mut new = self.state_from(loaded.config.take())?;
        new.settings.queues = new.settings.queues.or(self.settings().queues);
        self.check_live(&new.settings, new.config == self.store.saved().config)?;
        self.check_keys(&new.settings, &loaded)?;
        let sockets = self.open_new_sockets(&new.settings)?;
        let (old, old_keys) = (self.replace(new)?, self.keys.clone());
        self.take_keys(&loaded);

        let new = self.store.saved();
        let proof_changes =
            self.keys != old_keys || new.settings.network_id != old.settings.network_id;
        let (old, new) = (self.directory.neighbours(&old), self.directory.neighbours(new));
        let order = NeighbourOrder::new(&old, &new, proof_changes);
        let mut refused = tell_neighbours(&self.control, order.before_settings);
        self.take_settings(&loaded, sockets);
        refused.extend(tell_neighbours(&self.control, order.after_settings));
        // These may find room now that others have gone.
        let again = refused.keys().map(|address| (*address, new.get(address).cloned()));
        listing::warn(&tell_neighbours(&self.control, again), "neighbours");
        Ok(())
    }

    /// Saves what the next daemon is to start with, if it could.
    fn prepare_restart(&mut self, changes: &Changes, mut loaded: Loaded) -> Result<(), Failure> {
        let mut new = self.state_from(loaded.config.take())?;
        new.settings = new.changed_settings(changes)?;
        new.settings.fit_to(self.interface.info())?;
        let underlay = limits::fit(&mut new.settings)?;
        limits::check_adapters(&new.settings, &underlay)?;
        self.check_new_locals(&new.settings)?;
        self.check_keys(&new.settings, &loaded)?;
        self.replace(new)?;
        self.take_keys(&loaded);
        Ok(())
    }

    /// What a config file makes of the link. Without one, it stays as it is.
    fn state_from(&self, file: Option<Saved>) -> Result<Saved, Failure> {
        let saved = self.store.saved();
        match file {
            None => Ok(saved.clone()),
            Some(file) if file.netns.is_some() && file.netns != saved.netns => {
                Err(Failure::refused("`netns` cannot change; delete the link and add it again"))
            }
            Some(mut file) => {
                saved.settings.check_same_device(&file.settings)?;
                file.settings.fit_to(self.interface.info())?;
                Ok(Saved { netns: saved.netns.clone(), ..keep_protection(file, saved) })
            }
        }
    }

    /// Refuses a setting that only a new daemon can take. `is_in_own_file` says whether the new
    /// settings come from the link's config file, which a restart reads too.
    fn check_live(&self, new: &Settings, is_in_own_file: bool) -> Result<(), Failure> {
        let Some(setting) = self.settings().needs_restart(new) else {
            return self.check_new_locals(new);
        };
        let restart =
            format!("ibtun link restart {}", shell_quote::link(&self.interface.info().name));
        let cure = if is_in_own_file {
            format!("run `{restart}`, which reads the config file")
        } else {
            let value = new.words().into_iter().find(|(name, _)| name == setting);
            let value = value.map_or("none".into(), |(_, value)| value);
            format!("run `{restart} {setting} {}`", shell_quote::quoted(&value))
        };
        Err(Failure::refused(format!("`{setting}` cannot change while the link runs; {cure}")))
    }

    /// Refuses settings that do not go with the keys that were read for them, or else the present ones.
    fn check_keys(&self, new: &Settings, loaded: &Loaded) -> Result<(), Failure> {
        let wanted = loaded.keys.as_ref().map(|(_, keys)| keys).or(self.keys.as_ref().ok());
        wanted.map_or(Ok(()), |wanted| crate::config::keys::check(wanted, new))
    }

    /// Refuses a new value of `local` or `standby` that stands for no address, as a mistyped one would
    /// take the link's rails away.
    fn check_new_locals(&self, new: &Settings) -> Result<(), Failure> {
        let mut added = new
            .locals()
            .filter(|&local| !self.settings().locals().any(|old| old == local))
            .peekable();
        if added.peek().is_none() {
            return Ok(());
        }
        let underlay = limits::underlay(new, self.interface.index_in_underlay())?;
        match added.find(|local| underlay.ports(local).is_empty()) {
            Some(local) => {
                Err(Failure::refused(OpenError::absence_of(local, underlay.unusable(local))))
            }
            None => limits::check(new),
        }
    }

    /// Gives the device and the store a whole new state, and returns the old one.
    fn replace(&mut self, mut new: Saved) -> Result<Saved, Failure> {
        new.inherit(self.store.saved());
        new.taken = self.addresses_after(Some(&new), &new.settings);
        new.taken_at = self.derivation.tenures(&new.taken);
        let items = new.items();
        let configured = self.interface.configure(&new.settings, &self.directory);
        let added = configured.and_then(|()| self.interface.add(&items, Required::New));
        let old = added.and_then(|()| self.store.replace(new)).inspect_err(|_| self.undo())?;
        self.interface.prune(&items);
        let known = old.warnings();
        let new = self.store.saved();
        let warnings = new.warnings().into_iter().filter(|it| !known.contains(it));
        for warning in warnings.chain(protection::lost(&old.settings, &new.settings)) {
            tracing::warn!("{warning}");
        }
        Ok(old)
    }

    /// Makes the device what the store says again.
    fn undo(&mut self) {
        let saved = self.store.saved();
        let items = saved.items();
        let configured = self.interface.configure(&saved.settings, &self.directory);
        if let Err(failure) =
            configured.and_then(|()| self.interface.add(&items, Required::Nothing))
        {
            tracing::warn!("cannot undo a change that failed: {failure}");
        }
        self.interface.prune(&items);
    }

    fn restore(&mut self) {
        self.interface.restore(self.store.saved().items());
    }

    fn tell_device(&self) {
        self.control.call(Update::Device(Box::new(self.interface.info().clone())));
    }

    /// Takes the keys that were read, if they are those of the settings in the store.
    fn take_keys(&mut self, loaded: &Loaded) {
        match (&self.store.saved().settings.key_file, &loaded.keys) {
            (None, _) => self.keys = Ok(Vec::new()),
            (Some(wanted), Some((read, keys))) if wanted == read => self.keys = Ok(keys.clone()),
            (Some(_), _) => {}
        }
    }

    /// Puts the settings in the store into force, with the keys and sockets that were got for them.
    fn take_settings(&mut self, loaded: &Loaded, sockets: Option<Discovery>) {
        self.interface.mark_key(self.settings().key_file.is_some());
        self.take_keys(loaded);
        // The link has no carrier while it is to discover and has no sockets.
        if let Some(sockets) = sockets {
            self.set_discovery(sockets);
        }
        // In this order, so that no peer is listed under keys that were not meant for it.
        let peers = self.directory.peers(self.settings());
        self.peers.retain(&peers, &self.control);
        let applied = applied(
            &self.interface,
            self.saved(),
            &self.directory,
            &self.derivation,
            self.keys.clone(),
        );
        self.told.clone_from(&applied.derived);
        self.control.call(Update::Settings(Box::new(applied)));
        self.peers.extend(&peers, &self.control);
        if !self.settings().discover {
            self.set_discovery(Discovery::default());
        }
        self.tell_device();
    }

    /// The sockets that these settings need and the present ones did not.
    fn open_new_sockets(&self, new: &Settings) -> Result<Option<Discovery>, Failure> {
        if !new.discover || self.settings().discover {
            return Ok(None);
        }
        let mut sockets = Discovery::default();
        sockets.open(&self.ports, new.port).map_err(Failure::refused)?;
        Ok(Some(sockets))
    }

    /// The control thread lets go of the old sockets first, so that they are closed here.
    fn set_discovery(&mut self, discovery: Discovery) {
        discovery.warn(&self.discovery);
        self.control.call(Update::Discovery(discovery.clone()));
        self.discovery = discovery;
    }

    /// An address of the link has come, gone or moved.
    pub(super) fn follow_underlay(&mut self, ports: Vec<Port>, lacks_ports: bool) {
        let own = ports.iter().map(|port| port.address).collect();
        self.change_directory(|directory| directory.set_underlay(own, lacks_ports));
        let mut left = self.discovery.clone();
        left.retain(&ports);
        self.set_discovery(left);
        self.ports = ports;
        self.open_sockets();
    }

    /// Opens the sockets of discovery, if they are needed and can be had.
    pub(super) fn open_sockets(&mut self) {
        if self.settings().discover {
            let mut discovery = self.discovery.clone();
            // It keeps the error, which is shown and has this tried again.
            let _ = discovery.open(&self.ports, self.settings().port);
            self.set_discovery(discovery);
        }
    }

    /// Follows what `ip link set` has done to the device. False if that is gone.
    pub(super) fn follow_device(&mut self) -> bool {
        let news = self.interface.news();
        if news == DeviceNews::None {
            return true;
        }
        let was_up = self.interface.info().is_up();
        if !self.interface.refresh() {
            return false;
        }
        if news == DeviceNews::WasDown || was_up != self.interface.info().is_up() {
            self.tell_device();
            self.restore();
        }
        let mtu = self.interface.info().mtu;
        if mtu == self.settings().mtu {
            self.tell_device();
        } else {
            self.store.follow_mtu(mtu);
            self.take_settings(&Loaded::default(), None);
            self.restore();
        }
        true
    }
}

/// What a config file makes of a link that was `old`, with a warning if the link keeps more.
fn keep_protection(file: Saved, old: &Saved) -> Saved {
    let in_file = file.settings.clone();
    let new = file.keeping(&old.protection());
    if let Some(warning) = protection::missing_from_file(&new.settings, &in_file) {
        tracing::warn!("{warning}");
    }
    new
}

/// What the control thread is to go by.
pub(super) fn applied(
    interface: &Interface,
    saved: &Saved,
    directory: &Directory,
    derivation: &Derivation,
    keys: Result<Keys, String>,
) -> Applied {
    Applied {
        settings: saved.settings.clone(),
        config: saved.config.clone(),
        keys,
        seeds: directory.seeds(&saved.settings),
        named_hosts: directory.named_hosts(),
        unresolved: directory.unresolved(saved),
        derived: derivation.derived().clone(),
        offloads: interface.offloads(),
        shares_namespace: interface.namespace().is_current(),
    }
}

pub(super) fn neighbour_failure(error: &NeighbourError) -> Failure {
    match error {
        NeighbourError::Full(..) => Failure::refused(error),
        _ => Failure::mistake(error),
    }
}

fn names(changes: &Changes, setting: &str) -> bool {
    changes.iter().any(|(name, _)| name == setting)
}
