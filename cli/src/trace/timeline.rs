//! Each rank's operations and deeper events. The files are read a second time, so that none of them is held.

use std::collections::BTreeMap;
use std::io::{self, Write};

use braid_record::{Operation, Reader, Record, Span, SpanKind, Stage};

use super::perfetto::{Detail, Track, Writer};
use crate::job::{Clock, Job};
use crate::records::{Log, Member, Nanos, Op, message_bytes, nanos};
use crate::text::{self, Progress};

/// Gives the number of slices.
pub fn write(
    trace: &mut Writer<impl Write>,
    parent: Track,
    job: &Job<'_>,
    progress: &Progress,
) -> io::Result<u64> {
    let mut homes = vec![BTreeMap::new(); job.logs.len()];
    for rank in &job.ranks {
        let (source, error) = (&rank.log.source, job.clocks[rank.log_index].error);
        let clock =
            error.map_or("clock not aligned".into(), |error| format!("clock within {}", text::time(error)));
        let name = format!("rank {} ({}, pid {}; {clock})", rank.number, source.host, source.pid);
        let home = trace.track(Some(parent), &name)?;
        homes[rank.log_index].extend(rank.members.iter().map(|member| (member.about.key, home)));
    }
    let mut slices = 0;
    for ((&log, clock), homes) in job.logs.iter().zip(&job.clocks).zip(homes) {
        let mut timeline = Timeline { trace, log, clock, homes, rows: BTreeMap::new(), slices: 0 };
        timeline.write_all()?;
        slices += timeline.slices;
        progress.advance(1);
    }
    Ok(slices)
}

struct Timeline<'a, W> {
    trace: &'a mut Writer<W>,
    log: &'a Log,
    clock: &'a Clock,
    /// The track of each communicator's rank.
    homes: BTreeMap<u32, Track>,
    /// Tracks of one name, which the viewer shows as one, and until when each is taken.
    rows: BTreeMap<(Track, String), Vec<(Track, Nanos)>>,
    slices: u64,
}

