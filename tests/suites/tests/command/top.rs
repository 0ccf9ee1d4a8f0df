//! `braid top`, on a terminal and off it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use braid_suites::synthetic::{Loop, transfer_time};

use crate::{Records, assert_has, assert_near};

#[test]
fn off_a_terminal_it_prints_one_view_with_rates() {
    let records = Records::of(&Loop { operations: 5000, ..Loop::default() });
    let (rank, run) = (&records.json("top")["ranks"][1], transfer_time(1 << 20) as f64 / 1e9);
    assert_near(&rank["operations_per_second"], 1.0 / (0.002 + run), 0.01);
    assert_near(&rank["bus_bytes_per_second"], 1.5 * f64::from(1 << 20) / run, 1e-6);
    let text = records.text("top");
    assert_has(&text, &["healthy", "1 node1 finished - 5,000"]);
    assert!(!text.contains('\x1b'));
}

/// The side that a terminal holds, and the program's.
fn terminal(rows: u16) -> (File, File) {
    let (mut ours, mut theirs) = (0, 0);
    let size = libc::winsize { ws_row: rows, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are valid or null, and on success both descriptors are new and ours.
    unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), &size), 0);
        (File::from_raw_fd(ours), File::from_raw_fd(theirs))
    }
}

fn echoes(terminal: &File) -> bool {
    // SAFETY: zero is a valid `termios`, and the descriptor is open.
    unsafe {
        let mut modes = std::mem::zeroed();
        assert_eq!(libc::tcgetattr(terminal.as_raw_fd(), &mut modes), 0);
        modes.c_lflag & libc::ECHO != 0
    }
}

/// Gives all that was shown until then. Each frame is drawn anew, so reading does not block for long.
#[track_caller]
fn await_text(terminal: &mut File, text: &str) -> String {
    let (start, mut shown, mut bytes) = (Instant::now(), String::new(), [0; 4096]);
    while !shown.contains(text) {
        assert!(start.elapsed() < Duration::from_secs(60), "`{text}` was never shown: {shown}");
        let length = terminal.read(&mut bytes).unwrap();
        shown += &String::from_utf8_lossy(&bytes[..length]);
    }
    shown
}

#[test]
fn on_a_terminal_it_follows_new_records_scrolls_and_restores_the_screen() {
    let (records, (mut ours, theirs)) = (Records::new(), terminal(16));
    let mut top = records
        .command("top --interval 0.1")
        .stdin(theirs.try_clone().unwrap())
        .stdout(theirs)
        .spawn()
        .unwrap();
    await_text(&mut ours, "Waiting for records");
    assert!(!echoes(&ours));
    Loop { ranks: 20, stuck_without: Some(vec![2]), ..Loop::default() }.write(&records.path()).unwrap();
    await_text(&mut ours, "20 ranks on 20 hosts");
    assert!(!await_text(&mut ours, "never entered AllReduce #641").contains("node19"));
    ours.write_all(b" ").unwrap();
    await_text(&mut ours, "node19");
    ours.write_all(b"q").unwrap();
    await_text(&mut ours, "\x1b[?1049l");
    assert!(top.wait().unwrap().success() && echoes(&ours));
}
