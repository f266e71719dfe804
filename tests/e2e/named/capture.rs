//! What can be read on the cables between two encrypted links.

use crate::guests::two_cables::{cables, links, outlast_faults};
use crate::native::encryption::{PING, SECRET, capture, wear_out_a_key};

#[test]
#[ignore = "needs two guests"]
fn a_capture_of_encrypted_links_shows_no_packet_through_those_faults_and_the_renewal_of_keys() {
    let (cables, tcpdump) = (cables(), "tcpdump udp port 4791");
    for lab in &cables[0] {
        lab.sh.run(&format!("umask 077; echo {SECRET} >/run/tmp/cables.key"));
    }
    let links = links(&cables, "key-file /run/tmp/cables.key encrypt off");
    let [a, b] = &links;
    assert_eq!(capture(a, tcpdump, || _ = a.run(&format!("{PING} -f -c 20"))), [true; 2]);

    for link in &links {
        _ = link.ibtun("link set ibt0 encrypt on");
    }
    a.reaches(b);
    let seen = capture(a, tcpdump, || {
        wear_out_a_key(a);
        outlast_faults(&cables, &links);
    });
    assert_eq!(seen, [false; 2]);
    assert_eq!([a, b].map(|link| link.count("drops", "forged")), [0, 0]);
}
