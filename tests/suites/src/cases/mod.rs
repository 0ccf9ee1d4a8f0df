//! Behaviour of the net plugin that must hold on every transport. Each suite runs these on its own rig.
//!
//! A case runs in a [`Process`](crate::Process) whose environment picks the transport.

pub mod data;
pub mod flags;
pub mod peers;

use std::time::{Duration, Instant};

use braid_host::{Context, Error, Net, RecvComm, Result, SendComm, Version, wait_for};
use braid_rig::build;
use serde::{Deserialize, Serialize};

/// The devices that a case connects. Where it starts a peer, that process uses `far`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Route {
    pub near: usize,
    pub far: usize,
}

impl Route {
    /// A connection from `near` to `far` inside this process.
    #[track_caller]
    pub fn pair(self, context: &Context) -> (SendComm, RecvComm) {
        context.pair(self.near, self.far).unwrap()
    }
}

/// Loads one version of the staged plugin.
#[track_caller]
pub fn load(version: Version) -> Net {
    let net = Net::load_version(build::staged_net_plugin().unwrap(), version).unwrap();
    assert_eq!(net.name(), "Braid");
    net
}

/// A context of the staged plugin's newest table.
#[track_caller]
pub fn braid() -> Context {
    load(Version::V12).init().unwrap()
}

/// Polls until the plugin reports an error, and gives its message and how long that took.
#[track_caller]
pub fn failure<T>(limit: Duration, mut poll: impl FnMut() -> Result<Option<T>>) -> (String, Duration) {
    let start = Instant::now();
    match wait_for("an error", limit, &mut poll) {
        Err(Error::Call { warning: Some(message), .. }) => (message, start.elapsed()),
        Err(other) => panic!("expected an error with a message from the plugin, but: {other}"),
        Ok(_) => panic!("expected an error, but the call succeeded"),
    }
}

/// Polls for `time`, in which nothing may finish or fail.
#[track_caller]
pub fn stays_pending<T>(time: Duration, poll: impl FnMut() -> Result<Option<T>>) {
    match wait_for("nothing", time, poll) {
        Err(Error::Timeout { .. }) => {}
        Err(error) => panic!("expected nothing to happen, but: {error}"),
        Ok(_) => panic!("expected nothing to happen, but the call finished"),
    }
}

/// Fails unless `text` holds each of `parts`.
#[track_caller]
pub fn assert_names(text: &str, parts: &[&str]) {
    let missing: Vec<_> = parts.iter().filter(|part| !text.contains(**part)).collect();
    assert!(missing.is_empty(), "{missing:?} missing from: {text}");
}
