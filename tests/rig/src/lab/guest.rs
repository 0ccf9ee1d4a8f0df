//! Boots the guest for one command.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{kernel, system_path};
use crate::{handover, packages, process};

/// QEMU, and the programs and libraries that the guest borrows from the host.
const PACKAGES: [&str; 5] = ["qemu-system-x86", "kmod", "iproute2", "libibverbs1", "ibverbs-providers"];

const INSIDE: &str = "RIG_IN_GUEST";

/// The kernel patches its own code through a breakpoint. Now and then QEMU's other CPU still runs one that is gone,
/// and the kernel panics with this on its console. It says nothing about the command.
const STALE_BREAKPOINT: &str = "Oops: int3:";

/// Whether this process runs in the guest.
pub fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// How to boot the guest. It sees the host's files read-only, and has a `TMPDIR` of its own.
#[derive(Clone)]
pub struct Guest {
    cpus: u32,
    timeout: Duration,
    shared: Option<PathBuf>,
    qemu_arguments: Vec<OsString>,
    live: bool,
}

/// How a command ended in the guest.
#[derive(Debug)]
pub struct Outcome {
    /// The exit code, or 128 plus the signal.
    pub status: u8,
    /// Standard output and standard error together.
    pub output: String,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            cpus: 2,
            timeout: Duration::from_secs(600),
            shared: None,
            qemu_arguments: Vec::new(),
            live: false,
        }
    }
}

impl Guest {
    /// Two CPUs, 2 GiB and ten minutes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of CPUs.
    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Sets how long the boot and the command may take.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Lets the guest write to an existing `folder`, under the same path.
    pub fn share(self, folder: impl Into<PathBuf>) -> Self {
        Self { shared: Some(folder.into()), ..self }
    }

