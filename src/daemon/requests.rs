//! What the control thread does for each request: it answers, or hands a change to the
//! configurator and answers once that has taken effect.

use std::time::Instant;

use super::messages::{Change, Origin, Task};
use super::reconfigure::neighbour_failure;
use super::running::RunningLink;
use super::steps::Steps;
use super::{events, status};
use crate::api::{Answer, Event, Request};
use crate::config::Endpoint;
use crate::rail::Rail;
use crate::util::failure::Failure;
use crate::util::mailbox::Post;
use crate::util::shell_quote;
use crate::worker::Fdb;

/// The most changes that may wait for the configurator.
const MAX_CHANGES: usize = 256;

/// A change that has been made, and whose answer waits until the connections that it has closed
/// are halted.
struct Held {
    ticket: u64,
    /// Each rail's count of halts, once the state machine has ordered them all.
    halts: Option<Vec<u64>>,
}

/// The requests that have yet to be answered.
pub(super) struct Requests {
    configurator: Post<Task>,
    /// How many the configurator has.
    changes: usize,
    held: Vec<Held>,
    /// How many reloads for SIGHUP it has.
    reloads: usize,
    /// Whether more signals have come meanwhile. They make a single further reload.
    has_deferred_reload: bool,
}

impl Requests {
    pub(super) fn new(configurator: Post<Task>) -> Self {
        Self { configurator, changes: 0, held: Vec::new(), reloads: 0, has_deferred_reload: false }
    }

    pub(super) fn answer(
        &mut self,
        request: Request,
        ticket: u64,
        link: &mut RunningLink,
        steps: &Steps,
        now: Instant,
    ) -> Result<Answer, Failure> {
        let (name, port) = (link.device().name.clone(), link.applied().settings.port);
        // The client has looked any name up.
        let socket = |endpoint: &Endpoint| {
            endpoint
                .socket(port)
                .ok_or_else(|| Failure::mistake(format!("{endpoint} is no address")))
        };
        match request {
            Request::ShowLink => Answer::now(&status::link(link, steps, now)),
            Request::ShowNeighbours => {
                Answer::now(&link.link().neighbours(now).collect::<Vec<_>>())
            }
            Request::ShowPeers => Answer::now(&status::peers(link, now)),
            Request::ShowFdb => Answer::now(&status::fdb(link, now).collect::<Vec<_>>()),
            Request::FlushFdb => Answer::now(&link.fdb().map(Fdb::flush).unwrap_or_default()),
            Request::Monitor => Ok(Answer::Stream(Event::now(&name, events::of_link(link)))),
            Request::SetLink { changes, up } => self.hand_over(ticket, Change::Set { changes, up }),
            Request::Reload { file } => {
                let applied = link.applied();
                if file.is_none() && applied.config.is_none() && applied.settings.key_file.is_none()
                {
                    let link = shell_quote::link(&name);
                    return Err(Failure::refused(format!(
                        "{name} has no config file; write one with `ibtun link showconf {link}`, \
                         and give it with `ibtun link reload {link} config FILE`"
                    )));
                }
                self.hand_over(ticket, Change::Reload(file))
            }
            Request::Restart { changes } => self.hand_over(ticket, Change::Restart(changes, None)),
            Request::RestartFrom { file } => {
                self.hand_over(ticket, Change::Restart(Vec::new(), Some(file)))
            }
            Request::DeleteLink => self.hand_over(ticket, Change::Delete),
            Request::AddNeighbour { address, endpoint, replace } => {
                let lladdr = endpoint.map(|endpoint| endpoint.clone().or_port(port));
                self.hand_over(ticket, Change::AddNeighbour { address, lladdr, replace })
            }
            Request::DeleteNeighbour { address } => {
                let is_known = link.link().neighbour(address, now).is_some();
                self.hand_over(ticket, Change::DeleteNeighbour(address, is_known))
            }
            Request::AddPeer { endpoint } => self.hand_over(ticket, Change::AddPeer(endpoint)),
            Request::DeletePeer { endpoint } => {
                self.hand_over(ticket, Change::DeletePeer(endpoint))
            }
            Request::FlushNeighbours => {
                link.link_mut().flush_neighbours(now);
                self.hold(ticket);
                Ok(Answer::Later)
            }
            Request::ResetPeer { endpoint } => {
                let endpoint = socket(&endpoint)?;
                if !link.link_mut().reset_peer(endpoint, now) {
                    return Err(Failure::refused(format!(
                        "{name} has no peer {endpoint}; see `ibtun peer show`"
                    )));
                }
                self.hold(ticket);
                Ok(Answer::Later)
            }
            Request::PingPeer { endpoint, asks_back } => {
                if let Some(why) = link.waiting_for() {
                    return Err(Failure::refused(format!("{name} has no carrier: {why}")));
                }
                let deadline = now + link.applied().settings.ping_timeout();
                let started =
                    link.link_mut().ping(socket(&endpoint)?, (ticket, asks_back), deadline, now);
                started.map(|()| Answer::Later).map_err(|error| neighbour_failure(&error))
            }
        }
    }

