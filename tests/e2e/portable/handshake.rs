//! A recorded handshake is of no use. The unit tests play recorded datagrams back too.

use std::net::SocketAddr;

use ibtun::rail::tcp::Tcp;
use ibtun::rail::{ConnId, HostFabric};
use ibtun::wire::{Goodbye, Hello};

use crate::lab::{Lab, fabric, is_helper, until};
use crate::native::encryption::{credentials, keyed};
use crate::portable::impostor::{End, Line, hello_from, tag_of};

/// Plays a member that connects, and then somebody who has recorded that.
fn replay<F: HostFabric>() {
    let (mut end, link) = (End::<F>::open(9), SocketAddr::from(([198, 51, 100, 1], 4755)));
    let hello = Hello { uses_tls: true, ..hello_from(9) };
    let mut member = end.call(0, link, &hello, &credentials()).unwrap();
    let [opening, proof] = &member.flights[..] else { panic!("not two flights") };
    for n in 1..=2 {
        let (connection, reply) = end.request(n, link, &hello, || ());
        let mut copy = Line::new(ConnId::outbound(n), connection.unwrap(), tag_of(&reply).unwrap());
        // Anybody may begin a handshake, but the link's answer is new each time.
        end.exchange(&mut copy, opening).unwrap();
        assert_eq!(end.exchange(&mut copy, proof), Err(Goodbye::Handshake));
    }
    end.say(&mut member.connection, &crate::native::scale::ping(member.tag, 9));
}

#[test]
#[ignore = "needs root"]
fn a_replayed_handshake_is_refused_and_the_connection_that_it_copies_goes_on() {
    if is_helper() {
        #[cfg(feature = "verbs")]
        if fabric() == "verbs" {
            return replay::<ibtun::rail::verbs::Verbs>();
        }
        assert_eq!(fabric(), "tcp");
        return replay::<Tcp>();
    }
    let lab = Lab::new();
    let a = lab.link(1, &keyed(&lab, "encrypt off allow 198.51.100.1"));
    lab.run_helper();
    // The device's own count would not do: the reply finds no neighbour, and an ICMP error follows.
    until("its packet", || a.run("nstat -asz IcmpInEchos | awk 'NR == 2 { print $2 }'") == "1\n");
}
