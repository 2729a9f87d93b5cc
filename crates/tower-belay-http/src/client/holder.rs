//! Sends a request that needs a stored response, conversation or file to the backend that has it.

use std::sync::Arc;

use http::Request;
use tower_belay::{Backend, Failure, Kind};

use super::prepared::Prepared;
use crate::model::{Issued, ModelRequest, path};
use crate::wire::Replay;

/// The models in a chain, in order, with what each has stored.
#[derive(Clone, Debug, Default)]
pub(super) struct Holders(Vec<(Holder, Arc<Issued>)>);

/// The one backend that can serve a request. It travels in the request's extensions.
#[derive(Clone, Debug)]
struct Holder {
    backend: Arc<str>,
    /// The same, unless the backend is a pool.
    member: Arc<str>,
}

impl Holders {
    pub(super) fn with(mut self, backend: &Prepared) -> Self {
        self.0.extend(backend.members.iter().filter_map(|member| {
            let holder = Holder { backend: backend.name.clone(), member: member.name.clone() };
            Some((holder, member.issued.clone()?))
        }));
        self
    }

    /// Labels `request` with the backend that it is tied to, if any. What we have not seen issued
    /// is taken to be the first backend's.
    pub(super) fn locate(&self, request: &mut Request<Replay>) {
        request.extensions_mut().remove::<Holder>();
        let Some((first, _)) = self.0.first() else { return };
        let in_body =
            ModelRequest::of(request.body()).into_iter().flat_map(ModelRequest::stored_ids);
        let mut ids = in_body.chain(path::stored_id(request.uri().path())).peekable();
        if ids.peek().is_none() {
            return;
        }
        let known = ids
            .find_map(|id| self.0.iter().find_map(|(holder, it)| Some((holder, it.recall(id)?))));
        drop(ids);
        let (holder, tokens) = known.unwrap_or((first, None));
        request.extensions_mut().insert(holder.clone());
        if let Some(tokens) = tokens {
            request.extensions_mut().insert(tokens);
        }
    }
}

pub(super) fn skip(request: &Request<Replay>, backend: &Backend) -> Option<Failure> {
    let Holder { member, .. } =
        request.extensions().get::<Holder>().filter(|it| *it.backend != *backend.name())?;
    Some(
        Failure::new(Kind::InvalidRequest)
            .with_message(format!("it needs what {member} has stored")),
    )
}

pub(super) fn can_serve(request: &Request<Replay>, member: &str) -> bool {
    request.extensions().get::<Holder>().is_none_or(|holder| *holder.member == *member)
}
