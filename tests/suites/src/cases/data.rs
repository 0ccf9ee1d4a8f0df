//! What arrives, and where.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use braid_host::sys::net::{CommAttr, MAX_REQUESTS, NetAttr};
use braid_host::traffic::{self, Flow, Plan, Receiver, Sender};
use braid_host::{Buffer, MAX_GROUP, PATIENCE, Properties, Version, wait};

use super::{Route, assert_names, braid, failure, load};
use crate::Process;

pub fn every_table_version_has_the_same_devices_and_carries_traffic(route: Route) {
    let in_v10 = |device| Properties { max_multi_request_size: None, rail: None, plane: None, ..device };
    let listed = Version::ALL.map(|version| {
        let context = load(version).init().unwrap();
        let (mut send, mut recv) = route.pair(&context);
        traffic::exchange(&mut send, &mut recv, &Plan::new(&[0, 8, 70_000], 24)).unwrap();
        context.all_properties().unwrap().into_iter().map(in_v10).collect::<Vec<_>>()
    });
    assert!(listed.iter().all(|devices| *devices == listed[0]), "{listed:#?}");
}

pub fn short_and_empty_sends_report_their_size_and_touch_nothing_else(route: Route) {
    let (mut send, mut recv) = route.pair(&braid());
    let sizes = [0, 1, 7, 0, 0, 64, 127, 128, 129, 4095, 4096, 4097, 65_537, (1 << 20) + 3];
    for window in [1, 8] {
        traffic::exchange(&mut send, &mut recv, &Plan { window, ..Plan::new(&sizes, 3 * sizes.len()) })
            .unwrap();
    }
}

pub fn a_message_may_start_anywhere_and_fill_its_buffer_exactly(route: Route) {
    let (mut send, mut recv) = route.pair(&braid());
    let (source, target) = (Buffer::host(1 << 17).unwrap(), Buffer::host(1 << 17).unwrap());
    let (from, to) = (send.register(&source).unwrap(), recv.register(&target).unwrap());
    for (seed, (start, end, size)) in
        (0..).zip([(1, 3, 0), (3, 1, 5), (4095, 127, 9000), (77, 4093, 100_001)])
    {
        source.fill(start, size, seed);
        let mut receive = recv.post(&[(to.slice(end, size), 0)]).unwrap();
        let mut sent = Some(send.post(from.slice(start, size), 0).unwrap());
        let sizes = wait("the message", || {
            if let Some(request) = &mut sent
                && send.test(request)?.is_some()
            {
                sent = None;
            }
            recv.test(&mut receive)
        });
        assert_eq!(usize::try_from(sizes.unwrap()[0]), Ok(size));
        target.check(end, size, seed).unwrap();
        sent.map(|request| send.wait(request).unwrap());
    }
}

pub fn grouped_receives_take_sends_by_tag_in_any_order(route: Route) {
    let orders: [&[i32]; 5] =
        [&[5, 9], &[9, 5], &[3, 1, 2], &[7, 0, 6, 1, 5, 2, 4, 3], &[i32::MAX, 0, 70_000]];
    for order in orders {
        send_to_groups(route, 4, order);
    }
}

pub fn a_comm_holds_32_receives_and_every_send_that_they_take(route: Route) {
    let width = braid().properties(route.far).unwrap().max_recvs.min(MAX_GROUP);
    send_to_groups(route, MAX_REQUESTS, &Vec::from_iter((0..).take(width)));
}

/// Posts `groups` receives of the sorted `tags`, then their sends, and tests no send until all are posted.
///
/// Like NCCL's ranks on a shared comm, each tag sends as far ahead as `isend` lets it.
fn send_to_groups(route: Route, groups: usize, tags: &[i32]) {
    const SLOT: usize = 5000;
    let (mut send, mut recv) = route.pair(&braid());
    let mut posted_tags = tags.to_vec();
    posted_tags.sort_unstable();
    let slot = |group: usize, tag: i32| group * tags.len() + posted_tags.binary_search(&tag).unwrap();
    let size = |slot: usize| [SLOT, 0, 17, 4096, 1][slot % 5];
    let [source, target] = [(); 2].map(|()| Buffer::host(groups * tags.len() * SLOT).unwrap());
    let (from, to) = (send.register(&source).unwrap(), recv.register(&target).unwrap());

    for round in 0..3 {
        let seed = |slot: usize| (round << 16 | slot) as u64;
        (0..groups * tags.len()).for_each(|slot| source.fill(slot * SLOT, size(slot), seed(slot)));
        let post = |group| {
            let buffers = posted_tags.iter().map(|&tag| (to.slice(slot(group, tag) * SLOT, SLOT), tag));
            (group, recv.post(&Vec::from_iter(buffers)).unwrap())
        };
        let mut receives: VecDeque<_> = (0..groups).map(post).collect();
        let (mut next_group, mut sends) = (vec![0; tags.len()], VecDeque::new());
        wait("the groups", || {
            for (&tag, group) in tags.iter().zip(&mut next_group) {
                while *group < groups {
                    let slot = slot(*group, tag);
                    let Some(request) = send.isend(from.slice(slot * SLOT, size(slot)), tag)? else { break };
                    sends.push_back(request);
                    *group += 1;
                }
            }
            while next_group.iter().all(|&group| group == groups)
                && let Some(oldest) = sends.front_mut()
                && send.test(oldest)?.is_some()
            {
                sends.pop_front();
            }
            while let Some((group, oldest)) = receives.front_mut()
                && let Some(sizes) = recv.test(oldest)?
            {
                for (&tag, &reported) in posted_tags.iter().zip(&*sizes) {
                    let slot = slot(*group, tag);
                    assert_eq!(usize::try_from(reported), Ok(size(slot)), "group {group}, tag {tag}");
                    target.check(slot * SLOT, size(slot), seed(slot))?;
                }
                receives.pop_front();
            }
            Ok((receives.is_empty() && sends.is_empty()).then_some(()))
        })
        .unwrap();
    }
}