    /// Adds arguments for QEMU, such as NUMA nodes.
    pub fn qemu_arguments(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.qemu_arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Also prints the command's output as it comes.
    pub fn live(self) -> Self {
        Self { live: true, ..self }
    }

    /// Like [`Guest::run`], but gives only the output, and fails if the command does.
    pub fn output(&self, command: &Command) -> Result<String> {
        let Outcome { status, output } = self.run(command)?;
        let shown = if self.live { "" } else { &output };
        ensure!(
            status == 0,
            "{} failed in the guest (status {status})\n{shown}",
            command.get_program().display()
        );
        Ok(output)
    }

    /// Runs `command` in a fresh guest, installing and fetching what that needs.
    ///
    /// It inherits only `PATH`. It gets the variables set on it, the rig's base environment, and the parts
    /// that this process has built or fetched so far.
    pub fn run(&self, command: &Command) -> Result<Outcome> {
        ensure!(cfg!(target_arch = "x86_64"), "the lab guest runs the host's programs, and is x86-64 only");
        packages::ensure(&PACKAGES)?;
        let kernel = kernel::fetch()?;
        self.boot(&kernel, command).or_else(|error| {
            if !error.to_string().contains(STALE_BREAKPOINT) {
                return Err(error);
            }
            process::announce("The guest's kernel met a stale breakpoint in the emulator; booting it again.");
            self.boot(&kernel, command)
        })
    }

    fn boot(&self, kernel: &Path, command: &Command) -> Result<Outcome> {
        let job = tempfile::tempdir()?;
        let job = job.path();
        // The kernel calls this to load veth, bonding, netem and the rest on demand.
        let modprobe = format!("#!/bin/sh\nexec /sbin/modprobe -d {} \"$@\"\n", quote(kernel.join("root")));
        fs::write(job.join("modprobe"), modprobe)?;
        fs::set_permissions(job.join("modprobe"), fs::Permissions::from_mode(0o755))?;
        fs::write(job.join("run"), self.script(command)?)?;

        let mut qemu = self.qemu(kernel, job).spawn().context("could not start qemu-system-x86_64")?;
        let (pipe, live) = (qemu.stdout.take().context("QEMU has no output")?, self.live);
        let reader = thread::spawn(move || collect(pipe, live));
        let deadline = Instant::now() + self.timeout;
        while qemu.try_wait()?.is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
        qemu.kill()?;
        let complaints = String::from_utf8_lossy(&qemu.wait_with_output()?.stderr).into_owned();
        let output = reader.join().expect("reading a pipe does not panic");

        let read = |name| fs::read_to_string(job.join(name)).unwrap_or_default();
        match read("status").trim().parse() {
            Ok(status) => Ok(Outcome { status, output }),
            Err(_) => {
                let fate = if Instant::now() < deadline { "died" } else { "ran out of time" };
                bail!("the guest {fate}\n{complaints}Its output:\n{output}Its console:\n{}", read("console"))
            }
        }
    }

    fn script(&self, command: &Command) -> Result<String> {
        let own = [("HOME", "/run/tmp"), ("TMPDIR", "/run/tmp"), (INSIDE, "1")];
        let fixed =
            own.into_iter().chain(process::BASE_ENVIRONMENT).map(|(name, value)| (name.into(), value.into()));
        let mut exports: Vec<_> = fixed
            .chain(handover::variables())
            .map(|(name, value)| format!("export {name}={}", quote(value)))
            .collect();
        exports.extend(command.get_envs().map(|(name, value)| match value {
            Some(value) => format!("export {}={}", quote(name), quote(value)),
            None => format!("unset {}", quote(name)),
        }));
        let words = std::iter::once(command.get_program()).chain(command.get_args()).map(quote);
        let folder = command.get_current_dir().map_or_else(std::env::current_dir, std::path::absolute)?;
        let shared = self.shared.as_ref().map(fs::canonicalize).transpose().context("no folder to share")?;
        // The port takes one writer at a time and only short writes, hence the pipe.
        Ok(format!(
            "export PATH=/run/job:{path}
            echo /run/job/modprobe > /proc/sys/kernel/modprobe
            echo lab > /proc/sys/kernel/hostname
            (
                (
                    set -e
                    ip link set lo up
                    modprobe rdma_rxe
                    {mount}
                    cd {folder}
                    {exports}
                    exec {words}
                )
                echo $? > /run/job/status
            ) < /dev/null 2>&1 | cat > $(echo /dev/vport*p1)
            sync
            echo o > /proc/sysrq-trigger
            sleep 60",
            path = quote(system_path()),
            mount = shared
                .map(|folder| format!("mount --bind /run/shared {}", quote(folder)))
                .unwrap_or_default(),
            folder = quote(folder),
            exports = exports.join("\n"),
            words = words.collect::<Vec<_>>().join(" "),
        ))
    }

    fn qemu(&self, kernel: &Path, job: &Path) -> Command {
        let option = |path: &Path| path.display().to_string().replace(',', ",,");
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-accel", "tcg", "-machine", "q35", "-cpu", "max", "-m", "2G", "-nic", "none"]);
        qemu.args(["-smp", &self.cpus.to_string(), "-nodefaults", "-display", "none", "-no-reboot"]);
        qemu.arg("-kernel").arg(kernel.join("vmlinuz")).arg("-initrd").arg(kernel.join("initrd"));
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"]);
        qemu.args(["-serial", &format!("file:{}", job.join("console").display())]);
        let shared = self.shared.as_deref().unwrap_or(job);
        for (path, tag) in [(Path::new("/"), "host,readonly=on"), (job, "job"), (shared, "shared")] {
            let share =
                format!("local,path={},mount_tag={tag},security_model=none,multidevs=remap", option(path));
            qemu.args(["-virtfs", &share]);
        }
        qemu.args(["-device", "virtio-serial", "-chardev", "file,id=out,path=/dev/stdout"]);
        qemu.args(["-device", "virtserialport,chardev=out"]).args(&self.qemu_arguments);
        qemu.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let die_with_caller = || {
            // SAFETY: this request takes only a signal number.
            let failed = unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: the hook makes one system call, which is safe after a fork.
        unsafe { qemu.pre_exec(die_with_caller) };
        qemu
    }
}

fn collect(pipe: impl Read, live: bool) -> String {
    let mut output = String::new();
    for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line) + "\n";
        if live {
            print!("{line}");
        }
        output += &line;
    }
    output
}

fn quote(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}
