//! The options that come before a command, such as `-j`.

use std::net::IpAddr;

use super::Command;
use super::words::{Words, expand};
use crate::util::error::Failure;

/// The options that were given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub(in crate::cli) struct Options {
    pub statistics: bool,
    pub details: bool,
    pub json: bool,
    pub pretty: bool,
    pub brief: bool,
    /// `Some(true)` after `-6`, and `Some(false)` after `-4`.
    pub ipv6: Option<bool>,
    pub netns: Option<String>,
    /// Whether the command applies to the links of every namespace.
    pub all: bool,
    /// Probable mistakes in the command that are no reason to refuse it.
    pub warnings: Vec<String>,
}

impl Options {
    /// Whether `-4` or `-6` lets this address be shown.
    pub(in crate::cli) fn wants(&self, address: IpAddr) -> bool {
        self.ipv6.is_none_or(|ipv6| ipv6 == address.is_ipv6())
    }

    /// Takes the options from the start of the words. Returns a command for `-help` and `-Version`,
    /// which end the parsing.
    pub(super) fn parse(&mut self, words: &mut Words<'_>) -> Result<Option<Command>, Failure> {
        while let Some(word) = words.peek().filter(|word| word.starts_with('-') && word.len() > 1) {
            words.next();
            // `--json` means the same as `-json`.
            let undoubled =
                word.strip_prefix('-').filter(|rest| rest.len() > 1 && rest.starts_with('-'));
            let flag = expand(undoubled.unwrap_or(word), "an option", FLAGS, |flag| flag.names)?;
            match flag.effect {
                Effect::Set(set) => set(self),
                Effect::Netns => self.netns = Some(words.single_value("-n")?.into()),
                Effect::Version => return Ok(Some(Command::Version)),
                Effect::Help => return Ok(Some(Command::Help("help"))),
            }
        }
        Ok(None)
    }
}

/// The description of one option.
pub(in crate::cli) struct Flag {
    /// Its full name, followed by any other spellings.
    names: &'static [&'static str],
    /// How the documentation writes it, with the optional letters in brackets.
    pub syntax: &'static str,
    pub summary: &'static str,
    effect: Effect,
}

enum Effect {
    Set(fn(&mut Options)),
    Netns,
    Version,
    Help,
}

pub(in crate::cli) const FLAGS: &[Flag] = &[
    Flag {
        names: &["-statistics", "-stats"],
        syntax: "-s[tatistics]",
        summary: "Add counters. Text output leaves out those that are zero.",
        effect: Effect::Set(|options| options.statistics = true),
    },
    Flag {
        names: &["-details"],
        syntax: "-d[etails]",
        summary: "Add details.",
        effect: Effect::Set(|options| options.details = true),
    },
    Flag {
        names: &["-json"],
        syntax: "-j[son]",
        summary: "Print JSON.",
        effect: Effect::Set(|options| options.json = true),
    },
    Flag {
        names: &["-pretty"],
        syntax: "-p[retty]",
        summary: "Indent the JSON.",
        effect: Effect::Set(|options| options.pretty = true),
    },
    Flag {
        names: &["-brief"],
        syntax: "-br[ief]",
        summary: "Print one line for each link or peer.",
        effect: Effect::Set(|options| options.brief = true),
    },
    Flag {
        names: &["-4"],
        syntax: "-4",
        summary: "Show only IPv4 neighbours and peers.",
        effect: Effect::Set(|options| options.ipv6 = Some(false)),
    },
    Flag {
        names: &["-6"],
        syntax: "-6",
        summary: "Show only IPv6 neighbours and peers.",
        effect: Effect::Set(|options| options.ipv6 = Some(true)),
    },
    Flag {
        names: &["-netns"],
        syntax: "-n[etns] NETNS",
        summary: "Run in that network namespace.",
        effect: Effect::Netns,
    },
    Flag {
        names: &["-all"],
        syntax: "-a[ll]",
        summary: "Include the links of every namespace, in `link show`, `metrics`, `monitor` and `doctor`.",
        effect: Effect::Set(|options| options.all = true),
    },
    Flag {
        names: &["-Version", "-version"],
        syntax: "-V[ersion]",
        summary: "Print the version.",
        effect: Effect::Version,
    },
    Flag { names: &["-help"], syntax: "-h[elp]", summary: "Print help.", effect: Effect::Help },
];
