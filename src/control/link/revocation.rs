//! Ends the connections whose proof is not accepted any more: after a key has been removed, when a
//! certificate has been revoked, and when it expires.

use std::time::{Duration, Instant, SystemTime};

use super::Link;
use crate::control::admission::Session;
use crate::control::context::{Context, WallClock};
use crate::control::peer::{LinkWideChange, PeerError};
use crate::rail::PeerId;
use crate::wire::{CertificateFault, Proof, Refusal};

/// A larger difference between the two clocks means that the date has been set, or that the host was
/// suspended.
const CLOCK_STEP: Duration = Duration::from_secs(2);
/// Certificates count in whole seconds, and are valid during the last one.
const LAST_SECOND: Duration = Duration::from_secs(1);

/// Checks the sessions of one peer. They usually share one certificate, which is verified only once.
#[derive(Default)]
struct Verdicts {
    known: Vec<(Session, Result<(), Refusal>)>,
}

impl Verdicts {
    fn check(&mut self, session: &Session, cx: &mut Context) -> Result<(), Refusal> {
        if !matches!(session.proof, Proof::Certificate(_)) {
            return cx.admission.check_session(session, cx.wall_time());
        }
        let is_same =
            |it: &Session| it.proof == session.proof && it.is_encrypted == session.is_encrypted;
        if let Some((_, verdict)) = self.known.iter().find(|(known, _)| is_same(known)) {
            return *verdict;
        }
        cx.output.count_verification();
        let verdict = cx.admission.check_session(session, cx.wall_time());
        self.known.push((session.clone(), verdict));
        verdict
    }
}

impl Link {
    /// Sets the date and time of day, against which certificates are checked.
    pub fn set_wall_clock(&mut self, time: SystemTime, now: Instant) {
        self.cx.now = now;
        let step =
            time.duration_since(self.cx.wall_time()).unwrap_or_else(|early| early.duration());
        self.cx.wall_clock = WallClock { time, at: now };
        if step > CLOCK_STEP && self.cx.admission.credentials().has_authority() {
            self.peers.change_all(LinkWideChange::Membership, now);
        }
    }

    /// Closes each of a peer's connections that the present settings or the date do not allow.
    pub(super) fn check_proofs(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let cx = &mut self.cx;
        let mut verdicts = Verdicts::default();
        let mut fault = None;
        let mut is_valid = |session: &Session, cx: &mut Context| {
            let verdict = verdicts.check(session, cx);
            if let Err(Refusal::Certificate(found)) = verdict {
                fault = Some(found);
            }
            verdict.is_ok()
        };
        self.outbound.close_invalid(peer, cx, &mut is_valid);
        self.inbound.close_invalid(id, cx, &mut is_valid);
        if let Some(fault) = fault {
            cx.record_error(peer.subject(), PeerError::Certificate(fault));
        }

        // A peer without a connection may have been given a new certificate since its last handshake.
        // So this is no error yet, but its datagrams do not count until it has shown the new one.
        if let Some(certified) = &peer.certified {
            let proof = Proof::Certificate(certified.certificate.clone());
            let session = Session { proof, is_encrypted: true, revision: cx.admission.revision() };
            let verdict = verdicts.check(&session, cx);
            if verdict.is_err() {
                peer.certified = None;
            }
            if verdict == Err(Refusal::Certificate(CertificateFault::Revoked)) {
                self.discovery.forget_member(peer.endpoint);
                self.neighbours.purge(peer, &[], cx);
            }
        }
        self.schedule_expiry(id);
    }

    /// Schedules the next check of a peer, for when the first of its certificates expires.
    pub(super) fn schedule_expiry(&mut self, id: PeerId) {
        self.expiries.cancel(id);
        let Some(peer) = self.peers.get(id) else { return };
        let sessions = peer.sessions().chain(self.inbound.sessions_of(id));
        let in_use = sessions.filter_map(|session| match &session.proof {
            Proof::Certificate(certificate) => Some(&**certificate),
            Proof::None | Proof::Key(_) => None,
        });
        let Some(first) = in_use.chain(peer.certificate()).map(|it| it.not_after).min() else {
            return;
        };
        let left = first.duration_since(self.cx.wall_time()).unwrap_or_default();
        if let Some(at) = self.cx.now.checked_add(left.saturating_add(LAST_SECOND)) {
            self.expiries.set(id, at);
        }
    }

    /// Checks one slice of the peers whose certificates have expired.
    pub(super) fn advance_expiries(&mut self) {
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice)
            && let Some(id) = self.expiries.pop_due(self.cx.now)
        {
            self.check_proofs(id);
        }
    }
}
