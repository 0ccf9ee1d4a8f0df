//! Every operation, at every size, to another rank and to self.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use braid_host::one_sided::{Team, Version};
use braid_host::rma::{Config, ONE_CONTEXT, Request, Signal, Transfer};
use braid_host::{wait, wait_for};
use braid_suites::Channel;
use braid_suites::rma::{Kind, Member, Rank, TCP, Table};

use crate::rig::{Rig, hosts};

pub const SIZES: [usize; 7] = [0, 1, 8, 127, 4096, 65_537, (1 << 20) + 3];
/// The payload that [`exercise`] puts to the next rank.
pub const PAYLOAD: usize = 3 * (1 << 20);
/// Bytes on either side of a transfer that must not change. It leaves the transfer unaligned.
const GUARD: usize = 67;
const BLANK: u64 = u64::MAX;

#[derive(Clone, Copy)]
enum Way {
    PutThenSignal,
    Weak,
    Strong,
    Get,
}

/// Moves `len` bytes, `shift` ranks onward, and checks them and their surroundings as soon as they are announced.
fn transfer(rank: &mut Rank, member: &mut Member, way: Way, shift: usize, (guard, len): (usize, usize)) {
    let (to, from) = ((rank.index + shift) % rank.size, (rank.index + rank.size - shift) % rank.size);
    let (source, target) = (member.source.buffer().clone(), member.target.buffer().clone());
    let (signalled, seed) = (member.count(0), |sender: usize| (sender + 8 * way as usize + 64 * len) as u64);
    source.fill(guard, len, seed(rank.index));
    [0, guard + len].into_iter().for_each(|offset| target.fill(offset, guard, BLANK));
    rank.meet();
    let (bytes, tick) = (member.bytes(guard, len), member.tick(0));
    let context = &mut member.context;
    let (requests, added) = match way {
        Way::PutThenSignal => {
            (vec![context.put(to, bytes), context.put_signal(to, Transfer::NOTHING, tick)], 1)
        }
        Way::Weak => (
            vec![context.put_signal(to, bytes, Signal { add: Some(1 << 40), strong: false, ..tick })],
            1 << 40,
        ),
        Way::Strong => (vec![context.put_signal(to, bytes, tick)], 1),
        Way::Get => {
            let request = context.get(from, bytes).unwrap();
            context.wait(request).unwrap();
            (Vec::from_iter(context.flush(Some(&member.signals)).transpose()), 0)
        }
    };
    let mut requests = requests.into_iter().map(Result::unwrap);
    if added == 0 {
        member.complete(&mut requests);
    }
    member.await_signal(0, signalled + added);
    target.check(guard, len, seed(from)).unwrap();
    [0, guard + len].into_iter().for_each(|offset| target.check(offset, guard, BLANK).unwrap());
    member.complete(requests);
    rank.meet();
}

/// Every way at each size, to the next rank and to self.
pub fn exercise(rank: &mut Rank, config: Config, kinds: [Kind; 2], sizes: &[usize]) {
    let team = rank.team();
    exercise_in(&team, rank, config, kinds, sizes);
}

pub fn exercise_in(team: &Team, rank: &mut Rank, config: Config, kinds: [Kind; 2], sizes: &[usize]) {
    let len = sizes.iter().max().unwrap() + 2 * GUARD;
    let mut member = Member::new(team, config, len, kinds).unwrap();
    for (&len, index) in sizes.iter().zip((0..config.n_contexts).cycle()) {
        member.context.index = index;
        for way in [Way::PutThenSignal, Way::Weak, Way::Strong, Way::Get] {
            for shift in [config.rank_stride.try_into().unwrap(), 0] {
                transfer(rank, &mut member, way, shift, (GUARD, len));
            }
        }
    }
    let flush = member.context.flush(None).unwrap();
    member.complete(flush);
    assert!(!member.context.has_failed().unwrap());
    rank.meet();
}

pub fn everything(kinds: [Kind; 2], parent: &mut Channel) {
    exercise(&mut Rank::join(parent), Config { n_contexts: 3, ..ONE_CONTEXT }, kinds, &SIZES);
}

#[test]
fn every_table_moves_every_size_over_tcp() {
    for version in Version::RMA {
        let rig = Rig::tcp(3).table(Table::braid_as(version));
        let logs = rig.run([Kind::Host; 2], everything);
        rig.assert_carried(&logs, PAYLOAD);
        assert_eq!(logs.warnings(), [""; 0]);
    }
}

#[test]
fn every_kind_of_memory_moves_at_every_size_over_verbs() {
    use Kind::*;
    for kinds in [[Host; 2], [Device; 2], [DmaBuf; 2], [Device, Host], [Host, Device]] {
        let rig = Rig::fake(hosts(3, 1));
        let logs = rig.run(kinds, everything);
        rig.assert_carried(&logs, PAYLOAD);
        assert_eq!(logs.warnings(), [""; 0], "{kinds:?}");
    }
}

