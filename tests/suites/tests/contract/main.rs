//! The net plugin's promises to NCCL, through its table: on loopback TCP, and on the fake verbs library.

mod allocations;
mod bench;
mod interfaces;
mod life_cycle;
mod sockets;
mod strangers;
mod tcp_only;
mod transport;

use braid_fake_verbs::{Device, Fabric, Host};
use braid_rig::build;
use braid_suites::cases::{Route, data, flags, peers};
use braid_suites::{Body, Process};

/// A child that can load the plugin.
fn process() -> Process {
    build::staged_net_plugin().unwrap();
    Process::new()
}

fn tcp() -> Process {
    process().env("BRAID_TRANSPORT", "tcp")
}

/// One host with two NICs that reach each other, so that one process can play both ends.
fn fake_host() -> Host {
    Host::new("node", [Device::roce("mlx5_0", "192.0.2.10"), Device::roce("mlx5_1", "192.0.2.11")])
}

fn over_tcp(case: Body<Route>) {
    tcp().run(Route { near: 0, far: 0 }, case);
}

fn over_fake_verbs(case: Body<Route>) {
    let fabric = Fabric::new([fake_host()]);
    process().envs(fabric.env("node")).env("BRAID_TRANSPORT", "rdma").run(Route { near: 0, far: 1 }, case);
    assert!(!fabric.report("*").queue_pairs.is_empty(), "the case did not use verbs");
    fabric.assert_no_violations();
}

/// Makes each case a test on each transport.
macro_rules! on_both {
    ($($module:ident::$case:ident),* $(,)?) => {
        mod on_tcp {
            $(#[test] fn $case() { super::over_tcp(|route, _| super::$module::$case(route)) })*
        }
        mod on_fake_verbs {
            $(#[test] fn $case() { super::over_fake_verbs(|route, _| super::$module::$case(route)) })*
        }
    };
}

on_both![
    data::every_table_version_has_the_same_devices_and_carries_traffic,
    data::short_and_empty_sends_report_their_size_and_touch_nothing_else,
    data::a_message_may_start_anywhere_and_fill_its_buffer_exactly,
    data::grouped_receives_take_sends_by_tag_in_any_order,
    data::a_comm_holds_32_receives_and_every_send_that_they_take,
    data::a_send_longer_than_its_buffer_is_an_error_that_names_both_ends,
    data::hints_are_taken_before_and_during_traffic,
    data::memory_is_registered_on_another_thread_during_traffic,
    flags::an_optional_completion_is_reported_only_on_arrival,
    allocations::a_message_allocates_nothing,
    peers::f20_a_killed_peer_is_a_lasting_error_for_a_side_that_only_waits,
    peers::f20_a_peer_killed_in_mid_traffic_is_an_error_both_ways,
    peers::f20_an_idle_or_frozen_peer_is_not_dead,
    peers::a_peer_that_closes_after_its_last_send_loses_none_of_it,
    peers::f22_closing_waits_for_no_frozen_peer_and_frees_the_buffers,
    strangers::f21_strangers_do_not_delay_the_real_peer,
    strangers::f21_a_silent_stranger_is_dropped_after_the_deadline,
    strangers::f21_an_old_listeners_token_does_not_open_a_new_one,
    life_cycle::f22_finalize_frees_half_made_connections,
    life_cycle::f24_nothing_grows_over_500_cycles_of_load_use_and_unload,
    life_cycle::f24_a_context_outlives_another,
    life_cycle::set_up_with_a_frozen_peer_ends_at_its_time_limit,
];
