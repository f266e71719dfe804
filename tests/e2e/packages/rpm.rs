//! The RPM, installed with `rpm`. The guest is Debian, so rpm's database knows no other package.

use super::systemd::Systemd;
use super::{CHECKOUT, two_hosts};
use crate::lab::{Lab, quote, until};
use crate::mission::teardown::Stream;

const PEER: &str = "local 192.0.2.2 discover on allow 192.0.2.0/24 up";

fn package() -> String {
    format!("{}/target/rpm/ibtun-*.rpm", quote(CHECKOUT))
}

#[test]
#[ignore = "needs a guest"]
fn the_program_from_an_empty_root_carries_iperf3_with_the_c_library_of_enterprise_linux_9() {
    let lab = Lab::disposable();
    let ([a, b], root) = (two_hosts(&lab), lab.file("root"));
    let (status, said) = lab.sh.attempt(&format!("rpm --root {root} --install {}", package()));
    let missing = ["libibverbs.so.1", "librdmacm.so.1", "libc.so.6(GLIBC_2.34)", "iproute"];
    assert!(status != 0 && missing.iter().all(|it| said.contains(it)), "{said}");

    // The scripts need a shell.
    lab.sh.run(&format!(
        "install -D /bin/busybox {root}/bin/sh; rpm --root {root} --install --nodeps {}
         rpm --root {root} --verify --nodeps ibtun; cd {root}/usr
         ls lib/systemd/system/ibtun{{@,-metrics}}.service share/man/man8/ibtun.8.gz \
             share/bash-completion/completions/ibtun share/doc/ibtun/docs/kubernetes.md",
        package()
    ));
    // These stand in for the dependencies. Only the C library is that of Enterprise Linux.
    let glibc = quote(&std::env::var("IBTUN_TEST_GLIBC").unwrap());
    lab.sh.run(&format!(
        "cd {root}; mkdir lib64 dev proc sys; debian=/usr/lib/x86_64-linux-gnu
         cp {glibc}/x86_64-conda-linux-gnu/sysroot/lib64/{{ld-linux-x86-64.so.2,libc.so.6}} lib64
         cp {glibc}/lib/libgcc_s.so.1 lib64
         cp $debian/lib{{ibverbs.so.1,rdmacm.so.1,nl-3.so.200,nl-route-3.so.200}} lib64
         cp --parents $debian/libibverbs/librxe-* /etc/libibverbs.d/rxe.driver ."
    ));
    let inside = |command: &str| {
        let mounts = format!("for it in dev proc sys; do mount --rbind /$it {root}/$it; done");
        let script = format!("{mounts}; IBTUN_RUNTIME_DIR= chroot {root} {command}");
        lab.sh.run(&format!("unshare --mount bash -ec {}", quote(&script)))
    };
    assert!(inside("/lib64/libc.so.6").contains("version 2.34"));

    b.start(PEER);
    inside(
        "ibtun link add ibt0 local 192.0.2.1 address 10.9.0.1/24 discover on allow 192.0.2.0/24 up",
    );
    assert!(inside("ibtun link show").contains("fabric verbs"));
    a.reaches(&b);
    a.iperf(&b, "-c 10.9.0.2 -t 1");
    inside("ibtun link del ibt0");
}

#[test]
#[ignore = "needs a guest"]
fn an_upgrade_restarts_no_link_and_a_removal_stops_the_link_and_keeps_its_config_file() {
    let lab = Lab::disposable();
    let ([a, b], package) = (two_hosts(&lab), package());
    let rpm = format!("rpm --dbpath {} --nodeps", lab.file("database"));
    lab.sh.run(&format!("{rpm} --install {package}"));
    let systemd = Systemd::boot(&lab);
    b.start(PEER);
    let config = crate::manual::block(include_str!("../../../docs/fleet.md"), "discover = true");
    systemd.run(&format!("echo {} >/etc/ibtun/ibt0.toml", quote(config)));
    systemd.run("systemctl enable --now ibtun@ibt0");
    let (stream, pid) = (Stream::slow(&a, &b), systemd.show("MainPID"));

    // This runs the scripts of the new package and then those of the old, as an upgrade does.
    systemd.run(&format!("{rpm} --reinstall {package}"));
    assert!(systemd.run(&format!("readlink /proc/{pid}/exe")).ends_with("(deleted)\n"));
    assert_eq!((systemd.show("MainPID"), systemd.show("ActiveState")), (pid, "active".into()));
    systemd.run("ls /etc/systemd/system/multi-user.target.wants/ibtun@ibt0.service");
    stream.end();

    systemd.run(&format!("{rpm} --erase ibtun"));
    until("the unit to stop", || systemd.show("ActiveState") == "inactive");
    let left = systemd
        .run("find /etc/ibtun /etc/systemd /usr/bin /usr/share/doc -maxdepth 3 -name '*ibt[u0]*'");
    assert_eq!(left, "/etc/ibtun\n/etc/ibtun/ibt0.toml\n");
}

#[test]
#[ignore = "needs a guest"]
fn a_program_that_needs_a_newer_c_library_is_not_packaged() {
    let lab = Lab::disposable();
    // This function first appeared in glibc 2.36.
    let source = r#"unsigned arc4random(void); int puts(const char *);
        int main(void) { arc4random(); puts("ibtun 0.0.0"); }"#;
    let (source, program) = (lab.write("new.c", source), lab.file("new"));
    lab.sh.run(&format!("gcc -o {program} {source}"));
    let build = format!("IBTUN={program} {}/tools/rpm", quote(CHECKOUT));
    lab.sh.fails(&build, 1, &["needs GLIBC_2.36", "only GLIBC_2.34"]);
}