#[test]
fn nccls_own_transport_passes_the_same_checks() {
    let rig = Rig::stock(hosts(2, 1));
    rig.run((), |(), parent| {
        let mut rank = Rank::join(parent);
        let mut member = rank.member(4096 + 2 * GUARD, Kind::Device);
        for way in [Way::PutThenSignal, Way::Weak, Way::Strong] {
            transfer(&mut rank, &mut member, way, 1, (GUARD, 4096));
        }
    });
    assert_eq!(rig.fabric().report("h0").requests.atomics, 3);
}

#[test]
fn a_team_of_one_reaches_itself() {
    Rig::tcp(1).run([Kind::Host; 2], everything);
    Rig::fake(hosts(1, 1)).run([Kind::Device; 2], everything);
}

#[test]
fn a_stride_connects_only_the_ranks_that_it_names() {
    let rig = Rig::fake(hosts(4, 1));
    rig.run((), |(), parent| {
        exercise(
            &mut Rank::join(parent),
            Config { rank_stride: 2, ..ONE_CONTEXT },
            [Kind::Device; 2],
            &[4096],
        );
    });
    let peers = Vec::from_iter(rig.queue_pairs("h0").into_iter().filter_map(|pair| pair.peer));
    assert!(peers.iter().all(|peer| peer.starts_with("h0") || peer.starts_with("h2")), "{peers:?}");
}

#[test]
fn a_gibibyte_is_put_fetched_and_put_to_self() {
    const LEN: usize = 1 << 30;
    /// A word in every so many is marked, which is far quicker than a pattern, and finds any piece that is astray.
    const STEP: usize = 61;
    fn body(kind: Kind, parent: &mut Channel) {
        let mut rank = Rank::join(parent);
        let mut member = rank.member(LEN, kind);
        let marks = || (0..LEN / 8).step_by(STEP).chain([LEN / 8 - 1]);
        let mark = |words: &[std::sync::atomic::AtomicU64], round: usize| {
            marks().for_each(|word| words[word].store((word + round) as u64, Relaxed));
        };
        let is_marked = |member: &Member, round: usize| {
            let words = member.target.buffer().words();
            marks().all(|word| words[word].load(Relaxed) == (word + round) as u64)
        };
        let (all, tick) = (member.bytes(0, LEN), member.tick(0));
        if rank.index == 0 {
            mark(member.source.buffer().words(), 1);
            let put = member.context.put_signal(1, all, Signal { strong: false, ..tick }).unwrap();
            complete(&mut member, put);
        }
        rank.meet();
        if rank.index == 0 {
            let get = member.context.get(1, Transfer { from: all.to, ..all }).unwrap();
            complete(&mut member, get);
            let flush = member.context.flush(Some(&member.signals)).unwrap();
            member.complete(flush);
            assert!(is_marked(&member, 1), "the get");
        } else {
            member.await_signal(0, 1);
            assert!(is_marked(&member, 1), "the put");
        }
        rank.meet();
        if rank.index == 0 {
            mark(member.source.buffer().words(), 2);
            let to_self = member.context.put_signal(0, all, tick).unwrap();
            complete(&mut member, to_self);
            member.await_signal(0, 1);
            assert!(is_marked(&member, 2), "the put to self");
        }
        rank.meet();
    }
    /// On a busy machine, fresh pages alone can take minutes.
    fn complete(member: &mut Member, mut request: Request) {
        let is_done = || Ok(member.context.test(&mut request)?.then_some(()));
        wait_for("a gibibyte", Duration::from_secs(170), is_done).unwrap();
    }
    // One after the other, since each takes 3 GiB.
    let limit = Duration::from_secs(600);
    assert!(Rig::tcp(2).deadline(limit).run(Kind::Host, body).carried(0, TCP) >= LEN as u64);
    let rig =
        Rig::fake(crate::rig::changed(hosts(2, 1), |_, host| host.hides_writes = false)).deadline(limit);
    rig.run(Kind::Device, body);
    assert!(["h0", "h1"].iter().all(|host| rig.fabric().report(host).bytes_received >= LEN as u64));
}

#[test]
fn a_target_that_never_calls_the_plugin_still_gets_puts_and_signals_and_answers_gets() {
    const PUTS: usize = 2000;
    fn body(kind: Kind, parent: &mut Channel) {
        let mut rank = Rank::join(parent);
        let mut member = rank.member(PUTS * 64, kind);
        member.source.buffer().fill(0, PUTS * 64, rank.index as u64);
        rank.meet();
        if rank.index == 0 {
            wait("the signals", || Ok((member.count(0) == PUTS as u64).then_some(()))).unwrap();
        } else {
            let mut requests = Vec::new();
            for offset in (0..PUTS).map(|put| 64 * put) {
                requests
                    .push(member.context.put_signal(0, member.bytes(offset, 64), member.tick(0)).unwrap());
            }
            requests.push(member.context.get(0, member.bytes(0, PUTS * 64)).unwrap());
            // With `test` alone, as NCCL waits for its flush.
            requests.into_iter().for_each(|request| member.context.wait(request).unwrap());
            let flush = member.context.flush(Some(&member.signals)).unwrap();
            member.complete(flush);
        }
        member.target.buffer().check(0, PUTS * 64, rank.next() as u64).unwrap();
        rank.meet();
    }
    Rig::tcp(2).run(Kind::Host, body);
    Rig::fake(hosts(2, 1)).run(Kind::Device, body);
}
