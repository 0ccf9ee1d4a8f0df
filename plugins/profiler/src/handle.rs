//! What NCCL holds as contexts and events: numbers that say whose they are, of what kind, and which.

use nccl_plugin_api::profiler::Handle;

const SERIAL_BITS: u32 = 36;
pub(crate) const SERIAL_MASK: u64 = (1 << SERIAL_BITS) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A context. Its serial is the communicator's key and index.
    Communicator,
    /// The outermost group, with its context's serial.
    Group,
    Call,
    /// A call that a graph captured. It needs no slot, so it stays good for any number of replays.
    Captured,
    Operation,
    /// One channel of the operation with this serial.
    Kernel,
    Span,
    /// An event that found no slot. Its children are lost with it, and are not stale.
    Missed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub kind: Kind,
    pub channel: u8,
    /// The low bits of a serial.
    pub serial: u64,
}

/// Makes and checks this process's handles: 16 bits of tag, 4 of kind, 8 of channel and 36 of serial.
#[derive(Clone, Copy)]
pub(crate) struct Handles {
    tag: u64,
}

impl Handles {
    /// The top bit is set, so no pointer and no small number passes for a handle.
    pub fn new(process: u64) -> Self {
        Self { tag: (process ^ process >> 32) & 0xffff | 0x8000 }
    }

    #[inline(always)]
    pub fn make(self, kind: Kind, channel: u8, serial: u64) -> Handle {
        let bits =
            self.tag << 48 | (kind as u64) << 44 | u64::from(channel) << SERIAL_BITS | serial & SERIAL_MASK;
        Handle::new(bits).unwrap_or(Handle::MAX)
    }

    pub fn missed(self) -> Handle {
        self.make(Kind::Missed, 0, 0)
    }

    #[inline(always)]
    pub fn read(self, handle: Option<Handle>) -> Option<Parts> {
        use Kind::*;
        let bits = handle.map(Handle::get).filter(|bits| bits >> 48 == self.tag)?;
        let kind = match bits >> 44 & 0xf {
            0 => Communicator,
            1 => Group,
            2 => Call,
            3 => Captured,
            4 => Operation,
            5 => Kernel,
            6 => Span,
            7 => Missed,
            _ => return None,
        };
        Some(Parts { kind, channel: (bits >> SERIAL_BITS).to_le_bytes()[0], serial: bits & SERIAL_MASK })
    }
}
