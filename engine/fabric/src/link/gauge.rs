//! A link, for the records and for NCCL's profiler.

use std::os::fd::AsRawFd;

use braid_protocol::link::{Link, Role};
use braid_protocol::{Cause, Note, StrandId};
use braid_record::{Change, Strand, StrandSample, StrandState, Transport};
use nccl_plugin_api::net::Route;

use super::{About, Joint, LinkEnd, Load};
use crate::records::{self, Book};
use crate::setup::Path;

pub(super) fn strands(about: &About) -> Vec<Strand> {
    let socket = Strand { standby: !about.plan.paths.is_empty(), ..records::socket_strand(&about.ends) };
    let verbs = |path: &Path| {
        let ours = &about.ends.ours.ports[path.port(about.end)];
        Strand {
            transport: Transport::Rdma,
            nic: ours.name.clone(),
            peer_nic: about.ends.theirs.ports[path.port(about.end.other())].name.clone(),
            lane: path.lane.into(),
            standby: path.role == Role::Standby,
            nominal_mbps: if ours.member_mbps > 0 {
                ours.member_mbps
            } else {
                about.port(path).own_speed_mbps
            },
            ..socket.clone()
        }
    };
    about.plan.paths.iter().map(verbs).chain([socket.clone()]).collect()
}

/// It runs under the link's lock, so it only copies numbers.
pub(super) fn read<L: Load>(end: &mut LinkEnd<L>, samples: &mut [StrandSample]) {
    for (id, sample) in (0..=StrandId::MAX).zip(samples) {
        let (flow, link) = (L::flow(&end.core, id), end.link());
        let counters = link.counters(id);
        let state = match () {
            () if link.failure().is_some() => StrandState::Failed,
            () if link.live().contains(&id) => StrandState::Live,
            () if link.why_lost(id).is_some() => StrandState::Lost,
            () => StrandState::Idle,
        };
        // With no path left, the first strand answers for what waits.
        let stranded = if id == 0 && link.live().is_empty() { flow.backlog } else { 0 };
        *sample = StrandSample {
            state,
            bytes: counters.bytes,
            timed_bytes: flow.timed_bytes,
            busy: flow.busy,
            waiting_bytes: flow.queued + stranded,
            silence: link.silence(id),
            resent_bytes: counters.resent_bytes,
            losses: counters.losses,
            ..*sample
        };
    }
}

/// The strand that leads, if there is a profiler to tell.
pub(super) fn route<L: Load>(joint: &Joint<L>) -> Option<Route> {
    let joint = Some(joint).filter(|joint| joint.about.shared.is_profiled)?;
    joint.with_end(|end| {
        let lead = end.link().lead().and_then(|id| end.wires.slots.get(usize::from(id)));
        match lead.and_then(|slot| Some((slot.ports[0], slot.strand.as_ref()?.endpoint().queue_pair))) {
            Some((device, number)) => Route::QueuePair { device, number },
            None => Route::Socket { descriptor: end.wires.channel.socket.as_raw_fd() },
        }
    })
}

/// Notes the members that a link opens without.
pub(super) fn note_opening(book: &Book, link: &Link, paths: usize) {
    for id in (0..=StrandId::MAX).take(paths).filter(|&id| link.why_lost(id).is_some()) {
        book.note(id, Change::Lost, "it did not come up", None, None);
    }
}

pub(super) fn note(book: &Book, note: Note) {
    match note {
        Note::Lost { strand, cause, resumed, .. } => {
            let (successor, pause) = resumed.unzip();
            book.note(strand, Change::Lost, words(cause), successor, pause);
        }
        Note::Resumed { strand, pause } => book.note(strand, Change::Resumed, "", None, Some(pause)),
        Note::Back { strand, absence } => book.note(strand, Change::Back, "", None, Some(absence)),
        Note::Spread { .. } => {}
    }
}

fn words(cause: Cause) -> &'static str {
    match cause {
        Cause::Stalled => "it stalled while another path went on",
        Cause::Silent => "nothing sent on it was acknowledged",
        Cause::Error => "a NIC reported an error",
        Cause::PortDown => "a port went down or its device failed",
        Cause::Refused => "it could not be connected",
        Cause::Unfit => "its NIC cannot reach the memory",
        Cause::Retired => "it was retired",
    }
}
