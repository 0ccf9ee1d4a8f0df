//! What the protocol asks of whatever carries it.

use crate::net::Piece;
use crate::{Cause, Endpoint, Frame, Nanos, StrandId};

/// One end of a link's strands. No call may block.
///
/// A strand is reliable and ordered until it fails. Work on it has a *position*, which counts from 1 in each of
/// its lives.
pub trait Wire {
    fn now(&self) -> Nanos;

    /// How many flows may be sharing this end's ports, as far as is known.
    fn crowd(&self) -> u32;

    /// Starts slow work. [`Event::Built`], [`Event::Done`] or [`Event::Refused`] answers it.
    fn start(&mut self, strand: StrandId, chore: Chore);

    /// Stops the strand. [`Event::Drained`] answers, after every event that is still to come: from then on the
    /// strand neither reads nor writes memory.
    fn shut(&mut self, strand: StrandId);

    /// Frees a drained strand.
    fn discard(&mut self, strand: StrandId);

    /// The strand's next event.
    fn poll(&mut self, strand: StrandId) -> Option<Event>;

    /// Posts work that the peer's NIC acknowledges without its CPU. A `full` probe fills a whole packet.
    fn probe(&mut self, strand: StrandId, full: bool);

    fn activity(&self, strand: StrandId) -> Activity;

    /// Sends a control frame, or says that there is no room. The socket takes frames whatever its strand's state.
    fn send_frame(&mut self, strand: StrandId, frame: &Frame) -> bool;

    /// A frame that came by any path. Those from a strand become available as it is polled.
    fn take_frame(&mut self) -> Option<Frame>;

    /// Moves the socket's bytes; unless `urgent`, the wire may leave that to another thread. Tells for how long
    /// the peer's kernel has left the socket unanswered, or `None` once the socket is gone.
    fn tend_socket(&mut self, urgent: bool) -> Option<Nanos>;

    /// Hears what is worth telling the user.
    fn note(&mut self, note: Note);
}

/// The wire of the end that sends data.
pub trait Outlet: Wire {
    /// Whether the strand can take another piece or batch.
    fn has_room(&mut self, strand: StrandId) -> bool;

    /// Hands the queued work to the NIC.
    fn ring(&mut self, strand: StrandId);
}

/// Slow work on a strand.
#[derive(Clone, Copy, Debug)]
pub enum Chore {
    /// Make the leader's end.
    Build,
    /// Make the follower's end, and connect it.
    Answer(Endpoint),
    /// Connect the leader's end.
    Connect(Endpoint),
    /// Register the link's memory on a standby's port.
    Adopt,
}

/// Something that happened on a strand.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// All work up to this position was acknowledged.
    Acked(u64),
    /// A piece of a message is in place; or a manifest is, behind puts of the piece's length.
    Arrived(Piece),
    /// A piece has come by a strand that cannot place it unaided. [`place`](crate::net::ReceiveWire::place)
    /// answers.
    Carried {
        piece: Piece,
        offset: u32,
    },
    /// The strand failed; another may serve.
    Failed(Cause),
    /// The strand failed in a way that would repeat on any other, such as a protection error.
    Fatal,
    Drained,
    Built(Endpoint),
    Done,
    Refused,
}

/// Positions on a strand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub posted: u64,
    /// The last position whose acknowledgement we will hear of.
    pub signalled: u64,
    pub acked: u64,
}

/// News for the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// A live strand was lost. `resumed` has the strand that took over and the pause; without it, none has yet.
    Lost { strand: StrandId, cause: Cause, seen_by_peer: bool, resumed: Option<(StrandId, Nanos)> },
    /// Traffic goes on, after a loss that was noted before anything had taken over.
    Resumed { strand: StrandId, pause: Nanos },
    /// A lost strand carries traffic again.
    Back { strand: StrandId, absence: Nanos },
    /// The strands of this one's bond were redrawn. They are `apart` if each now has a member to itself.
    Spread { strand: StrandId, apart: bool, draws: u32 },
}
