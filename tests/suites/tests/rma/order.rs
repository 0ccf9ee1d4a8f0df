//! What a signal or a flush promises about earlier puts.

use std::time::Duration;

use braid_fake_verbs::{Control, Flow, Steering};
use braid_host::one_sided::Version;
use braid_host::rma::{MR_STRICT_ORDER, Signal, Transfer};
use braid_suites::Channel;
use braid_suites::rma::{Kind, Rank, Table};

use crate::rig::{Rig, bonded, changed, hosts};

/// Sends pairs of a plain put and a signalled one, and reports in how many the signal came before the plain put.
fn race(strong: bool, parent: &mut Channel) {
    const PAIRS: usize = 48;
    const LEN: usize = 48 << 10;
    let mut rank = Rank::join(parent);
    let mut member = rank.member(2 * PAIRS * LEN, Kind::Host);
    (0..2 * PAIRS).for_each(|put| member.source.buffer().fill(put * LEN, LEN, put as u64));
    let mut overtaken = 0;
    rank.meet();
    if rank.index == 1 {
        Control::attach().delay("h1/mlx5_0#0", Duration::from_millis(40));
        let mut requests = Vec::new();
        for pair in 0..PAIRS {
            requests.push(member.context.put(0, member.bytes(2 * pair * LEN, LEN)).unwrap());
            member.context.progress().unwrap();
            let (bytes, signal) =
                (member.bytes((2 * pair + 1) * LEN, LEN), Signal { strong, ..member.tick(pair) });
            requests.push(member.context.put_signal(0, bytes, signal).unwrap());
            member.context.progress().unwrap();
        }
        member.complete(requests);
    } else {
        let mut waiting = Vec::from_iter(0..PAIRS);
        let watch = || {
            member.context.progress()?;
            let has_landed = |put: usize| member.target.buffer().check(put * LEN, LEN, put as u64).is_ok();
            for pair in waiting.extract_if(.., |pair| member.count(*pair) == 1) {
                assert!(has_landed(2 * pair + 1), "a signal came before its own payload");
                overtaken += usize::from(!(0..=2 * pair).all(has_landed));
            }
            Ok(waiting.is_empty().then_some(()))
        };
        braid_host::wait("the signals", watch).unwrap();
    }
    rank.report::<()>(overtaken, std::thread::yield_now);
}

#[test]
fn with_one_strand_delayed_a_weak_signal_overtakes_earlier_puts_and_a_strong_one_never_does() {
    let overtaken = |version, strong| {
        let rig = Rig::fake(bonded(Steering::Affinity)).table(Table::braid_as(version));
        let mut crew = rig.start(strong, race);
        let overtaken = crew.reports::<usize>()[0];
        crew.order(&());
        crew.finish();
        assert!(
            ["h1/mlx5_0#0", "h1/mlx5_0#1"].iter().all(|it| rig.fabric().report(it).bytes_sent > 40 << 10)
        );
        overtaken
    };
    // A busy machine can keep the target from looking until the delay is over.
    assert!((0..5).any(|_| overtaken(Version::RmaV14, false) > 0), "weak signals are treated as strong");
    assert_eq!(overtaken(Version::RmaV14, true), 0);
    assert_eq!(overtaken(Version::RmaV13, false), 0, "version 13 has only strong signals");
}

#[test]
fn a_put_to_self_in_a_strict_window_flushes_every_nic_that_wrote() {
    const LEN: usize = 4096;
    let hosts = changed(hosts(3, 2), |_, host| (host.hides_writes, host.needs_flush) = (false, true));
    Rig::fake(hosts).run((), |(), parent| {
        let (mut rank, fabric) = (Rank::join(parent), Control::attach());
        let mut member = rank.member(3 * LEN, Kind::Device);
        let scratch = Kind::Device.window(&member.team, 8, MR_STRICT_ORDER).unwrap();
        rank.meet();
        if rank.index == 2 {
            // This rank must move to the standby.
            fabric.flow_both_ways("h2/mlx5_0", Flow::Drop);
        }
        if rank.index != 0 {
            member.source.buffer().fill(rank.index * LEN, LEN, 7);
            let put = member.context.put(0, member.bytes(rank.index * LEN, LEN)).unwrap();
            member.complete([put]);
        }
        rank.meet();
        if rank.index == 0 {
            let nics = ["h0/mlx5_0", "h0/mlx5_1"];
            assert!(nics.iter().all(|nic| fabric.report(nic).bytes_received >= LEN as u64));
            let is_visible = |sender: usize| member.target.buffer().check(sender * LEN, LEN, 7).is_ok();
            assert_eq!([1, 2].map(is_visible), [false; 2], "there is nothing to flush");
            let flush =
                member.context.put(0, Transfer { from: scratch.at(0), to: scratch.at(0), len: 8 }).unwrap();
            member.context.wait(flush).unwrap();
            assert_eq!([1, 2].map(is_visible), [true; 2]);
        }
        rank.meet();
    });
}

#[test]
fn a_signal_that_was_started_just_before_its_context_closed_still_arrives() {
    for rig in [Rig::tcp(2), Rig::fake(hosts(2, 1))] {
        rig.run((), |(), parent| {
            let mut rank = Rank::join(parent);
            let mut member = rank.member(8, Kind::Host);
            rank.meet();
            if rank.index == 1 {
                let _never_tested = member.context.put_signal(0, Transfer::NOTHING, member.tick(0)).unwrap();
                drop(member.context);
            } else {
                member.await_signal(0, 1);
            }
            rank.meet();
        });
    }
}
