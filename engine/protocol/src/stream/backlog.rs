//! When a stream should have more sockets.
//!
//! Clouds cap each flow well below the link's rate. From one socket, that looks the same as a full link: bytes wait
//! in the kernel although the receiver has room. So the sender tries more sockets, and goes on while that pays.

use std::time::Duration;

/// The steps by which a stream grows.
const SOCKETS: [usize; 3] = [4, 8, 16];
/// Linux counts its times in ticks of up to 10 ms.
const SHORTEST_SPAN: Duration = Duration::from_millis(20);
const SPANS_IN_A_ROW: u32 = 4;
/// Twice the sockets must bring this many times the rate.
const WORTHWHILE_GAIN: f64 = 1.5;

/// The kernel's counts for all of a stream's sockets, since they were opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub at: Duration,
    pub acknowledged: u64,
    /// The bytes that have yet to leave.
    pub unsent: u64,
    /// For how long they had bytes to deliver, and the receiver had room for them.
    pub held_by_path: Duration,
}

/// Follows a sender's samples.
#[derive(Default)]
pub struct Backlog {
    last: Option<Sample>,
    /// Where the spans began in which the path was the limit, and their number.
    run: Option<(Sample, u32)>,
    /// Bytes a second before the last step.
    former_rate: f64,
}

impl Backlog {
    pub fn wants_sample(&self, now: Duration) -> bool {
        self.last.is_none_or(|last| now >= last.at + SHORTEST_SPAN)
    }

    /// Gives the number of sockets to grow to, if it is time.
    pub fn judge(&mut self, sample: Sample, sockets: usize) -> Option<usize> {
        let last = self.last.replace(sample)?;
        let held = sample.held_by_path.saturating_sub(last.held_by_path);
        let is_moving = sample.acknowledged > last.acknowledged;
        if sample.unsent == 0 || !is_moving || held * 4 < sample.at.saturating_sub(last.at) * 3 {
            self.run = None;
            return None;
        }
        let (_, spans) = self.run.get_or_insert((last, 0));
        *spans += 1;
        let (start, _) = self.run.take_if(|run| run.1 == SPANS_IN_A_ROW)?;
        let rate = (sample.acknowledged - start.acknowledged) as f64 / (sample.at - start.at).as_secs_f64();
        let more = SOCKETS.into_iter().find(|&more| more > sockets)?;
        (rate >= self.former_rate * WORTHWHILE_GAIN).then(|| {
            (self.former_rate, self.last) = (rate, None);
            more
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sockets after two seconds, if each span adds what `span` says for so many of them.
    fn settles_on(span: impl Fn(usize, u32) -> (u64, u64, Duration)) -> usize {
        let (mut backlog, mut sample, mut sockets) = (Backlog::default(), Sample::default(), 1);
        for number in 0..100 {
            let (bytes, unsent, held) = span(sockets, number);
            sample.at += SHORTEST_SPAN;
            sample.acknowledged += bytes;
            sample.held_by_path += held;
            sample.unsent = unsent;
            sockets = backlog.judge(sample, sockets).unwrap_or(sockets);
        }
        sockets
    }

    #[test]
    fn a_stream_grows_one_step_beyond_the_last_that_paid() {
        for (flows_that_fill_the_link, sockets) in [(1, 4), (4, 8), (8, 16), (100, 16)] {
            let span = |now: usize, _| (now.min(flows_that_fill_the_link) as u64 * 1000, 1, SHORTEST_SPAN);
            assert_eq!(settles_on(span), sockets);
        }
    }

    #[test]
    fn a_slow_receiver_a_slow_sender_a_dead_path_and_short_bursts_add_no_socket() {
        assert_eq!(settles_on(|_, _| (1000, 1, SHORTEST_SPAN / 2)), 1);
        assert_eq!(settles_on(|_, _| (1000, 0, SHORTEST_SPAN)), 1);
        assert_eq!(settles_on(|_, _| (0, 1, SHORTEST_SPAN)), 1);
        assert_eq!(settles_on(|_, number| (1000, (number % SPANS_IN_A_ROW).into(), SHORTEST_SPAN)), 1);
    }
}
