//! Sends a request that needs a stored response, conversation or file to the backend that has it.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;
use http::Request;
use tower_belay::{Backend, Delivery, Failure, Kind};

use super::prepared::{Member, Prepared};
use crate::model::{Issued, ModelRequest, Need, Owner, StoredIds, StoredTokens, path};
use crate::wire::Replay;

/// The models in a chain, in order, with what each has stored.
#[derive(Clone, Debug, Default)]
pub(super) struct Holders(Vec<(Holder, Arc<Issued>)>);

/// The one backend that can serve a request. It travels in the request's extensions.
#[derive(Clone, Debug)]
pub(super) struct Holder {
    backend: Arc<str>,
    /// The same, unless the backend is a pool.
    pub(super) member: Arc<str>,
}

impl Holder {
    pub(super) fn new(backend: &Prepared, member: &Member) -> Self {
        Self { backend: backend.name.clone(), member: member.name.clone() }
    }
}

impl Holders {
    pub(super) fn with(mut self, backend: &Prepared) -> Self {
        let members = backend.members.iter();
        self.0
            .extend(members.filter_map(|it| Some((Holder::new(backend, it), it.issued.clone()?))));
        self
    }

    /// Labels `request` with the backend that it is tied to, if any. What we have not seen issued
    /// is taken to be the first backend's.
    pub(super) fn locate(
        self: Arc<Self>,
        mut request: Request<Replay>,
    ) -> impl Future<Output = Result<Request<Replay>, Failure>> + Send {
        request.extensions_mut().remove::<Holder>();
        if self.0.is_empty() || needs(&request).next().is_none() {
            return Either::Left(ready(Ok(request)));
        }
        Either::Right(Box::pin(async move {
            let ids = Vec::from_iter(needs(&request).map(|(id, _)| id));
            for memory in self.memories() {
                if let Err(error) = memory.load(&ids).await
                    && request.extensions().get::<Owner>().is_some()
                {
                    let failure =
                        unsent(Kind::Overloaded, "the owners of stored ids cannot be read");
                    return Err(failure
                        .with_source(error)
                        .with_retry_after(Duration::from_secs(1)));
                }
            }
            self.tie(&mut request).map(|()| request)
        }))
    }

    fn memories(&self) -> impl Iterator<Item = &StoredIds> {
        let is_first =
            |(at, ids): &(usize, &StoredIds)| self.0[..*at].iter().all(|it| !it.1.ids.is_same(ids));
        self.0.iter().map(|it| &it.1.ids).enumerate().filter(is_first).map(|it| it.1)
    }

    fn tie(&self, request: &mut Request<Replay>) -> Result<(), Failure> {
        let (mut is_tied, mut found, owner) = (false, None, request.extensions().get::<Owner>());
        if owner.is_some()
            && ModelRequest::of(request.body()).is_some_and(|it| it.references().has_too_many)
        {
            return Err(unsent(Kind::InvalidRequest, "the request names too many stored ids"));
        }
        for (id, need) in needs(request) {
            #[cfg(feature = "translate")]
            if is_independent(request, id, need)? {
                continue;
            }
            let known = self.memories().find_map(|it| it.recall(id));
            // Files and conversations can be made elsewhere, but every answer has come through here.
            let must_be_known = need == Need::Item
                || (need == Need::Continues && (id.starts_with("resp") || id.starts_with("msg")));
            if owner.is_some()
                && known.as_ref().map_or(must_be_known, |it| it.owner.as_ref() != owner)
            {
                return Err(unsent(
                    Kind::NotFound,
                    "nothing with that id has been stored for this caller",
                ));
            }
            if need != Need::Mention {
                (is_tied, found) = (true, found.or(known));
            }
        }
        if is_tied {
            let holder = found.as_ref().and_then(|it| self.holder_called(&it.backend));
            request.extensions_mut().insert(holder.unwrap_or(&self.0[0].0).clone());
            found
                .and_then(|it| it.tokens)
                .map(|it| request.extensions_mut().insert(StoredTokens(it)));
        }
        Ok(())
    }

    /// That backend, or else one with its URL and key, as another model on the same account has.
    fn holder_called(&self, name: &str) -> Option<&Holder> {
        let own = self.0.iter().find(|it| *it.0.member == *name);
        own.or_else(|| self.0.iter().find(|it| it.1.shares_account_with(name))).map(|it| &it.0)
    }

    pub(super) fn has(&self, id: &str) -> bool {
        self.memories()
            .filter_map(|it| it.recall(id))
            .any(|it| self.0.iter().any(|(holder, _)| holder.member == it.backend))
    }
}

/// Whether any backend can be given what `id` names. It fails if none can.
#[cfg(feature = "translate")]
fn is_independent(request: &Request<Replay>, id: &str, need: Need) -> Result<bool, Failure> {
    let kept = request.extensions().get::<super::recall::Recall>().and_then(|it| it.find(id));
    let is_unstored =
        crate::model::items::is_ours(id) || kept.as_ref().is_some_and(|it| it.author.is_none());
    match need {
        Need::Item if kept.is_some_and(|it| it.text.is_some()) => Ok(true),
        Need::Item | Need::Continues if is_unstored => Err(unsent(
            Kind::NotFound,
            "no backend has stored that answer, and it is no longer remembered here; send the whole conversation",
        )),
        Need::Item | Need::Continues | Need::Attachment | Need::Mention => Ok(false),
    }
}

/// Only an owner's request has to be checked for the ids that it merely mentions.
fn needs(request: &Request<Replay>) -> impl Iterator<Item = (&str, Need)> {
    let (path, has_owner) = (request.uri().path(), request.extensions().get::<Owner>().is_some());
    let in_path = path::stored_id(path)
        .map(|id| (id, if path::is_free(path) { Need::Item } else { Need::Attachment }));
    let in_body = ModelRequest::of(request.body()).into_iter().flat_map(|it| it.references().all());
    in_body.filter(move |it| has_owner || it.1 != Need::Mention).chain(in_path)
}

fn unsent(kind: Kind, why: &'static str) -> Failure {
    Failure::new(kind).with_message(why).with_delivery(Delivery::NotSent)
}

pub(super) fn skip(request: &Request<Replay>, backend: &Backend) -> Option<Failure> {
    let Holder { member, .. } =
        request.extensions().get::<Holder>().filter(|it| *it.backend != *backend.name())?;
    Some(Failure::new(Kind::InvalidRequest).with_message(format!(
        "it needs what {member} has stored, or its idempotency key has gone there"
    )))
}

pub(super) fn can_serve(request: &Request<Replay>, member: &str) -> bool {
    request.extensions().get::<Holder>().is_none_or(|holder| *holder.member == *member)
}
