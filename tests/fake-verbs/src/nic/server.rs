//! The threads: one for each connection, and one that moves the packets that calls leave behind.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use parking_lot::{Condvar, Mutex, MutexGuard};
use zerocopy::{IntoBytes, TryFromBytes};

use super::World;
use super::objects::Caller;
use super::process::Process;
use crate::Host;
use crate::call::{CONTROL_SOCKET, NIC_SOCKET, Request};
use crate::tree::Tree;

#[derive(Default)]
struct Shared {
    world: Mutex<World>,
    work: Condvar,
    stopping: AtomicBool,
}

pub struct Server {
    shared: Arc<Shared>,
    sockets: Vec<PathBuf>,
}

impl Server {
    pub fn start(root: &Path, hosts: &[Host]) -> io::Result<Self> {
        let mut server = Self { shared: Arc::default(), sockets: Vec::new() };
        for (index, host) in hosts.iter().enumerate() {
            let directory = root.join(&host.name);
            server.shared.world.lock().add_host(host, Tree::create(&directory, host)?);
            server.listen(directory.join(NIC_SOCKET), move |shared, stream| {
                shared.serve_calls(index, &stream)
            })?;
        }
        server.listen(root.join(CONTROL_SOCKET), |shared, stream| drop(shared.serve_command(&stream)))?;
        let shared = server.shared.clone();
        thread::spawn(move || shared.move_packets());
        Ok(server)
    }

    fn listen(
        &mut self,
        path: PathBuf,
        serve: impl Fn(&Shared, UnixStream) + Copy + Send + 'static,
    ) -> io::Result<()> {
        let (listener, shared) = (UnixListener::bind(&path)?, self.shared.clone());
        self.sockets.push(path);
        thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !shared.stopping.load(SeqCst)).flatten() {
                let shared = shared.clone();
                thread::spawn(move || serve(&shared, stream));
            }
        });
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let world = self.shared.world.lock();
        self.shared.stopping.store(true, SeqCst);
        self.shared.work.notify_one();
        drop(world);
        // A connection wakes each listener, which then sees that it is to stop.
        self.sockets.iter().for_each(|socket| drop(UnixStream::connect(socket)));
    }
}

impl Shared {
    /// Small messages go at once. Large ones are still under way when their call returns.
    fn change<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        let mut world = self.world.lock();
        let result = change(&mut world);
        if world.advance().is_some() {
            self.work.notify_one();
        }
        result
    }

    fn move_packets(&self) {
        let mut world = self.world.lock();
        while !self.stopping.load(SeqCst) {
            match world.advance() {
                Some(due) if due <= std::time::Instant::now() => MutexGuard::bump(&mut world),
                Some(due) => drop(self.work.wait_until(&mut world, due)),
                None => self.work.wait(&mut world),
            }
        }
    }

    fn serve_calls(&self, host: usize, mut stream: &UnixStream) {
        let mut caller = Caller { host, process: Process::behind(stream), context: None };
        let mut bytes = [0; size_of::<Request>()];
        while stream.read_exact(&mut bytes).is_ok() {
            let Ok(request) = Request::try_read_from_bytes(&bytes) else { break };
            let reply = self.change(|world| world.call(&mut caller, &request, stream));
            if stream.write_all(reply.as_bytes()).is_err() {
                break;
            }
        }
        if let Some(context) = caller.context {
            self.change(|world| world.release(context));
        }
    }

    fn serve_command(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        let (place, command): (String, _) = serde_json::from_str(&line)?;
        let reply = self.change(|world| world.command(&place, command));
        writeln!(stream, "{}", serde_json::to_string(&reply)?)
    }
}
