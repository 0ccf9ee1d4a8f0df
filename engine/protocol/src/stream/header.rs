//! What goes before each message on a stream's first socket, and says which sockets bring its bytes.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    len: u32,
    pub tag: i32,
    /// The length of each stripe but the last.
    each: u32,
    /// The stripes go round so many sockets, from `first`.
    sockets: u16,
    first: u16,
}

impl Header {
    pub const BYTES: usize = 16;

    #[inline]
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let round = u32::from(self.sockets) | u32::from(self.first) << 16;
        let words = [self.len, self.tag.cast_unsigned(), self.each, round].map(u32::to_le_bytes);
        std::array::from_fn(|index| words[index / 4][index % 4])
    }

    /// `None` unless so many `sockets` can bring the whole message.
    #[inline]
    pub fn from_bytes(bytes: &[u8; Self::BYTES], sockets: usize) -> Option<Self> {
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let half = |index: usize| u16::from_le_bytes(bytes.as_chunks().0[index]);
        let it = Self {
            len: word(0),
            tag: word(1).cast_signed(),
            each: word(2),
            sockets: half(6),
            first: half(7),
        };
        let is_covered = u64::from(it.each) * u64::from(it.sockets) >= it.len.into();
        (is_covered && it.first < it.sockets && usize::from(it.sockets) <= sockets).then_some(it)
    }

    #[inline]
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// The bytes of the message that a socket carries.
    #[inline]
    pub fn stripe(self, socket: usize) -> Range<usize> {
        let (sockets, first) = (usize::from(self.sockets), usize::from(self.first));
        let turn = if socket < first { socket + sockets - first } else { socket - first };
        let edge = |turn: usize| (turn * self.each as usize).min(self.size());
        if socket < sockets { edge(turn)..edge(turn + 1) } else { 0..0 }
    }
}

/// Cuts a sender's messages. Each starts where the last one ended, so those of few stripes use every socket too.
pub struct Stripes {
    smallest: u32,
    next: u16,
}

impl Stripes {
    /// A message under `smallest` bytes stays with its header.
    pub fn new(smallest: u32) -> Self {
        Self { smallest: smallest.max(1), next: 0 }
    }

    /// `sockets` must never shrink.
    #[inline]
    pub fn cut(&mut self, len: u32, tag: i32, sockets: usize) -> Header {
        let sockets = u16::try_from(sockets).unwrap_or(u16::MAX);
        if sockets == 1 || len < self.smallest {
            return Header { len, tag, each: len, sockets: 1, first: 0 };
        }
        let each = len.div_ceil(sockets.into()).max(self.smallest).next_multiple_of(128);
        let first = self.next;
        self.next = u16::try_from((u32::from(first) + len.div_ceil(each)) % u32::from(sockets)).unwrap_or(0);
        Header { len, tag, each, sockets, first }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stripes_that_a_receiver_reads_cover_each_byte_once() {
        let mut stripes = Stripes::new(1000);
        for sockets in 1..=9 {
            for len in [0, 1, 999, 1000, 1025, 2048, 5000, 100_001, u32::MAX] {
                let header = Header::from_bytes(&stripes.cut(len, -7, sockets).to_bytes(), sockets).unwrap();
                let mut parts: Vec<_> = (0..12).map(|socket| header.stripe(socket)).collect();
                parts.retain(|part| !part.is_empty());
                parts.sort_by_key(|part| part.start);
                let end = parts.iter().try_fold(0, |end, part| (part.start == end).then_some(part.end));
                assert_eq!((end, header.tag), (Some(len as usize), -7), "{header:?}");
            }
        }
    }

    #[test]
    fn messages_of_two_stripes_load_eight_sockets_alike() {
        let mut stripes = Stripes::new(1024);
        let headers = [(); 4].map(|()| stripes.cut(2048, 0, 8));
        for socket in 0..8 {
            assert_eq!(headers.iter().map(|header| header.stripe(socket).len()).sum::<usize>(), 1024);
        }
    }

    #[test]
    fn a_header_that_leaves_bytes_out_or_names_a_missing_socket_is_refused() {
        let good = Stripes::new(128).cut(1024, 0, 4);
        assert_eq!(Header::from_bytes(&good.to_bytes(), 3), None);
        for bad in [Header { each: 255, ..good }, Header { first: 4, ..good }, Header { sockets: 0, ..good }]
        {
            assert_eq!(Header::from_bytes(&bad.to_bytes(), 4), None, "{bad:?}");
        }
    }
}
