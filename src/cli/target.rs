//! Finding links, and reaching their daemons.

use serde::de::DeserializeOwned;

use super::options::Options;
use super::{namespaces, warnings};
use crate::api::{Client, Request};
use crate::config::Files;
use crate::netdev::{LinkInfo, Namespace, Netlink};
use crate::util::failure::Failure;
use crate::util::shell_quote;

/// A link, with or without a daemon.
pub(super) struct Target {
    info: LinkInfo,
    files: Files,
    is_one_of_many: bool,
    /// Its namespace, if `-all` has found it in another than this thread's.
    netns: Option<String>,
}

pub(super) fn netlink() -> Result<Netlink, Failure> {
    Netlink::open().map_err(Failure::cannot("open a netlink socket"))
}

/// Moves this thread into a namespace.
pub(super) fn enter(which: &str) -> Result<(), Failure> {
    Namespace::open(which).and_then(|it| it.enter()).map_err(Failure::namespace(which))
}

impl Target {
    pub(super) fn info(&self) -> &LinkInfo {
        &self.info
    }

    pub(super) fn files(&self) -> &Files {
        &self.files
    }

    pub(super) fn netns(&self) -> Option<&str> {
        self.netns.as_deref()
    }

    pub(super) fn named(name: &str) -> Result<Self, Failure> {
        let netlink = netlink()?;
        let info =
            netlink.index(name).and_then(|index| index.map_or(Ok(None), |it| netlink.link(it)));
        let info = info.map_err(Failure::cannot(format!("look up {name}")))?.ok_or_else(|| {
            Failure::mistake(format!(
                "there is no device {name}; see `ibtun link show`, or give its namespace with -n"
            ))
        })?;
        let files = Files::of(&netlink, info.index)?;
        if !files.exist() {
            return Err(Failure::mistake(format!(
                "{name} is not an ibtun link; see `ibtun link show`"
            )));
        }
        Ok(Self { info, files, is_one_of_many: false, netns: None })
    }

    /// The link with this name, or all of them.
    pub(super) fn select(name: Option<&str>) -> Result<Vec<Self>, Failure> {
        if let Some(name) = name {
            return Ok(vec![Self::named(name)?]);
        }
        let netlink = netlink()?;
        let all = Files::all(&netlink)?;
        let is_one_of_many = all.len() > 1;
        let found = all.into_iter().filter_map(|files| {
            let info = netlink.link(files.index()).map_err(Failure::cannot("look up a device"));
            Some(info.transpose()?.map(|info| Self { info, files, is_one_of_many, netns: None }))
        });
        found.collect()
    }

    /// The same, in every namespace if the options say so.
    pub(super) fn select_by(name: Option<&str>, options: &Options) -> Result<Vec<Self>, Failure> {
        if !options.all {
            return Self::select(name);
        }
        let mut all = Vec::new();
        for netns in namespaces::with_links()? {
            let found = namespaces::within(netns.as_deref(), || Self::select(None))?;
            let found = found.into_iter().flatten();
            all.extend(found.map(|it| Self { is_one_of_many: true, netns: netns.clone(), ..it }));
        }
        all.retain(|target| name.is_none_or(|name| name == target.info.name));
        match name {
            Some(name) if all.is_empty() => Err(Failure::mistake(format!(
                "no namespace has a link {name}; see `ibtun -all link`"
            ))),
            _ => Ok(all),
        }
    }

    pub(super) fn client(&self) -> Client<'_> {
        Client::new(&self.files, &self.info.name)
    }

    /// The namespace of its daemon and its underlay, if it has a daemon that this user may look at.
    pub(super) fn home(&self) -> Result<Option<Namespace>, Failure> {
        let pid = self.client().pid()?;
        Ok(pid.and_then(|pid| Namespace::open(&format!("/proc/{pid}/ns/net")).ok()))
    }

    /// The daemon's answer, if there is a daemon.
    pub(super) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>, Failure> {
        self.client().ask(request)
    }

    /// The same for a listing, in which a daemon that does not answer must not hide the others.
    pub(super) fn survey<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<Option<T>, Failure> {
        self.tolerate(self.ask(request)).map(Option::flatten)
    }

    /// In a listing of several links, prints a failure that concerns this one and gives `None`.
    pub(super) fn tolerate<T>(&self, result: Result<T, Failure>) -> Result<Option<T>, Failure> {
        match result {
            Err(failure) if self.is_one_of_many => {
                warnings::print_error(failure);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// The daemon's answer, where there must be a daemon.
    pub(super) fn demand<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Failure> {
        let name = &self.info.name;
        self.ask(request)?.ok_or_else(|| {
            Failure::refused(format!(
                "{name} has no daemon; start one with `ibtun link add {}`",
                shell_quote::new_link(name)
            ))
        })
    }
}
