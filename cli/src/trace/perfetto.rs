//! The few messages of Perfetto's trace format that Braid writes. A trace is its packets, end to end.

use std::io::{self, Write};

use prost::Message;

const BEGIN: i32 = 1;
const END: i32 = 2;
const INSTANT: i32 = 3;
const COUNTER: i32 = 4;
const EXPLICIT_ORDER: i32 = 3;
const PACKET_TAG: u32 = 1;

#[derive(Message)]
struct Packet {
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    sequence: u32,
    #[prost(message, optional, tag = "11")]
    event: Option<Event>,
    #[prost(message, optional, tag = "60")]
    track: Option<Descriptor>,
}

#[derive(Message)]
struct Descriptor {
    #[prost(uint64, tag = "1")]
    uuid: u64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(uint64, optional, tag = "5")]
    parent: Option<u64>,
    #[prost(message, optional, tag = "8")]
    counter: Option<Counter>,
    #[prost(int32, tag = "11")]
    child_ordering: i32,
    #[prost(int32, tag = "12")]
    place: i32,
}

#[derive(Message)]
struct Counter {
    #[prost(string, tag = "6")]
    unit: String,
}

#[derive(Message)]
struct Event {
    #[prost(message, repeated, tag = "4")]
    details: Vec<Detail>,
    #[prost(int32, tag = "9")]
    kind: i32,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(string, tag = "23")]
    name: String,
    #[prost(double, optional, tag = "44")]
    value: Option<f64>,
}

/// What the viewer shows beside a chosen event.
#[derive(Message)]
pub struct Detail {
    #[prost(uint64, optional, tag = "3")]
    number: Option<u64>,
    #[prost(string, optional, tag = "6")]
    text: Option<String>,
    #[prost(string, tag = "10")]
    name: String,
}

impl Detail {
    pub fn counted(name: &str, number: u64) -> Self {
        Self { name: name.into(), number: Some(number), text: None }
    }

    pub fn worded(name: &str, text: impl Into<String>) -> Self {
        Self { name: name.into(), number: None, text: Some(text.into()) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Track(i32);

impl Track {
    fn uuid(self) -> u64 {
        self.0.unsigned_abs().into()
    }
}

/// Tracks are shown in the order in which they were made. Times count from `origin`.
pub struct Writer<W> {
    out: W,
    origin: i64,
    tracks: i32,
    buffer: Vec<u8>,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, origin: i64) -> Self {
        Self { out, origin, tracks: 0, buffer: Vec::new() }
    }

    pub fn track(&mut self, parent: Option<Track>, name: &str) -> io::Result<Track> {
        self.describe(parent, name, None)
    }

    pub fn counter(&mut self, parent: Track, name: &str, unit: &str) -> io::Result<Track> {
        self.describe(Some(parent), name, Some(Counter { unit: unit.into() }))
    }

    /// Slices on one track must not overlap.
    pub fn slice(
        &mut self,
        track: Track,
        name: &str,
        span: [i64; 2],
        details: Vec<Detail>,
    ) -> io::Result<()> {
        self.event(track, span[0], Event { kind: BEGIN, name: name.into(), details, ..Event::default() })?;
        self.event(track, span[1], Event { kind: END, ..Event::default() })
    }

    pub fn instant(&mut self, track: Track, name: &str, at: i64) -> io::Result<()> {
        self.event(track, at, Event { kind: INSTANT, name: name.into(), ..Event::default() })
    }

    pub fn value(&mut self, counter: Track, at: i64, value: f64) -> io::Result<()> {
        self.event(counter, at, Event { kind: COUNTER, value: Some(value), ..Event::default() })
    }

    fn describe(&mut self, parent: Option<Track>, name: &str, counter: Option<Counter>) -> io::Result<Track> {
        self.tracks += 1;
        let track = Track(self.tracks);
        let descriptor = Descriptor {
            uuid: track.uuid(),
            name: name.into(),
            parent: parent.map(Track::uuid),
            counter,
            child_ordering: EXPLICIT_ORDER,
            place: self.tracks,
        };
        self.write(Packet { track: Some(descriptor), ..Packet::default() }).map(|()| track)
    }

    fn event(&mut self, track: Track, at: i64, event: Event) -> io::Result<()> {
        let timestamp = Some(at.saturating_sub(self.origin).max(0).unsigned_abs());
        self.write(Packet {
            timestamp,
            event: Some(Event { track: track.uuid(), ..event }),
            ..Packet::default()
        })
    }

    fn write(&mut self, packet: Packet) -> io::Result<()> {
        self.buffer.clear();
        prost::encoding::message::encode(PACKET_TAG, &Packet { sequence: 1, ..packet }, &mut self.buffer);
        self.out.write_all(&self.buffer)
    }
}
