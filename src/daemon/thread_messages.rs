//! The messages between the control thread and the configurator.
//!
//! The control thread sends a [`Task`] and does not wait. The configurator sends an [`Update`], and
//! waits until the control thread has applied it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::mpsc;

use super::discovery_sockets::DiscoverySockets;
use crate::api::MissingAddress;
use crate::config::credentials::LoadedCredentials;
use crate::config::{Changes, Endpoint, HostName, Saved, Settings};
use crate::control::{Lladdr, NeighbourError, OwnershipTimes};
use crate::netdev::{LinkInfo, Port};
use crate::packet::Offloads;
use crate::util::error::Failure;
use crate::util::mailbox::MailboxSender;
use crate::wire::Credentials;

/// Who asked for a change, and therefore gets its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The client with this ticket.
    Client(u64),
    /// SIGHUP.
    Signal,
    /// The configurator itself, which retries credential files that could not be read.
    Retry,
    /// The configurator itself, which has seen a watched config file or key file change.
    Watch,
    /// The configurator itself, which applies a watched key file alone because the config file was
    /// refused.
    WatchedKey,
}

/// A requested change to a link.
pub(super) enum LinkChange {
    Set {
        changes: Changes,
        up: Option<bool>,
    },
    /// Reads this config file, or else the link's own, and then the credential files.
    Reload(Option<PathBuf>),
    /// With neither changes nor a file, the link's own config file is read.
    Restart {
        changes: Changes,
        file: Option<PathBuf>,
    },
    AddNeighbour {
        address: IpAddr,
        lladdr: Lladdr<Endpoint>,
        replace: bool,
    },
    DeleteNeighbour {
        address: IpAddr,
        /// Whether the control thread has this neighbour, which may be a learned one.
        is_known: bool,
    },
    AddPeer(Endpoint),
    DeletePeer(Endpoint),
    /// Ends the link. This is used when its device must not be deleted.
    Delete,
    /// Reads the credential files, which could not be read at the start.
    LoadCredentials,
}

/// The contents of the files that were read for a change.
#[derive(Default)]
pub(super) struct LoadedFiles {
    pub config: Option<Saved>,
    pub credentials: Option<LoadedCredentials>,
}

/// The result of one periodic read of a watched file.
pub(super) struct WatchedFileRead {
    pub number: u64,
    pub contents: Result<Vec<u8>, String>,
}

/// The addresses of a host name, or why it did not resolve.
pub(super) struct LookupResult {
    pub name: HostName,
    pub addresses: Result<Vec<IpAddr>, String>,
}

/// A message to the configurator.
pub(super) enum Task {
    /// The configurator answers with [`Update::Done`].
    Change(Origin, LinkChange),
    /// The file read with this number has finished.
    FilesRead(u64, Box<Result<LoadedFiles, Failure>>),
    WatchedFileRead(WatchedFileRead),
    /// An underlay address of the link has appeared, disappeared or moved to another port.
    UnderlayChanged {
        ports: Vec<Port>,
        /// Whether some value of `local` or `standby` matches no port.
        lacks_ports: bool,
    },
    LookedUp(LookupResult),
    /// The peer at this address, which a host name resolved to, is unreachable.
    Unreachable(IpAddr),
    /// An endpoint was refused because it is not listed. It may be the new address of a host name.
    UnlistedRefused,
    /// A member took a derived address before this link did.
    AddressLost {
        address: IpAddr,
        member: SocketAddr,
    },
    /// The configurator finishes the change in progress, and discards the others.
    Stop,
}

/// The settings that are in force, and the values that follow from them on this host.
pub(super) struct AppliedSettings {
    pub settings: Settings,
    pub config: Option<PathBuf>,
    /// The credentials, or why their files could not be read.
    pub credentials: Result<Credentials, String>,
    /// Why a `tls-` file that has changed on disk is not in use.
    pub credential_warning: Option<String>,
    /// Why the link does not match its watched files.
    pub config_warning: Option<String>,
    pub seeds: Vec<SocketAddr>,
    /// Every address that one of the link's host names resolves to.
    pub named_hosts: BTreeSet<IpAddr>,
    /// The host names that do not resolve, each with the reason.
    pub unresolved: BTreeMap<String, String>,
    pub derived: DerivedStatus,
    pub offloads: Offloads,
    /// Whether the device is in the daemon's namespace, where the link could be routed into itself.
    pub shares_namespace: bool,
}

