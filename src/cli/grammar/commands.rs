//! Every command. The parser, `ibtun help`, the man page and the bash completion all read this table.
//!
//! To add a command, declare it here, give it a variant of [`Command`], and handle that variant where
//! commands are run. Then regenerate the files under `packaging/`:
//!
//! ```sh
//! IBTUN_REGENERATE=1 cargo test --lib generated_files
//! ```
//!
//! An abbreviation means the first object or verb that begins with it. So the order matters, and a new
//! entry belongs after the existing ones that begin with the same letter.

use super::words::Words;
use super::{Command, arguments};
use crate::cli::commands::cert::CertCommand;
use crate::config::{Mutability, Setting};
use crate::util::error::Failure;

/// The first word of a command, such as `link`. Each object has a page of help.
pub(in crate::cli) struct Object {
    /// Its name, followed by any other spellings.
    pub names: &'static [&'static str],
    /// One line for the main page of help.
    pub summary: &'static str,
    /// Paragraphs that follow its commands in the help and the man page.
    pub notes: &'static str,
    pub verbs: &'static [Verb],
}

/// One command of an object, such as `add`.
pub(in crate::cli) struct Verb {
    /// Its name, followed by any other spellings. It has none if the arguments follow the object directly.
    pub names: &'static [&'static str],
    /// The syntax of its arguments. Words in lower case are keywords, which the shell completes.
    pub arguments: &'static str,
    pub summary: &'static str,
    /// The settings that the help lists for it, and that the shell offers for `SETTING`.
    pub settings: SettingSet,
    /// Parses the arguments. It leaves any words that it does not expect.
    pub(super) parse: fn(&mut Words<'_>) -> Result<Command, Failure>,
}

/// The settings that apply to a command.
#[derive(Clone, Copy)]
pub(in crate::cli) enum SettingSet {
    /// Those with at least this mutability.
    AtLeast(Mutability),
    /// Those with these names.
    Only(&'static [&'static str]),
}

impl Object {
    pub(in crate::cli) fn name(&self) -> &'static str {
        self.names.first().copied().unwrap_or_default()
    }
}

impl Verb {
    pub(in crate::cli) fn name(&self) -> &'static str {
        self.names.first().copied().unwrap_or_default()
    }
}

impl SettingSet {
    pub(in crate::cli) fn contains(self, setting: &Setting) -> bool {
        match self {
            Self::AtLeast(mutability) => setting.mutability >= mutability,
            Self::Only(names) => names.contains(&setting.name),
        }
    }
}

const NO_SETTINGS: SettingSet = SettingSet::Only(&[]);
const ALL_SETTINGS: SettingSet = SettingSet::AtLeast(Mutability::Fixed);
pub(super) const SELFTEST_SETTINGS: &[&str] =
    &["local", "fabric", "receive", "queues", "txring", "rxring"];
pub(super) const DOCTOR_SETTINGS: &[&str] =
    &["local", "address", "key-file", "tls-ca", "tls-cert", "tls-key", "tls-crl"];
/// The names of the verb that is meant if none is given.
pub(super) const SHOW: &[&str] = &["show", "list", "ls", "lst"];
const DELETE: &[&str] = &["del", "delete"];

