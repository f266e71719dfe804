//! The CPUs on which workers run: those of the `cpus` setting, or else those near the RDMA device.

use std::fmt;
use std::str::FromStr;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// A list of CPUs in the kernel's format, such as `0-3,8`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cpus {
    text: String,
    /// For each CPU, whether it is in the list.
    is_listed: Vec<bool>,
}

impl Cpus {
    /// The CPUs that are local to an RDMA device, if the kernel knows them.
    pub(crate) fn near(device: &str) -> Option<Self> {
        let path = format!("/sys/class/infiniband/{device}/device/local_cpulist");
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }

    /// The listed CPUs that this thread is allowed to use, or `None` if there are none.
    pub fn usable(&self) -> Option<CpuSet> {
        let allowed = sched_getaffinity(None).ok()?;
        let mut usable = CpuSet::new();
        for (cpu, &is_listed) in self.is_listed.iter().enumerate() {
            if is_listed && allowed.is_set(cpu) {
                usable.set(cpu);
            }
        }
        (usable.count() > 0).then_some(usable)
    }
}

impl FromStr for Cpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let cpu = |word: &str| word.parse::<usize>().ok().filter(|&cpu| cpu < CpuSet::MAX_CPU);
        let mut is_listed = vec![false; CpuSet::MAX_CPU];
        for range in text.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = cpu(first).zip(cpu(last)).filter(|(first, last)| first <= last);
            let cpus = range.and_then(|(first, last)| is_listed.get_mut(first..=last));
            cpus.ok_or("a list of CPUs, like 0-3,8")?.fill(true);
        }
        Ok(Self { text: text.into(), is_listed })
    }
}

impl TryFrom<String> for Cpus {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Cpus> for String {
    fn from(cpus: Cpus) -> Self {
        cpus.text
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(out)
    }
}
