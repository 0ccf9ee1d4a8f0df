//! Starts the fake NICs, and puts processes on their hosts.

use std::ops::Deref;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::call::HOST_VARIABLE;
use crate::nic::Server;
use crate::{Control, Host, Install, shims};

/// Hosts and the network between them, for as long as this value lives. It derefs to [`Control`].
pub struct Fabric {
    _server: Server,
    control: Control,
    hosts: Vec<Host>,
    root: TempDir,
}

impl Fabric {
    pub fn new(hosts: impl IntoIterator<Item = Host>) -> Self {
        let mut hosts: Vec<Host> = hosts.into_iter().collect();
        for (index, host) in hosts.iter_mut().enumerate() {
            fill_in(index, host);
        }
        // The sysfs redirection strips this prefix from resolved paths, so it must hold no link.
        let parent = std::env::temp_dir().canonicalize().expect("finding the temporary directory");
        let root = TempDir::with_prefix_in("fake-verbs-", parent).expect("making the fabric's directory");
        let server = Server::start(root.path(), &hosts).expect("starting the fake NICs");
        Self { _server: server, control: Control::in_directory(root.path()), hosts, root }
    }

    pub(crate) fn directory(&self, host: &str) -> PathBuf {
        self.root.path().join(host)
    }

    /// The variables that put a new process on a host. `LD_PRELOAD` and `LD_LIBRARY_PATH` are among
    /// them, with this process's own values kept at the end.
    pub fn env(&self, host: &str) -> Vec<(String, String)> {
        let found = self.hosts.iter().find(|candidate| candidate.name == host);
        let spec = found.unwrap_or_else(|| panic!("the fabric has no host `{host}`"));
        let directory = self.directory(host);
        let libraries = shims::install(spec, &directory).expect("linking the fake libraries");
        let only = |name: &str, path: PathBuf| (name.to_owned(), path.display().to_string());
        let first = |name: &str, path: PathBuf| match std::env::var(name) {
            Ok(rest) if !rest.is_empty() => (name.to_owned(), format!("{}:{rest}", path.display())),
            _ => only(name, path),
        };
        let mut env = vec![
            only(HOST_VARIABLE, directory),
            first("LD_PRELOAD", libraries.preload),
            first("LD_LIBRARY_PATH", libraries.search_path),
        ];
        if matches!(spec.libibverbs, Install::Full | Install::Elsewhere) {
            env.push(only("NCCL_IBVERBS_LIB", libraries.verbs));
        }
        env
    }
}

impl Deref for Fabric {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

/// Gives each device the identity that its description left open.
fn fill_in(host_index: usize, host: &mut Host) {
    for (index, device) in host.devices.iter_mut().enumerate() {
        if device.pci.is_empty() {
            let bus = 0x40 + 2 * index;
            device.pci = format!("pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{:02x}:00.0", bus + 1);
        }
        if device.guid == 0 {
            device.guid = 0x0002_c903_0000_0000 | (host_index as u64) << 16 | (index as u64 + 1);
        }
        for (port_index, port) in device.ports.iter_mut().enumerate() {
            if port.netdev.is_empty() {
                port.netdev = format!("ens{index}np{port_index}");
            }
        }
    }
}
