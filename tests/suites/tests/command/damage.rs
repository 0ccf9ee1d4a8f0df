//! Files and names that are not as they should be.

use std::fs;

use braid_record::{Absence, Metric, Plugin, Record, StrandSample, Throughput};
use braid_rig::readers;
use braid_suites::synthetic::{self, Loop, MILLISECOND, SECOND, START};

use crate::{Records, assert_has, files};

const COMMANDS: [&str; 6] = ["why", "report", "report --html -", "trace", "top", "export"];

#[test]
fn cut_corrupt_foreign_and_newer_files_are_named_and_the_rest_is_read() {
    const OPERATIONS: u64 = 6000;
    let records = Records::of(&Loop { operations: OPERATIONS, ranks: 5, ..Loop::default() });
    let paths = files(&records.path());
    let damage = |rank: usize, edit: fn(&mut Vec<u8>)| {
        let mut bytes = fs::read(&paths[rank]).unwrap();
        edit(&mut bytes);
        let file = fs::File::options().write(true).open(&paths[rank]).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        fs::write(&paths[rank], bytes).and_then(|()| file.set_modified(modified)).unwrap();
        paths[rank].file_name().unwrap().to_str().unwrap().to_owned()
    };
    let cut = damage(1, |bytes| bytes.truncate(bytes.len() - 20));
    let corrupt = damage(2, |bytes| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
    });
    let newer = damage(3, |bytes| bytes[8] = 9);
    fs::write(records.path().join("notes.txt"), "These are not records.").unwrap();
    let named = [format!("{cut}: cut short"), format!("{corrupt}: corrupt"), format!("{newer}: newer")];
    records.assert_shown_everywhere(&[&named[0], &named[1], &named[2], "notes.txt: foreign"]);
    let report = records.json("report");
    let counts: Vec<_> =
        report["ranks"].as_array().unwrap().iter().map(|it| it["count"].as_u64().unwrap()).collect();
    let [OPERATIONS, cut, corrupt, OPERATIONS] = counts[..] else { panic!("{counts:?}") };
    assert!([cut, corrupt].iter().all(|count| (1..OPERATIONS).contains(count)), "{counts:?}");
    records.assert_verdict("unknown", &[]);
}

#[test]
fn a_directory_with_no_records_is_an_error_that_says_so() {
    let records = Records::new();
    fs::write(records.path().join("core"), "ELF").unwrap();
    for said in ["holds no records", "could not read the directory"] {
        for words in COMMANDS {
            let output = records.command(words).output().unwrap();
            assert_eq!(output.status.code(), Some(1), "{words}");
            assert_has(&String::from_utf8_lossy(&output.stderr), &[said]);
        }
        let _ = fs::remove_dir_all(records.path());
    }
}

#[test]
fn extreme_numbers_in_sound_files_end_no_command() {
    for extreme in [0, u64::MAX / 2, u64::MAX] {
        let job = Loop { operations: 40, stuck_without: Some(vec![0]), ..Loop::default() };
        let records = Records::edited(&job, |rank, records| {
            for (at, record) in records.iter_mut().enumerate() {
                match record {
                    Record::Operation(it) => {
                        let times = [
                            &mut it.enqueued,
                            &mut it.stop_seen,
                            &mut it.gpu_start,
                            &mut it.gpu_stop,
                            &mut it.sequence,
                        ];
                        *times.into_iter().nth(at % 5).unwrap() = Some(extreme).filter(|_| rank > 0);
                        it.count = extreme;
                    }
                    Record::Communicator(it) if rank == 1 => {
                        (it.rank, it.ranks) = (u32::MAX, extreme.try_into().unwrap_or(u32::MAX))
                    }
                    Record::Total(it) if rank == 2 => it.enqueued = extreme,
                    Record::Beat(it) if rank == 3 => it.time = extreme,
                    _ => {}
                }
            }
        });
        COMMANDS.iter().for_each(|words| assert!(!records.text(words).is_empty()));
        records.metrics();
    }
}

#[test]
fn names_from_the_job_stay_text_in_the_page_the_labels_and_the_terminal() {
    const NAME: &str = "</title><img src=x id=leak>\"'&amp;\\\n\x1b[2J\u{202e}é";
    const SHOWN: &str = r#"</title><img src=x id=leak>"'&amp;\\n\u{1b}[2J\u{202e}é"#;
    let job = Loop { late: Some((1, 20 * MILLISECOND)), operations: 50, ..Loop::default() };
    let records = Records::edited(&job, |_, records| {
        for record in records.iter_mut() {
            match record {
                Record::Source(source) => source.host = NAME.into(),
                Record::Communicator(it) => (it.name, it.gpu) = (NAME.into(), NAME.into()),
                _ => {}
            }
        }
        let (device, faults) = (NAME.to_owned(), vec![braid_record::Count { name: NAME.into(), rise: 1 }]);
        let port = Throughput {
            metric: Metric::NicPort,
            device,
            start: START,
            stop: START + SECOND,
            faults,
            ..Default::default()
        };
        records.extend([
            port.into(),
            Absence { metric: Metric::C2c, reason: NAME.into(), ..Absence::default() }.into(),
        ]);
    });
    records.add(vec![
        synthetic::source(Plugin::Net, 0, START).into(),
        braid_record::Strand { peer_host: NAME.into(), ..synthetic::strand(1, 1, [NAME; 2]) }.into(),
        StrandSample { strand: 1, time: START + SECOND, bytes: 9, ..StrandSample::default() }.into(),
        braid_record::Failover { strand: 1, time: START, cause: NAME.into(), ..Default::default() }.into(),
    ]);
    fs::write(records.path().join("\x1b[2J<img id=leak>"), "foreign").unwrap();

    for words in ["why", "report", "top", "export", "trace"] {
        // Without colours, the command would strip escapes whether or not it had tamed them.
        let text = braid_rig::process::output(
            records.command(words).env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR"),
        )
        .unwrap();
        assert!(!text.contains("\x1b[2J") && !text.contains('\u{202e}'), "{words}: {text:?}");
        assert!(text.contains("u{1b}[2J"), "{words}: {text}");
    }
    assert!(
        records.metrics().contains(&format!("host=\"{}\"", SHOWN.replace('\\', r"\\").replace('"', "\\\"")))
    );
    records.text("report --html");
    let script =
        "return [page.querySelectorAll('img, script').length, page.querySelector('#verdict').innerText]";
    let seen = readers::chromium(&records.beside("braid-report.html"), script).unwrap();
    assert_eq!(seen[0], 0);
    assert_has(seen[1].as_str().unwrap(), &[SHOWN]);
}
