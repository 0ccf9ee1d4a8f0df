//! The exported functions that we call, at the versions whose layouts the bindings describe.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::dl::function_table;
use crate::generated::verbs::*;

const BASE: Option<&CStr> = Some(c"IBVERBS_1.1");

function_table! {
    VerbsCalls;
    required {
        ibv_fork_init @ BASE => () -> c_int;
        ibv_get_device_list @ BASE => (*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list @ BASE => (*mut *mut ibv_device);
        ibv_get_device_name @ BASE => (*mut ibv_device) -> *const c_char;
        ibv_open_device @ BASE => (*mut ibv_device) -> *mut ibv_context;
        ibv_close_device @ BASE => (*mut ibv_context) -> c_int;
        ibv_get_async_event @ BASE => (*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event @ BASE => (*mut ibv_async_event);
        ibv_query_device @ BASE => (*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port @ BASE => (*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid @ BASE => (*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_alloc_pd @ BASE => (*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd @ BASE => (*mut ibv_pd) -> c_int;
        ibv_reg_mr @ BASE => (*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        ibv_dereg_mr @ BASE => (*mut ibv_mr) -> c_int;
        ibv_create_cq @ BASE => (*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq @ BASE => (*mut ibv_cq) -> c_int;
        ibv_create_qp @ BASE => (*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp @ BASE => (*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        ibv_destroy_qp @ BASE => (*mut ibv_qp) -> c_int;
    }
    optional {
        ibv_reg_mr_iova2 @ Some(c"IBVERBS_1.8") => (*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_query_ece @ Some(c"IBVERBS_1.10") => (*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_set_ece @ Some(c"IBVERBS_1.10") => (*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_reg_dmabuf_mr @ Some(c"IBVERBS_1.12") => (*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;
        ibv_query_port_speed @ Some(c"IBVERBS_1.16") => (*mut ibv_context, u32, *mut u64) -> c_int;
    }
}

function_table! {
    Mlx5Calls;
    required {
        mlx5dv_is_supported @ Some(c"MLX5_1.8") => (*mut ibv_device) -> bool;
    }
    optional {
        mlx5dv_query_qp_lag_port @ Some(c"MLX5_1.14") => (*mut ibv_qp, *mut u8, *mut u8) -> c_int;
        mlx5dv_modify_qp_lag_port @ Some(c"MLX5_1.14") => (*mut ibv_qp, u8) -> c_int;
        mlx5dv_get_data_direct_sysfs_path @ Some(c"MLX5_1.25") => (*mut ibv_context, *mut c_char, usize) -> c_int;
        mlx5dv_reg_dmabuf_mr @ Some(c"MLX5_1.25") => (*mut ibv_pd, u64, usize, u64, c_int, c_uint, c_int) -> *mut ibv_mr;
    }
}
