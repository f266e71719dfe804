//! The error that a command or the daemon reports to the user.

use std::fmt::Display;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};

const SEE_HELP: &str = "see `ibtun help`";
/// Longer words get no spelling suggestion, because comparing them with each known word would be
/// slow.
const LONGEST_MISSPELLING: usize = 32;

/// A message of one line that says what failed and what to do, and an exit status.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The exit status.
    pub status: u8,
    /// The message.
    pub message: String,
}

impl Failure {
    /// An error with exit status 1: the command is wrong, or the device does not exist.
    pub fn mistake(message: impl Display) -> Self {
        Self { status: 1, message: message.to_string() }
    }

    /// An error with exit status 2: the daemon or the system refused the operation.
    pub fn refused(message: impl Display) -> Self {
        Self { status: 2, message: message.to_string() }
    }

    /// The error for a word that is not a valid `kind`. It suggests the closest of the `known`
    /// words.
    pub fn unknown<'a>(word: &str, kind: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let distance = |it: &str| strsim::osa_distance(word, it);
        let close = known.into_iter().filter(|it| {
            (3..=LONGEST_MISSPELLING).contains(&word.len())
                && (distance(it) <= (word.len() / 3).min(3) || it.starts_with(word))
        });
        Self::mistake(match close.min_by_key(|it| distance(it)) {
            Some(meant) => format!("{word:?} is not {kind}; did you mean `{meant}`?"),
            None => format!("{word:?} is not {kind}; {SEE_HELP}"),
        })
    }

    /// A syntax error in a command. The message points to the help.
    pub fn usage(what: impl Display) -> Self {
        Self::mistake(format!("{what}; {SEE_HELP}"))
    }

    /// If the message points to the general help, makes it point to the help on `object`.
    #[must_use]
    pub fn with_help_on(mut self, object: &str) -> Self {
        if let Some(what) = self.message.strip_suffix(SEE_HELP) {
            self.message = format!("{what}see `ibtun {object} help`");
        }
        self
    }

    /// The link has no such neighbour.
    pub fn no_neighbour(link: &str, address: IpAddr) -> Self {
        Self::refused(format!("{link} has no neighbour {address}; see `ibtun neigh show`"))
    }

    /// For `map_err`: reports a system error during `step`.
    pub fn cannot(step: impl Display) -> impl Fn(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::PermissionDenied => Self::refused(format!(
                "no permission to {step}; run as root, for example with sudo"
            )),
            _ => Self::refused(format!("cannot {step}: {error}")),
        }
    }

    /// For `map_err`: reports a system error during an operation on a file.
    pub fn cannot_use(verb: &str, path: &Path) -> impl Fn(io::Error) -> Self + use<> {
        Self::cannot(format!("{verb} {path:?}"))
    }

    /// For `map_err`: reports that a network namespace cannot be opened or entered.
    pub fn namespace(which: &str) -> impl Fn(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::InvalidInput => {
                Self::mistake(format!("{which:?} is not a network namespace; see `ip netns list`"))
            }
            _ => Self::cannot(format!("enter the namespace {which:?}"))(error),
        }
    }
}
