//! Completion queues and queue pairs.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU8, Ordering::Acquire};
use std::time::Duration;

use braid_ffi::generated::verbs::*;

use super::{Reply, call, destroyed, forward, object, status};
use crate::call::Call;

#[derive(Default)]
#[repr(C)]
struct Cq {
    verbs: ibv_cq,
    /// Set by the NIC while completions wait, so that an idle poll stays in this process.
    ready: AtomicU8,
}

/// Events carry an object's address, so it is allocated before the NIC is asked for it.
fn create<T>(blank: T, make: impl FnOnce(*mut T) -> Reply) -> *mut T {
    let made = object(Ok(blank));
    match make(made) {
        Ok(_) => made,
        Err(errno) => {
            // SAFETY: it was boxed above, and the NIC refused it.
            drop(unsafe { Box::from_raw(made) });
            object(Err(errno))
        }
    }
}

/// Verbs waits for an object's events to be acknowledged. After two seconds we call that a hang.
unsafe fn destroy(context: *mut ibv_context, kind: Call, handle: u32) -> Reply {
    let mut patience = 200;
    loop {
        // SAFETY: the context is open.
        match unsafe { call(context, kind, &[handle.into(), patience]) } {
            Err(libc::EAGAIN) if patience > 0 => std::thread::sleep(Duration::from_millis(10)),
            reply => return reply,
        }
        patience -= 1;
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    _vector: c_int,
) -> *mut ibv_cq {
    let verbs = ibv_cq { context, cq_context, cqe, channel, ..Default::default() };
    // SAFETY: the context is open, and the new queue is ours alone.
    create(Cq { verbs, ..Default::default() }, |cq| unsafe {
        let args = [cqe as u64, cq as u64, &raw const (*cq).ready as u64];
        call(context, Call::CreateCq, &args).inspect(|&handle| (*cq).verbs.handle = handle as u32)
    })
    .cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the caller gives up a live queue, which is the start of a `Cq`.
    unsafe { destroyed(cq.cast::<Cq>(), destroy((*cq).context, Call::DestroyCq, (*cq).handle)) }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the queue is live, and the start of a `Cq`.
    unsafe {
        if (*cq.cast::<Cq>()).ready.load(Acquire) == 0 {
            // The NICs need a core too.
            std::thread::yield_now();
            return 0;
        }
        let args = [(*cq).handle.into(), room.max(0) as u64, out as u64];
        call((*cq).context, Call::PollCq, &args).map_or(-1, |count| count as c_int)
    }
}

unsafe fn create_qp(pd: *mut ibv_pd, init: *const ibv_qp_init_attr, mlx5_flags: u32) -> *mut ibv_qp {
    // SAFETY: the domain and the queues that the attributes name are live, and the new pair is ours.
    unsafe {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, qp_type, .. } = *init;
        let context = (*pd).context;
        let handle = |cq: *mut ibv_cq| cq.as_ref().map_or(0, |cq| cq.handle.into());
        create(ibv_qp { context, qp_context, pd, send_cq, recv_cq, qp_type, ..Default::default() }, |qp| {
            let args = [
                (*pd).handle.into(),
                handle(send_cq),
                handle(recv_cq),
                init as u64,
                qp as u64,
                mlx5_flags.into(),
            ];
            call(context, Call::CreateQp, &args).inspect(|&both| {
                (*qp).handle = both as u32;
                (*qp).qp_num = (both >> 32) as u32;
            })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the same contract.
    unsafe { create_qp(pd, init, 0) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_mlx5dv_create_qp(
    _context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
    mlx5: *mut mlx5dv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: both are readable, the second is optional, and the first begins like the plain attributes.
    unsafe {
        if (*init).comp_mask & IBV_QP_INIT_ATTR_PD == 0 {
            return object(Err(libc::EINVAL));
        }
        let flagged = |mlx5: &&mlx5dv_qp_init_attr| {
            mlx5.comp_mask & u64::from(MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) != 0
        };
        create_qp((*init).pd, init.cast(), mlx5.as_ref().filter(flagged).map_or(0, |mlx5| mlx5.create_flags))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int {
    // SAFETY: the pair is live and the attributes are readable.
    unsafe {
        let state = (mask & IBV_QP_STATE != 0).then(|| (*attr).qp_state);
        let kind = if state == Some(IBV_QPS_RTR) { Call::ModifyQpToRtr } else { Call::ModifyQp };
        let reply = call((*qp).context, kind, &[(*qp).handle.into(), attr as u64, mask.into()]);
        if let (Ok(_), Some(state)) = (reply, state) {
            (*qp).state = state;
        }
        status(reply)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the caller gives up a live pair.
    unsafe { destroyed(qp, destroy((*qp).context, Call::DestroyQp, (*qp).handle)) }
}

forward! {
    fake_ibv_query_qp(qp: ibv_qp, attr: *mut ibv_qp_attr, mask: c_int, init: *mut ibv_qp_init_attr) => QueryQp;
    fake_ibv_query_ece(qp: ibv_qp, ece: *mut ibv_ece) => QueryEce;
    fake_ibv_set_ece(qp: ibv_qp, ece: *mut ibv_ece) => SetEce;
    fake_post_send(qp: ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) => PostSend;
    fake_post_recv(qp: ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) => PostRecv;
    fake_mlx5dv_query_qp_lag_port(qp: ibv_qp, set: *mut u8, active: *mut u8) => QueryLagPort;
    fake_mlx5dv_modify_qp_lag_port(qp: ibv_qp, port: u8) => ModifyLagPort;
    fake_mlx5dv_modify_qp_udp_sport(qp: ibv_qp, port: u16) => ModifyUdpSport;
}