/// The status of the addresses that the link derives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct DerivedStatus {
    /// When the link took each of its derived addresses.
    pub taken_at: OwnershipTimes,
    /// The subnets in which the link has no address. The link is not ready while there are any.
    pub missing: Vec<MissingAddress>,
    /// Why the link has no MAC address yet. It has no carrier without one.
    pub awaited_mac: Option<String>,
}

/// A change to one permanent neighbour.
#[derive(Clone)]
pub(super) struct NeighbourChange {
    pub address: IpAddr,
    /// The neighbour's new endpoints, or `None` to delete it.
    pub lladdr: Option<Lladdr>,
}

/// A message to the control thread. Each one takes a bounded amount of work.
pub(super) enum Update {
    /// Changes the running link, or asks it a question.
    Link(LinkUpdate),
    /// The result of a [`Task::Change`].
    Done(Origin, Result<(), Failure>),
    /// The daemon is to restart. After [`LinkChange::Restart`], the next daemon's state is saved. With
    /// [`Origin::Watch`] it is not, and the next daemon tries the config file itself.
    Restart(Origin),
    /// Something has been deleted. The text is "link", "device" or "namespace".
    Deleted(&'static str),
}

/// The updates that the running link itself handles.
pub(super) enum LinkUpdate {
    Settings(Box<AppliedSettings>),
    Neighbours(Vec<NeighbourChange>),
    ListPeers(Vec<Lladdr>),
    UnlistPeers(Vec<Lladdr>),
    ForgetPeer(SocketAddr),
    /// Asks which member is known to have an address.
    FindHolder {
        address: IpAddr,
        /// Whether discovery is to keep asking the members for the address, or to stop.
        asks: bool,
        reply: mpsc::Sender<AddressHolder>,
    },
    Device(Box<LinkInfo>),
    Discovery(DiscoverySockets),
}

/// The answer to [`LinkUpdate::FindHolder`].
pub(super) enum AddressHolder {
    /// The link is down or has no carrier, so it cannot tell.
    Offline,
    Nobody,
    Member(SocketAddr),
}

/// The neighbours or peers of an update that the control thread refused, each with the reason.
pub(super) type Refused = BTreeMap<IpAddr, NeighbourError>;

/// An update, with the channel on which the configurator waits for it to be applied.
pub(super) struct UpdateCall {
    pub update: Update,
    pub reply: mpsc::Sender<Refused>,
}

/// Sends updates to the control thread.
pub(super) struct UpdateSender {
    mailbox: MailboxSender<UpdateCall>,
    /// False while the daemon starts. The sender is then the control thread itself, which cannot
    /// wait for its own reply. It applies the queued updates afterwards.
    waits: bool,
}

impl UpdateSender {
    pub(super) fn new(mailbox: MailboxSender<UpdateCall>) -> Self {
        Self { mailbox, waits: false }
    }

    /// Call this when the sender moves from the control thread to the configurator.
    pub(super) fn wait_for_replies(&mut self) {
        self.waits = true;
    }

    /// Sends an update and waits until it is applied, so that the control thread has at most one
    /// update to handle in each step. That thread accepts updates for as long as this sender
    /// exists, even after its loop has ended.
    pub(super) fn send(&self, update: Update) -> Refused {
        let (reply, replied) = mpsc::channel();
        self.mailbox.send(UpdateCall { update, reply });
        if self.waits { replied.recv().unwrap_or_default() } else { Refused::new() }
    }

    pub(super) fn update_link(&self, update: LinkUpdate) -> Refused {
        self.send(Update::Link(update))
    }
}
