//! The steps that a whole team takes together. Rank 0 calls the roll, so it knows who has not come.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::setup::{Channel, Dial, Door, Invitation, Message};
use crate::{Shared, joined};

const LONGEST_ITEM: usize = 4 << 10;
const ITEMS_PER_FRAME: usize = 256;
const RANKS_NAMED: usize = 16;
/// Rank 0 tells the others whom it is waiting for, at most this often.
const NEWS_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Step {
    Connect,
    Register,
    OpenLane,
    FinishLane,
    Agree,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// A rank has come, and its item is the frame's body.
    Here(Step),
    Missing(String),
    /// Some of all ranks' items are the frame's body, in order.
    Items,
}

pub(super) struct Roll {
    shared: Arc<Shared>,
    rank: usize,
    pub invitations: Vec<Invitation>,
    door: Door,
    /// Sockets that have come to the door for a lane, by rank.
    pub callers: BTreeMap<usize, TcpStream>,
    dial: Option<Dial>,
    /// At rank 0 one for each other rank, and elsewhere the one to rank 0.
    channels: BTreeMap<usize, Channel>,
    arrivals: BTreeMap<usize, (Step, Vec<u8>)>,
    items: Vec<Vec<u8>>,
    missing: Option<String>,
    /// After a step has failed, the ranks no longer agree on what comes next.
    failure: Option<String>,
}

/// Sleeps ever longer, up to a millisecond.
pub(super) struct Pause(Duration);

impl Pause {
    pub fn new() -> Self {
        Self(Duration::from_micros(10))
    }

    pub fn take(&mut self) {
        std::thread::sleep(self.0);
        self.0 = (self.0 + self.0 / 4).min(Duration::from_millis(1));
    }
}

impl Roll {
    pub fn new(shared: Arc<Shared>, mut door: Door, invitations: Vec<Invitation>, rank: u32) -> Self {
        door.guests = invitations.len();
        let dial = (rank > 0).then(|| Dial::new(invitations[0].address, &invitations[0].token, rank));
        let (callers, channels, arrivals, items, missing, failure) = Default::default();
        Self {
            shared,
            rank: rank as usize,
            invitations,
            door,
            callers,
            dial,
            channels,
            arrivals,
            items,
            missing,
            failure,
        }
    }

    /// The number under which a rank dials for a lane.
    pub fn lane_number(&self, rank: usize) -> u32 {
        (self.invitations.len() + rank).try_into().unwrap_or(u32::MAX)
    }

