//! Lists the ports of this host's RDMA devices from sysfs, for `doctor` and `selftest`.

use std::fs;
use std::path::{Path, PathBuf};

/// The RDMA transport of a port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transport {
    InfiniBand,
    Roce,
    Iwarp,
    /// The transport of EFA or usNIC, which offer no reliable connections.
    DatagramsOnly,
}

/// A port of an RDMA device.
pub(super) struct RdmaPort {
    /// The device and the port number, such as `mlx5_0/1`.
    pub name: String,
    /// The logical state, such as `ACTIVE`.
    pub state: String,
    /// The network devices whose IP addresses this port may serve.
    pub netdevs: Vec<String>,
    pub transport: Transport,
    pub is_hardware: bool,
}

impl RdmaPort {
    pub(super) fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    /// Whether the port offers reliable connections, which a link needs.
    pub(super) fn has_connections(&self) -> bool {
        self.transport != Transport::DatagramsOnly
    }
}

/// Every port, sorted by name.
pub(super) fn all() -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for device in entries(Path::new("/sys/class/infiniband")) {
        ports.extend(entries(&device.join("ports")).map(|port| read_port(&device, &port)));
    }
    ports.sort_by(|a, b| a.name.cmp(&b.name));
    ports
}

fn read_port(device: &Path, port: &Path) -> RdmaPort {
    let transport = match read_label(&device.join("node_type")).as_str() {
        "RNIC" => Transport::Iwarp,
        "unspecified" | "usNIC" | "usNIC UDP" => Transport::DatagramsOnly,
        _ if read_text(&port.join("link_layer")).is_some_and(|it| it == "InfiniBand") => {
            Transport::InfiniBand
        }
        _ => Transport::Roce,
    };
    RdmaPort {
        name: format!("{}/{}", file_name(device), file_name(port)),
        state: read_label(&port.join("state")),
        netdevs: netdevs(device, port),
        transport,
        is_hardware: device.join("device").exists(),
    }
}

/// Each kind of RDMA device names its network devices in a different place.
fn netdevs(device: &Path, port: &Path) -> Vec<String> {
    let mut names = Vec::new();
    // RoCE and iWARP list them in the port's GID table.
    for entry in entries(&port.join("gid_attrs/ndevs")) {
        names.extend(read_text(&entry));
    }
    // An IPoIB device has the same parent PCI function as the RDMA device.
    for netdev in entries(&device.join("device/net")) {
        if is_on_port(&netdev, device, port) {
            names.push(file_name(&netdev));
        }
    }
    // Soft-RoCE has a file with the name.
    names.extend(read_text(&device.join("parent")));
    names
}

/// One PCI function may have several ports. A network device's `dev_port` counts them from zero,
/// and the RDMA device counts them from one.
fn is_on_port(netdev: &Path, device: &Path, port: &Path) -> bool {
    let dev_port = read_text(&netdev.join("dev_port")).and_then(|text| text.parse::<u16>().ok());
    entries(&device.join("ports")).count() == 1
        || dev_port.is_none_or(|number| (u32::from(number) + 1).to_string() == file_name(port))
}

/// The paths in a directory. A directory that cannot be read counts as empty.
fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn read_text(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// Reads a file with contents such as `4: ACTIVE`, and returns the part after the number.
fn read_label(path: &Path) -> String {
    read_text(path).and_then(|text| Some(text.split_once(": ")?.1.into())).unwrap_or_default()
}
