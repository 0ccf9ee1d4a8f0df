//! Takes work requests in, and checks all that can be checked on the spot.

use std::time::Instant;

use braid_ffi::generated::verbs::*;

use super::memory::{Key, Span};
use super::query::MAX_MESSAGE;
use super::requester::Send;
use super::responder::Receive;
use super::wire::{Operation, PACKET, Verb};
use super::{Id, Outcome, Refusal, World, require};

fn operation(request: &ibv_send_wr, length: u64) -> Outcome<Operation> {
    // SAFETY: every member of these unions is plain integers.
    let (rdma, atomic, immediate) =
        unsafe { (request.wr.rdma, request.wr.atomic, request.__bindgen_anon_1.imm_data) };
    let verb = match request.opcode {
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => Verb::Write,
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => Verb::Send,
        IBV_WR_RDMA_READ => Verb::Read,
        IBV_WR_ATOMIC_FETCH_AND_ADD => Verb::Add(atomic.compare_add),
        IBV_WR_ATOMIC_CMP_AND_SWP => Verb::Swap { expected: atomic.compare_add, new: atomic.swap },
        other => return Err(Refusal::violation(libc::EINVAL, format!("opcode {other} is not supported"))),
    };
    Ok(Operation {
        verb,
        length,
        address: rdma.remote_addr,
        key: if verb.is_atomic() { atomic.rkey } else { rdma.rkey },
        immediate: matches!(request.opcode, IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_SEND_WITH_IMM)
            .then_some(immediate),
    })
}

impl World {
    /// Follows a chain, in which `post` takes one request and gives the address of the next.
    fn post_chain(&mut self, id: Id, mut at: u64, post: fn(&mut Self, Id, u64) -> Outcome) -> Outcome {
        while at != 0 {
            at = post(self, id, at).map_err(|refusal| Refusal { request: Some(at), ..refusal })?;
            if self.pairs[&id].record.state == IBV_QPS_ERR {
                self.fail_pair(id);
            }
        }
        Ok(0)
    }

    pub fn post_sends(&mut self, id: Id, first: u64) -> Outcome {
        self.pair(id).record.doorbells += 1;
        self.post_chain(id, first, Self::post_send)
    }

    pub fn post_receives(&mut self, id: Id, first: u64) -> Outcome {
        self.post_chain(id, first, Self::post_receive)
    }

    fn entries(&self, id: Id, list: *mut ibv_sge, count: i32, most: u32) -> Outcome<Vec<ibv_sge>> {
        require!((0..=most as i32).contains(&count), EINVAL, "{count} SGEs, where the pair takes {most}");
        let read = |index| self.pairs[&id].process.read(list.wrapping_add(index) as u64);
        let entries: Vec<ibv_sge> = (0..count as usize).map(read).collect::<Result<_, _>>()?;
        require!(
            entries.iter().all(|entry| entry.length > 0),
            EINVAL,
            "an SGE of length zero, which a NIC may take for 2 GiB"
        );
        Ok(entries)
    }

    fn spans(&mut self, id: Id, entries: &[ibv_sge], access: u32) -> Option<Vec<Span>> {
        entries
            .iter()
            .map(|entry| self.cover(id, Key::Local(entry.lkey), entry.addr, entry.length.into(), access))
            .collect()
    }

    fn post_receive(&mut self, id: Id, at: u64) -> Outcome {
        let pair = &self.pairs[&id];
        let request: ibv_recv_wr = pair.process.read(at)?;
        require!(pair.record.state != IBV_QPS_RESET, EINVAL, "the pair is still in reset");
        require!(
            pair.responder.occupied < pair.cap.max_recv_wr,
            ENOMEM,
            "the receive queue of {} is full",
            pair.cap.max_recv_wr
        );
        let entries = self.entries(id, request.sg_list, request.num_sge, pair.cap.max_recv_sge)?;
        let spans = self.spans(id, &entries, IBV_ACCESS_LOCAL_WRITE);
        let pair = self.pair(id);
        pair.responder.queue.push_back(Receive { id: request.wr_id, spans });
        pair.responder.occupied += 1;
        pair.record.requests.receives += 1;
        Ok(request.next as u64)
    }

