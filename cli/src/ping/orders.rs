//! What `braid ping` and its agents say to each other, as a line of JSON each.

use std::time::Duration;

use braid_host::Handle;
use serde::{Deserialize, Serialize};

use crate::nccl::variables;

/// Starts each of an agent's lines, since a login shell or a launcher may print too.
pub const MARK: &str = "braid-ping ";

/// A value, or why there is none.
pub type Outcome<T> = Result<T, String>;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Starts the plugin. It comes first, and is answered with an [`About`].
    Open {
        version: String,
        variables: Vec<(String, String)>,
        timeout: Duration,
    },
    /// Closes all slots, and listens in a new one for each of these devices.
    Listen(Vec<usize>),
    /// Gives each slot its connection to the peer, and the peer's to it.
    Connect(Vec<Outcome<Handle>>),
    /// Sends and receives checked data in a slot.
    Check(usize),
    Time(Volleys),
    Warnings,
}

/// The leader sends `burst` messages and gets one answer, `count` times.
#[derive(Serialize, Deserialize)]
pub struct Volleys {
    pub slot: usize,
    pub leads: bool,
    pub size: usize,
    pub burst: usize,
    pub count: usize,
}

#[derive(Serialize, Deserialize)]
pub struct About {
    pub host: String,
    /// `rdma` or `tcp`.
    pub transport: String,
    pub devices: Vec<String>,
    pub warnings: Vec<String>,
}

impl Order {
    pub fn open(timeout: Duration) -> Self {
        let mut variables = variables::ours();
        variables.retain(|(name, _)| name != "NCCL_HOSTID");
        Self::Open { version: env!("CARGO_PKG_VERSION").into(), variables, timeout }
    }
}
