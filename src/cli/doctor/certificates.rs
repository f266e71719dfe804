//! Checks of this host's certificate, of its authorities and revocation lists, and of the addresses
//! that certificates name.
//!
//! None of these findings has a fix, because only the owner of the authority can issue anything.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use super::link::{CheckedLink, counter};
use super::report::{Report, Status};
use crate::api::{CertificateStatus, LinkStatus, PeerStatus, Request, unix_seconds};
use crate::cli::output::date;
use crate::cli::target::netlink;
use crate::config::Settings;
use crate::control::{NeighbourState, NeighbourView};
use crate::netdev::{IpConfigItem, present_items};
use crate::packet::{Mode, is_link_local};
use crate::util::error::Failure;
use crate::wire::{CertificateFault, Credentials};

const CHECK: &str = "certificate";
/// How long before an expiry the notes begin, unless a third of the lifetime is shorter.
const NOTICE: Duration = Duration::from_hours(30 * 24);
/// The most findings about addresses that one check makes.
const MAX_ADDRESS_FINDINGS: usize = 8;

/// Checks the contents of the `tls-` files. `subject` is the name of the link, or says what else the
/// settings belong to.
pub(super) fn check_credentials(
    report: &mut Report,
    subject: &str,
    settings: &Settings,
    credentials: &Credentials,
    now: SystemTime,
) {
    if let Some(own) = credentials.certificate() {
        let what = format!("{subject}: this host's certificate {:?}", own.name);
        let (from, until) = (date(unix_seconds(own.not_before)), date(unix_seconds(own.not_after)));
        if let Some(fault) = credentials.own_fault(now) {
            let dates = match fault {
                CertificateFault::Expired | CertificateFault::NotYetValid => {
                    format!(" (its validity is from {from} to {until})")
                }
                _ => String::new(),
            };
            report.fault(CHECK, format!("{what} {fault}{dates}; {}", fault.advice()));
        } else if expiry_status(own.not_before, own.not_after, now) == Status::Ok {
            report.ok(CHECK, format!("{what} is valid until {until}"));
        } else {
            report.note(CHECK, format!("{what} expires at {until}; renew it before then"));
        }
        if settings.mode == Mode::Ip {
            let configured = settings.address.iter().map(ipnet::IpNet::addr);
            report_uncertified(report, Status::Fault, subject, &own.as_ref().into(), configured);
        }
    }

    for (kind, items, advice) in [
        ("the authority", credentials.authorities(), "replace it in `tls-ca` on every host"),
        (
            "the revocation list of",
            credentials.revocation_lists(),
            "put a new list into `tls-crl` on every host",
        ),
    ] {
        for item in items {
            let status = expiry_status(item.not_before, item.not_after, now);
            let verb = match status {
                Status::Ok => continue,
                Status::Note => "expires",
                Status::Fault => "has expired",
            };
            let (name, time) = (&item.name, date(unix_seconds(item.not_after)));
            let message = format!("{subject}: {kind} {name:?} {verb} at {time}; {advice}");
            report.add(status, CHECK, message, None);
        }
    }
}

/// How urgent it is to replace something that is valid between these times.
fn expiry_status(not_before: SystemTime, not_after: SystemTime, now: SystemTime) -> Status {
    let lifetime = not_after.duration_since(not_before).unwrap_or_default();
    match not_after.duration_since(now) {
        Err(_) => Status::Fault,
        Ok(left) if left <= NOTICE.min(lifetime / 3) => Status::Note,
        Ok(_) => Status::Ok,
    }
}

/// Checks what the daemon uses, which may differ from the files. The link's device must be in this
/// thread's namespace.
pub(super) fn check_daemon(
    report: &mut Report,
    link: &CheckedLink<'_>,
    status: &LinkStatus,
) -> Result<(), Failure> {
    let dev = link.dev;
    if let Some(why) = &status.credential_warning {
        let in_use = status
            .certificate
            .as_ref()
            .map(|own| format!(". The certificate in use is valid until {}", date(own.expires)));
        let message = format!(
            "{dev} has not taken a replacement file, and still uses the previous files: {why}{}",
            in_use.unwrap_or_default()
        );
        report.fault(CHECK, message);
    }

    let dropped = counter(status, "drops", "wrong_source");
    if dropped > 0 {
        let message = format!(
            "{dev} has dropped {dropped} packets as wrong_source: their source address is neither \
             in the sender's certificate nor routed to the sender. `ibtun -s peer` shows the drops \
             of each peer. If the traffic is wanted, add a route to its source through that peer. \
             Only asymmetric routing needs `source-check off`"
        );
        report.note("source", message);
    }

    if let Some(own) = status.certificate.as_ref().filter(|_| link.settings.mode == Mode::Ip) {
        let configured = link.settings.address.iter().chain(&link.saved.taken);
        report_uncertified(report, Status::Fault, dev, own, configured.map(ipnet::IpNet::addr));
        // Another program may have added an address that the peers reach through a route.
        let present = present_items(&netlink()?, link.target.info().index)
            .map_err(Failure::cannot("list the addresses and routes"))?;
        let on_device = present.iter().filter_map(|item| match item {
            IpConfigItem::Address(net) => Some(net.addr()),
            IpConfigItem::Route(..) => None,
        });
        report_uncertified(report, Status::Note, dev, own, on_device);
    }
    Ok(())
}

