//! Checks each operation against the windows, before any of it is queued.

use braid_protocol::rma::{self, Add, Kind, Operation, Transfer};
use nccl_plugin_api::{Error, ErrorKind, Result};

use super::hub::Hub;
use super::window::{Extent, Windows};
use super::{Get, Place, Put, Signal};

/// NCCL's device code splits a put at this length.
const SPLIT_AT: u32 = 1 << 30;

pub(super) struct Checker<'a> {
    pub hub: &'a Hub,
    pub windows: &'a Windows,
    pub peer: usize,
}

#[inline(always)]
fn plain(place: Place) -> rma::Place {
    rma::Place { window: place.window.0, offset: place.offset }
}

/// The windows of a peer's last puts, each with its length, so that the next need no search.
#[derive(Clone, Copy, Default)]
pub(super) struct Memo {
    from: (u32, u64),
    to: (u32, u64),
    /// With the offset that a signal must lie below.
    signal: (u32, u64),
}

impl Memo {
    /// Passes a put that lies well inside them, with nothing unusual about it.
    #[inline(always)]
    pub fn put(&self, Put { from, to, len, signal }: Put) -> Option<Operation> {
        let is_inside = |place: Place, (window, end)| {
            place.window.0 == window && place.offset.checked_add(len as u64).is_some_and(|it| it < end)
        };
        let len = u32::try_from(len).ok().filter(|&len| len < SPLIT_AT)?;
        if len > 0 && !(is_inside(from, self.from) && is_inside(to, self.to)) {
            return None;
        }
        let transfer = Transfer { local: plain(from), remote: plain(to), len };
        let Some(Signal { at, add, strong }) = signal else {
            return Some(Operation { kind: Kind::Put, transfer, add: Add::default() });
        };
        if at.window.0 != self.signal.0 || at.offset >= self.signal.1 || !at.offset.is_multiple_of(8) {
            return None;
        }
        Some(Operation {
            kind: if strong { Kind::Strong } else { Kind::Weak },
            transfer,
            add: Add::new(plain(at), add),
        })
    }
}

impl Checker<'_> {
    /// Notes the windows of a put that has passed.
    pub fn note(&self, Put { from, to, len, signal }: Put, memo: &mut Memo) {
        let theirs = |Place { window, .. }| {
            (window.0, self.windows.get(window.0).and_then(|it| it.part(self.peer)).map_or(0, |it| it.len))
        };
        if len > 0 {
            memo.from = (from.window.0, self.windows.get(from.window.0).map_or(0, |it| it.ours.len));
            memo.to = theirs(to);
        }
        if let Some((window, len)) = signal.map(|it| theirs(it.at)) {
            memo.signal = (window, len.saturating_sub(7).min(Add::REACH));
        }
    }

    #[inline(always)]
    pub fn put(&self, Put { from, to, len, signal }: Put) -> Result<Operation> {
        let (transfer, reaches_an_end) = self.transfer("put", from, to, len)?;
        let (kind, add) = match signal {
            Some(signal) => (if signal.strong { Kind::Strong } else { Kind::Weak }, self.signal(signal)?),
            // It also splits a put where memory segments meet, and each of those is a window.
            None if reaches_an_end || transfer.len >= SPLIT_AT => (Kind::Head, Add::default()),
            None => (Kind::Put, Add::default()),
        };
        Ok(Operation { kind, transfer, add })
    }

    #[inline]
    pub fn get(&self, Get { from, to, len }: Get) -> Result<Operation> {
        Ok(Operation {
            kind: if len == 0 { Kind::Put } else { Kind::Get },
            transfer: self.transfer("get", to, from, len)?.0,
            add: Add::default(),
        })
    }

    /// Also tells whether it reaches the end of either window.
    #[inline(always)]
    fn transfer(&self, what: &str, local: Place, remote: Place, len: usize) -> Result<(Transfer, bool)> {
        if len == 0 {
            return Ok((Transfer::default(), false));
        }
        let bytes = len as u64;
        let ours = self.windows.get(local.window.0).map(|entry| &entry.ours);
        let Some(ours) = ours.filter(|it| it.holds(local.offset, bytes)) else {
            return Err(self.outside(what, self.hub.rank, local, bytes, ours));
        };
        let theirs = self.at_peer(what, remote, bytes)?;
        let Ok(len) = u32::try_from(len) else {
            return Err(self.refuse(what, format!("its {len} bytes are 4 GiB or more")));
        };
        let reaches_an_end = local.offset + bytes == ours.len || remote.offset + bytes == theirs.len;
        Ok((Transfer { local: plain(local), remote: plain(remote), len }, reaches_an_end))
    }

    #[inline(always)]
    fn signal(&self, Signal { at, add, .. }: Signal) -> Result<Add> {
        let theirs = self.at_peer("signal", at, 8)?;
        if !(at.offset | theirs.address).is_multiple_of(8) || at.offset >= Add::REACH {
            let why = format!("offset {} is not an aligned 8-byte word in the window's first TiB", at.offset);
            return Err(self.refuse("signal", why));
        }
        Ok(Add::new(plain(at), add))
    }

    #[inline(always)]
    fn at_peer(&self, what: &str, place: Place, len: u64) -> Result<&Extent> {
        match self.windows.get(place.window.0).and_then(|entry| entry.part(self.peer)) {
            Some(part) if part.holds(place.offset, len) => Ok(part),
            part => Err(self.outside(what, self.peer, place, len, part)),
        }
    }

    #[cold]
    #[inline(never)]
    fn outside(
        &self,
        what: &str,
        rank: usize,
        Place { window, offset }: Place,
        len: u64,
        part: Option<&Extent>,
    ) -> Error {
        let size = part.map_or("is not registered".into(), |part| format!("has {} bytes", part.len));
        self.refuse(
            what,
            format!(
                "offset {offset} with length {len} is out of range: window {} on rank {rank} {size}",
                window.0
            ),
        )
    }

    #[cold]
    #[inline(never)]
    pub fn refuse(&self, what: &str, why: String) -> Error {
        self.hub.error(
            ErrorKind::Argument,
            format_args!("a {what} for rank {} was refused, and wrote nothing: {why}", self.peer),
        )
    }
}
