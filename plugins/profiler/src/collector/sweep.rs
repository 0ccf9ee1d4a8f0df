//! When an event is over, for those whose end NCCL does not announce too.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use braid_record::journal::Journal;
use braid_record::{Beat, Metric, Nanos, SpanKind, Stage};

use super::Member;
use crate::hot::Hot;
use crate::operations::Slot;
use crate::timeline::Timeline;

const SECOND: Nanos = 1_000_000_000;
/// A call that has returned is enqueued within this time, unless a host callback waits behind the GPU's work.
const USUAL_DELAY: Nanos = SECOND;
/// After this, it is taken never to be.
const LONGEST_DELAY: Nanos = 10 * SECOND;
/// A beat shows so many open operations of each communicator, and so many open spans.
const SHOWN_OPERATIONS: usize = 32;
const SHOWN_SPANS: usize = 128;
/// A beat must fit a block, however many communicators there are.
const MOST_SHOWN: usize = 4096;

const NEVER_ENQUEUED: &str = "NCCL told only of the calls of some operations, as it does for symmetric-memory kernels \
                              before 2.31; they have no sequence number and no time";

#[derive(Default)]
pub(super) struct Sweep {
    operations: Vec<u64>,
    spans: Vec<u64>,
    /// For operations that look over, since when they have.
    doubts: BTreeMap<u64, Nanos>,
    /// For each communicator, its latest operation that finished.
    finished: BTreeMap<u16, u64>,
}

enum Fate {
    Open,
    /// It is not waiting for anyone, but more may yet be heard of it.
    Dormant,
    Over(Stage),
}

/// An operation's fate, given for how long it has looked over. That is `None` if it does not.
fn fate(stage: Stage, doubted: Option<Nanos>, must_go: bool) -> Fate {
    match (stage, doubted) {
        (Stage::Finished | Stage::Untimed, _) => Fate::Over(stage),
        (Stage::Called, Some(time)) if must_go || time > LONGEST_DELAY => Fate::Over(Stage::Untimed),
        (Stage::Called, Some(time)) if time > USUAL_DELAY => Fate::Dormant,
        (Stage::Running, Some(time)) if must_go || time > USUAL_DELAY => Fate::Over(Stage::Finished),
        _ if must_go => Fate::Over(Stage::Abandoned),
        _ => Fate::Open,
    }
}

impl Sweep {
    pub fn operations(
        &mut self,
        hot: &Hot,
        members: &BTreeMap<u16, Member>,
        timeline: &Timeline,
        journal: &mut Journal,
        mut beat: Option<&mut Beat>,
    ) {
        let Self { operations: open, doubts, finished, .. } = self;
        let (mut excess, mut shown) = (hot.operations.excess(open), BTreeMap::<u16, usize>::new());
        hot.operations.sweep(open, |serial, slot| {
            let (index, stage) = (slot.communicator(), slot.stage());
            let Some(Member { record: communicator, .. }) = members.get(&index) else {
                // Either it opened a moment ago, or the operation raced with its end.
                let is_new = hot.communicators.at(index).is_some_and(|entry| entry.in_use.load(Relaxed));
                journal.losses.operations += u64::from(!is_new);
                return is_new;
            };
            let must_go = excess > 0 || communicator.closed.is_some();
            excess = excess.saturating_sub(1);
            let doubted = looks_over(hot, serial, slot, stage, finished.get(&index))
                .then(|| timeline.now() - *doubts.entry(serial).or_insert(timeline.now()));
            if doubted.is_none() {
                doubts.remove(&serial);
            }
            match fate(stage, doubted, must_go) {
                Fate::Over(end) => {
                    doubts.remove(&serial);
                    if end == Stage::Finished {
                        finished.entry(index).and_modify(|last| *last = serial.max(*last)).or_insert(serial);
                    } else if (stage, end) == (Stage::Called, Stage::Untimed) {
                        journal.note_absence(Metric::KernelTime, "some operations", NEVER_ENQUEUED);
                    }
                    journal.write(slot.read(serial, communicator.key, end, timeline));
                    return false;
                }
                Fate::Dormant => {}
                Fate::Open => {
                    let Some(beat) = beat.as_deref_mut() else { return true };
                    let shown = shown.entry(index).or_default();
                    (*shown, beat.open_count) = (*shown + 1, beat.open_count + 1);
                    if *shown <= SHOWN_OPERATIONS && beat.open.len() < MOST_SHOWN {
                        beat.open.push(slot.read(serial, communicator.key, stage, timeline));
                    }
                }
            }
            true
        });
    }

    pub fn spans(
        &mut self,
        hot: &Hot,
        members: &BTreeMap<u16, Member>,
        timeline: &Timeline,
        journal: &mut Journal,
        mut beat: Option<&mut Beat>,
    ) {
        let Some(table) = hot.spans.get() else { return };
        let mut excess = table.excess(&self.spans);
        table.sweep(&mut self.spans, |serial, slot| {
            let communicator = slot.communicator().and_then(|index| members.get(&index)).map(|it| &it.record);
            let read = || slot.read(serial, communicator.map(|it| it.key), timeline);
            if slot.has_stopped() {
                // Most turns of the proxy's loop reach no state.
                if slot.kind() != SpanKind::Other {
                    journal.write(read());
                }
                return false;
            }
            let is_blank = slot.kind() == SpanKind::Other || slot.is_blank_step();
            let is_superseded =
                slot.is_blank_step() && timeline.now().saturating_sub(read().start) > USUAL_DELAY;
            let must_go = excess > 0 || is_superseded || communicator.is_some_and(|it| it.closed.is_some());
            excess = excess.saturating_sub(1);
            match beat.as_deref_mut() {
                _ if is_blank => {}
                _ if must_go => journal.write(read()),
                Some(beat) if beat.open_spans.len() < SHOWN_SPANS => beat.open_spans.push(read()),
                _ => {}
            }
            !must_go
        });
    }
}

/// Whether an operation seems to have had all the events that it will.
fn looks_over(hot: &Hot, serial: u64, slot: &Slot, stage: Stage, last_finished: Option<&u64>) -> bool {
    match stage {
        Stage::Called => {
            hot.communicators.at(slot.group()).is_some_and(|it| it.returned.load(Relaxed) > serial)
        }
        // NCCL counts some channels that get no work, and does not count those of NVLS and CollNet.
        Stage::Running => slot.is_quiet() && (!slot.knows_channels() || last_finished > Some(&serial)),
        _ => false,
    }
}
