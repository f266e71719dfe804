//! Brings a link from its present state to the wanted settings.
//!
//! The start, `link set`, a reload and a restart each build a [`WantedState`] (`wanted.rs`), and pass
//! it to [`Reconciler::reconcile`]. That function changes the device, then the saved state, and then
//! the control thread's tables. If it fails, the link stays as it was.
//!
//! The other files hold its steps. They also handle what changes without new settings: a single
//! neighbour or peer, a derived address, a renewed certificate, and the host around the link.

pub(super) mod checks;
mod credentials;
mod derived;
mod host_changes;
pub(super) mod host_limits;
pub(super) mod interface;
mod neighbour_order;
mod neighbours;
mod peers;
pub(super) mod wanted;

pub(super) use derived::selection::AddressSelector;
use interface::{Interface, Required};
use neighbour_order::{NeighbourOrder, PermanentNeighbours};
pub(super) use neighbours::neighbour_failure;
use peers::ListedPeers;
use wanted::{Trigger, WantedState};

use super::discovery_sockets::DiscoverySockets;
use super::process::launch::LaunchMode;
use super::thread_messages::{
    AppliedSettings, DerivedStatus, LinkChange, LinkUpdate, LoadedFiles, UpdateSender,
};
use crate::config::store::Store;
use crate::config::{HostTable, Saved, Settings, protection};
use crate::netdev::{IpConfigItem, Port};
use crate::util::error::Failure;
use crate::wire::Credentials;

/// What a link's settings resolve to on this host.
pub(super) struct Resolved {
    /// The credentials, or why their files could not be read.
    pub credentials: Result<Credentials, String>,
    /// Why a `tls-` file that has changed on disk is not in use.
    pub credential_warning: Option<String>,
    /// Why the link does not match its watched files.
    pub config_warning: Option<String>,
    /// The host's own underlay addresses, and the addresses of the host names in the settings.
    pub directory: HostTable,
    pub selector: AddressSelector,
}

impl Resolved {
    /// Gathers what the control thread needs in order to run the link with this state.
    pub(super) fn applied_settings(&self, saved: &Saved, interface: &Interface) -> AppliedSettings {
        AppliedSettings {
            settings: saved.settings.clone(),
            config: saved.config.clone(),
            credentials: self.credentials.clone(),
            credential_warning: self.credential_warning.clone(),
            config_warning: self.config_warning.clone(),
            seeds: self.directory.seeds(&saved.settings),
            named_hosts: self.directory.named_hosts(),
            unresolved: self.directory.unresolved(saved),
            derived: self.selector.status().clone(),
            offloads: interface.offloads(),
            shares_namespace: interface.namespace().is_current(),
        }
    }
}

/// The present state of everything that a link's settings decide.
pub(super) struct Reconciler {
    store: Store,
    resolved: Resolved,
    discovery: DiscoverySockets,
    /// The ports that have a rail.
    ports: Vec<Port>,
    /// The status of the derived addresses, as last sent to the control thread.
    sent_derived: DerivedStatus,
    /// Why peers refuse the link's own certificate, as it was last reported.
    certificate_fault: Option<String>,
    /// Whether a change of the device has been rolled back since [`Self::take_rollback`].
    has_rolled_back: bool,
    peers: ListedPeers,
    control: UpdateSender,
    // This field is dropped last, so that the lock on the link's files outlasts the others.
    interface: Interface,
}

/// What remains of a link when its daemon ends.
pub(super) struct StoppedLink {
    pub interface: Interface,
    /// The credentials that belong to the saved state, if the link has any and could read them.
    pub credentials: Option<Credentials>,
}

impl Reconciler {
    /// Applies the wanted state completely, or fails and leaves the link as it was.
    pub(super) fn reconcile(&mut self, wanted: WantedState) -> Result<(), Failure> {
        let WantedState { mut state, credentials, trigger } = wanted;

        // 1. Check and prepare. Nothing has changed yet, so a failure needs no rollback.
        let credentials = self.credentials_for(&state.settings, credentials)?;
        self.check(&state, credentials.as_ref(), trigger)?;
        let sockets = self.open_new_sockets(&state.settings, trigger)?;
        self.derive_addresses(&mut state, trigger);
        let neighbours = self.plan_neighbours(&state, credentials.as_ref(), trigger);
        let warnings = self.new_warnings(&state, trigger);

        // 2. Change the device, and save the state. A failure of either is rolled back.
        let items = self.touches_device(&state, trigger).then(|| state.items());
        let mut outcome = Ok(());
        if let Some(items) = &items {
            outcome = self.change_device(&state.settings, items, trigger);
        }
        if let Err(failure) = outcome.and_then(|()| self.save(state, trigger)) {
            if items.is_some() && trigger.rolls_back() {
                self.roll_back_device();
            }
            return Err(failure);
        }

        // 3. The change is committed. Deleting an address cannot be undone, so it had to wait.
        if let Some(items) = &items {
            self.interface.prune(items);
        }
        self.interface.mark_key(self.settings().has_credentials());
        if let Some(credentials) = credentials {
            self.resolved.credentials = Ok(credentials);
            self.resolved.credential_warning = None;
        }
        for warning in warnings {
            tracing::warn!("{warning}");
        }

        // 4. Update the control thread. After a restart, the next daemon does that as it starts.
        if trigger != Trigger::Restart {
            self.update_control_thread(&neighbours, sockets);
        }
        Ok(())
    }

