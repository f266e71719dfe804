//! Links with certificates, on every fabric.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use ibtun::pool::Region;
use ibtun::rail::tcp::Tcp;
use ibtun::rail::{ConnId, FabricEvent, FabricParams, HostFabric};
use ibtun::wire::{Credentials, Handshake, Hello, Opening, SharedKey, Side};
use serde_json::json;

use crate::lab::authority::{Authority, ECDSA, ED25519, Profile, RSA};
use crate::lab::{Lab, Lossless, PATIENT, fabric, is_helper, quote, until};
use crate::portable::impostor::{End, Line, TERMS, hello_from, tag_of};

#[test]
#[ignore = "needs root"]
fn three_hosts_with_certificates_from_openssl_find_each_other_and_encrypt() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root").intermediate("intermediate", RSA);
    let issued = [(1, RSA), (2, ECDSA), (3, ED25519)]
        .map(|(n, key)| authority.issue(&Profile { key, ..Profile::host(n) }));
    let settings = issued.each_ref().map(|it| format!("{} {PATIENT}", authority.settings(it)));
    let nodes = lab.lan(settings.each_ref().map(String::as_str));

    for (node, next) in nodes.iter().zip([1, 2, 0]) {
        let (other, n) = (&nodes[next], nodes[next].n);
        node.pings(other);
        node.run(&format!("ping -c 1 -W 30 -s 60000 fd09::{n}"));
        let peer = node.peer(n);
        assert_eq!(peer["encrypted"], true, "{peer}");
        assert_eq!(peer["certificate"]["name"], format!("host{n}.test"));
        assert_eq!(peer["certificate"]["expires"], issued[next].expires);
        assert!(peer["addresses"].as_array().unwrap().contains(&json!(other.address())), "{peer}");
    }
    for node in &nodes {
        node.comes_to_rest();
    }
}

/// The link that is flooded, which is link 2 of the test's own lab.
const FLOODED: ([u8; 4], u16) = ([198, 51, 100, 2], 4755);
/// The port at which the strangers say that they listen.
const STRANGER_PORT: u16 = 9;
/// The silent strangers' addresses end in these numbers. Together they ask for more connections than
/// a link allows for all unknown sources.
const SILENT_HOSTS: [u8; 5] = [101, 102, 103, 104, 105];
const SILENT_CONNECTIONS: u64 = 12;

/// A helper process that floods link 2 for as long as this lives.
struct Flood<'a> {
    lab: &'a Lab,
    pid: u64,
}

/// A file through which the test and its helper signal to each other.
fn signal_file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var("IBTUN_RUNTIME_DIR").unwrap()).join(name)
}

impl<'a> Flood<'a> {
    /// Starts a flood of this kind, and waits until it is under way.
    fn start(lab: &'a Lab, kind: &str) -> Self {
        let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
        let pid = lab.sh.run(&format!(
            "cd $IBTUN_RUNTIME_DIR; rm -f flooding; touch flood
             IBTUN_TEST_HELPER={kind} {} {} --ignored --exact {} >flood.log 2>&1 & echo $!",
            lab.under,
            quote(program.to_str().unwrap()),
            test.name().unwrap(),
        ));
        let flood = Self { lab, pid: pid.trim().parse().unwrap() };
        until("the flood", || {
            flood.goes_on();
            lab.sh.attempt("test -e $IBTUN_RUNTIME_DIR/flooding").0 == 0
        });
        flood
    }

    #[track_caller]
    fn goes_on(&self) {
        assert!(self.lab.sh.is_running(self.pid), "the flood has ended early");
    }
}

impl Drop for Flood<'_> {
    /// The RDMA device cannot be deleted until the helper has ended.
    fn drop(&mut self) {
        self.lab.sh.attempt(&format!("rm $IBTUN_RUNTIME_DIR/flood; kill {}", self.pid));
        until("the flood to end", || !self.lab.sh.is_running(self.pid));
    }
}

fn tls_hello() -> Hello {
    Hello { uses_tls: true, encrypts: true, ..hello_from(STRANGER_PORT) }
}

