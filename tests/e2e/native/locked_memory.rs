//! What `doctor` says about the locked-memory limit, where that needs no RDMA device.

use super::doctor::finding;
use crate::lab::Lab;

#[test]
#[ignore = "needs root"]
fn doctor_knows_that_the_locked_memory_limit_holds_for_root_in_a_user_namespace() {
    let lab = Lab::new();
    let doctor = "ulimit -Sl 1024; unshare --user --map-root-user --net ibtun -j doctor";
    let found = finding(&lab, doctor, "the locked-memory limit is 1024 KiB");
    assert!(found["message"].as_str().unwrap().contains("user namespace"), "{found}");
}
