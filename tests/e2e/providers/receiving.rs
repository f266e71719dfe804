//! The two forms of receive queue. These tests need verbs.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use ibtun::datapath::SendBuffers;
use ibtun::fabric::verbs::Verbs;
use ibtun::fabric::{ConnId, Event, Fabric, Receive, Sizes};
use ibtun::wire::{Hello, Refusal, Reply};

use crate::lab::{Lab, PATIENT, Probe, eventually, is_helper, provider, setting, until};
use crate::portable::impostor::{End, TERMS, hello_from};

#[test]
#[ignore = "needs verbs"]
fn a_receiver_that_is_stopped_again_and_again_causes_no_reconnect_and_no_loss() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([PATIENT, &format!("{PATIENT} receive own rxring 16")]);
    let receiver = b.within(|| UdpSocket::bind("0.0.0.0:9"));
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&receiver, 16 << 20).unwrap();
    receiver.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    let sender = a.within(|| UdpSocket::bind("0.0.0.0:0"));
    // Each is a message of its own, and a burst is twice as many as the receiver has buffers.
    let send = |number: u8| sender.send_to(&[number; 8000], (b.address(), 9)).unwrap();
    let receive = |number: u8| {
        let mut datagram = [0; 9000];
        let len = receiver.recv(&mut datagram).expect("a datagram was lost");
        assert!(datagram[..len] == [number; 8000], "{} came for {number}", datagram[0]);
    };
    send(0);
    receive(0);
    for _ in 0..setting("IBTUN_TEST_STOPS", 6) {
        b.freeze();
        for number in 0..96 {
            send(number);
        }
        // This is how long the receiver is stopped, and no wait for anything.
        std::thread::sleep(Duration::from_millis(500));
        b.thaw();
        (0..96).for_each(receive);
    }
    let peer = a.peer(2);
    assert_eq!((&peer["reconnects"], &peer["drops"]), (&0.into(), &0.into()), "{peer}");
}

#[test]
#[ignore = "needs verbs"]
fn links_with_different_forms_talk_and_an_idle_sender_gives_its_buffers_back() {
    let lab = Lab::new();
    let [auto, own] = lab.mesh(["queues 1 receive auto", "queues 1 receive own"]);
    let form = if provider() == "siw" { "own" } else { "shared" };
    assert_eq!([&auto, &own].map(|it| it.status()["rails"][0]["receive"].take()), [form, "own"]);
    for (from, to) in [(&auto, &own), (&own, &auto)] {
        from.iperf(to, &format!("-c {} -n 4M", to.address()));
    }
    let probe = Probe::start(&auto, &own);
    until("a wide window", || own.count("buffers", "rx_posted") > 8);
    probe.finish();
    until("a narrow one", || own.count("buffers", "rx_posted") == 2);
    for node in [&auto, &own] {
        let status = node.comes_to_rest();
        assert_eq!(status["drops"]["bad_frame"], 0, "{status}");
    }
    if provider() == "siw" {
        lab.sh.fails(&lab.site(3).add("receive shared"), 1, &["on iWARP", "`receive auto`"]);
    }
}

#[test]
#[ignore = "needs verbs"]
fn own_queues_serve_256_peers_in_twice_the_locked_memory_of_a_shared_one() {
    if is_helper() {
        return crate::portable::scale::play::<Verbs>();
    }
    let lab = Lab::new();
    // A peer with as many queues as we have makes one connection to each, so one stands for all.
    let a = lab.link(1, "queues 1 receive own address none address 10.9.0.1/16 peer-timeout 120");
    crate::portable::scale::visit(&a, 10_000, 256);
    assert_eq!(a.count("refusals", "connections_full"), 0);
    let locked = lab.sh.run(&format!("awk '/^VmPin/ {{ print $2 }}' /proc/{}/status", a.pid()));
    let locked: u64 = locked.trim().parse().unwrap();
    let shared = Sizes::new(Receive::Shared, 256).bytes(SendBuffers::count(128)) / 1024;
    assert!((shared..=2 * shared).contains(&locked), "{locked} KiB against {shared}");
}

#[test]
#[ignore = "needs verbs"]
fn past_the_limit_of_own_queues_a_peer_gets_a_counted_refusal() {
    if is_helper() {
        let (mut end, link) = (End::<Verbs>::open(9), SocketAddr::from(([198, 51, 100, 1], 4755)));
        let verdicts = (0..21).map(|queue| {
            let id = ConnId::outbound(queue.into());
            end.fabric.connect(id, link, Hello { queue, ..hello_from(9) }.emit(), TERMS).unwrap();
            eventually(|| match end.fabric.event() {
                Some(Event::Established(_, reply, _) | Event::Refused(_, reply)) => {
                    Ok(Reply::parse(&reply).unwrap().0.err())
                }
                other => Err(format!("a reply, not {other:?}")),
            })
        });
        let mut expected = vec![None; 20];
        expected.push(Some(Refusal::Busy));
        return assert_eq!(verdicts.collect::<Vec<_>>(), expected);
    }
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1 receive own rxring 16", ""]);
    a.ibtun("neigh add 10.9.0.9 lladdr 198.51.100.1:9 dev ibt0");
    lab.run_helper();
    assert_eq!(a.count("refusals", "connections_full"), 1);
    assert!(a.ibtun("peer").contains("raise `rxring`"));
    b.reaches(&a);
}
