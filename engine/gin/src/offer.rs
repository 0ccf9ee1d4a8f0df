//! Whether NCCL will use our queues, and what to tell the user if not.
//!
//! NCCL skips an external plugin of the proxy type. So we report the GPI type and hand out proxy queues, which
//! NCCL accepts without promising to. From 2.32 it also gives one backend version to two layouts.

use std::sync::Once;

use nccl_plugin_api::{Error, ErrorKind, Result};

/// The releases on which the suites run our queues.
const TESTED: [u32; 2] = [23007, 23102];
const PREFERS_ITS_OWN: u32 = 23100;
/// Later releases use the v13 table only if it is named as the RMA plugin.
const KNOWS_V14: u32 = 23005;
const PROXY_TYPE: u8 = 2;
const OUR_TYPE: u8 = 4;
const OTHER_ROUTE: &str = "To run NCCL's own GIN proxy over Braid, set NCCL_GIN_TYPE=2 and NCCL_RMA_PLUGIN=braid, \
                           and unset NCCL_GIN_PLUGIN";

#[derive(Debug, PartialEq, Eq)]
pub enum Offer {
    Made,
    /// NCCL may pass us over, as this warning says.
    Doubtful(String),
    Declined(String),
}

impl Offer {
    /// For the v14 table. `gin_type` is `NCCL_GIN_TYPE`.
    pub fn of_queues(release: Option<u32>, gin_type: Option<u8>) -> Self {
        let Some(release) = release.filter(|release| TESTED.contains(release)) else {
            return Self::Declined(format!("{}. {OTHER_ROUTE}", untested(release)));
        };
        match gin_type {
            None if release >= PREFERS_ITS_OWN => Self::Doubtful(format!(
                "NCCL {} prefers its own GIN backends to Braid's queues. \
                 Set NCCL_GIN_TYPE=4 for Braid's queues. {OTHER_ROUTE}",
                dotted(release)
            )),
            None | Some(OUR_TYPE) => Self::Made,
            Some(other) => Self::Declined(format!(
                "NCCL_GIN_TYPE={other} makes NCCL pass over Braid's GIN queues. Set NCCL_GIN_TYPE=4 to use them. \
                 {OTHER_ROUTE}"
            )),
        }
    }

    /// For the v13 table, which only releases that know no newer one use.
    pub fn of_data_calls(release: Option<u32>, gin_type: Option<u8>) -> Self {
        if release.is_none_or(|release| release >= KNOWS_V14) {
            return Self::Made;
        }
        let advice = match gin_type {
            None | Some(PROXY_TYPE) => {
                "This release runs its own GIN proxy over Braid, and needs only NCCL_GIN_PLUGIN=braid"
            }
            Some(_) => {
                "Unset NCCL_GIN_TYPE, or set it to 2, for this release to run its own GIN proxy over Braid"
            }
        };
        Self::Doubtful(format!("{}. {advice}", untested(release)))
    }

    /// For a release that knows neither table.
    pub fn too_old(release: Option<u32>) -> String {
        format!(
            "{}, which cannot run GIN over Braid at all. Use one of those, or unset NCCL_GIN_PLUGIN",
            untested(release)
        )
    }

    /// Warns once in a process. A refusal is an error, which NCCL logs and never asks about again.
    pub fn announce(self) -> Result<()> {
        static WARNED: Once = Once::new();
        match self {
            Self::Made => {}
            Self::Doubtful(warning) => WARNED.call_once(|| log::warn!("{warning}")),
            Self::Declined(why) => return Err(Error::new(ErrorKind::Usage, why)),
        }
        Ok(())
    }
}

fn dotted(release: u32) -> String {
    format!("{}.{}.{}", release / 10_000, release / 100 % 100, release % 100)
}

fn untested(release: Option<u32>) -> String {
    let this =
        release.map_or("this NCCL does not tell its release".into(), |it| format!("this is {}", dotted(it)));
    format!(
        "Braid's own GIN queues are offered only on NCCL {}, and {this}",
        TESTED.map(dotted).join(" and ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_are_offered_only_on_tested_releases_and_with_our_type() {
        let offer =
            |minor: u32, patch: u32, gin_type| Offer::of_queues(Some(20_000 + minor * 100 + patch), gin_type);
        for made in [offer(30, 7, None), offer(30, 7, Some(4)), offer(31, 2, Some(4))] {
            assert_eq!(made, Offer::Made);
        }
        assert!(matches!(offer(31, 2, None), Offer::Doubtful(why) if why.contains("Set NCCL_GIN_TYPE=4")));
        let unknown = Offer::of_queues(None, None);
        for declined in
            [offer(30, 8, None), offer(32, 7, Some(4)), offer(30, 7, Some(2)), offer(31, 2, Some(3)), unknown]
        {
            assert!(matches!(declined, Offer::Declined(why) if why.contains("NCCL_RMA_PLUGIN=braid")));
        }
    }
}
