//! The life of one outbound connection, from its request to its teardown. A lane's connection and a
//! ping go through the same states.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::admission::{Session, SettingsRevision};
use crate::control::context::Context;
use crate::control::output::Action;
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, ConnectionParams, Fault, LaneId, PeerId, QpInfo, RailId};
use crate::ring::RingId;
use crate::wire::{Goodbye, Greeted, Handshake, Hello, Opening, Reply, Side, Welcome};
use crate::worker::{NewRing, OpenedRing, Order, RingCounters};

/// If a request or a flight has had no answer for this long, the lane tries another path as well.
pub const SLOW_ANSWER: Duration = Duration::from_millis(200);
/// How long a connection stays open after this link has refused the receiver, so that the goodbye can
/// arrive.
const GOODBYE_TIME: Duration = Duration::from_secs(1);

/// An open ring.
#[derive(Clone, Copy, Debug)]
pub struct RingView {
    /// The worker that owns the ring.
    pub queue: usize,
    /// The ring's id in that worker's table.
    pub ring: RingId,
    /// The rail that the ring is on.
    pub rail: RailId,
    /// The ring's QP.
    pub circuit: Option<QpInfo>,
    /// When the ring was opened.
    pub opened: Instant,
    /// Whether the ring is encrypted.
    pub is_encrypted: bool,
}

/// A handshake that is under way.
pub struct Negotiation {
    handshake: Handshake,
    welcome: Welcome,
    circuit: Option<QpInfo>,
    revision: SettingsRevision,
}

/// A ring that carries a lane's packets.
pub struct OpenRing {
    pub view: RingView,
    pub session: Session,
    pub counters: Arc<RingCounters>,
    /// The rank that its worker has been told.
    pub rank: u8,
    /// Whether it has stopped answering, while another ring of its lane works.
    pub is_silent: bool,
    /// Whether the worker has been told to finish this ring, so that another can replace it.
    pub is_replaced: bool,
}

/// The states, in the order in which a connection goes through them.
pub enum ConnectionState {
    /// The request is on its way.
    Requested(Hello),
    /// The receiver has accepted, and the connection is about to get its ring.
    Accepted(Box<Negotiation>),
    /// The two ends are exchanging flights on this ring.
    Handshaking(RingId, Box<Negotiation>),
    Open(Box<OpenRing>),
    /// The request had no answer in time. A late answer would show that this lane's peer is slow
    /// rather than down.
    TimedOut(LaneId),
    /// This link has refused the receiver, and is saying why on this ring.
    Refusing(RingId),
}

/// The result of a handshake that has succeeded.
pub struct Established {
    pub greeted: Greeted,
    pub welcome: Welcome,
    pub session: Session,
}

pub struct Connection {
    pub id: ConnId,
    pub path: Path,
    /// The worker on which the connection completes.
    queue: usize,
    /// The peer whose lane has the connection, or `None` for a ping.
    peer: Option<PeerId>,
    /// How long the receiver may be silent.
    pub timeout: Duration,
    /// When the request or the last flight was sent.
    pub waiting_since: Instant,
    pub state: ConnectionState,
}

impl Connection {
    /// Sends the request.
    pub fn request(
        path: Path,
        peer: Option<PeerId>,
        hello: Hello,
        params: ConnectionParams,
        cx: &mut Context,
    ) -> Self {
        Self {
            id: cx.output.connect(path, &hello, params),
            path,
            queue: params.queue,
            peer,
            timeout: params.timeout,
            waiting_since: cx.now,
            state: ConnectionState::Requested(hello),
        }
    }

    pub fn is_requested(&self) -> bool {
        matches!(self.state, ConnectionState::Requested(_))
    }

    /// Whether the attempt has had no answer for [`SLOW_ANSWER`].
    pub fn is_slow(&self, now: Instant) -> bool {
        now - self.waiting_since >= SLOW_ANSWER
    }

    pub fn open_ring(&self) -> Option<&OpenRing> {
        if let ConnectionState::Open(open) = &self.state { Some(open) } else { None }
    }

    pub fn open_ring_mut(&mut self) -> Option<&mut OpenRing> {
        if let ConnectionState::Open(open) = &mut self.state { Some(open) } else { None }
    }

    /// The receiver has accepted with this reply, so the connection asks for its ring.
    pub fn accepted(
        &mut self,
        reply: &[u8],
        circuit: Option<QpInfo>,
        cx: &mut Context,
    ) -> Result<(), PeerError> {
        let ConnectionState::Requested(hello) = self.state else { return Ok(()) };
        let welcome = Reply::parse(reply).map_err(|_| PeerError::Foreign)?.0?;
        let sender = cx.rails.get(self.path.rail).ok_or(Fault::Unreachable)?.endpoint;
        let opening = Opening { request: &hello.emit(), reply, sender, receiver: self.path.to };
        let handshake =
            Handshake::new(Side::Sender, cx.admission.credentials(), &opening, cx.wall_time())
                .map_err(PeerError::from_own_goodbye)?;
        // A request from before a change of settings may offer less than the link now requires.
        let is_current = hello.uses_tls == cx.hello(0).uses_tls && hello.encrypts == cx.encrypts();
        if !is_current {
            return Err(Fault::Closed.into());
        }
        let revision = cx.admission.revision();
        self.state = ConnectionState::Accepted(Box::new(Negotiation {
            handshake,
            welcome,
            circuit,
            revision,
        }));
        let lane = LaneId { peer: self.peer.unwrap_or(PeerId(0)), queue: self.queue };
        cx.output.act(Action::Open(self.id, lane, cx.config.txring));
        Ok(())
    }