    /// Such as "ranks 1 (host mlx5_0), 3 (host mlx5_1)".
    pub fn name(&self, ranks: &[usize]) -> String {
        let named = ranks
            .iter()
            .take(RANKS_NAMED)
            .map(|&rank| format!("{rank} ({})", self.invitations[rank].party()));
        let more = ranks.len().checked_sub(RANKS_NAMED + 1).map(|more| format!("and {} more", more + 1));
        format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, joined(named.chain(more), ", "))
    }

    /// Gives every rank's item, once all have come to the same step.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        step: Step,
        item: &T,
    ) -> Result<Vec<T>, String> {
        let item = postcard::to_stdvec(item).map_err(|error| error.to_string())?;
        let read = |items: Vec<Vec<u8>>| {
            let items = items.iter().map(|bytes| postcard::from_bytes(bytes));
            items.collect::<Result<_, _>>().map_err(|_| "a rank sent an item that cannot be read".to_owned())
        };
        let items = if self.rank == 0 { self.call(step, item) } else { self.answer(step, &item) };
        items.and_then(read).map_err(|why| self.abort(why))
    }

    /// Tells the whole team that set-up has failed.
    pub fn abort(&mut self, why: String) -> String {
        if self.failure.is_none() {
            self.channels.values_mut().for_each(|channel| channel.send(&Message::Abort(why.clone())));
        }
        self.failure.get_or_insert(why).clone()
    }

    fn call(&mut self, step: Step, item: Vec<u8>) -> Result<Vec<Vec<u8>>, String> {
        let (size, started, mut pause) = (self.invitations.len(), Instant::now(), Pause::new());
        let mut told = (started, 0);
        self.arrivals.insert(0, (step, item));
        while self.listen().map(|()| self.arrivals.len() < size)? {
            let missing =
                || self.name(&(0..size).filter(|it| !self.arrivals.contains_key(it)).collect::<Vec<_>>());
            self.check_time(started, step, missing)?;
            if told.0.elapsed() >= NEWS_EVERY && told.1 != self.arrivals.len() {
                let news = Message::Roll(Call::Missing(missing()));
                self.channels.values_mut().for_each(|channel| channel.send(&news));
                told = (Instant::now(), self.arrivals.len());
            }
            pause.take();
        }
        if let Some((&rank, (other, _))) = self.arrivals.iter().find(|(_, (other, _))| *other != step) {
            let rank = self.name(&[rank]);
            return Err(format!(
                "{rank} came to {other} while rank 0 came to {step}; all ranks must make the same calls"
            ));
        }
        let items: Vec<_> = std::mem::take(&mut self.arrivals).into_values().map(|(_, item)| item).collect();
        for some in items.chunks(ITEMS_PER_FRAME) {
            let body = postcard::to_stdvec(some).map_err(|error| error.to_string())?;
            self.channels.values_mut().for_each(|channel| channel.queue(&Message::Roll(Call::Items), &body));
        }
        loop {
            self.channels.values_mut().for_each(Channel::flush);
            let Some((&rank, _)) = self.channels.iter().find(|(_, it)| !it.is_flushed()) else {
                return Ok(items);
            };
            self.check_time(started, step, || self.name(&[rank]))?;
            pause.take();
        }
    }

    fn answer(&mut self, step: Step, item: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let (started, mut pause, mut unsent) = (Instant::now(), Pause::new(), true);
        self.missing = None;
        while self.listen().map(|()| self.items.len() < self.invitations.len())? {
            if let Some(channel) = self.channels.get_mut(&0).filter(|_| unsent) {
                channel.queue(&Message::Roll(Call::Here(step)), item);
                unsent = false;
                continue;
            }
            self.check_time(started, step, || self.missing.clone().unwrap_or_else(|| self.name(&[0])))?;
            pause.take();
        }
        Ok(std::mem::take(&mut self.items))
    }

    fn check_time(
        &self,
        started: Instant,
        step: Step,
        missing: impl FnOnce() -> String,
    ) -> Result<(), String> {
        let limit = self.shared.settings.setup_timeout;
        if started.elapsed() < limit {
            return Ok(());
        }
        Err(format!(
            "{} did not come to {step} within {limit:?} (BRAID_SETUP_TIMEOUT_MS); see the log there, and check that \
             NCCL_SOCKET_IFNAME names an interface by which the hosts reach each other",
            missing()
        ))
    }

    /// Lets callers in, and reads what has come. The error is another rank's, or says that one is gone.
    pub fn listen(&mut self) -> Result<(), String> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.admit()?;
        let (size, mut gone) = (self.invitations.len(), Vec::new());
        for (&rank, channel) in &mut self.channels {
            channel.flush();
            // What follows a whole answer belongs to the next step.
            while let Some((message, body)) = (self.items.len() < size).then(|| channel.receive()).flatten() {
                match message {
                    Message::Roll(Call::Here(step)) if body.len() <= LONGEST_ITEM => {
                        _ = self.arrivals.insert(rank, (step, body))
                    }
                    Message::Roll(Call::Missing(ranks)) => self.missing = Some(ranks),
                    Message::Roll(Call::Items) => {
                        self.items.extend(postcard::from_bytes::<Vec<_>>(&body).unwrap_or_default())
                    }
                    Message::Abort(why) => return Err(why),
                    _ => return Err(format!("rank {rank} spoke out of turn")),
                }
            }
            gone.extend((channel.ending.is_some() && self.items.len() < size).then_some(rank));
        }
        match &gone[..] {
            [] if self.items.len() <= size => Ok(()),
            [] => Err("rank 0 sent too many items".into()),
            gone => Err(format!("{} closed or died, and will not come; see the log there", self.name(gone))),
        }
    }

    fn admit(&mut self) -> Result<(), String> {
        let (size, is_first) = (self.invitations.len(), self.rank == 0);
        self.door.poll(&self.shared, |number, socket| match number as usize {
            rank if rank < size && rank > 0 && is_first => {
                _ = self.channels.entry(rank).or_insert_with(|| Channel::new(socket))
            }
            number if (size..2 * size).contains(&number) => drop(self.callers.insert(number - size, socket)),
            _ => {}
        })?;
        let dialled = self.dial.as_mut().map_or(Ok(None), |dial| dial.poll(&self.shared.settings));
        if let Some(socket) =
            dialled.map_err(|why| format!("{} cannot be reached: {why}", self.name(&[0])))?
        {
            self.dial = None;
            self.channels.insert(0, Channel::new(socket));
        }
        Ok(())
    }
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Connect => "connect",
            Self::Register => "register a window",
            Self::OpenLane => "create a context",
            Self::FinishLane => "finish a context",
            Self::Agree => "agree on a context",
        })
    }
}
