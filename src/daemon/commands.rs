//! What the daemon does for each request.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use serde_json::{Value, json};

use super::run::Daemon;
use super::{Changes, Failure, Request};
use crate::control::NeighbourError;
use crate::fabric::System;

impl<F: System> Daemon<F> {
    pub(super) fn answer(&mut self, request: Request, now: Instant) -> Result<Value, Failure> {
        let (name, port) = (self.interface.info.name.clone(), self.settings.port);
        match request {
            Request::ShowLink => return Ok(json!(self.link_status())),
            Request::ShowNeighbours => {
                return Ok(json!(self.link.neighbours().collect::<Vec<_>>()));
            }
            Request::ShowPeers => return Ok(json!(self.peer_status(now))),
            Request::SetLink { changes, up } => self.set_link(&changes, up, now)?,
            Request::AddNeighbour { address, endpoint, replace } => {
                if !replace && self.link.neighbour(address).is_some() {
                    return Err(Failure::refused(format!(
                        "{name} has the neighbour {address} already; use `neigh replace`"
                    )));
                }
                let endpoint = endpoint.or_port(port);
                self.check_for_mix_up(address, endpoint.ip())?;
                self.set_neighbour(address, Some(endpoint), now)?;
            }
            Request::DeleteNeighbour { address } => {
                self.link
                    .neighbour(address)
                    .ok_or_else(|| Failure::no_neighbour(&name, address))?;
                self.set_neighbour(address, None, now)?;
            }
            // It removes learnt neighbours, and all of them are permanent.
            Request::FlushNeighbours => {}
            Request::ResetPeer { endpoint } => {
                let endpoint = endpoint.or_port(port);
                if !self.link.reset_peer(endpoint, now) {
                    return Err(Failure::refused(format!(
                        "{name} has no peer {endpoint}; see `ibtun peer show`"
                    )));
                }
            }
        }
        Ok(Value::Null)
    }

    fn set_link(
        &mut self,
        changes: &Changes,
        up: Option<bool>,
        now: Instant,
    ) -> Result<(), Failure> {
        if !changes.is_empty() {
            let new = self.settings.changed(changes)?;
            if let Some(setting) = self.settings.needs_restart(&new) {
                return Err(Failure::refused(format!(
                    "`{setting}` cannot change while the link runs; stop its daemon with \
                     `kill {}`, and give the new value to `ibtun link add`",
                    std::process::id()
                )));
            }
            let old = std::mem::replace(&mut self.settings, new);
            let applied = self.interface.configure(&old.address, &self.settings);
            if let Err(failure) = applied.and_then(|()| self.save()) {
                let tried = std::mem::replace(&mut self.settings, old);
                if let Err(failure) = self.interface.configure(&tried.address, &self.settings) {
                    tracing::warn!("cannot undo a change that failed: {failure}");
                }
                return Err(failure);
            }
            self.spread_settings(now);
        }
        if let Some(up) = up {
            self.interface.set_up(up)?;
        }
        self.interface.refresh();
        Ok(())
    }

    /// Catches an address inside the link that is given for one underneath, or for a peer's.
    fn check_for_mix_up(&self, address: IpAddr, underlay: IpAddr) -> Result<(), Failure> {
        let own = &self.settings.address;
        if own.iter().any(|net| net.addr() == address) {
            return Err(Failure::mistake(format!(
                "{address} is this link's own address; give the peer's"
            )));
        }
        if self.interface.namespace.path().is_none()
            && own.iter().any(|net| net.contains(&underlay))
        {
            return Err(Failure::mistake(format!(
                "{underlay} is inside this link; give `lladdr` the peer's `local` address"
            )));
        }
        Ok(())
    }

    fn set_neighbour(
        &mut self,
        address: IpAddr,
        endpoint: Option<SocketAddr>,
        now: Instant,
    ) -> Result<(), Failure> {
        let old = self.link.neighbour(address);
        self.link.set_neighbour(address, endpoint, now).map_err(|error| match error {
            NeighbourError::Full(..) => Failure::refused(error),
            _ => Failure::mistake(error),
        })?;
        self.save().inspect_err(|_| drop(self.link.set_neighbour(address, old, now)))
    }
}
