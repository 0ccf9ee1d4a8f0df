//! The hello and the welcome, which tell each end of the other and settle the plan.

use std::net::TcpStream;

use super::{Channel, Dial, Ends, Hello, Invitation, Message, Party, Plan};
use crate::settings::Settings;

/// The sender's side.
pub(crate) struct Caller {
    pub ends: Ends,
    hello: Option<Box<Hello>>,
    /// The set-up socket, and then any data sockets.
    dials: Vec<(Dial, Option<TcpStream>)>,
    channel: Option<Channel>,
}

impl Caller {
    /// The listener sees the set-up socket under `number`, and the data sockets under the next ones.
    pub fn new(invitation: &Invitation, number: u32, hello: Hello) -> Self {
        let dial =
            |index: u8| (Dial::new(invitation.address, &invitation.token, number + u32::from(index)), None);
        Self {
            ends: Ends { ours: hello.party.clone(), theirs: invitation.party(), sending: true },
            dials: (0..=hello.data_sockets).map(dial).collect(),
            hello: Some(hello.into()),
            channel: None,
        }
    }

    pub fn waiting_for(&self) -> &'static str {
        if self.channel.is_some() { "a welcome" } else { "the listener" }
    }

    /// Gives the set-up socket once the welcome is there, with a plan if the connection is RDMA.
    pub fn poll(&mut self, settings: &Settings) -> Result<Option<(Channel, Option<Plan>)>, String> {
        if self.hello.is_some() {
            for (dial, socket) in self.dials.iter_mut().filter(|(_, socket)| socket.is_none()) {
                *socket = dial.poll(settings)?;
            }
            if self.dials.iter().any(|(_, socket)| socket.is_none()) {
                return Ok(None);
            }
            self.channel = self.dials[0].1.take().map(Channel::new);
        }
        let Some(channel) = &mut self.channel else { return Ok(None) };
        if let Some(hello) = self.hello.take() {
            channel.queue(&Message::Hello(hello), &[]);
        }
        let plan = match next(channel)? {
            Some(Message::Welcome(theirs, plan)) => {
                self.ends.theirs = *theirs;
                plan
            }
            Some(Message::Abort(why)) => return Err(why),
            Some(_) => return Err("the peer answered out of turn".into()),
            None => return Ok(None),
        };
        let Ends { ours, theirs, .. } = &self.ends;
        if !plan.as_ref().map_or(!(ours.is_rdma() && theirs.is_rdma()), |plan| plan.fits([ours, theirs])) {
            return Err("the peer's plan does not fit our devices".into());
        }
        Ok(self.channel.take().map(|channel| (channel, plan.map(|plan| *plan))))
    }

    pub fn take_data_sockets(&mut self) -> Vec<TcpStream> {
        self.dials.drain(..).filter_map(|(_, socket)| socket).collect()
    }
}

/// The receiver's side. Once the hello is there, it answers with a plan or with why there is none.
pub(crate) fn welcome(
    channel: &mut Channel,
    ends: &mut Ends,
    make_plan: impl FnOnce(&Hello, &Party) -> Result<Option<Plan>, String>,
) -> Result<Option<(Hello, Option<Plan>)>, String> {
    let planned = match next(channel)? {
        Some(Message::Hello(hello)) => {
            ends.theirs = hello.party.clone();
            make_plan(&hello, &ends.ours).map(|plan| (*hello, plan))
        }
        Some(_) => Err("the peer spoke out of turn".into()),
        None => return Ok(None),
    };
    channel.send(&match &planned {
        Ok((_, plan)) => Message::Welcome(ends.ours.clone().into(), plan.clone().map(Box::new)),
        Err(why) => Message::Abort(why.clone()),
    });
    planned.map(Some)
}

fn next(channel: &mut Channel) -> Result<Option<Message>, String> {
    channel.flush();
    match (channel.receive(), &channel.ending) {
        (None, Some(ending)) => Err(format!("{ending} during set-up")),
        (received, _) => Ok(received.map(|(message, _)| message)),
    }
}
