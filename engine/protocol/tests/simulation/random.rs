//! Random fabrics, traffic and faults. Every message must arrive once and in order, and nothing may be written
//! to a buffer after it was reported full.

use fastrand::Rng;

use crate::application::Workload;
use crate::network::Rail;
use crate::run::{Layout, Run, Stop};
use crate::torment::{self, pick, play_seeds, random_fabric};

fn torment(seed: u64, fences: bool) -> Result<Run, Stop> {
    let random = &mut Rng::with_seed(seed);
    let (mut run, mut layout): (Run, _) = random_fabric(seed, random);
    layout.manner.fences = fences;
    for _ in 0..pick(random, &[1, 1, 2]) {
        let sizes = [0, 1, 8, 4096, 16 << 10, 100_003, 512 << 10, (3 << 20) + 5];
        let sizes = (0..3).map(|_| pick(random, &sizes)).collect();
        let (widest_group, depth) = (pick(random, &[1, 1, 3, 8]), pick(random, &[1, 8, 32]));
        let odd_every = pick(random, &[1, 12]);
        run.add_link(&layout, Workload { widest_group, sizes, odd_every, depth, ..Workload::of(0, 0) });
    }
    torment::torment(seed, run, |link, more| {
        link.workload.groups += more / link.workload.widest_group as u64 + 1
    })
}

#[test]
fn every_message_arrives_once_whatever_the_faults() {
    play_seeds(1_000, |seed| torment(seed, true));
}

#[test]
fn without_the_fence_a_late_write_is_caught() {
    let is_late = |seed: &u64| matches!(torment(*seed, false), Err(Stop::Violation(what)) if what.starts_with("a late write"));
    let seed = (0..200).find(is_late).expect("no seed shows a late write");
    assert!(torment(seed, true).is_ok());
}

#[test]
fn f23_numbers_cross_every_width_intact() {
    for first_number in [28, (1 << 16) - 4, (1 << 24) - 4, (1 << 31) - 4, (1 << 32) - 4, (1 << 63) - 4] {
        let layout = Layout { first_number, ..Layout::on(2) };
        let mut run =
            Run::with_link(1, [Rail::gbit(100), Rail::gbit(100)], &layout, Workload::of(16, 100_000));
        // The cut makes offers travel as control messages too.
        run.network().set_flow(0, crate::run::CUT);
        run.finish().unwrap();
        assert_eq!(run.links[0].receiving.bytes, 1_600_000);
        assert_eq!(run.links[0].receiving.end.first_unfinished(), first_number + 16);
    }
}
