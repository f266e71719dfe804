//! Explains why a handshake with a peer has failed.
//!
//! A refusal may be intended: the peer may belong to another tenant, or one of the two hosts may
//! have been excluded. `doctor` cannot know that, so it offers no fix that changes who may join. It
//! says what differs between the two links, and leaves the decision to the user.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::firewall::{self, RequiredPorts};
use super::link::CheckedLink;
use super::report::{RUN_DOCTOR, Report, Status};
use crate::api::LastError;
use crate::config::FabricChoice;
use crate::packet::Mode;
use crate::pool::Region;
use crate::rail::tcp::Tcp;
use crate::rail::{ConnId, ConnectionParams, FabricEvent, FabricParams, HostFabric};
use crate::util::shell_quote::{self, quoted};
use crate::wire::Reply;

/// How long to wait for an answer on the fabric that the link does not use.
const OTHER_FABRIC_TIMEOUT: Duration = Duration::from_secs(2);

/// The explanation of a failed handshake.
struct Diagnosis {
    check: &'static str,
    message: String,
    fix: Fix,
}

enum Fix {
    /// Run this command on this host.
    Here(String),
    /// Run this command on the peer's host.
    AtPeer(String),
    /// No fix is known here, but `doctor` on the peer's host may find one.
    Unknown,
}

/// Whether an error shows that the other link belongs to a different network.
pub(super) fn is_stranger(link: &CheckedLink<'_>, error: &LastError) -> bool {
    is_about_membership(error) && !(error.code == "key" && link.presents_no_key_yet())
}

/// Reports the refusal of an endpoint that this link was never configured to talk to.
pub(super) fn report_stranger(
    report: &mut Report,
    link: &CheckedLink<'_>,
    endpoint: SocketAddr,
    error: &LastError,
) {
    let message = format!(
        "{}: {endpoint}: {}. Nothing needs to be done unless that host is meant to be a member",
        link.dev,
        cause(link, error)
    );
    report.note("peer", message);
}

/// Reports a failed handshake with a peer that this link is meant to reach.
pub(super) fn report_failure(
    report: &mut Report,
    link: &CheckedLink<'_>,
    required: &RequiredPorts,
    endpoint: SocketAddr,
    error: &LastError,
) {
    let Diagnosis { check, message, fix } = diagnose_fabric(link, endpoint, error)
        .unwrap_or_else(|| diagnose_error(report, link, required, endpoint, error));
    let mut message = format!("{}: {endpoint}: {message}", link.dev);
    match fix {
        Fix::Here(command) => {
            if let Some(path) = &link.saved.config {
                message = format!("{message}. To make the fix permanent, also change {path:?}");
            }
            report.fault_with_fix(check, message, command);
        }
        // The command assumes that the peer's link has the same name as ours. If the peer uses
        // another port number, that name may belong to a different link there.
        Fix::AtPeer(command) if endpoint.port() == link.settings.port => {
            report.add_with_fix_at_peer(Status::Fault, check, message, &command, endpoint.ip());
        }
        Fix::AtPeer(_) | Fix::Unknown => {
            report.add_with_fix_at_peer(Status::Fault, check, message, RUN_DOCTOR, endpoint.ip());
        }
    }
}

fn diagnose_error(
    report: &mut Report,
    link: &CheckedLink<'_>,
    required: &RequiredPorts,
    endpoint: SocketAddr,
    error: &LastError,
) -> Diagnosis {
    let name = shell_quote::link(link.dev);
    let mut message = error.message.clone();
    let fix = match (&*error.code, &link.settings.key_file) {
        ("key" | "encrypt", Some(path)) if link.presents_no_key_yet() => {
            message += ". Put the secret before `none` in this link's key file, once every member \
                        has the secret";
            // This makes the daemon read the key file again. A reload would do that too, but would
            // also undo all changes that were made with `link set`.
            Fix::Here(format!(
                "{} key-file {}",
                link.command("set"),
                quoted(&path.to_string_lossy())
            ))
        }
        _ if is_about_membership(error) => {
            message = explain_membership(link, endpoint, error);
            Fix::Unknown
        }
        ("down", _) => Fix::AtPeer(format!("ibtun link set {name} up")),
        ("version", _) => {
            message +=
                ". If the peer is the older one, install the new release there before the fix";
            Fix::AtPeer(format!("ibtun link restart {name}"))
        }
        ("timeout" | "unreachable", _) => {
            let symptom = format!("{}: a peer does not answer", link.dev);
            firewall::report_suspects(report, link, required, &symptom);
            message = format!(
                "{message}. If `doctor` on the peer finds only that this host does not answer \
                 either, the network between them drops {required}"
            );
            Fix::Unknown
        }
        _ => Fix::Unknown,
    };
    Diagnosis { check: "peer", message, fix }
}

/// Whether an error says that the two links are not in the same network.
fn is_about_membership(error: &LastError) -> bool {
    matches!(&*error.code, "unlisted" | "network_id" | "mode" | "key")
        || is_about_certificate(error)
}

