//! A mailbox that keeps its bound.

use std::sync::{Mutex, PoisonError};

use actix::dev::channel::{AddressReceiver, channel};
use actix::prelude::SendError;
use actix::{Actor, Addr, Context, Handler, Message};

/// actix honours a capacity only for `try_send` on one address: each clone gets a slot of its own, and
/// `do_send` ignores the bound. So the address never leaves this type.
pub struct Mailbox<A: Actor>(Mutex<Addr<A>>);

impl<A: Actor<Context = Context<A>>> Mailbox<A> {
    pub fn new(capacity: usize) -> (Self, AddressReceiver<A>) {
        let (sender, receiver) = channel(capacity);
        (Self(Mutex::new(Addr::new(sender))), receiver)
    }

    /// Never blocks. Gives the message back if there is no room for it.
    pub fn post<M>(&self, message: M) -> Result<(), M>
    where
        M: Message<Result = ()> + Send + 'static,
        A: Handler<M>,
    {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).try_send(message).map_err(SendError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Idle;
    struct Note;

    impl Actor for Idle {
        type Context = Context<Self>;
    }

    impl Message for Note {
        type Result = ();
    }

    impl Handler<Note> for Idle {
        type Result = ();

        fn handle(&mut self, _: Note, _: &mut Context<Self>) {}
    }

    #[test]
    fn many_senders_share_one_bound() {
        let (mailbox, _unread) = Mailbox::<Idle>::new(4);
        let accepted: usize = std::thread::scope(|scope| {
            let send = || (0..100).filter(|_| mailbox.post(Note).is_ok()).count();
            let senders: Vec<_> = (0..8).map(|_| scope.spawn(send)).collect();
            senders.into_iter().map(|sender| sender.join().unwrap()).sum()
        });
        assert_eq!(accepted, 4);
    }
}
