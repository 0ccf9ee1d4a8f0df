//! Counts heap allocations, by standing in for the C library's allocator in this executable.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use braid_suites::cases::{Route, braid};
use braid_suites::traffic::{self, Plan, Receiver, Sender};

static IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ON_THREAD: Cell<usize> = const { Cell::new(0) };
}

macro_rules! count_calls_of {
    ($($name:ident => $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" {
            fn $real($($argument: $type),*) -> *mut c_void;
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            IN_PROCESS.fetch_add(1, Relaxed);
            ON_THREAD.set(ON_THREAD.get() + 1);
            // SAFETY: the caller keeps the contract of the function that this one replaces.
            unsafe { $real($($argument),*) }
        }
    )*};
}

count_calls_of! {
    malloc => __libc_malloc(size: usize);
    calloc => __libc_calloc(count: usize, size: usize);
    realloc => __libc_realloc(old: *mut c_void, size: usize);
    memalign => __libc_memalign(alignment: usize, size: usize);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: *mut *mut c_void, alignment: usize, size: usize) -> c_int {
    // SAFETY: the caller gives a valid alignment and a place for the result.
    unsafe {
        out.write(memalign(alignment, size));
        if out.read().is_null() { libc::ENOMEM } else { 0 }
    }
}

pub fn a_message_allocates_nothing(route: Route) {
    const WARM_UP: usize = 64;
    const MESSAGES: usize = 3000;
    let context = braid();
    let before = ON_THREAD.get();
    let (listener, handle) = context.listen(route.far).unwrap();
    assert!(ON_THREAD.get() > before, "the plugin's allocations are not being counted");
    let (mut send, mut recv) = context.join(route.near, handle, listener).unwrap();
    let plan = Plan::new(&[0, 8, 4096, 4096, 70_000], WARM_UP + MESSAGES);
    let (mut sender, mut receiver) =
        (Sender::new(&mut send, &plan).unwrap(), Receiver::new(&mut recv, &plan).unwrap());
    while receiver.done() < WARM_UP {
        traffic::advance(&mut [&mut receiver, &mut sender]).unwrap();
    }

    let before = (ON_THREAD.get(), IN_PROCESS.load(Relaxed));
    traffic::run(&mut [&mut receiver, &mut sender]).unwrap();
    let (on_thread, in_process) = (ON_THREAD.get() - before.0, IN_PROCESS.load(Relaxed) - before.1);
    assert_eq!(on_thread, 0, "allocations on the calling thread in {MESSAGES} messages");
    // The keeper may allocate as time passes, but not for each message.
    assert!(in_process < MESSAGES / 2, "{in_process} allocations on other threads in {MESSAGES} messages");
}
