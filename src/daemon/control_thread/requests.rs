//! Handles the requests from the control socket. The control thread answers a query itself. It
//! passes a change to the configurator, and answers once that change has taken effect.

use std::time::Instant;

use super::running_link::RunningLink;
use super::{StepStatistics, events};
use crate::api::{Answer, MonitorEvent, Request, Server};
use crate::config::Endpoint;
use crate::control::ClientPing;
use crate::daemon::reconcile::neighbour_failure;
use crate::daemon::status;
use crate::daemon::thread_messages::{LinkChange, Origin, Task};
use crate::rail::Rail;
use crate::util::error::Failure;
use crate::util::mailbox::MailboxSender;
use crate::util::shell_quote;
use crate::worker::Fdb;

/// The most changes that may wait for the configurator.
const MAX_CHANGES: usize = 256;

/// A change that has been made, and whose answer waits until the connections that it has closed
/// are halted.
struct HeldAnswer {
    ticket: u64,
    /// How many halts each rail must have completed. This is `None` until the state machine has
    /// ordered all halts that the change causes.
    halts: Option<Vec<u64>>,
}

/// Tracks the requests that have not been answered yet.
pub(super) struct RequestHandler {
    configurator: MailboxSender<Task>,
    /// How many changes from clients the configurator has not finished.
    changes: usize,
    held: Vec<HeldAnswer>,
    /// How many reloads for SIGHUP the configurator has not finished.
    reloads: usize,
    /// Whether SIGHUP has come again during such a reload. Any number of signals cause one further
    /// reload.
    has_deferred_reload: bool,
}

impl RequestHandler {
    pub(super) fn new(configurator: MailboxSender<Task>) -> Self {
        Self { configurator, changes: 0, held: Vec::new(), reloads: 0, has_deferred_reload: false }
    }

    pub(super) fn answer(
        &mut self,
        request: Request,
        ticket: u64,
        link: &mut RunningLink,
        steps: &StepStatistics,
        now: Instant,
    ) -> Result<Answer, Failure> {
        let (name, port) = (link.device().name.clone(), link.applied().settings.port);
        // The client has already resolved any host name.
        let socket = |endpoint: &Endpoint| {
            endpoint
                .socket(port)
                .ok_or_else(|| Failure::mistake(format!("{endpoint} is not an IP address")))
        };
        match request {
            Request::ShowLink => Answer::now(&status::link(link, steps, now)),
            Request::ShowNeighbours => {
                Answer::now(&link.link().neighbours(now).collect::<Vec<_>>())
            }
            Request::ShowPeers => Answer::now(&status::peers(link, now)),
            Request::ShowFdb => Answer::now(&status::fdb(link, now).collect::<Vec<_>>()),
            Request::FlushFdb => Answer::now(&link.fdb().map(Fdb::flush).unwrap_or_default()),
            Request::Monitor => {
                Ok(Answer::Stream(MonitorEvent::now(&name, events::link_event(link))))
            }
            Request::SetLink { changes, up } => {
                self.queue_change(ticket, LinkChange::Set { changes, up })
            }
            Request::Reload { file } => {
                let applied = link.applied();
                if file.is_none() && applied.config.is_none() && !applied.settings.has_credentials()
                {
                    let link = shell_quote::link(&name);
                    return Err(Failure::refused(format!(
                        "{name} has no config file; write one with `ibtun link showconf {link}`, \
                         and give it with `ibtun link reload {link} config FILE`"
                    )));
                }
                self.queue_change(ticket, LinkChange::Reload(file))
            }
            Request::Restart { changes } => {
                self.queue_change(ticket, LinkChange::Restart { changes, file: None })
            }
            Request::RestartFrom { file } => self.queue_change(
                ticket,
                LinkChange::Restart { changes: Vec::new(), file: Some(file) },
            ),
            Request::DeleteLink => self.queue_change(ticket, LinkChange::Delete),
            Request::AddNeighbour { address, endpoint, replace } => {
                let lladdr = endpoint.map(|endpoint| endpoint.clone().or_port(port));
                self.queue_change(ticket, LinkChange::AddNeighbour { address, lladdr, replace })
            }
            Request::DeleteNeighbour { address } => {
                let is_known = link.link().neighbour(address, now).is_some();
                self.queue_change(ticket, LinkChange::DeleteNeighbour { address, is_known })
            }
            Request::AddPeer { endpoint } => {
                self.queue_change(ticket, LinkChange::AddPeer(endpoint))
            }
            Request::DeletePeer { endpoint } => {
                self.queue_change(ticket, LinkChange::DeletePeer(endpoint))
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
                let started = link.link_mut().ping(
                    socket(&endpoint)?,
                    ClientPing { ticket, asks_back },
                    deadline,
                    now,
                );
                started.map(|()| Answer::Later).map_err(|error| neighbour_failure(&error))
            }
        }
    }