fn report_uncertified(
    report: &mut Report,
    status: Status,
    subject: &str,
    own: &CertificateStatus,
    addresses: impl Iterator<Item = IpAddr>,
) {
    for address in addresses.filter(|&it| !permits(own, it)).take(MAX_ADDRESS_FINDINGS) {
        let message = format!(
            "{subject}: this host's certificate {:?} does not name the address {address}, so peers \
             do not accept this host as its owner; issue a certificate that names it, or remove \
             the address",
            own.name
        );
        report.add(status, CHECK, message, None);
    }
}

/// Reports the permanent neighbours whose address is not in the certificate of their peer.
pub(super) fn check_neighbours(report: &mut Report, link: &CheckedLink<'_>) -> Result<(), Failure> {
    if link.settings.mode != Mode::Ip || link.settings.tls_ca.is_none() {
        return Ok(());
    }
    let peers: Vec<PeerStatus> = link.target.ask_or_fail(&Request::ShowPeers)?;
    let neighbours: Vec<NeighbourView> = link.target.ask_or_fail(&Request::ShowNeighbours)?;
    let permanent = neighbours.iter().filter(|it| it.state == NeighbourState::Permanent);
    let messages = permanent.filter_map(|&NeighbourView { dst, lladdr, .. }| {
        let endpoint = lladdr?;
        let certificate =
            peers.iter().find(|it| it.has_endpoint(endpoint))?.certificate.as_ref()?;
        (!permits(certificate, dst)).then(|| {
            format!(
                "{}: the neighbour {dst} gets no packets, because the certificate {:?} of its peer \
                 {endpoint} does not name that address; correct the entry, or issue a certificate \
                 that names it",
                link.dev, certificate.name
            )
        })
    });
    for message in messages.take(MAX_ADDRESS_FINDINGS) {
        report.fault(CHECK, message);
    }
    Ok(())
}

/// Whether the holder of a certificate may own an address. Link-local addresses are not certified.
fn permits(certificate: &CertificateStatus, address: IpAddr) -> bool {
    is_link_local(address) || certificate.addresses.contains(&address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::grammar::Options;
    use crate::wire::{Authority, TlsFiles};

    fn day(number: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_hours(24 * (20_000 + number))
    }

    #[test]
    fn notes_begin_30_days_or_a_third_of_the_lifetime_before_the_end() {
        for (end, now, expected) in [
            (365, 334, Status::Ok),
            (365, 335, Status::Note),
            (365, 366, Status::Fault),
            (9, 5, Status::Ok),
            (9, 6, Status::Note),
        ] {
            assert!(expiry_status(day(0), day(end), day(now)) == expected, "{now} of {end}");
        }
    }

    #[test]
    fn the_report_names_an_expiry_and_an_address_that_is_not_certified() {
        let authority = Authority::new(day(0)).unwrap();
        let (addresses, year) = (["10.9.0.1".parse().unwrap()], Duration::from_hours(365 * 24));
        let issued = authority.issue("a", &addresses, day(0), year).unwrap();
        let files = TlsFiles {
            ca: Some(authority.certificate_pem().into()),
            cert: Some(issued.cert_pem.into()),
            key: Some(issued.key_pem.into()),
            crl: None,
        };
        let credentials = Credentials::new(Vec::new(), files).unwrap();
        for (address, now, expected, is_fault) in [
            ("10.9.0.1/24", 1, "is valid until", false),
            ("fe80::1/64", 350, "expires at", false),
            ("10.9.0.1/24", 400, "has expired", true),
            ("10.9.0.2/24", 1, "does not name the address 10.9.0.2", true),
        ] {
            let settings =
                Settings { address: vec![address.parse().unwrap()], ..Settings::default() };
            let mut report = Report::default();
            check_credentials(&mut report, "ibt0", &settings, &credentials, day(now));
            let (text, failure) = report.finish(&Options::default());
            assert!(text.contains(expected) && failure.is_some() == is_fault, "{text}");
        }
    }
}
