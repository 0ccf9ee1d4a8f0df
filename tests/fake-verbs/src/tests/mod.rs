//! The fake's own tests, which call the library as a C program would.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each block is one verbs call on live objects")]

mod bonds;
mod faults;
mod ordering;
mod rejections;
mod transfers;

use braid_ffi::generated::verbs::*;
use braid_host::Buffer;

use crate::library::devices::*;
use crate::library::memory::*;
use crate::library::queues::*;
use crate::{Device, Fabric, Host};

const ALL_ACCESS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
const DEPTH: u32 = 8;
const INLINE: u32 = 64;
const BYTES: usize = 256 << 10;

/// The attributes that each step towards ready-to-send takes.
const TO_INIT: u32 = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
const TO_RTR: u32 = IBV_QP_STATE
    | IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
const TO_RTS: u32 = IBV_QP_STATE
    | IBV_QP_SQ_PSN
    | IBV_QP_TIMEOUT
    | IBV_QP_RETRY_CNT
    | IBV_QP_RNR_RETRY
    | IBV_QP_MAX_QP_RD_ATOMIC;

fn fabric_of(a: Device, b: Device) -> Fabric {
    Fabric::new([Host::new("a", [a]), Host::new("b", [b])])
}

fn roce() -> Fabric {
    fabric_of(Device::roce("nic", "192.0.2.10"), Device::roce("nic", "192.0.2.11"))
}

/// Two ends that are ready to send, with `adjust` applied to the attributes of both.
fn connected(fabric: &Fabric, adjust: impl Fn(&mut ibv_qp_attr)) -> (End, End) {
    let (a, b) = (End::new(fabric, "a"), End::new(fabric, "b"));
    assert_eq!((a.connect(&b, &adjust), b.connect(&a, &adjust)), (0, 0));
    (a, b)
}

/// About 8 ms in all.
fn impatient(attr: &mut ibv_qp_attr) {
    (attr.timeout, attr.retry_cnt) = (10, 1);
}

#[track_caller]
fn assert_violation(fabric: &Fabric, text: &str) {
    let violations = fabric.violations();
    assert!(violations.last().is_some_and(|last| last.contains(text)), "no `{text}` ends {violations:?}");
}

fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

/// A context with one of everything, on one device of a host.
struct End {
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    cq: *mut ibv_cq,
    qp: *mut ibv_qp,
    mr: *mut ibv_mr,
    buffer: Buffer,
}

impl End {
    fn new(fabric: &Fabric, host: &str) -> Self {
        Self::on_device(fabric, host, 0)
    }

    fn on_device(fabric: &Fabric, host: &str, device: usize) -> Self {
        let context = unsafe { fake_ibv_open_device(list(&fabric.directory(host)).unwrap()[device]) };
        let pd = unsafe { fake_ibv_alloc_pd(context) };
        let cq = unsafe { fake_ibv_create_cq(context, DEPTH as i32, 0 as _, 0 as _, 0) };
        let mut end = Self { context, pd, cq, qp: 0 as _, mr: 0 as _, buffer: Buffer::host(BYTES).unwrap() };
        (end.qp, end.mr) = (end.new_pair(|_| {}), end.register(ALL_ACCESS));
        end
    }

    fn new_pair(&self, adjust: impl Fn(&mut ibv_qp_cap)) -> *mut ibv_qp {
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: INLINE,
        };
        let mut init = ibv_qp_init_attr {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        adjust(&mut init.cap);
        unsafe { fake_ibv_create_qp(self.pd, &mut init) }
    }

    fn register(&self, access: u32) -> *mut ibv_mr {
        unsafe { fake_ibv_reg_mr(self.pd, self.buffer.address() as u64, BYTES as u64, access) }
    }