    fn queue_change(&mut self, ticket: u64, change: LinkChange) -> Result<Answer, Failure> {
        if self.changes >= MAX_CHANGES {
            return Err(Failure::refused(format!(
                "{MAX_CHANGES} changes of the link are waiting already; try again"
            )));
        }
        // A deferred reload goes first. Otherwise it would undo this change, which was requested
        // after it.
        self.queue_deferred_reload();
        self.changes += 1;
        self.configurator.send(Task::Change(Origin::Client(ticket), change));
        Ok(Answer::Later)
    }

    fn hold(&mut self, ticket: u64) {
        self.held.push(HeldAnswer { ticket, halts: None });
    }

    /// Handles SIGHUP. It is a reload even for a link that has no file, so closing the terminal
    /// never ends the daemon.
    pub(super) fn reload(&mut self) {
        self.has_deferred_reload = true;
        if self.reloads == 0 {
            self.queue_deferred_reload();
        }
    }

    /// Gives the configurator the reload that was deferred, if there is one.
    fn queue_deferred_reload(&mut self) {
        if std::mem::take(&mut self.has_deferred_reload) {
            self.reloads += 1;
            self.configurator.send(Task::Change(Origin::Signal, LinkChange::Reload(None)));
        }
    }

    /// Whether a SIGHUP has yet to have its effect.
    pub(super) fn has_pending_reload(&self) -> bool {
        self.reloads > 0
    }

    /// Takes the result of a change from the configurator. A client gets a failure at once, and a
    /// success once the change has taken effect.
    pub(super) fn done(
        &mut self,
        origin: Origin,
        outcome: Result<(), Failure>,
        server: &mut Server,
    ) {
        let Origin::Client(ticket) = origin else {
            match outcome {
                Ok(()) => tracing::info!("reloaded"),
                Err(failure) => tracing::error!("not reloaded: {failure}"),
            }
            self.reloads -= 1;
            if self.reloads == 0 {
                self.queue_deferred_reload();
            }
            return;
        };
        self.changes -= 1;
        match outcome {
            Ok(()) => self.hold(ticket),
            Err(failure) => server.answer_deferred::<()>(ticket, Err(failure)),
        }
    }

    /// The tickets of the changes that have now taken effect. Call it after a turn of the link.
    pub(super) fn take_settled(&mut self, link: &RunningLink) -> Vec<u64> {
        let rails = || link.engine().rails().map(|(_, rail)| rail);
        let is_settled = |held: &mut HeldAnswer| {
            if !link.link().has_pending_work() && link.rails_match_settings() {
                held.halts.get_or_insert_with(|| rails().map(Rail::halts_ordered).collect());
            }
            let have_halted =
                |halts: &Vec<_>| rails().zip(halts).all(|(rail, &mark)| rail.has_halted(mark));
            held.halts.as_ref().is_some_and(have_halted)
        };
        self.held.extract_if(.., is_settled).map(|held| held.ticket).collect()
    }

    /// The tickets of all changes that have been made but not answered. Call this when the daemon
    /// ends.
    pub(super) fn take_held(&mut self) -> impl Iterator<Item = u64> {
        self.held.drain(..).map(|held| held.ticket)
    }
}
