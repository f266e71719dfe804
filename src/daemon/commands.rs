//! What the daemon does for each request.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::limits;
use super::run::Daemon;
use crate::api::{Answer, Event, Request};
use crate::config::Changes;
use crate::control::NeighbourError;
use crate::fabric::{HostFabric, OpenError};
use crate::failure::Failure;
use crate::netdev::{Netlink, port_of};

/// A ping ends before its client gives up.
const LONGEST_PING: Duration = Duration::from_secs(8);

impl From<NeighbourError> for Failure {
    fn from(error: NeighbourError) -> Self {
        match error {
            NeighbourError::Full(..) => Self::refused(error),
            _ => Self::mistake(error),
        }
    }
}

impl<F: HostFabric> Daemon<F> {
    pub(super) fn answer(
        &mut self,
        request: Request,
        ticket: u64,
        now: Instant,
    ) -> Result<Answer, Failure> {
        let (name, port) = (self.interface.info.name.clone(), self.saved.settings.port);
        let mut answer = Value::Null;
        match request {
            Request::ShowLink => answer = json!(self.link_status(now)),
            Request::ShowNeighbours => {
                answer = json!(self.link.neighbours(now).collect::<Vec<_>>());
            }
            Request::ShowPeers => answer = json!(self.peer_status(now)),
            Request::Monitor => return Ok(Answer::Stream(Event::now(&name, self.link_event()))),
            Request::SetLink { changes, up } => self.set_link(&changes, up, now)?,
            Request::Reload { file } => {
                if file.is_none()
                    && self.saved.config.is_none()
                    && self.saved.settings.key_file.is_none()
                {
                    return Err(Failure::refused(format!(
                        "{name} has no config file; write one with `ibtun link showconf {name}`, \
                         and give it with `ibtun link reload {name} config FILE`"
                    )));
                }
                self.apply_live(self.reread(file.as_deref())?, true, now)?;
            }
            Request::Restart { changes } => self.restart(&changes, now)?,
            Request::AddNeighbour { address, endpoint, replace } => {
                if !replace && self.saved.neighbours.contains_key(&address) {
                    return Err(Failure::refused(format!(
                        "{name} has the neighbour {address} already; use `neigh replace`"
                    )));
                }
                let endpoint = endpoint.or_port(port);
                self.saved.check_for_mix_up(address, endpoint.ip()).map_err(Failure::mistake)?;
                self.set_neighbour(address, Some(endpoint), now)?;
            }
            Request::DeleteNeighbour { address } => {
                self.link
                    .neighbour(address, now)
                    .ok_or_else(|| Failure::no_neighbour(&name, address))?;
                self.set_neighbour(address, None, now)?;
            }
            Request::FlushNeighbours => self.link.flush_neighbours(now),
            Request::ResetPeer { endpoint } => {
                let endpoint = endpoint.or_port(port);
                if !self.link.reset_peer(endpoint, now) {
                    return Err(Failure::refused(format!(
                        "{name} has no peer {endpoint}; see `ibtun peer show`"
                    )));
                }
            }
            Request::PingPeer { endpoint } => {
                if self.carrier != Some(true) {
                    let why = self.waiting_for().unwrap_or_else(|| "it is starting".into());
                    return Err(Failure::refused(format!("{name} has no carrier: {why}")));
                }
                let deadline = now + self.saved.settings.config().peer_timeout.min(LONGEST_PING);
                self.link.ping(endpoint.or_port(port), ticket, deadline, now)?;
                return Ok(Answer::Later);
            }
        }
        Ok(Answer::Now(answer))
    }

    fn set_link(
        &mut self,
        changes: &Changes,
        up: Option<bool>,
        now: Instant,
    ) -> Result<(), Failure> {
        if !changes.is_empty() {
            let rekey = changes.iter().any(|(name, _)| name == "key-file");
            self.apply_live(self.saved.changed(changes)?, rekey, now)?;
        }
        if let Some(up) = up {
            self.interface.set_up(up)?;
            self.interface.refresh();
            self.interface
                .restore(&self.saved)
                .unwrap_or_else(|failure| tracing::warn!("{failure}"));
        }
        Ok(())
    }

    /// Saves what the next daemon is to start with, if it could.
    fn restart(&mut self, changes: &Changes, now: Instant) -> Result<(), Failure> {
        let new =
            if changes.is_empty() { self.reread(None)? } else { self.saved.changed(changes)? };
        new.link(0)?;
        limits::check(&new.settings)?;
        if new.settings.local != self.saved.settings.local {
            let port = Netlink::open().and_then(|netlink| port_of(&netlink, new.settings.local));
            let port = port.map_err(Failure::cannot("list the addresses"))?;
            port.ok_or_else(|| Failure::refused(OpenError::NotLocal(new.settings.local)))?;
        }
        self.apply(new, true, now)?;
        self.restarts = true;
        Ok(())
    }

    fn set_neighbour(
        &mut self,
        address: IpAddr,
        endpoint: Option<SocketAddr>,
        now: Instant,
    ) -> Result<(), Failure> {
        self.link.set_neighbour(address, endpoint, now)?;
        let old = self.saved.set_neighbour(address, endpoint);
        self.interface.files.save(&self.saved).inspect_err(|_| {
            self.saved.set_neighbour(address, old);
            // It passed the same checks before.
            let _ = self.link.set_neighbour(address, old, now);
        })
    }
}