    fn hand_over(&mut self, ticket: u64, change: Change) -> Result<Answer, Failure> {
        if self.changes >= MAX_CHANGES {
            return Err(Failure::refused(format!(
                "{MAX_CHANGES} changes of the link are waiting already; try again"
            )));
        }
        // Or the reload would undo a change that was asked for after it.
        self.hand_over_reload();
        self.changes += 1;
        self.configurator.send(Task::Change(Origin::Client(ticket), change));
        Ok(Answer::Later)
    }

    fn hold(&mut self, ticket: u64) {
        self.held.push(Held { ticket, halts: None });
    }

    /// SIGHUP has come. A link that has no file to read does not end with its terminal either.
    pub(super) fn reload(&mut self) {
        self.has_deferred_reload = true;
        if self.reloads == 0 {
            self.hand_over_reload();
        }
    }

    /// Gives the configurator the reload that was deferred, if there is one.
    fn hand_over_reload(&mut self) {
        if std::mem::take(&mut self.has_deferred_reload) {
            self.reloads += 1;
            self.configurator.send(Task::Change(Origin::Signal, Change::Reload(None)));
        }
    }

    /// Whether a SIGHUP has yet to have its effect.
    pub(super) fn owes_reload(&self) -> bool {
        self.reloads > 0
    }

    /// The configurator has finished with a change. Returns a client's ticket, if it has failed.
    pub(super) fn done(
        &mut self,
        origin: Origin,
        outcome: Result<(), Failure>,
    ) -> Option<(u64, Failure)> {
        let Origin::Client(ticket) = origin else {
            match outcome {
                Ok(()) => tracing::info!("reloaded"),
                Err(failure) => tracing::error!("not reloaded: {failure}"),
            }
            self.reloads -= 1;
            if self.reloads == 0 {
                self.hand_over_reload();
            }
            return None;
        };
        self.changes -= 1;
        if outcome.is_ok() {
            self.hold(ticket);
        }
        Some((ticket, outcome.err()?))
    }

    /// The tickets of the changes that have now taken effect. Call it after a turn of the link.
    pub(super) fn take_settled(&mut self, link: &RunningLink) -> Vec<u64> {
        let rails = || link.engine().rails().map(|(_, rail)| rail);
        let is_settled = |held: &mut Held| {
            if !link.link().is_settling() && link.has_its_rails() {
                held.halts.get_or_insert_with(|| rails().map(Rail::halts_ordered).collect());
            }
            let have_halted =
                |halts: &Vec<_>| rails().zip(halts).all(|(rail, &mark)| rail.has_halted(mark));
            held.halts.as_ref().is_some_and(have_halted)
        };
        self.held.extract_if(.., is_settled).map(|held| held.ticket).collect()
    }

    /// The tickets of all changes that have been made, as the daemon ends.
    pub(super) fn take_held(&mut self) -> impl Iterator<Item = u64> {
        self.held.drain(..).map(|held| held.ticket)
    }
}
