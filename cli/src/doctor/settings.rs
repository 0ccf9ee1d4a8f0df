//! Variables with a bad value or a mistyped name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use braid_fabric::settings::{self, Gin, Recording, Settings};
use serde::{Deserialize, Serialize};

use super::finding::{Findings, Severity};
use crate::nccl::{Nccl, variables};

/// Known even where no NCCL is found, or the one found is too old to read them.
const NCCLS_OWN: &str = "NCCL_NET NCCL_NET_PLUGIN NCCL_RMA_PLUGIN NCCL_GIN_PLUGIN NCCL_DEBUG NCCL_DEBUG_SUBSYS \
                         NCCL_CROSS_NIC NCCL_CONF_FILE NCCL_RAS_ENABLE";
/// Images, builds and PyTorch set these, and NCCL does not read them.
const OTHERS: &str = "NCCL_VERSION NCCL_HOME NCCL_ROOT NCCL_ROOT_DIR NCCL_LIB_DIR NCCL_INCLUDE_DIR \
                      NCCL_ASYNC_ERROR_HANDLING NCCL_BLOCKING_WAIT NCCL_DESYNC_DEBUG";

#[derive(Serialize, Deserialize)]
pub struct Setting {
    pub value: String,
    /// None if it is from the environment.
    pub file: Option<PathBuf>,
}

pub struct Read {
    /// With defaults in place of bad values.
    pub fabric: Settings,
    pub gin_type: Option<u8>,
    /// Whether a bad value stops every transport plugin, and whether one stops GIN's.
    pub is_refused: bool,
    pub is_gin_refused: bool,
}

/// Reads the environment as the plugins do. Their warnings go to the log.
pub fn read(findings: &mut Findings) -> Read {
    let mut refuse = |why: String| {
        findings.add(
            Severity::Error,
            "settings",
            why,
            "Correct or unset it: the plugin will not start with it",
        )
    };
    let mut usable = variables::ours();
    let count = usable.len();
    usable.retain(|variable| Settings::parse(std::slice::from_ref(variable)).map_err(&mut refuse).is_ok());
    let (fabric, warnings) = Settings::parse(&usable).expect("each variable passed alone");
    warnings.into_iter().chain(Recording::parse(&usable).1).for_each(|warning| log::warn!("{warning}"));
    let gin = Gin::from_environment().map_err(refuse).ok();
    let gin_type = match &gin {
        Some(gin) => gin.kind,
        None => variables::get("NCCL_GIN_TYPE").and_then(|it| it.parse().ok()),
    };
    Read { fabric, gin_type, is_refused: usable.len() < count, is_gin_refused: gin.is_none() }
}

pub fn in_force(files: &BTreeMap<String, PathBuf>) -> BTreeMap<String, Setting> {
    let setting = |(name, value): (String, String)| {
        let file = files.get(&name).cloned();
        (name, Setting { value, file })
    };
    variables::ours().into_iter().map(setting).collect()
}

pub fn check_names(nccl: Option<&Nccl>, files: &BTreeMap<String, PathBuf>, findings: &mut Findings) {
    let mut known: BTreeSet<&str> = nccl.into_iter().flat_map(Nccl::variables).collect();
    known.extend(settings::names().chain(NCCLS_OWN.split(' ')).map(|name| -> &str { name }));
    for (name, _) in settings::environment() {
        if known.contains(name.as_str()) || OTHERS.split(' ').any(|other| other == name) {
            continue;
        }
        let place = files.get(&name).map(|file| format!(" in {}", file.display())).unwrap_or_default();
        let unread =
            |reader: &str| format!("{name:?}{place} is not a setting of {reader}, and has no effect");
        match (likeliest(&name, &known), nccl) {
            (Some(meant), _) => findings.add(
                Severity::Warning,
                "mistyped",
                unread("Braid or NCCL"),
                format!("Did you mean {meant}?"),
            ),
            (None, _) if name.starts_with("BRAID_") => findings.add(
                Severity::Warning,
                "mistyped",
                unread("Braid"),
                "Unset it. docs/settings.md lists them all",
            ),
            (None, Some(nccl)) if name.starts_with("NCCL_") => {
                let message = unread(&format!("NCCL {}", nccl.release));
                findings.add(
                    Severity::Note,
                    "mistyped",
                    message,
                    "Unset it, unless another library reads it",
                );
            }
            (None, _) => {}
        }
    }
}

/// The known name that `name` is a slip for.
fn likeliest<'a>(name: &str, known: &BTreeSet<&'a str>) -> Option<&'a str> {
    // NCCL takes all that comes before the = in its files for the name.
    let name = name.trim().trim_start_matches("export ").to_uppercase().replace('-', "_");
    let (prefix, rest) = name.split_once('_')?;
    let is_ours = ["NCCL", "BRAID"].contains(&prefix);
    // RCCL and its like copy NCCL's names.
    if !is_ours && prefix.len() == 4 && prefix.ends_with("CCL") {
        return None;
    }
    let slips = if is_ours && rest.len() > 6 { 2 } else { 1 };
    let nearest = known.iter().map(|it| (strsim::osa_distance(&name, it), *it)).min();
    let under_other_prefix =
        |it: &&str| is_ours && (*it == rest || it.split_once('_').is_some_and(|it| it.1 == rest));
    nearest
        .filter(|it| it.0 <= slips)
        .map(|it| it.1)
        .or_else(|| known.iter().copied().find(under_other_prefix))
}
