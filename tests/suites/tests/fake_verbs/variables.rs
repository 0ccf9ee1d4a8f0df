//! The `NCCL_IB_*` variables that no other module's cases set. Each has its effect, or is named once.

use braid_fake_verbs::{Call, Device, Fabric, Host, Steering};
use braid_host::sys::net::PTR_DMABUF;

use crate::job::{Job, assert_names, hosts, only_line, plugin_error, rails, roce};
use crate::rank::{Kind, Order, Settings, Table};

#[test]
fn a_variable_that_cannot_apply_is_named_once_and_does_no_harm() {
    let names = "SPLIT_DATA_ON_QPS OOO_RQ PREPOST_RECEIVE_WORK_REQUESTS RECEIVER_SIDE_MATCHING_SCHEME";
    let failover = "_MAX_ATTEMPTS _PROBE_DELAY";
    let recovery = "_START_DELAY _ACK_TIMEOUT _ATTEMPTS_MAX _ALIVE_MSG_BATCH_INTERVAL _ALIVE_MSG_BATCH_SIZE \
                    _ALIVE_MSG_SEQUENCE_SIZE _ALIVE_MSG_TIMEOUT";
    let mut variables = Vec::new();
    for (start, ends) in [
        ("", names),
        ("RESILIENCY_PORT_", "FAILOVER RECOVERY"),
        ("RESILIENCY_PORT_FAILOVER", failover),
        ("RESILIENCY_PORT_RECOVERY", recovery),
    ] {
        variables.extend(ends.split_whitespace().map(|end| format!("NCCL_IB_{start}{end}")));
    }
    let mut job =
        Job::working(roce(), &variables.iter().map(|name| (name.as_str(), "1")).collect::<Vec<_>>());
    job.link(0, 0);
    let log = job.a.log().join("\n");
    for variable in &variables {
        let words = log.split(|letter: char| !letter.is_ascii_uppercase() && letter != '_');
        assert_eq!(words.filter(|word| word == variable).count(), 1, "{variable} in {log}");
    }
}

#[test]
fn inline_writes_can_be_turned_off() {
    let inline =
        |value| Job::working(roce(), &[("NCCL_IB_USE_INLINE", value)]).fabric.report("*").requests.inline;
    assert!(inline("1") > 0);
    assert_eq!(inline("0"), 0);
}

#[test]
fn the_newer_speed_query_is_preferred_unless_it_is_off_or_fails() {
    // Only the newer query sums a bond's members, and no netdev tells of this InfiniBand one.
    let port =
        Device::bond("mlx5_0", "192.0.2.10", 2, Steering::Hash).with_port(|port| port.ethernet = false);
    let fabric = Fabric::new([Host::new("a", [port])]);
    let speeds = |settings: Settings| {
        [Table::Stock, Table::Braid].map(|table| table.start(&fabric, "a", settings).devices()[0].speed)
    };
    assert_eq!(speeds(&[]), [400_000; 2]);
    assert_eq!(speeds(&[("NCCL_IB_QUERY_PORT_SPEED", "0")]), [200_000; 2]);
    fabric.fail("a", Call::QueryPortSpeed, libc::EOPNOTSUPP, u32::MAX);
    assert_eq!(speeds(&[]), [200_000; 2]);
}

#[test]
fn dma_buf_can_be_turned_off() {
    let fabric = Fabric::new([Host::new("a", rails(1, 10))]);
    let offered = |value| {
        Table::Braid.start(&fabric, "a", &[("NCCL_DMABUF_ENABLE", value)]).devices()[0].ptr_support
            & PTR_DMABUF
    };
    assert_eq!(["1", "0"].map(offered), [PTR_DMABUF, 0]);
}

#[test]
fn a_link_between_rails_is_noted_on_request() {
    for (value, lines) in [("0", 0), ("1", 1)] {
        let mut job = Job::new(hosts(rails(2, 10), rails(2, 11)), &[("NCCL_IB_WARN_RAIL_LOCAL", value)]);
        job.fabric.route_between_subnets(true);
        job.link(0, 0);
        job.link(0, 1);
        job.carry(1, Kind::Host);
        let noted =
            |log: Vec<String>| log.iter().filter(|line| line.contains("NCCL_IB_WARN_RAIL_LOCAL")).count();
        assert_eq!(noted(job.a.log()).max(noted(job.b.log())), lines);
    }
}

#[test]
fn a_fatal_event_is_only_logged_on_request() {
    for (value, heeded) in [("1", true), ("0", false)] {
        let mut job =
            Job::working(roce(), &[("NCCL_IB_RETURN_ASYNC_EVENTS", value), ("BRAID_GIVE_UP_MS", "500")]);
        job.b.ask::<()>(Order::Post(0)).unwrap();
        job.fabric.device_fatal("b");
        let told = |job: &mut Job| job.b.warnings().iter().any(|line| line.contains("fatal device event"));
        braid_host::wait("the warning", || Ok(told(&mut job).then_some(()))).unwrap();
        assert_names(&only_line(&job.b.warnings(), "fatal device event"), &["mlx5_0"]);
        let error = plugin_error::<()>(job.b.ask(Order::Wait));
        assert_eq!(error.contains("fatal"), heeded, "{error}");
    }
}
