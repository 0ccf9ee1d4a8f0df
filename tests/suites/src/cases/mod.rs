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

/// Calls the macro `$then` with every case of this module, and with a suite's own.
#[macro_export]
macro_rules! with_shared_cases {
    ($then:ident, $($own:tt)*) => {
        $then! {
            data::every_table_version_has_the_same_devices_and_carries_traffic,
            data::short_and_empty_sends_report_their_size_and_touch_nothing_else,
            data::a_message_may_start_anywhere_and_fill_its_buffer_exactly,
            data::grouped_receives_take_sends_by_tag_in_any_order,
            data::a_comm_holds_32_receives_and_every_send_that_they_take,
            data::a_send_longer_than_its_buffer_is_an_error_that_names_both_ends,
            data::hints_are_taken_before_and_during_traffic,
            data::memory_is_registered_on_another_thread_during_traffic,
            flags::an_optional_completion_is_reported_only_on_arrival,
            peers::f20_a_killed_peer_is_a_lasting_error_for_a_side_that_only_waits,
            peers::f20_a_peer_killed_in_mid_traffic_is_an_error_both_ways,
            peers::f20_an_idle_or_frozen_peer_is_not_dead,
            peers::a_peer_that_closes_after_its_last_send_loses_none_of_it,
            peers::f22_closing_waits_for_no_frozen_peer_and_frees_the_buffers,
            $($own)*
        }
    };
}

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
