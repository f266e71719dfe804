//! What the control thread and the configurator say to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::mpsc;

use super::discovery::Discovery;
use crate::api::MissingAddress;
use crate::config::{Changes, Endpoint, HostName, Saved, Settings};
use crate::control::{Lladdr, NeighbourError, Tenures};
use crate::netdev::{LinkInfo, Port};
use crate::packet::Offloads;
use crate::util::failure::Failure;
use crate::util::mailbox::Post;
use crate::wire::Keys;

/// Who has asked for a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The client with this ticket.
    Client(u64),
    /// SIGHUP.
    Signal,
    /// The configurator, which lacks the link's keys.
    Itself,
}

/// A change to a link.
pub(super) enum Change {
    Set {
        changes: Changes,
        up: Option<bool>,
    },
    /// Read this config file, or else the link's own, and the key file.
    Reload(Option<PathBuf>),
    /// With these settings, or with this config file. With neither, the link's own file is read.
    Restart(Changes, Option<PathBuf>),
    AddNeighbour {
        address: IpAddr,
        lladdr: Lladdr<Endpoint>,
        replace: bool,
    },
    /// And whether the control thread has it.
    DeleteNeighbour(IpAddr, bool),
    AddPeer(Endpoint),
    DeletePeer(Endpoint),
    /// End the link. It is for one whose device is not to be deleted.
    Delete,
    /// Read the key file, which could not be read at the start.
    LoadKeys,
}

/// The files that were read for a change.
#[derive(Default)]
pub(super) struct Loaded {
    pub config: Option<Saved>,
    /// A key file, and its keys.
    pub keys: Option<(PathBuf, Keys)>,
}

/// To the configurator.
pub(super) enum Task {
    /// The answer is [`Update::Done`].
    Change(Origin, Change),
    /// The reading with this number has ended.
    Loaded(u64, Box<Result<Loaded, Failure>>),
    /// The link's addresses are on these ports now, and whether some `local` or `standby` has none.
    Underlay(Vec<Port>, bool),
    /// The lookup of this name has ended.
    LookedUp(HostName, Result<Vec<IpAddr>, String>),
    /// The peer at this address, which was found by a name, cannot be reached.
    Unreached(IpAddr),
    /// An endpoint was refused as not listed. It may be the new address of a name.
    Unlisted,
    /// The member at this endpoint took a derived address before this link did.
    AddressLost(IpAddr, SocketAddr),
    /// Finish the change that is under way, and drop the others.
    Stop,
}

/// The settings that are in force, and what has come of them.
pub(super) struct Applied {
    pub settings: Settings,
    pub config: Option<PathBuf>,
    /// Or why the key file could not be read.
    pub keys: Result<Keys, String>,
    pub seeds: Vec<SocketAddr>,
    /// The addresses that names stand for, and why the other names have none.
    pub named_hosts: BTreeSet<IpAddr>,
    pub unresolved: BTreeMap<String, String>,
    pub derived: Derived,
    pub offloads: Offloads,
    /// Whether the device is in the daemon's namespace, where the link could be routed into itself.
    pub shares_namespace: bool,
}

/// How the addresses that the link derives stand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Derived {
    pub tenures: Tenures,
    /// The subnets in which the link has no address. It is not ready while there are any.
    pub missing: Vec<MissingAddress>,
    /// Why it has no MAC address yet. It has no carrier until it has one.
    pub awaited_mac: Option<String>,
}

/// From the configurator. Each is a bounded amount of work.
pub(super) enum Update {
    Settings(Box<Applied>),
    /// Add or replace these permanent neighbours, and delete those that have no endpoint.
    Neighbours(Vec<(IpAddr, Option<Lladdr>)>),
    /// List these peers, or take them off the list.
    Peers(Vec<Lladdr>, bool),
    ForgetPeer(SocketAddr),
    /// Say who is known to have an address, and start or stop asking the members for it.
    FindHolder {
        address: IpAddr,
        asks: bool,
        reply: mpsc::Sender<Sighting>,
    },
    Device(Box<LinkInfo>),
    Discovery(Discovery),
    Done(Origin, Result<(), Failure>),
    /// The next daemon's state is saved. This is the answer to [`Change::Restart`].
    Restart(Origin),
    /// The link, its device or its namespace, as named, has been deleted.
    Deleted(&'static str),
}

/// The answer to [`Update::FindHolder`].
pub(super) enum Sighting {
    /// The link is down or has no carrier.
    Offline,
    Nobody,
    Member(SocketAddr),
}

/// The neighbours or peers of an update that were refused.
pub(super) type Refused = Vec<(IpAddr, NeighbourError)>;

/// An update, and where the configurator waits for the control thread to have taken it.
pub(super) struct Call {
    pub update: Update,
    pub reply: mpsc::Sender<Refused>,
}

/// The configurator's way to the control thread.
pub(super) struct ControlThread(Post<Call>);

impl ControlThread {
    pub(super) fn new(post: Post<Call>) -> Self {
        Self(post)
    }

    /// Waits until the update is made. So the control thread has at most one to deal with in a step.
    /// It takes updates for as long as this exists, even after its loop has ended.
    pub(super) fn call(&self, update: Update) -> Refused {
        let (reply, replied) = mpsc::channel();
        self.0.send(Call { update, reply });
        replied.recv().unwrap_or_default()
    }
}
