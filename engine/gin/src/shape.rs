//! How many of everything a set of contexts has, and where each lies.

use nccl_plugin_api::gin::Config;
use nccl_plugin_api::{Error, ErrorKind, Result};

use crate::descriptor::{Layout, SLOT_WORDS};

/// As deep as NCCL's own proxy makes them.
const DEFAULT_DEPTH: usize = 256;
const MAX_DEPTH: usize = 1 << 20;
/// Queues are made shallower, down to `SHALLOWEST`, until they pin no more than this.
const QUEUE_BUDGET: usize = 1 << 30;
const SHALLOWEST: usize = 16;
/// What a descriptor's fields can name.
const MAX_SIGNALS: usize = 1 << 24;
const MAX_COUNTERS: usize = 1 << 23;
const MAX_QUEUES: usize = 1 << 24;
const CACHE_LINE: usize = 64;

/// What an application asks of one connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub contexts: usize,
    /// For each context.
    pub signals: usize,
    pub counters: usize,
    /// For each context and peer; 0 leaves it to us.
    pub depth: usize,
    /// NCCL's number for the application's headers, as it is given to a plugin of the GPI type.
    pub backend_version: usize,
    /// Traffic goes only to ranks that are a multiple of this away.
    pub stride: usize,
}

impl From<&Config> for Request {
    fn from(config: &Config) -> Self {
        let Config { contexts, signals, counters, queue_depth: depth, backend_version, stride, .. } = *config;
        Self { contexts, signals, counters, depth, backend_version, stride }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub layout: Layout,
    pub rank: usize,
    pub ranks: usize,
    pub stride: usize,
    pub contexts: usize,
    pub signals: usize,
    pub counters: usize,
    /// A power of two.
    pub depth: usize,
}

impl Shape {
    /// `forced_depth` is the user's word, which stands over the application's and over the budget.
    pub fn new(request: &Request, rank: usize, ranks: usize, forced_depth: Option<usize>) -> Result<Self> {
        let Request { contexts, signals, counters, .. } = *request;
        let layout = match request.backend_version {
            0 => Layout::First,
            1 => Layout::Second,
            other => {
                return Err(refusal(format_args!(
                    "the application's GIN headers have backend version {other}, and Braid's queues know 0 and \
                     1. Set NCCL_GIN_TYPE=2 and NCCL_RMA_PLUGIN=braid to run NCCL's proxy over Braid"
                )));
            }
        };
        let queues = contexts.saturating_mul(ranks);
        if !(1..=MAX_QUEUES).contains(&queues) || signals > MAX_SIGNALS || counters > MAX_COUNTERS {
            return Err(refusal(format_args!(
                "cannot make {contexts} GIN contexts for {ranks} ranks with {signals} signals and {counters} \
                 counters each. The limits are 1 to {MAX_QUEUES} queues, {MAX_SIGNALS} signals and \
                 {MAX_COUNTERS} counters"
            )));
        }
        let round = |depth: usize| depth.min(MAX_DEPTH).next_power_of_two();
        let affordable = 1 << (QUEUE_BUDGET / (queues * SLOT_WORDS * 8)).max(SHALLOWEST).ilog2();
        let asked = if request.depth == 0 { DEFAULT_DEPTH } else { request.depth };
        let depth = forced_depth.map_or(round(asked).min(affordable), round);
        Ok(Self { layout, rank, ranks, stride: request.stride.max(1), contexts, signals, counters, depth })
    }

    pub fn reaches(&self, peer: usize) -> bool {
        peer.abs_diff(self.rank).is_multiple_of(self.stride)
    }

    pub fn slots(&self) -> usize {
        self.first_slot(self.contexts, 0)
    }

    /// A spare slot follows each context. Without it, all the slots that a sweep reads could lie a power of two
    /// apart, and fight for one set of the cache.
    pub fn first_slot(&self, context: usize, peer: usize) -> usize {
        (context * self.ranks + peer) * self.depth + context
    }

    /// Contexts may be on different threads, so their consumer indices and counters share no cache line.
    pub fn consumer_index(&self, context: usize, peer: usize) -> usize {
        context * self.ranks.next_multiple_of(CACHE_LINE / 4) + peer
    }

    #[inline]
    pub fn counter(&self, context: usize, counter: usize) -> usize {
        context * self.counters.next_multiple_of(CACHE_LINE / 8) + counter
    }

    #[inline]
    pub fn signal(&self, context: usize, signal: usize) -> usize {
        context * self.signals + signal
    }
}

fn refusal(message: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::Usage, message)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const REQUEST: Request =
        Request { contexts: 129, signals: 4, counters: 2, depth: 1024, backend_version: 1, stride: 1 };

    #[test]
    fn the_depth_is_the_applications_within_a_budget_or_else_the_users() {
        let depth =
            |depth, ranks, forced| Shape::new(&Request { depth, ..REQUEST }, 0, ranks, forced).unwrap().depth;
        assert_eq!([0, 1, 1000, 1024].map(|asked| depth(asked, 8, None)), [256, 1, 1024, 1024]);
        assert_eq!([64, 512, 100_000].map(|ranks| depth(1024, ranks, None)), [512, 64, 16]);
        assert_eq!(depth(1024, 512, Some(2048)), 2048);
    }

    #[test]
    fn a_request_that_cannot_be_met_is_refused_with_the_reason() {
        let refusal = |request| Shape::new(&request, 0, 8, None).unwrap_err().to_string();
        assert!(refusal(Request { backend_version: 2, ..REQUEST }).contains("NCCL_GIN_TYPE=2"));
        assert!(refusal(Request { contexts: 0, ..REQUEST }).contains("cannot make 0 GIN contexts"));
        assert!(refusal(Request { signals: 1 << 25, ..REQUEST }).contains("33554432 signals"));
    }
}
