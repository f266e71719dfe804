//! Random faults across two guests, which also lose and delay packets. `tools/soak` runs this.

use crate::guests::cable::round_trip;
use crate::lab::{Lab, introduce};
use crate::portable::soak::soak;

#[test]
#[ignore = "needs two guests"]
fn random_faults_harm_no_packet() {
    let [near, far] = Lab::two_guests();
    let (a, b) = (near.link(1, ""), far.link(2, "rxring 16"));
    introduce(&[&a, &b]);
    soak(&[&a, &b], vec![round_trip(&a, &b)], true);
}
