//! Types and constants of rdma-core's ABI. `ffi/generate.sh` remakes them.

#[allow(non_camel_case_types, non_upper_case_globals, non_snake_case, clippy::all, clippy::restriction, clippy::pedantic)]
#[rustfmt::skip]
pub mod verbs;
