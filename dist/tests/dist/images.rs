//! The images of `docker/`, built by buildah on a debootstrap base, with no registry.

use std::path::Path;
use std::process::Command;

use braid_rig::packages;
use tempfile::TempDir;

use crate::{ALL_REDUCE, StockNccl, assert_is_braid, checkout, native, root, run};

/// An image store of the test's own.
struct Store(TempDir);

impl Store {
    /// It holds the image `base`.
    fn new() -> Self {
        packages::ensure_programs(&[("buildah", "buildah")]).unwrap();
        let store = Self(tempfile::tempdir().unwrap());
        let container = store.start("scratch");
        run(store.buildah("copy").arg(&container).arg(root::base()).arg("/"));
        run(store.buildah("config").args(["--env=PATH=/usr/bin:/bin", &container]));
        run(store.buildah("commit").args(["--rm", &container, "base"]));
        store
    }

    fn buildah(&self, verb: &str) -> Command {
        // Its mounts end with it.
        let mut buildah = Command::new("unshare");
        buildah.args(["--mount", "buildah", "--storage-driver=vfs"]).env("BUILDAH_ISOLATION", "chroot");
        buildah.arg("--root").arg(self.0.path().join("root")).arg("--runroot").arg(self.0.path().join("run"));
        buildah.arg(verb);
        buildah
    }

    fn build(&self, name: &str, context: &Path) {
        let mut buildah = self.buildah("build");
        buildah.args(["--pull-never", "--build-arg=BASE=base", &format!("--tag=braid-{name}"), "--file"]);
        run(buildah.arg(checkout(&format!("docker/{name}.Dockerfile"))).arg(context));
    }

    fn start(&self, image: &str) -> String {
        run(self.buildah("from").args(["--pull-never", image])).trim().into()
    }

    /// Runs its further arguments, which start with a container, with the rig and the job's variables.
    fn launcher(&self, nccl: &StockNccl) -> Command {
        let mut buildah = self.buildah("run");
        buildah.args(root::rig_folders().map(|it| format!("--volume={0}:{0}:ro", it.display())));
        let variables = nccl.variables.iter();
        buildah.args(variables.map(|(name, value)| format!("--env={}={}", name.display(), value.display())));
        buildah
    }
}

/// The `NCCL_*` variables of the Kubernetes example, as options of `buildah run`.
fn manifest_variables() -> Vec<String> {
    let manifest = std::fs::read_to_string(checkout("examples/kubernetes/job.yaml")).unwrap();
    let variables = manifest.lines().filter_map(|line| {
        let (name, value) = line.trim().strip_prefix("- { name: NCCL_")?.split_once(", value: ")?;
        // The rig reads the longer log.
        (name != "DEBUG").then(|| format!("--env=NCCL_{name}={}", value.trim_end_matches(" }")))
    });
    variables.collect()
}

#[test]
fn the_runtime_layer_and_the_init_container_each_carry_an_all_reduce() {
    let (store, nccl) = (Store::new(), StockNccl::new(ALL_REDUCE));
    store.build("runtime", native().tarball.parent().unwrap());

    store.build("application", &checkout("docker"));
    let application = store.start("braid-application");
    assert_is_braid(store.buildah("run").args([&application, "--", "braid"]));
    nccl.run_under(store.launcher(&nccl).args([&application, "--"]));

    store.build("init", &checkout("docker"));
    let (init, volume) = (store.start("braid-init"), store.0.path().join("volume"));
    // As Kubernetes makes an emptyDir.
    run(Command::new("mkdir").arg("--mode=777").arg(&volume));
    let format = "--format={{range .OCIv1.Config.Cmd}}{{.}} {{end}}";
    let copy = run(store.buildah("inspect").args([format, &init]));
    for _restart in 0..2 {
        let mount = format!("--volume={}:/braid", volume.display());
        run(store.buildah("run").args([&mount, &init, "--"]).args(copy.split_whitespace()));
    }
    let mut pod = store.launcher(&nccl);
    pod.arg(format!("--volume={}:/opt/braid:ro", volume.display())).args(manifest_variables());
    nccl.run_under(pod.arg(store.start("base")).arg("--"));
}