    /// The connection has its ring, so the handshake begins.
    pub fn ring_opened(&mut self, ring: RingId, cx: &mut Context) {
        // If the connection is in any other state, closing it still has to destroy the ring.
        let state = std::mem::replace(&mut self.state, ConnectionState::Refusing(ring));
        let ConnectionState::Accepted(mut negotiation) = state else { return };
        let flight = negotiation.handshake.next_flight(&cx.greeting(self.peer, None));
        let (connection, tag, peer) = (self.id, negotiation.welcome.tag, self.peer);
        let new = NewRing { connection, ring, tag, peer, flight };
        cx.output.order(self.queue, Order::StartHandshake(new));
        self.waiting_since = cx.now;
        self.state = ConnectionState::Handshaking(ring, negotiation);
    }

    /// Handles a flight from the receiver. Returns the result once the handshake has succeeded. After
    /// an error the caller must close the connection.
    pub fn receive(
        &mut self,
        flight: &[u8],
        cx: &mut Context,
    ) -> Result<Option<Established>, PeerError> {
        let ConnectionState::Handshaking(ring, negotiation) = &mut self.state else {
            return Ok(None);
        };
        let ring = *ring;
        let Negotiation { handshake, welcome, revision, .. } = &mut **negotiation;
        match handshake.receive(flight) {
            Ok(None) => {
                let greeting = cx.greeting(self.peer, handshake.proof().as_ref());
                cx.output
                    .order(self.queue, Order::SendFlight(ring, handshake.next_flight(&greeting)));
                Ok(None)
            }
            Ok(Some(greeted)) => {
                let session = Session::new(&greeted, *revision);
                cx.admission
                    .check_new_session(&session, cx.wall_time())
                    .map_err(|refusal| PeerError::from_own_goodbye(Goodbye::Refused(refusal)))?;
                Ok(Some(Established { greeted, welcome: *welcome, session }))
            }
            Err(goodbye) => {
                cx.output.order(self.queue, Order::SendGoodbye(ring, goodbye));
                self.state = ConnectionState::Refusing(ring);
                Err(PeerError::from_own_goodbye(goodbye))
            }
        }
    }

    /// Hands the ring to its lane, after the handshake has succeeded.
    pub fn open(&mut self, session: Session, rank: u8, cx: &mut Context) {
        let (ConnectionState::Handshaking(ring, negotiation), Some(peer)) =
            (&self.state, self.peer)
        else {
            return;
        };
        let view = RingView {
            queue: self.queue,
            ring: *ring,
            rail: self.path.rail,
            circuit: negotiation.circuit,
            opened: cx.now,
            is_encrypted: session.is_encrypted,
        };
        let (ciphers, counters) = (negotiation.handshake.ciphers(), Arc::default());
        let opened = OpenedRing {
            ring: view.ring,
            ciphers,
            rank,
            timeout: self.timeout,
            counters: Arc::clone(&counters),
        };
        cx.output.order(self.queue, Order::Connected(peer, Box::new(opened)));
        let open = OpenRing { view, session, counters, rank, is_silent: false, is_replaced: false };
        self.state = ConnectionState::Open(Box::new(open));
    }

    /// Tells the worker to finish the ring's messages and close it, so that another can replace it.
    pub fn replace_ring(&mut self, cx: &mut Context) {
        if let (ConnectionState::Open(open), Some(peer)) = (&mut self.state, self.peer)
            && !std::mem::replace(&mut open.is_replaced, true)
        {
            cx.output.order(self.queue, Order::Retire(peer, open.view.ring));
        }
    }

    /// Closes the connection. If it is saying goodbye, it is first left open for a moment.
    pub fn close(self, cx: &mut Context) {
        if let ConnectionState::Refusing(_) = self.state {
            cx.lingering.insert(self, cx.now + GOODBYE_TIME);
        } else {
            self.destroy(cx);
        }
    }

    /// Begins the teardown.
    pub(super) fn destroy(self, cx: &mut Context) {
        cx.output.act(match self.state {
            ConnectionState::Requested(_)
            | ConnectionState::Accepted(_)
            | ConnectionState::TimedOut(_) => Action::Destroy(self.id),
            ConnectionState::Handshaking(ring, _) | ConnectionState::Refusing(ring) => {
                Action::Kill(self.queue, ring)
            }
            ConnectionState::Open(open) => Action::Kill(self.queue, open.view.ring),
        });
    }
}
