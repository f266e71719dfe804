//! Two guests with two cables between them, and a Soft-RoCE device at each end of each.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::lab::{Lab, Node, PATIENT, introduce, setting, until};

const GAP: Duration = Duration::from_millis(25);

#[derive(Default)]
struct Tally {
    stop: AtomicBool,
    sent: AtomicU32,
    returned: AtomicU32,
}

/// Numbered datagrams at a steady pace, to a link that sends them back. Each must be the next.
struct Paced {
    tally: Arc<Tally>,
    sender: JoinHandle<()>,
    receiver: JoinHandle<()>,
}

fn datagram(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(25)
}

impl Paced {
    fn start(from: &Node<'_>, to: &Node<'_>) -> Self {
        let socket = from.within(|| UdpSocket::bind("0.0.0.0:9"));
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 4 << 20).unwrap();
        // There must be room for all that has waited for a new ring.
        to.lab.sh.run("sysctl -qw net.core.rmem_max=4000000");
        to.spawn(&format!("socat -u UDP-RECV:7,rcvbuf=4000000 UDP-SENDTO:{}:9", from.address()));
        until("the echo", || to.run("cat /proc/net/udp").contains(":0007 "));

        let (tally, to) = (Arc::<Tally>::default(), to.address());
        let (sending, receiving, copy) =
            (Arc::clone(&tally), Arc::clone(&tally), socket.try_clone().unwrap());
        let sender = thread::spawn(move || {
            while !sending.stop.load(Relaxed) {
                copy.send_to(&datagram(sending.sent.fetch_add(1, Relaxed)), (to, 7)).unwrap();
                thread::sleep(GAP);
            }
        });
        let receiver = thread::spawn(move || {
            let mut buffer = [0; 200];
            socket.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
            while let Ok(len) = socket.recv(&mut buffer) {
                let expected = receiving.returned.load(Relaxed);
                assert!(
                    buffer[..len] == datagram(expected),
                    "{:?} came for {expected}",
                    &buffer[..4]
                );
                receiving.returned.store(expected + 1, Relaxed);
            }
        });
        Self { tally, sender, receiver }
    }

    /// Waits until so many have come back. False if one was not the next.
    fn awaits(&self, count: u32) -> bool {
        until("datagrams", || {
            self.receiver.is_finished() || self.tally.returned.load(Relaxed) >= count
        });
        !self.receiver.is_finished()
    }

    /// The same for a few that have yet to be sent.
    fn flows(&self) -> bool {
        self.awaits(self.tally.sent.load(Relaxed) + 4)
    }

    /// Ends it, and says how many came back.
    fn finish(self) -> u32 {
        self.tally.stop.store(true, Relaxed);
        until("the sender", || self.sender.is_finished());
        let sent = self.tally.sent.load(Relaxed);
        assert!(self.awaits(sent));
        sent
    }
}

/// Each cable, as each guest has it.
pub type Cables = [[Lab; 2]; 2];

pub fn cables() -> Cables {
    [Lab::two_guests_on("eth0"), Lab::two_guests_on("eth1")]
}

/// A link in each guest, on both cables.
pub fn links<'a>(cables: &'a Cables, settings: &str) -> [Node<'a>; 2] {
    let links = [0, 1].map(|guest: u8| {
        let (n, [first, second]) = (guest + 1, cables.each_ref().map(|it| &it[usize::from(guest)]));
        second.sh.run(&format!("ip address add 192.0.2.{n}/24 dev {}", second.wire));
        first.link(n, &format!("local 198.51.100.{n} local 192.0.2.{n} {PATIENT} {settings}"))
    });
    introduce(&links.each_ref());
    links[0].pings(&links[1]);
    links
}

#[test]
#[ignore = "needs two guests"]
fn pulling_a_cable_deleting_a_device_or_a_reset_loses_repeats_and_reorders_nothing() {
    let cables = cables();
    outlast_faults(&cables, &links(&cables, ""));
}

pub fn outlast_faults(cables: &Cables, links: &[Node<'_>; 2]) {
    let [a, b] = links;
    let (paced, workers) = (Paced::start(a, b), [a.workers(), b.workers()]);
    let books = || {
        links.each_ref().map(|it| format!("{} {}", it.status()["drops"], it.status()["messages"]))
    };
    let is_idle = |cable: usize| links.iter().all(|it| it.paths()[cable]["state"] != "ACTIVE");

    // Each fault drives all rings to the other cable, so the next, which is there, meets the traffic.
    let (mut cable, mut jams) = (0, 0);
    for round in 0..usize::try_from(setting("IBTUN_TEST_FAILOVERS", 6)).unwrap() {
        let (guest, fault) = (round / 3 % 2, round % 3);
        let (lab, node) = (&cables[cable][guest], &links[guest]);
        assert!(paced.flows(), "before round {round}: {:?}", books());
        let plug = |state| lab.sh.run(&format!("ip link set {} protodown {state}", lab.wire));
        match fault {
            0 => plug("on"),
            1 => lab.sh.run(&format!("timeout 60 rdma link delete {}", lab.wire)),
            _ => node.ibtun(&format!("peer reset 198.51.100.{} dev ibt0", 3 - node.n)),
        };
        assert!(paced.flows(), "round {round}: {:?}", books());
        match fault {
            0 => drop(plug("off")),
            1 => lab.add_rdma_device(),
            _ => continue,
        }
        // It need not have proved steady, as it is used once it is the only one.
        let answers =
            |path: &serde_json::Value| path["state"] != "FAILED" || path["held_back"] == true;
        until("the path to answer", || {
            jams += u32::from(lab.mend_rdma_device(&lab.wire));
            links.iter().all(|it| answers(&it.paths()[cable]))
        });
        if is_idle(cable) {
            cable = 1 - cable;
        }
    }
    println!("{} datagrams went there and back: {:?}", paced.finish(), books());
    println!("Soft-RoCE jammed {jams} times");
    assert_eq!([a.workers(), b.workers()], workers);
    assert!(links.iter().any(|it| it.count("messages", "replayed") > 0), "no fault met a send");
}