/// The receiver always fails. So does the sender, unless its transport lets a send finish unasked.
pub fn a_send_longer_than_its_buffer_is_an_error_that_names_both_ends(route: Route) {
    Process::new().on_host("sending-node").run(route, |route, _| {
        let mut peer = Process::new().on_host("receiving-node").spawn(route, |route: Route, parent| {
            let mut recv = parent.accept(&braid(), route.far).unwrap();
            let buffer = Buffer::host(8192).unwrap();
            buffer.fill(1000, 7192, 1);
            let region = recv.register(&buffer).unwrap();
            let mut request = recv.post(&[(region.slice(0, 1000), 0)]).unwrap();
            parent.send(&failure(PATIENCE, || recv.test(&mut request)).0);
            parent.sync();
            buffer.check(1000, 7192, 1).expect("nothing is written beyond the buffer");
        });
        let context = braid();
        let mut send = peer.connect(&context, route.near).unwrap();
        let region = send.register(&Buffer::host(4321).unwrap()).unwrap();
        let at_sender = send.post(region.all(), 0).and_then(|request| send.wait(request));
        let devices = [route.near, route.far].map(|device| context.properties(device).unwrap().name);
        for message in at_sender.err().map(|error| error.to_string()).into_iter().chain([peer.recv()]) {
            assert_names(
                &message,
                &["4321", "1000", "sending-node", "receiving-node", &devices[0], &devices[1]],
            );
        }
        peer.sync();
        peer.join();
    });
}

pub fn hints_are_taken_before_and_during_traffic(route: Route) {
    let hint = |count: i32| {
        let each = CommAttr {
            max_concurrent_peers: count,
            min_concurrent_peers: count,
            max_flows_per_peer: count,
            min_flows_per_peer: count,
        };
        let mask = count.cast_unsigned();
        NetAttr { send_comm_attr: each, recv_comm_attr: each, op: mask, algo: mask, proto: mask }
    };
    for version in [Version::V11, Version::V12] {
        let context = load(version).init().unwrap();
        let counts = [-1, 0, 1, 64, i32::MAX];
        for first in counts {
            context.set_net_attr(&hint(first)).unwrap();
            let ((mut send, mut recv), plan) = (route.pair(&context), Plan::new(&[100, 40_000], 16));
            let (mut sender, mut receiver) =
                (Sender::new(&mut send, &plan).unwrap(), Receiver::new(&mut recv, &plan).unwrap());
            for count in counts.into_iter().cycle() {
                if sender.is_done() && receiver.is_done() {
                    break;
                }
                context.set_net_attr(&hint(count)).unwrap();
                traffic::advance(&mut [&mut receiver, &mut sender]).unwrap();
            }
        }
    }
}

pub fn memory_is_registered_on_another_thread_during_traffic(route: Route) {
    let ((mut send, mut recv), plan) = (route.pair(&braid()), Plan::new(&[8, 4096, 50_000], 48));
    let registrars = [send.registrar().clone(), recv.registrar().clone()];
    let buffers = [(); 3].map(|()| Buffer::host(plan.buffer_len()).unwrap());
    let (rounds, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let service = scope.spawn(|| {
            while !stop.load(Relaxed) {
                // The buffers in use are among them, so a cache must count its references.
                let each =
                    registrars.iter().flat_map(|comm| buffers.iter().map(|buffer| comm.register(buffer)));
                for region in each.collect::<Vec<_>>() {
                    region.unwrap().deregister().unwrap();
                }
                rounds.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_micros(50));
            }
        });
        let mut carry = |seed| {
            let plan = Plan { seed, ..plan.clone() };
            let (from, to) = (send.register(&buffers[0])?, recv.register(&buffers[1])?);
            let mut sender = Sender::with_region(&mut send, &plan, from);
            traffic::run(&mut [&mut Receiver::with_region(&mut recv, &plan, to), &mut sender])
        };
        let busy = |&seed: &u64| (seed < 5 || rounds.load(Relaxed) < 100) && !service.is_finished();
        let outcome = (0..).take_while(busy).try_for_each(&mut carry);
        stop.store(true, Relaxed);
        outcome.unwrap();
    });
}
