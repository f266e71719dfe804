//! The two forms of receive queue. These tests need verbs.

use std::net::UdpSocket;
use std::time::Duration;

use crate::lab::{Lab, PATIENT, Probe, provider, setting, until};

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