    fn post_send(&mut self, id: Id, at: u64) -> Outcome {
        let pair = &self.pairs[&id];
        let (process, cap) = (pair.process, pair.cap);
        let request: ibv_send_wr = process.read(at)?;
        require!(
            matches!(pair.record.state, IBV_QPS_RTS | IBV_QPS_ERR),
            EINVAL,
            "the pair is not ready to send"
        );
        let occupied = pair.requester.posted - pair.requester.freed;
        require!(occupied < cap.max_send_wr.into(), ENOMEM, "the send queue of {} is full", cap.max_send_wr);
        let entries = self.entries(id, request.sg_list, request.num_sge, cap.max_send_sge)?;
        let length: u64 = entries.iter().map(|entry| u64::from(entry.length)).sum();
        require!(length <= MAX_MESSAGE.into(), EINVAL, "{length} bytes exceed the port's largest message");
        let operation = operation(&request, length)?;
        let (verb, flagged) = (operation.verb, |flag| request.send_flags & flag != 0);
        require!(!verb.is_atomic() || self.nics[pair.nic].spec.atomics, EINVAL, "the device has no atomics");
        require!(!verb.is_atomic() || length == 8, EINVAL, "an atomic needs 8 bytes, not {length}");
        let may_fetch = pair.record.max_rd_atomic > 0 || pair.record.state == IBV_QPS_ERR;
        require!(!verb.fetches() || may_fetch, EINVAL, "a read or atomic with max_rd_atomic 0");

        let mut inline = Vec::new();
        let spans = if flagged(IBV_SEND_INLINE) {
            require!(!verb.fetches(), EINVAL, "a read or atomic cannot be inline");
            require!(
                length <= cap.max_inline_data.into(),
                ENOMEM,
                "{length} inline bytes, where the pair takes {}",
                cap.max_inline_data
            );
            for entry in &entries {
                let bytes = process.read_bytes(entry.addr, entry.length as usize);
                require!(bytes != Err(libc::EFAULT), EFAULT, "inline data that the CPU cannot read");
                inline.extend(bytes?);
            }
            Some(Vec::new())
        } else {
            self.spans(id, &entries, if verb.fetches() { IBV_ACCESS_LOCAL_WRITE } else { 0 })
        };
        let doom = self.next_doom(self.pairs[&id].port).or(spans.is_none().then_some(IBV_WC_LOC_PROT_ERR));

        let due = Instant::now() + self.latency;
        let backwards = self.adaptive_routing && verb == Verb::Write;
        let pair = self.pair(id);
        let counts = &mut pair.record.requests;
        counts.inline += u64::from(flagged(IBV_SEND_INLINE));
        *match verb {
            Verb::Write if operation.immediate.is_some() => &mut counts.writes_with_immediate,
            Verb::Write => &mut counts.writes,
            Verb::Send => &mut counts.sends,
            Verb::Read => &mut counts.reads,
            Verb::Add(_) | Verb::Swap { .. } => &mut counts.atomics,
        } += 1;
        pair.record.bytes_posted += length;
        let requester = &mut pair.requester;
        let packets = requester.end..requester.end + length.div_ceil(PACKET).max(1);
        (requester.end, requester.posted) = (packets.end, requester.posted + 1);
        requester.queue.push_back(Send {
            id: request.wr_id,
            count: requester.posted,
            operation,
            spans: spans.unwrap_or_default(),
            inline,
            signalled: pair.signal_all || flagged(IBV_SEND_SIGNALED),
            fenced: flagged(IBV_SEND_FENCE),
            backwards,
            packets,
            due,
            doom,
        });
        self.busy.insert(id);
        Ok(request.next as u64)
    }

    fn next_doom(&mut self, port: usize) -> Option<u32> {
        let doom = &mut self.ports[port].doom;
        let (status, after) = doom.take()?;
        *doom = after.checked_sub(1).map(|after| (status, after));
        doom.is_none().then_some(status)
    }
}