/// Whether an error says that one end has refused the other's certificate.
pub(super) fn is_about_certificate(error: &LastError) -> bool {
    matches!(&*error.code, "certificate" | "expired" | "revoked")
}

/// A peer with neither a key nor a certificate refuses TLS before it sees what this link presents, so
/// it blames the key. On a link that uses only certificates, that is the only source of the code `key`.
fn peer_has_no_credentials(link: &CheckedLink<'_>, error: &LastError) -> bool {
    error.code == "key" && link.settings.key_file.is_none() && link.settings.tls_cert.is_some()
}

fn explain_membership(link: &CheckedLink<'_>, endpoint: SocketAddr, error: &LastError) -> String {
    let if_member = match &*error.code {
        "network_id" => "they need the same `network-id`".into(),
        "mode" => "they need the same `mode`, which is chosen when a link is added".into(),
        _ if peer_has_no_credentials(link, error) => {
            "the peer needs `tls-ca`, `tls-cert` and `tls-key`".into()
        }
        "key" => "one of them has missed a change of the key".into(),
        _ if is_about_certificate(error) => {
            error.message.split_once("; ").map_or("compare their `tls-` files", |it| it.1).into()
        }
        _ => format!("the peer can list this link with `{}`", listing_command(link, endpoint)),
    };
    format!(
        "{}. If the two links are meant to be in one network, {if_member}. If they are not, or if \
         one was excluded on purpose, remove the peer from this link's neighbours and from its \
         `peer` and `seed` settings",
        cause(link, error)
    )
}

/// An error's message without the advice after its semicolon, which assumes that the peer is
/// welcome.
fn cause<'a>(link: &CheckedLink<'_>, error: &'a LastError) -> &'a str {
    if peer_has_no_credentials(link, error) {
        return "the peer's certificate is missing";
    }
    error.message.split_once("; ").map_or(&error.message, |(cause, _)| cause)
}

/// The command with which the peer at `endpoint` can list this link. The command fails if the peer
/// already has another host at this link's address.
fn listing_command(link: &CheckedLink<'_>, endpoint: SocketAddr) -> String {
    let (own, dev) = (quoted(&link.endpoint_toward(endpoint).to_string()), quoted(link.dev));
    if link.settings.mode == Mode::Ethernet {
        return format!("ibtun peer add {own} dev {dev}");
    }
    let address =
        link.settings.address.first().map_or("ADDRESS".into(), |net| net.addr().to_string());
    format!("ibtun neigh add {address} lladdr {own} dev {dev}")
}

/// If a peer has not answered, finds out whether it listens on the other fabric.
fn diagnose_fabric(
    link: &CheckedLink<'_>,
    endpoint: SocketAddr,
    error: &LastError,
) -> Option<Diagnosis> {
    if !matches!(&*error.code, "no_listener" | "closed" | "timeout" | "unreachable") {
        return None;
    }
    let (ours, local) = (link.settings.fabric, link.endpoint_toward(endpoint).ip());
    let try_other_fabric = || {
        Ok(match ours {
            FabricChoice::Verbs if answers_on::<Tcp>(local, endpoint) => Some(FabricChoice::Tcp),
            #[cfg(feature = "verbs")]
            FabricChoice::Tcp if answers_on::<crate::rail::verbs::Verbs>(local, endpoint) => {
                Some(FabricChoice::Verbs)
            }
            _ => None,
        })
    };
    let theirs = link.daemon_namespace.within(try_other_fabric).ok()??;
    Some(Diagnosis {
        check: "fabric",
        message: format!(
            "the peer is on fabric {theirs} and this link is on fabric {ours}, so they cannot connect"
        ),
        // `auto` uses both fabrics, so the link keeps the peers that it already reaches.
        fix: Fix::Here(format!("{} fabric auto", link.command("restart"))),
    })
}

/// Whether an ibtun link listens at `endpoint` on the fabric `F`. The test is an invalid connection
/// request, which every link refuses with a valid reply.
fn answers_on<F: HostFabric>(local: IpAddr, endpoint: SocketAddr) -> bool {
    let Ok((region, _)) = Region::carve(1, 64) else { return false };
    let Ok((mut fabric, _queues)) =
        F::open(SocketAddr::new(local, 0), &FabricParams::small(region, 2))
    else {
        return false;
    };
    let terms = ConnectionParams { queue: 0, depth: 2, tos: 0, timeout: OTHER_FABRIC_TIMEOUT };
    if fabric.connect(ConnId::outbound(0), endpoint, vec![0], terms).is_err() {
        return false;
    }
    let start = Instant::now();
    while start.elapsed() < OTHER_FABRIC_TIMEOUT {
        match fabric.event() {
            Some(FabricEvent::Refused(_, reply)) => return Reply::parse(&reply).is_ok(),
            Some(FabricEvent::Failed(..) | FabricEvent::Established(..)) => break,
            Some(_) => {}
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    false
}