    /// Opens the discovery sockets, if the wanted settings turn discovery on.
    fn open_new_sockets(
        &self,
        wanted: &Settings,
        trigger: Trigger,
    ) -> Result<Option<DiscoverySockets>, Failure> {
        let needs_sockets = match trigger {
            Trigger::Start(_) => wanted.discover,
            Trigger::Set { .. } | Trigger::Reload => wanted.discover && !self.settings().discover,
            Trigger::Restart => false,
        };
        if !needs_sockets {
            return Ok(None);
        }
        let mut sockets = DiscoverySockets::default();
        match (sockets.open(&self.ports, wanted.port), trigger) {
            (Ok(()), _) => {}
            (Err(error), Trigger::Start(mode)) => mode.tolerate(&error)?,
            (Err(error), _) => return Err(Failure::refused(error)),
        }
        Ok(Some(sockets))
    }

    fn plan_neighbours(
        &self,
        wanted: &Saved,
        new_credentials: Option<&Credentials>,
        trigger: Trigger,
    ) -> NeighbourOrder {
        let directory = &self.resolved.directory;
        let present = match trigger {
            // The control thread of a new daemon has no neighbours yet.
            Trigger::Start(_) => PermanentNeighbours::new(),
            _ => directory.neighbours(self.saved()),
        };
        let credentials_change = new_credentials
            .is_some_and(|new| self.resolved.credentials.as_ref() != Ok(new))
            || wanted.settings.network_id != self.settings().network_id;
        NeighbourOrder::new(&present, &directory.neighbours(wanted), credentials_change)
    }

    /// The warnings to log if a reload or a restart succeeds. The start logs its own later, when
    /// its log is open.
    fn new_warnings(&self, wanted: &Saved, trigger: Trigger) -> Vec<String> {
        if !matches!(trigger, Trigger::Reload | Trigger::Restart) {
            return Vec::new();
        }
        let mut warnings = wanted.warnings_since(self.saved());
        warnings.extend(protection::lost(self.settings(), &wanted.settings));
        warnings
    }

    /// `link set` leaves the device alone unless the command concerns it. The other triggers always
    /// compare the device with the settings, and so restore what someone else has deleted.
    fn touches_device(&self, wanted: &Saved, trigger: Trigger) -> bool {
        let (new, old) = (&wanted.settings, self.settings());
        trigger != Trigger::Set { names_addresses: false }
            || wanted.taken != self.saved().taken
            || new.mtu != old.mtu
            || new.offload != old.offload
            || new.mac != old.mac
    }

