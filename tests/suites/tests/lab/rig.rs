//! The lab itself, shown with NCCL's own transport: later results mean nothing if a fault is not real.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use braid_host::{Builtin, Context, Error, Net, wait_for};
use braid_rig::lab::network::Cut;
use braid_rig::lab::{Guest, network};
use braid_rig::wheel;
use braid_suites::Process;
use braid_suites::traffic::{self, Flow, Plan, Receiver, Sender};

fn nccl() -> std::path::PathBuf {
    wheel::libnccl(wheel::NCCL_VERSION).unwrap()
}

fn stock_ib() -> Context {
    Net::builtin(nccl(), Builtin::Ib).unwrap().init().unwrap()
}

#[test]
fn a_command_gives_back_its_output_status_and_files() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"echo "$WORDS"; echo kept > file; exit 3"#]);
    command.env("WORDS", "it's $literal").current_dir(folder.path());
    let outcome = Guest::new().share(folder.path()).run(&command).unwrap();
    assert_eq!((outcome.status, outcome.output.as_str()), (3, "it's $literal\n"));
    assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), "kept\n");
}

#[test]
fn a_rail_counts_slows_and_loses_rdma_traffic() {
    nccl();
    Process::new().run_in(&Guest::new(), (), |(), _| {
        let mut rails = network::rails(2).unwrap();
        let (mut send, mut recv) = stock_ib().pair(2, 3).unwrap();
        let plan = Plan::new(&[64 << 10], 16);

        rails[1].wire.set_rate(Some(8)).unwrap();
        let start = Instant::now();
        traffic::exchange(&mut send, &mut recv, &plan).unwrap();
        assert!(start.elapsed() > Duration::from_secs(1), "1 MiB crossed 8 Mbit/s in {:?}", start.elapsed());
        assert!(rails[1].wire.ends[0].counters().unwrap().sent_bytes > plan.bytes() as u64);
        assert!(rails[1].devices[1].received_packets().unwrap() >= plan.bytes() as u64 / 4096);
        assert_eq!(rails[0].devices[0].sent_packets().unwrap(), 0);

        rails[1].wire.set_rate(None).unwrap();
        rails[1].wire.cut(Cut::SilentFrom(0)).unwrap();
        let (mut sender, mut receiver) =
            (Sender::new(&mut send, &plan).unwrap(), Receiver::new(&mut recv, &plan).unwrap());
        let arrival = wait_for("a message", Duration::from_millis(500), || {
            sender.step()?;
            receiver.step()?;
            Ok((receiver.done() > 0).then_some(()))
        });
        assert!(matches!(arrival, Err(Error::Timeout { .. })), "{arrival:?}");
        rails[1].wire.restore(Cut::SilentFrom(0)).unwrap();
        traffic::run(&mut [&mut sender, &mut receiver]).unwrap();
    });
}

#[test]
fn the_bond_puts_a_connection_on_one_member_until_its_cable_is_out() {
    nccl();
    Process::new().run_in(&Guest::new(), (), |(), _| {
        let mut bond = network::bond().unwrap();
        let (mut send, mut recv) = stock_ib().pair(0, 1).unwrap();
        let plan = Plan::new(&[64 << 10], 16);
        let mut carrier = |bond: &network::Bond| {
            let counters = || [0, 1].map(|member| bond.members[member].ends[0].counters().unwrap());
            let before = counters();
            traffic::exchange(&mut send, &mut recv, &plan).unwrap();
            let sent = [0, 1].map(|member| (counters()[member] - before[member]).sent_bytes);
            sent.iter().position(|&bytes| bytes > plan.bytes() as u64).expect("one member carries it all")
        };
        let first = carrier(&bond);
        bond.members[first].cut(Cut::Unplug).unwrap();
        assert_eq!(carrier(&bond), 1 - first);
    });
}
