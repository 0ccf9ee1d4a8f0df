//! `libnccl-rma-braid.so`: Braid's fabric behind NCCL's RMA tables.

nccl_plugin_api::export_rma!(braid_rma_adapter::Braid);
