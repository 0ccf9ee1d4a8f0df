//! A link's slow work, which is done without its lock: by the caller during set-up, and by workers after.

use std::time::Instant;

use braid_protocol::net::Buffer;
use braid_protocol::{Endpoint, Event, StrandId};
use nccl_plugin_api::ErrorKind;

use super::ferry::{Cargo, Trip};
use super::joint::Joint;
use crate::rdma::{Loopback, Strand, StrandSpec};
use crate::setup::{Message, Path};

pub(super) enum Job {
    /// Make our end of a strand, and connect it if the peer's is known.
    Build {
        id: StrandId,
        peer: Option<Endpoint>,
    },
    Connect {
        id: StrandId,
        strand: Box<Strand>,
        peer: Endpoint,
        retries: u32,
        not_before: Option<Instant>,
    },
    Adopt(StrandId),
    Discard(Box<Strand>),
    /// Move a piece of the socket's strand.
    Ferry(Trip),
    /// Make a flush's read, since the port in this key's place has no working loopback.
    Flush {
        number: u64,
        place: usize,
        buffer: Buffer,
    },
}

impl Job {
    pub fn is_due(&self) -> bool {
        !matches!(self, Self::Connect { not_before: Some(time), .. } if Instant::now() < *time)
    }

    /// 0 if it moves or readies data, 1 if it tries a standby, and 2 if it only mends a member or tidies up.
    pub fn rank(&self, paths: &[Path]) -> usize {
        match self {
            Self::Adopt(_) | Self::Ferry(_) | Self::Flush { .. } => 0,
            Self::Build { id, .. } | Self::Connect { id, .. } => {
                1 + usize::from(paths[usize::from(*id)].role.is_member())
            }
            Self::Discard(_) => 2,
        }
    }
}

impl Joint {
    pub(super) fn run(&self, job: Job) {
        let about = &self.about;
        match job {
            Job::Build { id, peer } => {
                let path = &about.plan.paths[usize::from(id)];
                match (Strand::new(about.port(path), self.spec(path), &about.shared.settings), peer) {
                    (Ok(strand), Some(peer)) => self.connect(id, strand, peer, 0),
                    (Ok(strand), None) => self.hand_over(id, Event::Built(strand.endpoint()), strand),
                    (Err(why), _) => self.refuse(id, &why),
                }
            }
            Job::Connect { id, strand, peer, retries, .. } => self.connect(id, strand, peer, retries),
            Job::Adopt(id) => match self.adopt(about.plan.paths[usize::from(id)].port(about.end)) {
                Ok(()) => {
                    _ = self.with_end(|end| end.wires.slots[usize::from(id)].notice = Some(Event::Done))
                }
                Err(why) => self.refuse(id, &why),
            },
            Job::Discard(strand) => drop(strand),
            Job::Ferry(trip) => {
                // Deregistering ends the link and then takes this lock, so a trip never outlives its memory.
                let mut registry = self.registry.lock();
                if self.with_end(|end| end.core.link().failure().is_none()) == Some(true) {
                    let outcome = registry.ferry(trip, None, about);
                    self.with_end(|end| end.wires.ferry_is_back(outcome));
                }
            }
            Job::Flush { number, place, buffer } => {
                let mut registry = self.registry.lock();
                let port = registry.port_at(place, about);
                let trip = Trip { region: buffer.region, address: buffer.address, cargo: Cargo::Fetch(1) };
                let outcome = registry.ferry(trip, port, about);
                let needs_loopback = self.with_end(|end| {
                    if let Err(why) = outcome {
                        end.break_down(ErrorKind::System, format!("a flush failed: {why}"));
                    } else {
                        end.flusher.detour_is_over(number);
                    }
                    !end.flusher.has_loopback(place)
                });
                // A port that is down has been told of already, and gets its loopback from a flush after its return.
                let is_up = |port: usize| about.ports()[port].address(&about.shared.settings).is_ok();
                if let Some(port) = port.filter(|&port| needs_loopback == Some(true) && is_up(port)) {
                    self.give_loopback(place, port);
                }
            }
        }
    }

    /// If this fails, the first flush goes by the ferry and tries again.
    pub fn give_loopback(&self, place: usize, port: usize) {
        let about = &self.about;
        match Loopback::new(&about.ports()[port], 1, about.plan.class, &about.shared.settings) {
            Ok(loopback) => _ = self.with_end(|end| end.flusher.install(place, loopback, &mut end.wires)),
            Err(why) => about.shared.path_lines.warn(|| {
                format!(
                    "{}: {} cannot flush GPU memory, so flushes take a slower way: {why}",
                    about.ends,
                    about.ports()[port]
                )
            }),
        }
    }

    fn spec(&self, path: &Path) -> StrandSpec {
        let about = &self.about;
        let settings = &about.shared.settings;
        let width = about.ends.ours.ports[path.port(about.end)].width;
        let their_width = about.ends.theirs.ports[path.port(about.end.other())].width;
        StrandSpec {
            sends_data: about.ends.sending,
            class: about.class(),
            member: (width > 1).then(|| path.lane.wrapping_add(about.turn % width) % width + 1),
            draws_label: width.max(their_width) > 1,
            longest_marked: if about.port(path).routes_adaptively(settings) {
                settings.adaptive_threshold
            } else {
                u32::MAX
            },
        }
    }

    fn connect(&self, id: StrandId, mut strand: Box<Strand>, peer: Endpoint, retries: u32) {
        let (about, settings) = (&self.about, &self.about.shared.settings);
        let Err(error) = strand.connect(peer, about.port(&about.plan.paths[usize::from(id)]), settings)
        else {
            let event = if about.ends.sending { Event::Done } else { Event::Built(strand.endpoint()) };
            return self.hand_over(id, event, strand);
        };
        // A link that has, or had, a working path leaves retrying to the protocol.
        let patient = self.with_end(|end| end.core.link().has_never_connected()) == Some(true);
        if patient
            && retries < settings.modify_retries
            && (settings.modify_retry_all || error.errno() == libc::ETIMEDOUT)
        {
            let (retries, not_before) =
                (retries + 1, Some(Instant::now() + settings.modify_retry_sleep * (retries + 1)));
            self.with_end(|end| {
                end.wires.slots[usize::from(id)].trouble.refused(&error.to_string(), false);
                end.wires.add_job(Job::Connect { id, strand, peer, retries, not_before });
            });
        } else {
            self.refuse(id, &error.to_string());
        }
    }

    fn hand_over(&self, id: StrandId, event: Event, strand: Box<Strand>) {
        self.with_end(|end| {
            if end.core.link().failure().is_none() {
                let slot = &mut end.wires.slots[usize::from(id)];
                (slot.strand, slot.notice) = (Some(strand), Some(event));
            }
        });
    }

    fn refuse(&self, id: StrandId, why: &str) {
        self.with_end(|end| {
            let slot = &mut end.wires.slots[usize::from(id)];
            slot.notice = Some(Event::Refused);
            slot.trouble.refused(why, false);
            end.wires.channel.send(&Message::Remark(id, why.into()));
        });
    }
}
