//! The requests that servers have put to the client.
//!
//! A restarted server uses its ids again. A person's late answer to an old question must not be taken
//! for the answer to a new one.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::Flight;
use crate::mcp::message::{Id, RpcMessage, own_id};

const MOST_OPEN: usize = 1_024;

#[derive(Default)]
pub(super) struct Questions(VecDeque<Question>);

struct Question {
    /// Its id for the client, and for the server.
    known_as: Id,
    id: Id,
    /// `None` once that server has gone.
    server: Option<Arc<str>>,
    pause: Pause,
}

/// Stops the clocks of some calls. On stdio, nothing says which call a question is for.
#[derive(Default)]
struct Pause(Vec<Weak<Flight>>);

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|it| it.start_clock());
    }
}

impl Questions {
    pub(super) fn open(
        &mut self,
        server: &Arc<str>,
        request: RpcMessage,
        mut waiting: Vec<Weak<Flight>>,
    ) -> RpcMessage {
        let Some(id) = request.id().cloned() else { return request };
        waiting
            .retain(|it| !request.is("ping") && it.upgrade().map(|it| it.stop_clock()).is_some());
        let is_taken = self.0.iter().any(|it| it.known_as == id);
        let known_as = if is_taken { own_id() } else { id.clone() };
        let request = if is_taken { request.with_id(&known_as) } else { request };
        if self.0.len() == MOST_OPEN {
            self.0.pop_front();
        }
        let (server, pause) = (Some(server.clone()), Pause(waiting));
        self.0.push_back(Question { known_as, id, server, pause });
        request
    }

    /// Gives the id that the client knows it by.
    pub(super) fn withdraw(&mut self, server: &str, id: &Id) -> Option<Id> {
        let at =
            self.0.iter().position(|it| it.id == *id && it.server.as_deref() == Some(server))?;
        Some(self.0.remove(at)?.known_as)
    }

    pub(super) fn answer(&mut self, answer: RpcMessage) -> Option<(Option<Arc<str>>, RpcMessage)> {
        let at = self.0.iter().position(|it| Some(&it.known_as) == answer.id());
        let Some(Question { known_as, id, server, .. }) = at.and_then(|at| self.0.remove(at))
        else {
            return Some((None, answer));
        };
        Some((Some(server?), if id == known_as { answer } else { answer.with_id(&id) }))
    }

    pub(super) fn abandon(&mut self, server: &str) -> Vec<RpcMessage> {
        let abandon = |question: &mut Question| {
            (question.server, question.pause) = Default::default();
            RpcMessage::cancellation(&question.known_as, "the server has stopped")
        };
        self.0.iter_mut().filter(|it| it.server.as_deref() == Some(server)).map(abandon).collect()
    }

    pub(super) fn holds_up_a_call(&self) -> bool {
        self.0.iter().flat_map(|it| &it.pause.0).any(|it| it.strong_count() > 0)
    }
}
