//! The command that `doctor` prints for a missing provider, with the real package.

use crate::lab::Lab;
use crate::native::doctor::finding;

#[test]
#[ignore = "needs a guest"]
fn doctor_has_a_missing_provider_installed() {
    let lab = Lab::disposable();
    let (_site, doctor) = (lab.site(1), "ibtun -j doctor local 198.51.100.1");
    // The guest has no network, so the package was fetched outside it.
    lab.sh.run(&format!(
        "cp {}/target/install/ibverbs-providers_*.deb /var/cache/apt/archives
         dpkg --purge --force-depends ibverbs-providers",
        env!("CARGO_MANIFEST_DIR")
    ));
    lab.sh.run(finding(&lab, doctor, "lack the provider")["cure"].as_str().unwrap());
    lab.sh.run(doctor);
}
