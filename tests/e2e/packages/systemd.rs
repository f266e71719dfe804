//! A real systemd, for the packages' units.

use crate::lab::{Lab, quote, until};

/// A systemd that is the first process of a PID namespace, with few units besides ours.
pub struct Systemd<'a> {
    lab: &'a Lab,
    pid: String,
}

impl<'a> Systemd<'a> {
    pub fn boot(lab: &'a Lab) -> Self {
        let outer = lab.sh.run(
            "mkdir /run/units; cd /lib/systemd/system
             cp -P {sysinit,basic,multi-user,network,remote-fs-pre,shutdown}.target modprobe@.service \
                 systemd-journald.{service,socket} /run/units
             cp ibtun{@,-metrics}.service /run/units
             mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
             rm -f /etc/machine-id; systemd-machine-id-setup &>/dev/null
             mkdir /run/none
             env -i container=test SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/run/none \
                 setsid unshare --pid --fork --kill-child --mount-proc \
                 /lib/systemd/systemd --unit systemd-journald.service &>/run/systemd.log &
             echo $!",
        );
        let children = format!("cat /proc/{0}/task/{0}/children", outer.trim());
        until("systemd", || !lab.sh.run(&children).is_empty());
        let systemd = Self { lab, pid: lab.sh.run(&children).trim().into() };
        until("the journal", || systemd.attempt("systemctl is-active systemd-journald").0 == 0);
        systemd
    }

    /// Runs commands as its administrator would, with the installed program.
    pub fn attempt(&self, commands: &str) -> (i32, String) {
        let enter = format!("nsenter --target {} --pid --mount --root --wd", self.pid);
        self.lab.sh.attempt(&format!(
            "{enter} env -i PATH=/usr/sbin:/usr/bin bash -ec {}",
            quote(commands)
        ))
    }

    #[track_caller]
    pub fn run(&self, commands: &str) -> String {
        let (status, said) = self.attempt(commands);
        assert_eq!(status, 0, "`{commands}`: {said}{}", self.attempt("journalctl -n 40").1);
        said
    }

    pub fn show(&self, property: &str) -> String {
        self.run(&format!("systemctl show --value -p {property} ibtun@ibt0")).trim().into()
    }
}

impl Drop for Systemd<'_> {
    fn drop(&mut self) {
        self.lab.sh.attempt(&format!("kill -KILL {}; ip link del ibt0", self.pid));
    }
}
