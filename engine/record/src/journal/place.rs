//! Who this process is, and where its records go.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use braid_settings::Recording;

use crate::Plugin;

/// The variables by which launchers name a job, on all its hosts alike.
const JOB_VARIABLES: [&str; 5] =
    ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID"];
const FOLDER: &str = "braid-records";

/// What a journal needs to know of the environment. Make it in `init`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The first of these that can be written is used.
    pub(super) directories: Vec<PathBuf>,
    /// Whether the user named the directory.
    pub(super) is_named: bool,
    pub(super) limit: u64,
    pub(super) host: String,
}

impl Place {
    /// `communicator` is the id of the process's first, which names the job if no launcher does.
    pub fn new(settings: &Recording, variables: &[(String, String)], communicator: u64) -> Self {
        let variable = |name: &str| {
            let found = variables.iter().find(|variable| variable.0 == name);
            // torchrun calls every job "none" unless told otherwise.
            found.map(|variable| variable.1.as_str()).filter(|value| !["", "none"].contains(value))
        };
        let job = match JOB_VARIABLES.into_iter().find_map(variable) {
            Some(id) => format!("job-{}", crate::series::plain(id)),
            None => format!("job-{communicator:016x}"),
        };
        let directories = match &settings.directory {
            Some(directory) => vec![directory.into()],
            None => {
                let ours = format!("{FOLDER}-{}", rustix::process::geteuid().as_raw());
                vec![
                    Path::new(FOLDER).join(&job),
                    Path::new(variable("TMPDIR").unwrap_or("/tmp")).join(ours).join(&job),
                ]
            }
        };
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let alias = settings.host_alias.as_ref().filter(|id| **id != hostname).map(|id| format!("/{id}"));
        Self {
            // The application may change its working directory later.
            directories: directories.into_iter().map(|it| std::path::absolute(&it).unwrap_or(it)).collect(),
            is_named: settings.directory.is_some(),
            limit: u64::from(settings.limit_mib) << 20,
            host: hostname + &alias.unwrap_or_default(),
        }
    }
}

impl Place {
    /// Moves to where this process's profiler writes, which may have named the job after another communicator.
    /// The libraries share no memory, so its open file tells.
    pub fn beside_profiler(mut self) -> Self {
        let descriptors = (!self.is_named).then(|| fs::read_dir("/proc/self/fd").ok()).flatten();
        let mut files =
            descriptors.into_iter().flatten().filter_map(|it| fs::read_link(it.ok()?.path()).ok());
        let is_profilers = |file: &PathBuf| {
            crate::series::split(file)
                .is_some_and(|it| it.0.extension() == Some(Plugin::Profiler.name().as_ref()))
        };
        if let Some(directory) = files.find(is_profilers).as_deref().and_then(Path::parent) {
            self.directories.insert(0, directory.into());
        }
        self
    }
}

pub(super) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// A number for this process that each of its libraries arrives at by itself, and that no other process has.
pub fn process_identity() -> u64 {
    let status = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let start_time = status.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(19));
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
    let facts =
        format!("{} {namespace} {} {}", boot_id(), std::process::id(), start_time.unwrap_or_default());
    // FNV-1a, since libraries from different compilers must agree.
    facts
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
