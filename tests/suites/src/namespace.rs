//! Children in namespaces of their own, for root and, through a user namespace, for anyone else.

use std::process::Command;

use braid_rig::{packages, process};

use crate::Process;

impl Process {
    /// Gives the child new namespaces, named as `unshare` names them: `net`, `uts`, `mount`.
    ///
    /// A new network namespace has only `lo`, which is down.
    #[track_caller]
    pub fn unshare(self, kinds: &[&str]) -> Self {
        if kinds.contains(&"net") {
            packages::ensure_programs(&[("ip", "iproute2")]).unwrap();
        }
        let kinds: Vec<_> = kinds.iter().map(|kind| format!("--{kind}")).collect();
        let works = |rights: &&[&str]| {
            process::succeeds(Command::new("unshare").args(*rights).args(&kinds).arg("true"))
        };
        let rights = [&[][..], &["--user", "--map-root-user"]].into_iter().find(works);
        let rights = rights.expect("this test needs namespaces: run it as root, or allow user namespaces");
        self.under(["unshare"]).under(rights).under(kinds)
    }

    /// Gives the child a host name of its own.
    #[track_caller]
    pub fn on_host(self, name: &str) -> Self {
        self.unshare(&["uts"]).under(["sh", "-c", r#"hostname "$0" && exec "$@""#, name])
    }
}