pub(in crate::cli) const OBJECTS: &[Object] = &[
    Object {
        names: &["link"],
        summary: "Add, change, show and delete links.",
        notes: include_str!("../help/link.txt"),
        verbs: LINK,
    },
    Object {
        names: &["neigh", "neighbour", "neighbor"],
        summary: "Show and change which peer has each IP address.",
        notes: include_str!("../help/neigh.txt"),
        verbs: NEIGH,
    },
    Object {
        names: &["peer"],
        summary: "Show, add and test the other links that a link talks to.",
        notes: include_str!("../help/peer.txt"),
        verbs: PEER,
    },
    Object {
        names: &["fdb"],
        summary: "Show or flush the MAC addresses learned in Ethernet mode.",
        notes: include_str!("../help/fdb.txt"),
        verbs: FDB,
    },
    Object {
        names: &["daemon"],
        summary: "Run a link's daemon in the foreground.",
        notes: "",
        verbs: &[Verb {
            names: &[],
            arguments: "[name] NAME {local ADDR [SETTING...] | config FILE [watch]}",
            summary: "Run the daemon in the foreground, and bring the link up. With `watch`, apply the \
                config file and the key file whenever they change, unless they have a mistake.",
            settings: ALL_SETTINGS,
            parse: arguments::daemon,
        }],
    },
    Object {
        names: &["doctor"],
        summary: "Find what is wrong, and print how to fix it.",
        notes: include_str!("../help/doctor.txt"),
        verbs: &[Verb {
            names: &[],
            arguments: "[dev NAME | {local ADDR}... [SETTING...] | config FILE]",
            summary: "Check this host and each of its links, or only the named link. With `local` \
                or `config`, check whether this host is ready for a new link with those settings.",
            settings: SettingSet::Only(DOCTOR_SETTINGS),
            parse: arguments::doctor,
        }],
    },
    Object {
        names: &["selftest"],
        summary: "Test this host's adapter, and print a verdict.",
        notes: include_str!("../help/selftest.txt"),
        verbs: &[Verb {
            names: &[],
            arguments: "[local ADDR] [SETTING...]",
            summary: "Run two temporary links on this host over its adapter, for under a minute.",
            settings: SettingSet::Only(SELFTEST_SETTINGS),
            parse: arguments::selftest,
        }],
    },
    Object {
        names: &["monitor"],
        summary: "Print events as they happen.",
        notes: "",
        verbs: &[Verb {
            names: &[],
            arguments: "[dev NAME]",
            summary: "Print a line for each event of every link, or of the named link.",
            settings: NO_SETTINGS,
            parse: |words| Ok(Command::Monitor(words.optional_device()?)),
        }],
    },
    Object {
        names: &["metrics"],
        summary: "Print counters for Prometheus, or serve them over HTTP.",
        notes: "",
        verbs: &[
            Verb {
                names: &[],
                arguments: "[dev NAME]",
                summary: "Print the counters of every link, or of the named link, for Prometheus.",
                settings: NO_SETTINGS,
                parse: |words| Ok(Command::Metrics(words.optional_device()?)),
            },
            Verb {
                names: &["listen"],
                arguments: "ADDR:PORT",
                summary: "Serve the counters of every link over HTTP at /metrics, in the foreground. \
                    The page /healthz says whether every link's daemon answers.",
                settings: NO_SETTINGS,
                parse: arguments::serve_metrics,
            },
        ],
    },
    Object {
        names: &["config"],
        summary: "Check a config file.",
        notes: include_str!("../help/config.txt"),
        verbs: &[Verb {
            names: &["check"],
            arguments: "FILE",
            summary: "Check a config file, and the keys and certificates that it names.",
            settings: ALL_SETTINGS,
            parse: |words| Ok(Command::CheckConfig(words.require("the file")?.into())),
        }],
    },
    Object {
        names: &["cert"],
        summary: "Make a certificate authority, and issue or revoke certificates.",
        notes: include_str!("../help/cert.txt"),
        verbs: CERT,
    },
    Object {
        names: &["genkey"],
        summary: "Print a new secret for a key file.",
        notes: "",
        verbs: &[Verb {
            names: &[],
            arguments: "",
            summary: "Print a new random secret, for the file that `key-file` names.",
            settings: NO_SETTINGS,
            parse: |_| Ok(Command::GenerateKey),
        }],
    },
    Object {
        names: &["help"],
        summary: "Print this page, or the page of one object.",
        notes: "",
        verbs: &[Verb {
            names: &[],
            arguments: "[OBJECT]",
            summary: "Print the list of objects, or the commands of one object.",
            settings: NO_SETTINGS,
            parse: super::help_topic,
        }],
    },
];

const LINK: &[Verb] = &[
    Verb {
        names: &["add"],
        arguments: "[name] NAME {local ADDR [SETTING...] | config FILE} [up]",
        summary: "Create a link and start its daemon. Return when the daemon is ready, or with its error.",
        settings: ALL_SETTINGS,
        parse: |words| {
            let link = arguments::new_link(words)?;
            Ok(Command::AddLink(link.launch, link.up == Some(true)))
        },
    },
    Verb {
        names: &["ensure"],
        arguments: "[name] NAME {local ADDR [SETTING...] | config FILE} [up]",
        summary: "Add the link, or change a running link to match, with a restart if one is needed. \
            Print `changed` if anything has changed.",
        settings: ALL_SETTINGS,
        parse: |words| {
            let link = arguments::new_link(words)?;
            Ok(Command::EnsureLink(link.launch, link.up))
        },
    },
    Verb {
        names: &["set"],
        arguments: "[dev] NAME {up | down | SETTING}...",
        summary: "Change a running link. Either all of the changes are made, or none.",
        settings: SettingSet::AtLeast(Mutability::Live),
        parse: arguments::set_link,
    },
    Verb {
        names: DELETE,
        arguments: "[dev] NAME",
        summary: "Stop the daemon, and remove the device and the link's run-time files.",
        settings: NO_SETTINGS,
        parse: |words| Ok(Command::DeleteLink(words.device()?)),
    },
    Verb {
        names: SHOW,
        arguments: "[[dev] NAME] [up]",
        summary: "Show every link, the named link, or the links that are up.",
        settings: NO_SETTINGS,
        parse: arguments::show_links,
    },
    Verb {
        names: &["showconf"],
        arguments: "[dev] NAME",
        summary: "Print the link as a config file. With -br, leave out the defaults.",
        settings: NO_SETTINGS,
        parse: |words| Ok(Command::ShowConfig(words.device()?)),
    },
    Verb {
        names: &["reload"],
        arguments: "[dev] NAME [config FILE]",
        summary: "Read the link's config, key and certificate files again, or switch to another config file.",
        settings: NO_SETTINGS,
        parse: |words| {
            Ok(Command::Reload(words.device()?, words.option("config")?.map(Into::into)))
        },
    },
    Verb {
        names: &["restart"],
        arguments: "[dev] NAME [SETTING...]",
        summary: "Replace the daemon with the installed program, and keep the device.",
        settings: SettingSet::AtLeast(Mutability::Restart),
        parse: arguments::restart_link,
    },
    Verb {
        names: &["wait"],
        arguments: "[dev] NAME [timeout SECONDS]",
        summary: "Wait until the link has carrier and its addresses. The device must exist.",
        settings: NO_SETTINGS,
        parse: arguments::wait_for_link,
    },
];