/// Makes connections that send nothing after their request, and replaces each that is closed.
fn flood_silently<F: HostFabric>() {
    let mut strangers = SILENT_HOSTS.map(|n| {
        let params = FabricParams::small(Region::carve(4, 1 << 17).unwrap().0, 4);
        F::open(SocketAddr::from(([198, 51, 100, n], STRANGER_PORT)), &params).unwrap()
    });
    let mut attempts = 0..;
    let mut connect = |fabric: &mut F| {
        let id = ConnId::outbound(attempts.next().unwrap());
        fabric.connect(id, FLOODED.into(), tls_hello().emit(), TERMS).unwrap();
    };
    for (fabric, _) in &mut strangers {
        (0..SILENT_CONNECTIONS).for_each(|_| connect(fabric));
    }
    while signal_file("flood").exists() {
        for (fabric, _) in &mut strangers {
            match fabric.event() {
                Some(FabricEvent::Established(..)) => {
                    std::fs::write(signal_file("flooding"), "").unwrap();
                }
                Some(FabricEvent::Failed(id, _) | FabricEvent::Refused(id, _)) => {
                    drop(fabric.take(id));
                    connect(fabric);
                }
                _ => {}
            }
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Makes connections that send a `ClientHello`, so that the link signs, and then abandons them. They
/// come from the underlay address of link 1, which must not share its quota with them.
fn flood_with_client_hellos<F: HostFabric>() {
    let mut end = End::<F>::open(STRANGER_PORT);
    let credentials = Credentials::from_keys(vec![Some(SharedKey::from_bytes([7; 32]))]);
    let mut abandoned = VecDeque::new();
    for attempt in (0..).take_while(|_| signal_file("flood").exists()) {
        // `request` takes the first event for its answer, or else waits before it looks again.
        while end.fabric.event().is_some() {}
        let (connection, reply) = end.request(attempt, FLOODED.into(), &tls_hello(), || ());
        let tag = tag_of(&reply).unwrap();
        let mut line = Line::new(ConnId::outbound(attempt), connection.unwrap(), tag);
        let opening = Opening {
            request: &tls_hello().emit(),
            reply: &reply,
            sender: end.address,
            receiver: FLOODED.into(),
        };
        let mut handshake =
            Handshake::new(Side::Sender, &credentials, &opening, SystemTime::now()).unwrap();
        let client_hello = handshake.next_flight(&end.greeting());
        end.exchange(&mut line, &client_hello).unwrap();

        abandoned.push_back(line);
        if abandoned.len() > 2 {
            abandoned.pop_front();
        }
        if attempt == 20 {
            std::fs::write(signal_file("flooding"), "").unwrap();
        }
    }
}

fn flood<F: HostFabric>() {
    if std::env::var("IBTUN_TEST_HELPER").unwrap() == "silent" {
        flood_silently::<F>();
    } else {
        flood_with_client_hellos::<F>();
    }
}

#[test]
#[ignore = "needs root"]
fn a_flood_of_unauthenticated_connections_costs_members_no_packet() {
    if is_helper() {
        #[cfg(feature = "verbs")]
        if fabric() == "verbs" {
            return flood::<ibtun::rail::verbs::Verbs>();
        }
        assert_eq!(fabric(), "tcp");
        return flood::<Tcp>();
    }
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let settings = [1, 2, 3].map(|n| format!("{} {PATIENT}", authority.member(n)));
    let [a, b, c] = lab.lan(settings.each_ref().map(String::as_str));
    for n in SILENT_HOSTS {
        lab.sh.run(&format!("{} ip address add 198.51.100.{n}/24 dev {}", lab.under, lab.wire));
    }
    let steady = Lossless::both_ways(&b, &c);

    for kind in ["client-hello", "silent"] {
        let flood = Flood::start(&lab, kind);
        for _ in 0..2 {
            // A reset may discard what is in flight, so this stream starts after it.
            a.ibtun("peer reset 198.51.100.2 dev ibt0");
            drop(Lossless::start(&a, &b));
        }
        steady.iter().for_each(Lossless::has_lost_nothing);
        flood.goes_on();
    }
    drop(steady);
    assert_eq!(b.comes_to_rest()["tables"]["peers"], 2);
}
