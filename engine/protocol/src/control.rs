//! What the two ends of a link tell each other about their strands.

use serde::{Deserialize, Serialize};

use crate::StrandId;
use crate::net::Offer;

/// One message of the control channel, which is reliable and ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// The leader has made its end of a strand.
    Invite(StrandId, Endpoint),
    /// The follower has made its end, and connected it.
    Accept(StrandId, Endpoint),
    /// This end can carry traffic on the strand. The leader says it first.
    Ready(StrandId),
    /// This end of the strand is shut and drained, and took in `arrivals` pieces in its life. Each end says it
    /// exactly once in each life of a strand, so these messages need no epoch.
    Fence { strand: StrandId, arrivals: u64, cause: Cause },
    /// Set-up is over.
    Open,
    /// A receive buffer, when its offer cannot go by a strand or may have been lost on one.
    Offer(Offer),
}

/// A control message as it travels. Each goes out on every live path, and the first copy to arrive counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    /// The number of the next message that this frame's sender expects.
    pub expects: u64,
    /// A numbered message, or nothing in a bare acknowledgement.
    pub message: Option<(u64, Control)>,
}

/// Why a strand was shut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// It fell silent while a sibling went on. This may be a false alarm.
    Stalled,
    /// It was silent for the full limit.
    Silent,
    /// The NIC reported an error on it.
    Error,
    /// Its port went down.
    PortDown,
    /// It could not be made or connected.
    Refused,
    /// It is a standby whose NIC cannot reach the link's memory. It is not tried again.
    Unfit,
    /// It is no longer needed, or is to be drawn anew.
    Retired,
}

/// What one end of a strand must know of the other. The protocol only carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub gid: [u8; 16],
    pub lid: u16,
    /// In the encoding of verbs.
    pub mtu: u8,
    pub needs_grh: bool,
    pub queue_pair: u32,
    pub first_packet: u32,
    pub flow_label: u32,
    /// How many receives it has posted.
    pub receives: u32,
    /// How many reads it can answer at once.
    pub reads: u8,
    pub ece: Option<Ece>,
    /// The block that the other end writes offers, credits and probes to.
    pub mailbox: u64,
    pub mailbox_key: u32,
}

/// Options of enhanced connection establishment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ece {
    pub vendor: u32,
    pub options: u32,
}
