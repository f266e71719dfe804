//! A QP's completions are all polled before it is destroyed.

use crate::lab::{Lab, eventually, setting};
use crate::mission::teardown::holdings;
use crate::preload::{count, preload};
use crate::rxe::standins::{assert_drained, pair, survive_teardowns};

#[test]
#[ignore = "needs Soft-RoCE or siw"]
fn no_completion_is_polled_once_the_destroy_of_its_qp_has_begun() {
    let lab = Lab::new();
    let links = pair(&lab, &preload(&lab, "standin"), "");
    let census = || links.each_ref().map(|link| holdings(link).0);
    let fresh = census();
    survive_teardowns(&links, setting("IBTUN_TEST_TEARDOWNS", 24));

    let (flushed, late) = (count(&lab, "destroyed after a flush"), count(&lab, "polled late"));
    let destroyed = flushed + count(&lab, "destroyed");
    println!("{destroyed} QPs destroyed, {flushed} after a flush; {late} completions polled late");
    assert_drained(&lab);
    eventually(|| match census() {
        now if now == fresh => Ok(()),
        now => Err(format!("{now:?} to be {fresh:?}")),
    });
}
