//! A recorded handshake is of no use. The unit tests play recorded datagrams back too.

use std::net::SocketAddr;

use ibtun::rail::tcp::Tcp;
use ibtun::rail::{ConnId, FabricEvent, HostFabric};
use ibtun::wire::{Hello, Key, Refusal, Reply};

use crate::lab::{Lab, eventually, fabric, is_helper, until};
use crate::portable::impostor::{End, TERMS, hello_from};

/// Plays a member that connects, and then somebody who has recorded that.
fn replay<F: HostFabric>() {
    let (mut end, link) = (End::<F>::open(9), SocketAddr::from(([198, 51, 100, 1], 4755)));
    let mut attempts = 0..;
    let mut present = |end: &mut End<F>, hello: Hello| {
        let id = ConnId::outbound(attempts.next().unwrap());
        end.fabric.connect(id, link, hello.emit(), TERMS).unwrap();
        eventually(|| match end.fabric.event() {
            Some(FabricEvent::Established(it, reply, _) | FabricEvent::Refused(it, reply))
                if it == id =>
            {
                Ok((id, Reply::parse(&reply).unwrap().0, reply))
            }
            other => Err(format!("a reply, not {other:?}")),
        })
    };
    let mut hello = hello_from(9);
    hello.proof.salt = 1;
    let (_, Err(Refusal::Challenge(nonce)), _) = present(&mut end, hello) else {
        panic!("no challenge")
    };
    let key = Key::new(b"a secret that is long enough");
    let proof = hello.signed(&key, [end.address, link], nonce);
    let (id, _, welcome) = present(&mut end, proof);
    for recorded in [hello, proof, proof] {
        assert!(matches!(present(&mut end, recorded).1, Err(Refusal::Challenge(_))));
    }
    let mut connection = end.fabric.take(id).unwrap();
    let tag = end.greet(&mut connection, Some(key), &proof, &welcome);
    end.say(&mut connection, &crate::native::scale::ping(tag, 9));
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
    let a = lab.link(
        1,
        &format!(
            "key-file {} encrypt off allow 198.51.100.1",
            lab.write("key", "a secret that is long enough")
        ),
    );
    lab.run_helper();
    // The device's own count would not do: the reply finds no neighbour, and an ICMP error follows.
    until("its packet", || a.run("nstat -asz IcmpInEchos | awk 'NR == 2 { print $2 }'") == "1\n");
}
