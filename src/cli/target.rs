//! Finds the links that a command applies to, and sends requests to their daemons.

use serde::de::DeserializeOwned;

use super::namespaces;
use super::output::print_error;
use crate::api::{Client, Request};
use crate::config::RuntimeFiles;
use crate::netdev::{LinkInfo, Namespace, Netlink};
use crate::util::error::Failure;
use crate::util::shell_quote;

/// A link that a command applies to. It may or may not have a daemon.
pub(super) struct Target {
    info: LinkInfo,
    files: RuntimeFiles,
    /// Whether the command lists other links too, so that an error with this link must not end it.
    is_one_of_many: bool,
    netns: Option<String>,
}

/// Opens a netlink socket in this thread's namespace.
pub(super) fn netlink() -> Result<Netlink, Failure> {
    Netlink::open().map_err(Failure::cannot("open a netlink socket"))
}

impl Target {
    /// The link with this name in this thread's namespace.
    pub(super) fn named(name: &str) -> Result<Self, Failure> {
        let netlink = netlink()?;
        let lookup_failed = Failure::cannot(format!("look up {name}"));
        let info = match netlink.index(name).map_err(&lookup_failed)? {
            Some(index) => netlink.link(index).map_err(&lookup_failed)?,
            None => None,
        };
        let Some(info) = info else {
            return Err(Failure::mistake(format!(
                "there is no device {name}; see `ibtun link show`, or give its namespace with -n"
            )));
        };
        let files = RuntimeFiles::of(&netlink, info.index)?;
        if !files.exist() {
            return Err(Failure::mistake(format!(
                "{name} is not an ibtun link; see `ibtun link show`"
            )));
        }
        Ok(Self { info, files, is_one_of_many: false, netns: None })
    }

    /// The link with this name, or without a name all links, in this thread's namespace.
    pub(super) fn select(name: Option<&str>) -> Result<Vec<Self>, Failure> {
        if let Some(name) = name {
            return Ok(vec![Self::named(name)?]);
        }
        let netlink = netlink()?;
        let all_files = RuntimeFiles::all(&netlink)?;
        let is_one_of_many = all_files.len() > 1;
        let mut targets = Vec::new();
        for files in all_files {
            // The files of a deleted device may still exist.
            let info = netlink.link(files.index()).map_err(Failure::cannot("look up a device"))?;
            if let Some(info) = info {
                targets.push(Self { info, files, is_one_of_many, netns: None });
            }
        }
        Ok(targets)
    }

    /// Like [`Self::select`], but with `all_namespaces` this searches every namespace.
    pub(super) fn select_in(
        name: Option<&str>,
        all_namespaces: bool,
    ) -> Result<Vec<Self>, Failure> {
        if !all_namespaces {
            return Self::select(name);
        }
        let mut targets = Vec::new();
        for netns in namespaces::with_links()? {
            let found = namespaces::within(netns.as_deref(), || Self::select(None))?;
            for target in found.unwrap_or_default() {
                if name.is_none_or(|name| name == target.info.name) {
                    targets.push(Self { is_one_of_many: true, netns: netns.clone(), ..target });
                }
            }
        }
        match name {
            Some(name) if targets.is_empty() => Err(Failure::mistake(format!(
                "no namespace has a link named {name}; see `ibtun -all link`"
            ))),
            _ => Ok(targets),
        }
    }

    /// The state of the device at the time when the link was found.
    pub(super) fn info(&self) -> &LinkInfo {
        &self.info
    }

    pub(super) fn files(&self) -> &RuntimeFiles {
        &self.files
    }

    /// The link's namespace, if `-all` found the link outside this thread's namespace.
    pub(super) fn netns(&self) -> Option<&str> {
        self.netns.as_deref()
    }

    pub(super) fn client(&self) -> Client<'_> {
        Client::new(&self.files, &self.info.name)
    }

    /// The namespace of the daemon, which is also that of the underlay. Returns `None` if there is
    /// no daemon, or if this user may not open its namespace.
    pub(super) fn daemon_namespace(&self) -> Result<Option<Namespace>, Failure> {
        let pid = self.client().pid()?;
        Ok(pid.and_then(|pid| Namespace::open(&format!("/proc/{pid}/ns/net")).ok()))
    }

    /// Sends a request, and returns the answer. Returns `None` if the link has no daemon.
    pub(super) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>, Failure> {
        self.client().ask(request)
    }

    /// Like [`Self::ask`], but it is an error if the link has no daemon.
    pub(super) fn ask_or_fail<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Failure> {
        let name = &self.info.name;
        self.ask(request)?.ok_or_else(|| {
            Failure::refused(format!(
                "{name} has no daemon; start one with `ibtun link add {}`",
                shell_quote::new_link(name)
            ))
        })
    }

    /// Like [`Self::ask`], but in a listing of several links, an error is printed and the link is
    /// treated as having no daemon.
    pub(super) fn ask_for_listing<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<Option<T>, Failure> {
        self.skip_on_error(self.ask(request)).map(Option::flatten)
    }

    /// In a listing of several links, prints an error and returns `None`, so that one broken link
    /// does not hide the others. If this is the only link, the error is returned.
    pub(super) fn skip_on_error<T>(
        &self,
        result: Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        match result {
            Err(failure) if self.is_one_of_many => {
                print_error(failure);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