const NEIGH: &[Verb] = &[
    Verb {
        names: &["add"],
        arguments: "ADDR {lladdr ENDPOINT}... dev NAME",
        summary: "Add a permanent neighbour entry.",
        settings: NO_SETTINGS,
        parse: |words| arguments::add_neighbour(words, false),
    },
    Verb {
        names: &["replace", "change"],
        arguments: "ADDR {lladdr ENDPOINT}... dev NAME",
        summary: "Add a permanent neighbour entry, or replace the existing one.",
        settings: NO_SETTINGS,
        parse: |words| arguments::add_neighbour(words, true),
    },
    Verb {
        names: DELETE,
        arguments: "ADDR dev NAME",
        summary: "Delete a neighbour entry.",
        settings: NO_SETTINGS,
        parse: arguments::delete_neighbour,
    },
    Verb {
        names: &["get"],
        arguments: "ADDR dev NAME",
        summary: "Show the neighbour entry of one address.",
        settings: NO_SETTINGS,
        parse: arguments::get_neighbour,
    },
    Verb {
        names: SHOW,
        arguments: "[ADDR] [dev NAME]",
        summary: "List the neighbour entries.",
        settings: NO_SETTINGS,
        parse: arguments::show_neighbours,
    },
    Verb {
        names: &["flush"],
        arguments: "dev NAME",
        summary: "Delete the learned entries. Permanent entries stay.",
        settings: NO_SETTINGS,
        parse: arguments::flush_neighbours,
    },
];

const PEER: &[Verb] = &[
    Verb {
        names: SHOW,
        arguments: "[PEER] [dev NAME]",
        summary: "Show every peer or one peer, with its addresses, certificate, paths and last error.",
        settings: NO_SETTINGS,
        parse: arguments::show_peers,
    },
    Verb {
        names: &["add"],
        arguments: "ENDPOINT dev NAME",
        summary: "Add a member that needs no neighbour entry to the `peer` setting.",
        settings: NO_SETTINGS,
        parse: arguments::add_peer,
    },
    Verb {
        names: DELETE,
        arguments: "PEER dev NAME",
        summary: "Remove a member from the `peer` setting, or forget a discovered one.",
        settings: NO_SETTINGS,
        parse: arguments::delete_peer,
    },
    Verb {
        names: &["reset"],
        arguments: "PEER dev NAME",
        summary: "Destroy the rings to a peer. The link reconnects when it has packets to send.",
        settings: NO_SETTINGS,
        parse: arguments::reset_peer,
    },
    Verb {
        names: &["ping"],
        arguments: "{PEER | ENDPOINT} dev NAME [size BYTES]",
        summary: "Try a handshake with a peer, and say why it fails. With `size`, also send a message \
            of that many bytes.",
        settings: NO_SETTINGS,
        parse: arguments::ping_peer,
    },
];

const CERT: &[Verb] = &[
    Verb {
        names: &["init"],
        arguments: "DIR",
        summary: "Make a certificate authority in a directory.",
        settings: NO_SETTINGS,
        parse: |words| {
            Ok(Command::Cert(CertCommand::Init { dir: words.require("the directory")?.into() }))
        },
    },
    Verb {
        names: &["issue"],
        arguments: "NAME {address ADDR}... ca DIR [days N]",
        summary: "Write a host's certificate to DIR/NAME.crt, and its private key to DIR/NAME.key.",
        settings: NO_SETTINGS,
        parse: arguments::issue_certificate,
    },
    Verb {
        names: &["revoke"],
        arguments: "NAME ca DIR",
        summary: "Add a host's certificate to the revocation list DIR/ca.crl.",
        settings: NO_SETTINGS,
        parse: arguments::revoke_certificate,
    },
    Verb {
        names: &["show"],
        arguments: "FILE",
        summary: "Print the name, the addresses and the expiry of a certificate.",
        settings: NO_SETTINGS,
        parse: |words| {
            Ok(Command::Cert(CertCommand::Show { file: words.require("the file")?.into() }))
        },
    },
];

const FDB: &[Verb] = &[
    Verb {
        names: SHOW,
        arguments: "[dev NAME]",
        summary: "List the learned MAC addresses, and the peer that has each.",
        settings: NO_SETTINGS,
        parse: |words| Ok(Command::ShowFdb(words.optional_device()?)),
    },
    Verb {
        names: &["flush"],
        arguments: "[dev NAME]",
        summary: "Forget the learned MAC addresses. They are learned again from traffic.",
        settings: NO_SETTINGS,
        parse: |words| Ok(Command::FlushFdb(words.optional_device()?)),
    },
];
