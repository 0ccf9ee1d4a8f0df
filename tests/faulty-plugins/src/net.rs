//! Connections that are queues in memory.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use nccl_plugin_api::net::{Buffer, Config, Handle, Loans, Memory, Net, Properties, Receive};
use nccl_plugin_api::{Error, ErrorKind, Result, export_net};

use crate::{fault, hang, new_handle};

export_net!(Queues);

/// Messages, each with its tag.
type Wire = Arc<Mutex<VecDeque<(i32, Vec<u8>)>>>;

#[derive(Default)]
struct Queues {
    dialled: Mutex<BTreeMap<Handle, Wire>>,
}

struct Receiver {
    wire: Wire,
    posted: usize,
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if fault("crash-on-abort") && self.posted > 0 {
            std::process::abort();
        }
        if fault("leak") {
            std::mem::forget(std::fs::File::open("/dev/null"));
        }
    }
}

impl Net for Queues {
    const NAME: &'static CStr = c"Faulty";

    type Listener = Handle;
    type Connecting = Wire;
    type Sender = Wire;
    type Receiver = Receiver;
    type Registrar = ();
    type Region = ();
    type Request = Vec<(i32, Buffer)>;

    fn open() -> Result<Self> {
        static OPENED: AtomicBool = AtomicBool::new(false);
        if fault("exit") {
            std::process::exit(0);
        }
        if fault("no-start") || (OPENED.swap(true, Ordering::Relaxed) && fault("no-restart")) {
            return Err(Error::new(ErrorKind::System, "the fabric is asleep"));
        }
        Ok(Self::default())
    }

    fn devices(&self) -> usize {
        2
    }

    fn properties(&self, device: usize) -> Result<Properties> {
        let mut properties = Properties::new(format!("queue{}", if fault("same-name") { 0 } else { device }));
        properties.max_group = 2;
        Ok(properties)
    }

    fn fuse(&self, _: &[usize]) -> Result<Option<usize>> {
        Ok(fault("fuse-in-place").then_some(1))
    }

    fn listen(&self, _: &Config, _: usize) -> Result<(Handle, Handle)> {
        let handle = new_handle();
        Ok((handle, handle))
    }

    fn connect(&self, _: &Config, _: usize, handle: &Handle) -> Result<Wire> {
        Ok(self.dialled.lock().unwrap().entry(*handle).or_default().clone())
    }

    fn poll_connect(&self, wire: &mut Wire) -> Result<Poll<(Wire, ())>> {
        Ok(Poll::Ready((wire.clone(), ())))
    }

    fn poll_accept(&self, handle: &mut Handle) -> Result<Poll<(Receiver, ())>> {
        match self.dialled.lock().unwrap().remove(handle) {
            Some(wire) => Ok(Poll::Ready((Receiver { wire, posted: 0 }, ()))),
            None if fault("blocking-accept") => hang(),
            None => Ok(Poll::Pending),
        }
    }

    fn register((): &(), memory: Memory<'_>) -> Result<()> {
        if fault("aligned-only") && !memory.address.is_multiple_of(8) {
            return Err(Error::new(ErrorKind::Argument, "the range is not aligned"));
        }
        Ok(())
    }

    fn send(
        wire: &mut Wire,
        buffer: Buffer,
        tag: i32,
        _: Option<&()>,
        loans: &mut Loans,
    ) -> Result<Option<Self::Request>> {
        let (mut bytes, mut wire) = (loans.read(&buffer).unwrap().to_vec(), wire.lock().unwrap());
        if fault("flip") && bytes.len() > 4096 {
            bytes[4096] ^= 1;
        }
        let place = if fault("overtake") { 0 } else { wire.len() };
        wire.insert(place, (tag, bytes));
        Ok(Some(Vec::new()))
    }

    fn receive(
        receiver: &mut Receiver,
        group: &[Receive<'_, ()>],
        polled: bool,
        _: &mut Loans,
    ) -> Result<Option<Self::Request>> {
        if (fault("shallow") && receiver.posted == 16) || (fault("no-ll") && polled) {
            return Err(Error::new(ErrorKind::Internal, "no request is free"));
        }
        receiver.posted += 1;
        Ok(Some(group.iter().map(|it| (it.tag, it.buffer)).collect()))
    }

    fn test_send(_: &mut Wire, _: &mut Self::Request, _: &mut Loans) -> Result<Poll<()>> {
        Ok(Poll::Ready(()))
    }

    /// It counts on receives being tested oldest first.
    fn test_receive(
        receiver: &mut Receiver,
        group: &mut Self::Request,
        sizes: &mut [usize],
        loans: &mut Loans,
    ) -> Result<Poll<()>> {
        let mut wire = receiver.wire.lock().unwrap();
        if wire.len() < group.len() {
            return Ok(Poll::Pending);
        }
        for (arrival, (tag, bytes)) in wire.drain(..group.len()).enumerate() {
            let index =
                group.iter().position(|it| it.0 == tag).filter(|_| !fault("no-tags")).unwrap_or(arrival);
            let room = loans.write(&group[index].1).unwrap();
            if bytes.len() > room.len() && !fault("cut-short") {
                return Err(Error::new(ErrorKind::Usage, "the message is too long"));
            }
            sizes[index] = bytes.len().min(room.len());
            room[..sizes[index]].copy_from_slice(&bytes[..sizes[index]]);
        }
        receiver.posted -= 1;
        Ok(Poll::Ready(()))
    }
}
