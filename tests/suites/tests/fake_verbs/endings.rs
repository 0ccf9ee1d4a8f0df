//! Links that end during a fault: by giving up, or because NCCL closes them.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use braid_fake_verbs::Live;
use braid_suites::cases::peers::PROMPT;

use crate::job::{Job, assert_names, plugin_error};
use crate::rank::{Kind, Order, Rank, Table};
use crate::run::{AUTO, RAILS, Run, flushing, until};
use crate::stream::Load;

pub const GIVE_UP: (&str, &str) = ("BRAID_GIVE_UP_MS", "1500");

impl Rank {
    /// Waits for the plugin to fail a stream.
    #[track_caller]
    pub fn fails(&mut self) -> String {
        plugin_error(until(|| match self.ask::<Vec<usize>>(Order::Progress) {
            Ok(done) => Err(format!("no error, after {done:?} groups")),
            error => Ok(error),
        }))
    }

    #[track_caller]
    pub fn finishes_promptly(&mut self) {
        let start = Instant::now();
        self.obey(Order::Finish);
        assert!(start.elapsed() < PROMPT, "closing took {:?}", start.elapsed());
    }
}

#[test]
fn with_every_path_gone_the_error_says_what_was_tried() {
    let job = Job::of(Table::Braid, flushing(3), [&[GIVE_UP], &[]]);
    let mut run = Run::new(job, &[0, 1], Load::mixed(Kind::PeerMemory));
    run.settles_on(&RAILS[..2]);
    let start = Instant::now();
    run.fabric.cut("a");
    run.fabric.set_up("a/mlx5_1", false);
    run.a.fails();
    assert!(start.elapsed() >= Duration::from_millis(1500));
    run.b.fails();
    for warnings in
        [run.a.warnings(), run.b.warnings()].map(|lines| lines.join("").replace("Braid: ... ", ""))
    {
        assert_names(
            warnings.split_once(" failed: ").unwrap().1,
            &[
                "BRAID_GIVE_UP_MS",
                "Tried mlx5_0:1",
                "nothing sent on it was acknowledged",
                "Tried mlx5_1:1",
                "a port went down",
                "Tried mlx5_2:1",
                "never worked",
                "BRAID_TRANSPORT=rdma forbids TCP",
            ],
        );
    }
}

#[test]
fn abort_on_error_spares_a_failover_and_ends_the_process_when_no_path_is_left() {
    let job = Job::of(Table::Braid, flushing(2), [&[GIVE_UP, ("BRAID_ABORT_ON_ERROR", "1")], &[]]);
    let mut run = Run::new(job, &[0], Load::mixed(Kind::Host));
    run.fabric.set_up(RAILS[0], false);
    run.settles_on(&RAILS[1..2]);
    run.fabric.set_up(RAILS[1], false);
    run.b.fails();
    assert_names(&run.b.warnings().join(""), &["the peer failed", "every path was gone"]);
    let spare = Table::Braid.spawn(&run.fabric, "a", &[]);
    assert_eq!(std::mem::replace(&mut run.a, spare).0.wait().signal(), Some(libc::SIGABRT));
}

#[test]
fn closing_at_any_point_of_a_failover_is_prompt_and_leaks_nothing() {
    let mut run = Run::new(Job::new(flushing(2), &[AUTO]), &[0], Load::mixed(Kind::DmaBuf));
    let held = |job: &mut Job| [&mut job.a, &mut job.b].map(|it| it.ask::<[usize; 2]>(Order::Held).unwrap());
    let mut at_rest = None;
    // With the standby open the delays fall in its taking over; with it cut, in its probe and then on TCP.
    let rounds =
        [(0, false), (0, false), (2, false), (5, false), (20, false), (200, true), (520, true), (800, true)];
    for (round, (delay, standby_is_cut)) in rounds.into_iter().enumerate() {
        run.settles_on(&RAILS[..1]);
        if standby_is_cut {
            run.fabric.cut(RAILS[1]);
        }
        // The first round has no fault, and shows what the libraries keep for good.
        run.fabric.set_up(RAILS[0], round == 0);
        std::thread::sleep(Duration::from_millis(delay));
        let Job { a, b, .. } = &mut *run;
        if round % 2 == 0 { [a, b] } else { [b, a] }.into_iter().for_each(Rank::finishes_promptly);
        assert_eq!(run.fabric.report("*").live, Live::default(), "round {round}");
        // The kernel lists a joined thread a little longer.
        until(|| match held(&mut run) {
            now @ [[1, _], [1, _]] if now == *at_rest.get_or_insert(now) => Ok(()),
            now => Err(format!("threads and descriptors are {now:?}, and were {at_rest:?}")),
        });
        run.fabric.restore("*");
        run.fabric.set_up("*", true);
        assert_eq!([run.a.init(-1), run.b.init(-1)], [Ok(()), Ok(())]);
        run.link(0, 0);
        run.start();
    }
}