impl<W: Write> Timeline<'_, W> {
    fn write_all(&mut self) -> io::Result<()> {
        let log = self.log;
        if log.members.is_empty() {
            return Ok(());
        }
        // What a running job has written since the first reading is left out.
        for record in Reader::new(&log.series).flatten() {
            match record {
                Record::Operation(operation) => self.operation(&operation)?,
                Record::Span(span) => self.span(&span)?,
                Record::Beat(beat) if nanos(beat.time) >= log.horizon && !log.has_ended() => break,
                _ => {}
            }
        }
        log.members.values().flat_map(Member::open).try_for_each(|operation| self.operation(operation))?;
        log.open_spans.iter().try_for_each(|span| self.span(span))
    }

    /// `span` is on the job's clock.
    fn slice(
        &mut self,
        home: Track,
        row: &str,
        name: &str,
        span: [Nanos; 2],
        details: Vec<Detail>,
    ) -> io::Result<()> {
        let [start, stop] = [span[0], span[1].max(span[0])];
        let tracks = self.rows.entry((home, row.into())).or_default();
        let free = tracks.iter().position(|&(_, taken)| taken <= start).unwrap_or(tracks.len());
        if free == tracks.len() {
            tracks.push((self.trace.track(Some(home), row)?, stop));
        }
        tracks[free].1 = stop;
        self.slices += 1;
        self.trace.slice(tracks[free].0, name, [start, stop], details)
    }

    fn operation(&mut self, operation: &Operation) -> io::Result<()> {
        let (log, key) = (self.log, operation.communicator);
        let (Some(member), Some(&home)) = (log.members.get(&key), self.homes.get(&key)) else {
            return Ok(());
        };
        let (about, name) = (&member.about, operation.function.name());
        let communicator =
            if about.name.is_empty() { format!("{:016x}", about.id) } else { about.name.clone() };
        let details = |clock| {
            let numbers = [
                ("sequence", operation.sequence),
                ("bytes", Some(message_bytes(operation.function, operation.bytes(), about.ranks))),
                ("peer", operation.peer.map(u64::from)),
                ("channels", Some(operation.channels.into())),
                ("replay", operation.replay.then_some(1)),
                ("tag", Some(operation.tag).filter(|&tag| tag != 0)),
            ];
            let how = format!("{} {} {}", operation.datatype, operation.algorithm, operation.protocol);
            let numbers =
                numbers.into_iter().filter_map(|(name, number)| Some(Detail::counted(name, number?)));
            numbers.chain([Detail::worded("how", how), Detail::worded("clock", clock)]).collect()
        };
        let Some(entered) = operation.enqueued.or(operation.called).map(nanos) else { return Ok(()) };
        let kernels = format!("kernels of {communicator}");
        if let Some(span) = Op::of(operation).and_then(|op| member.span(&op)) {
            // The GPU's duration stands, whatever the clocks' drift.
            let start = self.clock.convert(span[0]);
            self.slice(home, &kernels, name, [start, start + (span[1] - span[0])], details("GPU"))?;
        } else if !matches!(operation.stage, Stage::Finished | Stage::Untimed) {
            let span = [operation.start_seen.map_or(entered, nanos), about.closed.map_or(log.horizon, nanos)];
            let span = span.map(|time| self.clock.convert(time));
            self.slice(
                home,
                &kernels,
                &format!("{name} (unfinished: {})", operation.stage),
                span,
                details("host"),
            )?;
        }
        let Some(enqueued) = operation.enqueued else { return Ok(()) };
        let span =
            [operation.called.unwrap_or(enqueued), enqueued].map(|time| self.clock.convert(nanos(time)));
        self.slice(home, "calls", &format!("enqueue {name}"), span, details("host"))
    }

    fn span(&mut self, span: &Span) -> io::Result<()> {
        let home = span.communicator.and_then(|key| self.homes.get(&key)).or(self.homes.values().next());
        let Some(&home) = home else { return Ok(()) };
        let member = span.communicator.and_then(|key| self.log.members.get(&key));
        let on_gpu = span.gpu_start.zip(span.gpu_stop).filter(|(start, stop)| 0 < *start && start <= stop);
        let on_gpu = on_gpu.and_then(|(start, stop)| {
            member?.host_time(nanos(start)).map(|at| [at, at.saturating_add(nanos(stop - start))])
        });
        let is_moment = matches!(span.kind, SpanKind::ProxyIdle | SpanKind::ProxyActive);
        let stop = span.stop.map_or(if is_moment { nanos(span.start) } else { self.log.horizon }, nanos);
        let way = span.peer.map(|peer| format!(" {} {peer}", if span.sending { "to" } else { "from" }));
        let whose = span.foreign_pid.map(|pid| format!(" for process {pid}"));
        let name = format!("{}{}{}", span.kind, way.unwrap_or_default(), whose.unwrap_or_default());
        let marks = [
            ("first_mark_ns", span.first_mark),
            ("second_mark_ns", span.second_mark),
            ("third_mark_ns", span.third_mark),
        ];
        let marks = marks.map(|(name, mark)| (name, mark.map(|mark| mark.saturating_sub(span.start))));
        let numbers = [
            ("channel", span.channel.map(u64::from)),
            ("bytes", Some(span.bytes)),
            ("number", Some(span.number)),
        ];
        let numbers =
            numbers.into_iter().chain(marks).filter_map(|(name, it)| Some(Detail::counted(name, it?)));
        let details =
            numbers.chain([Detail::worded("clock", if on_gpu.is_some() { "GPU" } else { "host" })]).collect();
        let times = on_gpu.unwrap_or([nanos(span.start), stop]).map(|time| self.clock.convert(time));
        self.slice(home, span.kind.name(), &name, times, details)
    }
}
