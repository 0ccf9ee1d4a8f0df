//! `braid report --html` in headless Chromium.

use braid_record::{Beat, Change, Failover, Plugin, Record, StrandSample, StrandState};
use braid_rig::readers;
use braid_suites::synthetic::{self, Loop, MILLISECOND, SECOND, START};
use serde_json::json;

use crate::{Records, assert_has};

/// Two strands from rank 0, of which the second is away for a second.
fn strands(job: &Loop) -> Vec<Record> {
    let mut records = vec![synthetic::source(Plugin::Net, 0, START).into()];
    for (strand, nic) in [(1, "mlx5_0:1"), (2, "mlx5_1:1")] {
        records.push(synthetic::strand(strand, 1, [nic; 2]).into());
        let sample = |beat| StrandSample {
            strand,
            time: START + beat * SECOND / 2,
            state: StrandState::Live,
            bytes: beat << 20,
            ..Default::default()
        };
        records.extend((1..8).map(|beat| Record::from(sample(beat))));
    }
    let change = |change, at| Failover { strand: 2, time: START + at, change, ..Failover::default() }.into();
    records.extend([
        change(Change::Lost, SECOND),
        change(Change::Back, 2 * SECOND),
        Beat { time: job.end(), ..Beat::default() }.into(),
    ]);
    records
}

#[test]
fn the_page_draws_its_four_plots_and_loads_nothing() {
    let sizes = vec![1 << 10, 1 << 16, 1 << 22];
    let job = Loop { sizes, operations: 180, late: Some((2, 20 * MILLISECOND)), ..Loop::default() };
    let records = Records::of(&job);
    records.add(strands(&job));
    records.text("report --html page.html");
    let script = "
        const all = (from, selector) => [...from.querySelectorAll(selector)];
        const boxes = (figure, selector) => all(figure, selector).map(it => it.getBoundingClientRect());
        const [bandwidth, lateness, traffic, failovers] = all(page, 'figure');
        const lost = boxes(failovers, 'rect.bad')[0].width / boxes(failovers, 'rect.up')[0].width;
        return {
            titles: all(page, 'figure h2').map(it => it.innerText),
            verdict: page.querySelector('#verdict').innerText,
            rising: boxes(bandwidth, 'circle').map((it, at, dots) => !at || it.y < dots[at - 1].y),
            tall: boxes(lateness, 'svg rect').map(it => it.height > 100),
            lines: boxes(traffic, 'polygon').filter(it => it.width > 200 && it.height > 10).length,
            lost,
            outside: all(page, '[src], [href], script').length,
            overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
        }";
    let seen = readers::chromium(&records.beside("page.html"), script).unwrap();
    assert_eq!(
        seen["titles"],
        json!(["Bus bandwidth by size", "Mean lateness by rank", "Traffic by strand", "Failovers"])
    );
    assert_has(seen["verdict"].as_str().unwrap(), &["straggler rank 2 (node2, pid 4242)"]);
    assert_eq!(
        [&seen["rising"], &seen["tall"]],
        [&json!([true, true, true]), &json!([false, false, true, false])]
    );
    assert_eq!([&seen["lines"], &seen["outside"], &seen["overflows"]], [&json!(2), &json!(0), &json!(false)]);
    crate::assert_near(&seen["lost"], SECOND as f64 / (job.end() - START) as f64, 0.02);
}
