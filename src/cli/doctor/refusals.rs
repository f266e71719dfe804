//! What to say about a peer that refuses this link, or that this link refuses.
//!
//! A refusal may be intended: the peer may be another tenant's, or one of the two hosts may have
//! been shut out. `doctor` cannot know, so it has no cure that changes who may join. It says what
//! differs, and leaves the decision to the reader.

use std::net::SocketAddr;

use crate::api::LastError;
use crate::config::Settings;
use crate::packet::Mode;
use crate::util::shell_quote::quoted;

/// Whether an error says that the two links are not in one network.
pub(super) fn is_about_membership(error: &LastError) -> bool {
    matches!(&*error.code, "unlisted" | "network_id" | "mode" | "key")
}

/// The words for an endpoint that this link was never told to talk to.
pub(super) fn of_stranger(error: &LastError) -> String {
    format!("{}. Nothing needs to be done unless it is meant to be a member", cause(error))
}

/// The words for a peer that the link `dev` lists. `own` is where that peer would find the link.
pub(super) fn of_listed_peer(
    error: &LastError,
    dev: &str,
    settings: &Settings,
    own: SocketAddr,
) -> String {
    let if_member = match &*error.code {
        "network_id" => "they need the same `network-id`".into(),
        "mode" => "they need the same `mode`, which is chosen when a link is added".into(),
        "key" => "one of them has missed a change of the key".into(),
        _ => format!("the peer can list this link with `{}`", listing(dev, settings, own)),
    };
    format!(
        "{}. If the two are meant to be in one network, {if_member}. If not, or if one was shut \
         out, remove the peer from this link's neighbours, `peer` and `seed`",
        cause(error)
    )
}

/// An error's message without its advice, which assumes that the peer is welcome.
fn cause(error: &LastError) -> &str {
    error.message.split_once("; ").map_or(&error.message, |(cause, _)| cause)
}

/// The command that lists this link at a peer. It fails if another host has the address there.
fn listing(dev: &str, settings: &Settings, own: SocketAddr) -> String {
    let (own, dev) = (quoted(&own.to_string()), quoted(dev));
    if settings.mode == Mode::Ethernet {
        return format!("ibtun peer add {own} dev {dev}");
    }
    let address = settings.address.first().map_or("ADDRESS".into(), |net| net.addr().to_string());
    format!("ibtun neigh add {address} lladdr {own} dev {dev}")
}
