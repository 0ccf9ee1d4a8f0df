//! Small sends whose receives are posted late.

use braid_protocol::{MICROSECOND, MILLISECOND, Nanos};
use fastrand::Rng;

use crate::application::Workload;
use crate::network::{Flow, Rail};
use crate::run::{CUT, Layout, Run, WHOLE};

/// From a late receive's posting to its end, and to the send's.
fn late_receive(takes_copies: bool) -> [Nanos; 2] {
    let mut layout = Layout::on(1);
    layout.manner.takes_copies = takes_copies;
    let mut run = Run::with_link(1, [Rail::gbit(400)], &layout, Workload::of(1, 1024));
    run.finish().unwrap();
    (run.links[0].workload.groups, run.links[0].workload.posted_up_to) = (2, 1);
    run.wait(MILLISECOND).unwrap();
    run.links[0].workload.posted_up_to = 2;
    run.until(|run| run.links[0].receiving.next_group == 2).unwrap();
    let posted = run.now();
    // The caller tests at once.
    run.network().stir(0, 1, posted);
    run.until(|run| run.links[0].receiving.flying.is_empty()).unwrap();
    let received = run.now();
    run.finish().unwrap();
    [received - posted, run.now() - posted]
}

/// With no copy, the exchange is that of NCCL's own transport: an offer, and then the write.
#[test]
fn a_copy_saves_a_late_receive_the_round_trip() {
    let (eager, waiting) = (late_receive(true), late_receive(false));
    println!(
        "late receive, round trip 10 us: receive and send end after {eager:?} ns, and {waiting:?} with no copy"
    );
    assert!(eager[0] < MICROSECOND && waiting[0] >= 10 * MICROSECOND);
    assert!(eager[1] + 9 * MICROSECOND < waiting[1]);
}

#[test]
fn a_receiver_that_lags_gets_the_right_messages_through_wrong_guesses_and_lost_receipts() {
    let mut taken = 0;
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let (sizes, widest_group, depth) =
            (vec![0, 8, 4096, 4096, 5000], random.usize(1..=3), random.usize(1..=32));
        let workload = Workload { sizes, widest_group, odd_every: 20, depth, posted_up_to: 0, groups: 400 };
        let mut run = Run::with_link(seed, [Rail::gbit(100), Rail::gbit(100)], &Layout::on(2), workload);
        while run.links[0].workload.posted_up_to < 400 {
            let most = if random.u8(..8) == 0 { 48 } else { 6 };
            run.links[0].workload.posted_up_to += random.u64(..most);
            match random.u8(..40) {
                0 => run.network().set_flow(0, CUT),
                1 => run.network().set_flow(0, [Flow::Pass, Flow::Hold]),
                2 => run.links[0].stopped_until[0] = run.now() + MILLISECOND,
                3..=8 => run.network().set_flow(0, WHOLE),
                _ => {}
            }
            run.wait(random.u64(..MILLISECOND / 4)).unwrap_or_else(|stop| panic!("seed {seed}: {stop:?}"));
        }
        run.finish().unwrap_or_else(|stop| panic!("seed {seed}: {stop:?}"));
        let link = &run.links[0];
        let counted = (0..=2).map(|strand| link.sending.end.link.counters(strand).bytes).sum::<u64>();
        assert_eq!(counted, link.receiving.bytes, "seed {seed}");
        taken += link.receiving.wire.copies_taken;
    }
    assert!(taken > 2_000, "only {taken} copies were used");
}
