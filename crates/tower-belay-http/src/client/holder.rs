//! Sends a request that needs a stored response, conversation or file to the backend that has it.

use std::sync::Arc;

use http::Request;
use tower_belay::{Backend, Delivery, Failure, Kind};

use super::prepared::Prepared;
use crate::model::{Issued, ModelRequest, Owner, path};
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
    pub(super) fn locate(&self, request: &mut Request<Replay>) -> Result<(), Failure> {
        request.extensions_mut().remove::<Holder>();
        let (mut tied, owner) = (None, request.extensions().get::<Owner>());
        let Some((first, _)) = self.0.first() else { return Ok(()) };
        let read = ModelRequest::of(request.body());
        let in_body = read.into_iter().flat_map(ModelRequest::stored_ids);
        let mut is_tied = false;
        for id in in_body.chain(path::stored_id(request.uri().path())) {
            let known =
                self.0.iter().find_map(|(holder, it)| Some((holder, it.recall(id, owner)?)));
            // Files and conversations can be made elsewhere, but every response has come through here.
            let is_response = id.starts_with("resp") || path::is_free(request.uri().path());
            if known.as_ref().map_or(owner.is_some() && is_response, |(_, it)| !it.is_own) {
                let unknown = Failure::new(Kind::NotFound).with_delivery(Delivery::NotSent);
                return Err(
                    unknown.with_message("nothing with that id has been stored for this caller")
                );
            }
            (tied, is_tied) = (tied.or(known), true);
        }
        if is_tied {
            let (holder, tokens) = tied.map_or((first, None), |(holder, it)| (holder, it.tokens));
            request.extensions_mut().insert(holder.clone());
            tokens.map(|tokens| request.extensions_mut().insert(tokens));
        }
        Ok(())
    }

    pub(super) fn has(&self, id: &str) -> bool {
        self.0.iter().any(|(_, issued)| issued.recall(id, None).is_some())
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
