//! The advice of `doctor` that depends on the provider.

use crate::lab::Lab;
use crate::native::doctor::finding;

#[test]
#[ignore = "needs Soft-RoCE or siw"]
fn doctor_fits_its_advice_on_memory_and_mtu_to_the_provider() {
    let lab = Lab::new();
    let site = lab.site(1);
    lab.sh.run(&format!("ip link set {} mtu 1500", lab.wire));
    let limited = |commands: &str| {
        let commands = crate::lab::quote(&format!("ulimit -Sl 8192; {commands}"));
        format!("setpriv --bounding-set -ipc_lock bash -ec {commands}")
    };
    let cure = |doctor| finding(&lab, &limited(doctor), "locked-memory limit")["cure"].take();
    let raise = cure("ibtun -j doctor local 198.51.100.1");
    assert_eq!(cure("ibtun -j doctor"), raise);
    let add = format!(
        "ibtun link add ibt0 local 198.51.100.1 address 10.9.0.1/24 allow 198.51.100.2 netns {} up",
        site.ns
    );
    lab.sh.run(&limited(&format!("{}; {add}", raise.as_str().unwrap())));
    let said = site.ibtun("doctor");
    assert_eq!(said.contains("RoCE"), crate::lab::provider() == "rxe", "{said}");
}
