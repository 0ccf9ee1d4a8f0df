//! A plugin of each kind that works within one process, and breaks the rule that `FAULT` names.

mod net;
mod one_sided;
mod profiler;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use nccl_plugin_api::net::Handle;

fn fault(name: &str) -> bool {
    static FAULT: LazyLock<String> = LazyLock::new(|| std::env::var("FAULT").unwrap_or_default());
    *FAULT == name
}

/// A handle that no other listener in the process has.
fn new_handle() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let mut handle = [0; _];
    handle[..8].copy_from_slice(&NEXT.fetch_add(1, Ordering::Relaxed).to_le_bytes());
    handle
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}