    fn towards(&self, peer: &Self) -> ibv_qp_attr {
        let mut port = ibv_port_attr::default();
        assert_eq!(unsafe { fake_ibv_query_port(peer.context, 1, &mut port) }, 0);
        let ethernet = u32::from(port.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let mut grh = ibv_global_route {
            sgid_index: if ethernet { 3 } else { 0 },
            hop_limit: 64,
            ..Default::default()
        };
        assert_eq!(unsafe { fake_ibv_query_gid(peer.context, 1, grh.sgid_index.into(), &mut grh.dgid) }, 0);
        ibv_qp_attr {
            port_num: 1,
            qp_access_flags: ALL_ACCESS,
            ah_attr: ibv_ah_attr {
                grh,
                dlid: port.lid,
                is_global: ethernet.into(),
                port_num: 1,
                ..Default::default()
            },
            path_mtu: IBV_MTU_1024,
            dest_qp_num: unsafe { (*peer.qp).qp_num },
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: 20,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        }
    }

    fn modify(&self, attr: ibv_qp_attr, qp_state: u32, mask: u32) -> i32 {
        unsafe { fake_ibv_modify_qp(self.qp, &mut ibv_qp_attr { qp_state, ..attr }, mask) }
    }

    /// Gives the first errno on the way to ready-to-send.
    fn connect(&self, peer: &Self, adjust: impl Fn(&mut ibv_qp_attr)) -> i32 {
        let mut attr = self.towards(peer);
        adjust(&mut attr);
        let steps = [(IBV_QPS_INIT, TO_INIT), (IBV_QPS_RTR, TO_RTR), (IBV_QPS_RTS, TO_RTS)];
        steps
            .into_iter()
            .map(|(state, mask)| self.modify(attr, state, mask))
            .find(|&errno| errno != 0)
            .unwrap_or(0)
    }

    fn entry(&self, length: usize) -> ibv_sge {
        ibv_sge {
            addr: self.buffer.address() as u64,
            length: length as u32,
            lkey: unsafe { (*self.mr).lkey },
        }
    }

    /// Posts a signalled request between the starts of the two buffers. An atomic adds 5.
    fn post_with(
        &self,
        peer: &Self,
        opcode: u32,
        length: usize,
        adjust: impl Fn(&mut ibv_send_wr, &mut ibv_sge),
    ) -> i32 {
        let (remote_addr, rkey) = (peer.buffer.address() as u64, unsafe { (*peer.mr).rkey });
        let mut entry = self.entry(length);
        let mut request = ibv_send_wr {
            wr_id: 7,
            opcode,
            num_sge: (length > 0).into(),
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = 0x1234;
        if opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
            request.wr.atomic =
                ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr, rkey, compare_add: 5, swap: 0 };
        } else {
            request.wr.rdma = ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        }
        adjust(&mut request, &mut entry);
        request.sg_list = &mut entry;
        let mut bad = std::ptr::null_mut();
        let errno = unsafe { fake_post_send(self.qp, &mut request, &mut bad) };
        assert_eq!(bad == &raw mut request, errno != 0);
        errno
    }

    fn post(&self, peer: &Self, opcode: u32, length: usize) {
        assert_eq!(self.post_with(peer, opcode, length, |_, _| {}), 0);
    }

    /// Posts, and gives the completion's status.
    fn perform(&self, peer: &Self, opcode: u32, length: usize) -> u32 {
        self.post(peer, opcode, length);
        self.completion().status
    }

    fn receive(&self, length: usize) -> i32 {
        let mut entry = self.entry(length);
        let mut request =
            ibv_recv_wr { wr_id: 9, sg_list: &mut entry, num_sge: (length > 0).into(), next: 0 as _ };
        unsafe { fake_post_recv(self.qp, &mut request, &mut std::ptr::null_mut()) }
    }

    fn poll(&self) -> Option<ibv_wc> {
        let mut completion = ibv_wc::default();
        let count = unsafe { poll_cq(self.cq, 1, &mut completion) };
        assert!(count >= 0, "polling failed");
        (count == 1).then_some(completion)
    }

    fn completion(&self) -> ibv_wc {
        braid_host::wait("a completion", || Ok(self.poll())).unwrap()
    }

    fn unacknowledged_event(&self) -> ibv_async_event {
        let mut event = ibv_async_event::default();
        assert_eq!(unsafe { fake_ibv_get_async_event(self.context, &mut event) }, 0);
        event
    }

    fn event(&self) -> ibv_async_event {
        let mut event = self.unacknowledged_event();
        unsafe { fake_ibv_ack_async_event(&mut event) };
        event
    }
}