    /// Makes the changes to the device that can be rolled back.
    fn change_device(
        &mut self,
        wanted: &Settings,
        items: &[IpConfigItem],
        trigger: Trigger,
    ) -> Result<(), Failure> {
        let mut change = || {
            self.interface.set_mtu_mac_and_offloads(wanted, &self.resolved.directory)?;
            if let Trigger::Start(mode) = trigger
                && mode.sets_device_up()
            {
                let outcome = self.interface.set_up(true);
                // The owner of an adopted device may be about to set it up.
                if !wanted.adopt || matches!(mode, LaunchMode::Background { .. }) {
                    outcome?;
                }
            }
            self.interface.add(items, trigger.required_items())
        };
        match change() {
            // A successor or a fallback keeps running even if the device cannot be changed.
            Err(failure) if trigger.survives_errors() => {
                tracing::warn!("{failure}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn save(&mut self, state: Saved, trigger: Trigger) -> Result<(), Failure> {
        match trigger {
            // This appends to the file, so its cost does not depend on the size of the tables.
            Trigger::Set { .. } => self.store.set(state.settings, state.taken),
            _ => self.store.replace(state).map(drop),
        }
    }

    /// Makes the device match the saved state again, after a change has failed.
    fn roll_back_device(&mut self) {
        self.has_rolled_back = true;
        let saved = self.store.saved();
        let items = saved.items();
        let outcome = self
            .interface
            .set_mtu_mac_and_offloads(&saved.settings, &self.resolved.directory)
            .and_then(|()| self.interface.add(&items, Required::Nothing));
        if let Err(failure) = outcome {
            tracing::warn!("cannot roll back a change that failed: {failure}");
        }
        self.interface.prune(&items);
    }

    fn update_control_thread(
        &mut self,
        neighbours: &NeighbourOrder,
        sockets: Option<DiscoverySockets>,
    ) {
        let mut refused = self.send_neighbours(&neighbours.before_settings);
        // The sockets go first, because a link with `discover on` has no carrier without them.
        if let Some(sockets) = sockets {
            self.set_discovery(sockets);
        }
        self.send_settings();
        refused.extend(self.send_neighbours(&neighbours.after_settings));
        self.retry_neighbours(neighbours, &refused);
    }

    /// Sends the saved settings, with their peers and the device's state, to the control thread.
    fn send_settings(&mut self) {
        // Old peers are removed before the credentials change, and new peers are added afterwards.
        // So no peer is ever listed under credentials that were not meant for it.
        let peers = self.resolved.directory.peers(self.settings());
        self.peers.remove_unwanted(&peers, &self.control);
        let applied = self.resolved.applied_settings(self.saved(), &self.interface);
        self.sent_derived.clone_from(&applied.derived);
        self.control.update_link(LinkUpdate::Settings(Box::new(applied)));
        self.peers.add_missing(&peers, &self.control);
        if !self.settings().discover {
            self.set_discovery(DiscoverySockets::default());
        }
        self.send_device_state();
    }

    fn send_device_state(&self) {
        self.control.update_link(LinkUpdate::Device(Box::new(self.interface.info().clone())));
    }

    /// The control thread drops its references to the old sockets first. So the call that closes
    /// them, which can block, runs on this thread.
    fn set_discovery(&mut self, sockets: DiscoverySockets) {
        sockets.log_multicast_failures(&self.discovery);
        self.control.update_link(LinkUpdate::Discovery(sockets.clone()));
        self.discovery = sockets;
    }

    /// Carries out a requested change, given the files that were read for it.
    pub(super) fn apply(&mut self, change: LinkChange, files: LoadedFiles) -> Result<(), Failure> {
        match change {
            LinkChange::Set { changes, up } => {
                if !changes.is_empty() {
                    self.reconcile(self.wanted_by_set(&changes, files)?)?;
                }
                up.map_or(Ok(()), |up| self.set_up(up))
            }
            LinkChange::Reload(_) => self.reconcile(self.wanted_by_reload(files)?),
            LinkChange::Restart { changes, .. } => {
                self.reconcile(self.wanted_by_restart(&changes, files)?)
            }
            LinkChange::AddNeighbour { address, lladdr, replace } => {
                self.add_neighbour(address, lladdr, replace)
            }
            LinkChange::DeleteNeighbour { address, is_known } => {
                self.delete_neighbour(address, is_known)
            }
            LinkChange::AddPeer(endpoint) => self.add_peer(&endpoint),
            LinkChange::DeletePeer(endpoint) => self.delete_peer(&endpoint),
            LinkChange::Delete => Ok(()),
            LinkChange::LoadCredentials => self.take_late_credentials(files.credentials),
        }
    }

    /// Returns whether a change of the device has been rolled back since the last call.
    pub(super) fn take_rollback(&mut self) -> bool {
        std::mem::take(&mut self.has_rolled_back)
    }

    /// Records why the link does not match its watched files, or with `None` that it does.
    pub(super) fn set_config_warning(&mut self, warning: Option<String>) {
        if warning == self.resolved.config_warning {
            return;
        }
        if let Some(warning) = &warning {
            tracing::error!("{warning}");
        }
        self.resolved.config_warning = warning;
        self.send_settings();
    }

    fn set_up(&mut self, up: bool) -> Result<(), Failure> {
        self.interface.set_up(up)?;
        self.send_device_state();
        if up {
            self.await_derived_addresses();
            self.interface.restore(self.store.saved().items());
        }
        Ok(())
    }

    /// Creates the reconciler of a daemon that is starting. [`Self::reconcile`] must be called next.
    pub(super) fn new(
        interface: Interface,
        store: Store,
        resolved: Resolved,
        ports: Vec<Port>,
        control: UpdateSender,
    ) -> Self {
        Self {
            store,
            resolved,
            discovery: DiscoverySockets::default(),
            ports,
            sent_derived: DerivedStatus::default(),
            certificate_fault: None,
            has_rolled_back: false,
            peers: ListedPeers::default(),
            control,
            interface,
        }
    }

    /// Saves the last addresses of the host names, and returns what the daemon needs for its exit.
    pub(super) fn close(self) -> StoppedLink {
        let has_credentials = self.settings().has_credentials();
        let credentials = self.resolved.credentials.ok().filter(|_| has_credentials);
        self.store.close(self.resolved.directory.found());
        StoppedLink { interface: self.interface, credentials }
    }

    pub(super) fn interface(&self) -> &Interface {
        &self.interface
    }

    pub(super) fn control(&mut self) -> &mut UpdateSender {
        &mut self.control
    }

    pub(super) fn saved(&self) -> &Saved {
        self.store.saved()
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.store.saved().settings
    }

    pub(super) fn directory(&self) -> &HostTable {
        &self.resolved.directory
    }

    pub(super) fn discovery(&self) -> &DiscoverySockets {
        &self.discovery
    }

    pub(super) fn lacks_sockets(&self) -> bool {
        self.discovery.error.is_some()
    }
}
