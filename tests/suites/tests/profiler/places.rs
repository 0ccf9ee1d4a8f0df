//! Where records go, what is left when a process ends badly, and what the plugin leaves alone.

use std::fs;

use braid_host::log::{self, Level};
use braid_host::profiler::Collective;
use braid_record::{Ending, FlawKind, Plugin, Stage};
use braid_suites::all;
use braid_suites::records::Log;

use crate::{MEMBER, Rank, child, directory, wait};

#[test]
fn f37_a_killed_process_leaves_its_open_operation_and_a_cut_file_is_still_read() {
    let (process, directory) = child();
    let mut child = process.spawn((), |(), parent| {
        let rank = Rank::new();
        rank.all_reduces(0..100);
        rank.plugin.enqueue(rank.context, Collective::all_reduce(100), 0);
        parent.sync();
    });
    let shows_it = |beat: &braid_record::Beat| matches!(beat.open[..], [it] if it.sequence == Some(100) && it.stage == Stage::Enqueued);
    Log::when(&directory, Plugin::Profiler, |log| all!(log, Beat).filter(|it| shows_it(it)).count() >= 2);
    child.kill();
    let path = &braid_record::list(directory.path()).unwrap()[0].files[0];
    let bytes = fs::read(path).unwrap();
    fs::write(path, &bytes[..bytes.len() - 5]).unwrap();
    let log = Log::only(&directory);
    assert_eq!((all!(log, Operation).count(), all!(log, End).count()), (100, 0));
    assert!(shows_it(all!(log, Beat).next_back().unwrap()));
    assert!(matches!(&log.flaws[..], [flaw] if matches!(flaw.kind, FlawKind::Cut { .. })), "{:?}", log.flaws);
}

#[test]
fn f37_equal_hosts_and_pids_share_a_directory_and_an_exit_flushes() {
    let (process, directory) = child();
    let process = process.unshare(&["pid", "fork"]);
    let children =
        [3, 4].map(|count| process.spawn(count, |count: u64, _| Rank::new().all_reduces(0..count)));
    children.into_iter().for_each(braid_suites::Child::join);
    let mut seen: Vec<_> = Log::read(&directory, Plugin::Profiler)
        .iter()
        .map(|log| (log.source.pid, all!(log, Operation).count(), all!(log, End).next().unwrap().how))
        .collect();
    seen.sort();
    assert_eq!(seen, [(1, 3, Ending::Exited), (1, 4, Ending::Exited)]);
}

#[test]
fn f37_with_no_setting_it_says_where_it_writes() {
    let (process, directory) = child();
    let mut command = process.without("BRAID_DIR").env("SLURM_JOB_ID", "77").command(&(), |(), _| {
        let rank = Rank::new();
        rank.all_reduces(0..2);
        rank.plugin.finalize(rank.context);
    });
    let output = command.current_dir(&directory).output().unwrap();
    let (said, place) =
        (String::from_utf8_lossy(&output.stderr), directory.path().join("braid-records/job-77"));
    assert!(
        output.status.success() && said.contains(&format!("records go to {}", place.display())),
        "{said}"
    );
    assert_eq!(all!(Log::only(place), Operation).count(), 2);
}

#[test]
fn f37_it_takes_no_signal_opens_no_socket_and_leaves_no_thread() {
    let (process, _directory) = child();
    process.run((), |(), _| {
        let status = |name: &str| {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
        };
        // The C library keeps two signals above these for its threads.
        let handled = || u64::from_str_radix(&status("SigCgt:"), 16).unwrap() & 0x7fff_ffff;
        let sockets = || {
            let files =
                fs::read_dir("/proc/self/fd").unwrap().filter_map(|it| fs::read_link(it.ok()?.path()).ok());
            files.filter(|it| it.to_string_lossy().starts_with("socket:")).count()
        };
        let (before, rank) = ((handled(), sockets()), Rank::new());
        rank.when(|log| all!(log, Beat).count() > 0);
        assert_eq!((handled(), sockets()), before);
        let said = || log::at(Level::Info).iter().any(|line| line.contains(directory().to_str().unwrap()));
        assert!(said());
        rank.finish();
        wait(|| status("Threads:") == "1");
    });
}

#[test]
fn a_forked_child_writes_a_series_of_its_own_and_leaves_its_parents_alone() {
    let (process, _directory) = child();
    process.run((), |(), _| {
        let rank = Rank::new();
        rank.all_reduces(0..3);
        rank.when(|log| all!(log, Operation).count() == 3 && all!(log, Beat).count() > 1);
        for makes_communicator in [false, true] {
            // SAFETY: the child calls only the plugin, whose part it is to allow that.
            let (pid, mut status) = (unsafe { libc::fork() }, -1);
            if pid == 0 {
                rank.all_reduces(3..4);
                if makes_communicator {
                    Rank { context: rank.plugin.init(MEMBER).unwrap(), ..rank }.all_reduces(0..1);
                }
                std::process::exit(0);
            }
            // SAFETY: the status is writable.
            assert_eq!((unsafe { libc::waitpid(pid, &mut status, 0) }, status), (pid, 0));
        }
        let logs = Log::read(directory(), Plugin::Profiler);
        let mut seen: Vec<_> =
            logs.iter().map(|log| (all!(log, Operation).count(), all!(log, End).count())).collect();
        seen.sort();
        assert_eq!(seen, [(1, 1), (3, 0)]);
    });
}
