//! The life of a strand: how the two ends bring it up, and how they fence it.
//!
//! ```text
//! leader                        follower
//!   Build   ---- Invite ---->   Answer
//!   Connect <--- Accept -----
//!   probe, Adopt --- Ready -->  Adopt, live
//!   live    <--- Ready ------
//!   ...
//!   shut, drain --- Fence -->   shut, drain        (either end may begin)
//!   send the rest <-- Fence --
//! ```

use super::{Failure, Link, Loss, Role, State, Traffic};
use crate::{Cause, Chore, Control, Event, Note, StrandId, Wire};

impl Link {
    pub(super) fn begin(&mut self, id: StrandId, chore: Chore, wire: &mut impl Wire) {
        let strand = self.strand(id);
        (strand.state, strand.arrivals, strand.was_ready) = (State::Building, 0, false);
        strand.watch.restart();
        wire.start(id, chore);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn handle_event<W: Wire>(
        &mut self,
        id: StrandId,
        event: Event,
        traffic: &mut impl Traffic<W>,
        wire: &mut W,
    ) {
        self.urgent = true;
        let leader = self.leader;
        let strand = self.strand(id);
        let in_chore = matches!(strand.state, State::Building | State::Connecting | State::Adopting);
        match (event, strand.state) {
            (Event::Fatal, _) => self.fail(Failure::Fatal(id), wire),
            (Event::Carried { piece, offset }, _) => {
                if let Err(failure) = traffic.carried(id, piece, offset, wire) {
                    self.fail(failure, wire);
                }
            }
            (Event::Failed(cause), _) => self.shut(id, cause, traffic, wire),
            (Event::Drained, State::Draining(cause)) => {
                let arrivals = strand.arrivals;
                strand.state = State::Fenced;
                if strand.was_ready {
                    traffic.drained(id, wire);
                }
                wire.discard(id);
                self.tell(Control::Fence { strand: id, arrivals, cause });
                self.settle(id, traffic, wire);
            }
            // The peer has heard nothing of this life, so there is nothing to fence.
            (Event::Refused, State::Building) if leader => {
                (strand.state, strand.doomed) = (State::Idle, None);
                self.record_end(id, Cause::Refused, false, wire.now());
            }
            (Event::Refused, _) if in_chore => self.shut_now(id, Cause::Refused, traffic, wire),
            (Event::Built(endpoint), State::Building) => {
                strand.state = if leader { State::Invited } else { State::Accepted };
                let doomed = strand.doomed;
                self.tell(if leader { Control::Invite(id, endpoint) } else { Control::Accept(id, endpoint) });
                if let Some(cause) = doomed {
                    self.shut_now(id, cause, traffic, wire);
                }
            }
            (Event::Done, state) if in_chore => match strand.doomed {
                Some(cause) => self.shut_now(id, cause, traffic, wire),
                None if state == State::Connecting => {
                    strand.state = State::Probing;
                    wire.probe(id, true);
                }
                None => self.ready(id, traffic, wire),
            },
            _ => {}
        }
    }

    pub(super) fn handle_control<W: Wire>(
        &mut self,
        message: Control,
        traffic: &mut impl Traffic<W>,
        wire: &mut W,
    ) -> Result<(), Failure> {
        let id = match message {
            Control::Offer(offer) => return traffic.offered(offer),
            Control::Open if !self.leader => {
                self.open = true;
                return Ok(());
            }
            Control::Open => return Err(Failure::Protocol("the follower ended set-up")),
            Control::Invite(id, _) | Control::Accept(id, _) | Control::Ready(id) => id,
            Control::Fence { strand, .. } => strand,
        };
        let (leader, socket_carries) = (self.leader, self.config.socket_carries);
        let strand = self.strands.get_mut(usize::from(id)).ok_or(Failure::Protocol("an unknown strand"))?;
        match (message, strand.state) {
            (Control::Invite(..), _) if strand.role == Role::Socket && !socket_carries => {
                return Err(Failure::Protocol("data was to go over TCP, which this end forbids"));
            }
            (Control::Invite(_, endpoint), State::Idle) if !leader => {
                self.begin(id, Chore::Answer(endpoint), wire)
            }
            (Control::Accept(_, endpoint), State::Invited) => {
                strand.state = State::Connecting;
                wire.start(id, Chore::Connect(endpoint));
            }
            (Control::Ready(_), State::Accepted) => self.adopt(id, traffic, wire),
            (Control::Ready(_), State::Confirming) => self.go_live(id, wire),
            (Control::Fence { arrivals, cause, .. }, state)
                if state != State::Idle && strand.peer_arrivals.is_none() =>
            {
                strand.peer_arrivals = Some(arrivals);
                self.shut(id, cause, traffic, wire);
                self.settle(id, traffic, wire);
            }
            // It crossed our fence.
            (Control::Accept(..) | Control::Ready(_), State::Draining(_) | State::Fenced) => {}
            _ => return Err(Failure::Protocol("a control message came out of turn")),
        }
        Ok(())
    }

    /// Goes on with a strand whose path is proven.
    pub(super) fn adopt<W: Wire>(&mut self, id: StrandId, traffic: &mut impl Traffic<W>, wire: &mut W) {
        self.strand(id).was_ready = true;
        if self.role(id) == Role::Standby {
            self.strand(id).state = State::Adopting;
            wire.start(id, Chore::Adopt);
        } else {
            self.ready(id, traffic, wire);
        }
    }

    fn ready<W: Wire>(&mut self, id: StrandId, traffic: &mut impl Traffic<W>, wire: &mut W) {
        if self.leader {
            self.strand(id).state = State::Confirming;
        } else {
            // The leader must have every key for the new port before it hears that it may send.
            if self.role(id) == Role::Standby {
                traffic.offer_again(self, wire);
            }
            self.go_live(id, wire);
        }
        self.tell(Control::Ready(id));
    }

    fn go_live(&mut self, id: StrandId, wire: &mut impl Wire) {
        let now = wire.now();
        let strand = self.strand(id);
        strand.state = State::Live;
        if let Some(since) = strand.history.went_live(now).filter(|_| strand.role.is_member()) {
            strand.counters.returns += 1;
            self.report_losses(now, Some(id), wire);
            wire.note(Note::Back { strand: id, absence: now.saturating_sub(since) });
        }
        if self.role(id) != Role::Socket {
            self.courier.open_route(id.into());
        }
        self.regroup();
    }

    /// Shuts this end of a strand, as soon as no chore is working on it.
    pub(crate) fn shut<W: Wire>(
        &mut self,
        id: StrandId,
        cause: Cause,
        traffic: &mut impl Traffic<W>,
        wire: &mut W,
    ) {
        let strand = self.strand(id);
        match strand.state {
            State::Idle | State::Draining(_) | State::Fenced => {}
            State::Building | State::Connecting | State::Adopting => {
                strand.doomed = strand.doomed.or(Some(cause))
            }
            _ => self.shut_now(id, cause, traffic, wire),
        }
    }

    fn shut_now<W: Wire>(&mut self, id: StrandId, cause: Cause, traffic: &mut impl Traffic<W>, wire: &mut W) {
        let now = wire.now();
        let strand = self.strand(id);
        let was_live = std::mem::replace(&mut strand.state, State::Draining(cause)) == State::Live;
        (strand.doomed, strand.suspect) = (None, false);
        if was_live && cause != Cause::Retired {
            strand.counters.losses += 1;
            let (seen_by_peer, since) =
                (strand.peer_arrivals.is_some(), now.saturating_sub(strand.watch.silence));
            self.losses.push(Loss { strand: id, cause, seen_by_peer, since, told: false });
        }
        self.record_end(id, cause, was_live, now);
        self.urgent = true;
        wire.shut(id);
        if was_live {
            self.regroup();
            if self.role(id) != Role::Socket {
                traffic.offer_again(self, wire);
            }
        }
    }

    /// Ends a strand's life once both fences have crossed. Only now may its work be sent again.
    fn settle<W: Wire>(&mut self, id: StrandId, traffic: &mut impl Traffic<W>, wire: &mut W) {
        let strand = self.strand(id);
        if let (State::Fenced, Some(arrivals)) = (strand.state, strand.peer_arrivals) {
            (strand.state, strand.peer_arrivals) = (State::Idle, None);
            if let Err(failure) = traffic.fenced(self, id, arrivals) {
                self.fail(failure, wire);
            }
        }
    }
}
