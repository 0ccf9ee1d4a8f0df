#!/usr/bin/env bash
# usage: ffi/generate.sh [INCLUDE_DIR]
# Remakes src/generated/verbs.rs from installed rdma-core headers (55 or later). Needs bindgen-cli and libclang.
set -euo pipefail
include=${1:-/usr/include}
types='verbs_context|ibv_(device|context|pd|mr|cq|qp|wc|ece|async_event|send_wr|recv_wr|gid)'
types+='|ibv_(device_attr|port_attr|qp_attr|qp_init_attr|qp_init_attr_ex|qp_attr_mask|qp_init_attr_mask)'
types+='|ibv_(access_flags|send_flags|wc_flags)|ib_uverbs_query_port_flags|mlx5_ib_uapi_reg_dmabuf_flags'
types+='|mlx5dv_(context|context_comp_mask|qp_init_attr|qp_init_attr_mask|qp_create_flags)'
# Only pointed to, by calls that nothing here makes.
unused='ibv_(flow|flow_.*|wq|wq_.*|rwq_.*|xrcd.*|srq.*|mw|mw_bind|dm|dmah.*|td|td_.*|counter.*|cq_ex|cq_init_attr_ex'
unused+='|device_attr_ex|parent_domain.*|alloc_dm_attr|values_ex|modify_cq_attr|qp_rate_limit_attr|mr_init_attr)'

# The pthread types come from the libc crate, since their sizes differ between x86-64 and aarch64.
bindgen "$include/infiniband/mlx5dv.h" --output "$(dirname "$0")/src/generated/verbs.rs" \
  --allowlist-type "$types" --allowlist-var 'IBV_LINK_LAYER_.*' --opaque-type "$unused" \
  --blocklist-type '_*pthread.*|__atomic_wide_counter.*' --raw-line 'use libc::{pthread_cond_t, pthread_mutex_t};' \
  --no-layout-tests --no-doc-comments --no-prepend-enum-name --with-derive-default --no-derive-debug \
  --ctypes-prefix libc --rust-edition 2024 --rust-target 1.85 -- -I "$include"
