//! An upstream whose shared state has been made, ready to go over a transport.

use std::sync::Arc;

use http::{Request, Response};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::breaker::BreakerHandle;
use tower_belay::stack::{PoolLayer, StackLayer};

use super::Endpoint;
use super::addressed::Addressed;
use super::flaws::Flaws;
use super::key_home::Claiming;
use crate::inspect::InspectLayer;
use crate::model::Issued;
use crate::wire::{Body, HttpService, Replay};

#[derive(Clone, Debug)]
pub(crate) struct Prepared {
    pub(super) name: Arc<str>,
    pub(super) pool: Option<PoolLayer<Request<Replay>>>,
    /// A backend that is no pool is its own only member.
    pub(super) members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    pub(super) name: Arc<str>,
    pub(super) stack: StackLayer<Request<Replay>, Response<Body>>,
    pub(super) endpoint: Option<Arc<Endpoint>>,
    pub(super) inspect: InspectLayer,
    pub(super) issued: Option<Arc<Issued>>,
}

/// The member of a pool that a response came from.
#[derive(Clone)]
pub(super) struct ServedBy(pub(super) Arc<str>);

#[cfg(feature = "translate")]
impl Member {
    pub(super) fn translate(&self) -> super::TranslateLayer {
        let layer = self.endpoint.as_ref().map(|it| it.translate.clone()).unwrap_or_default();
        super::TranslateLayer { member: Some(self.name.clone()), ..layer }
    }
}

impl Prepared {
    pub(crate) fn breakers(&self) -> impl Iterator<Item = BreakerHandle> {
        self.members.iter().map(|member| member.stack.breaker())
    }

    pub(crate) fn over<S, B>(&self, transport: S) -> HttpService
    where
        S: Service<Request<Replay>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let addressed = |member: &Member, transport| {
            let addressed =
                Addressed::new(member.endpoint.clone(), member.inspect.layer(transport));
            #[cfg(feature = "translate")]
            let addressed = super::translating::Plainer::new(member.translate(), addressed);
            let backend = self.name.clone();
            Claiming { inner: addressed, member: member.name.clone() }
                .map_request(move |request| Flaws::apply(&backend, request))
        };
        let Some(pool) = &self.pool else {
            return HttpService::new(
                self.members[0].stack.layer(addressed(&self.members[0], transport)),
            );
        };
        HttpService::new(pool.layer(self.members.iter().map(|member| {
            let served_by = ServedBy(member.name.clone());
            let label = move |mut response: Response<Body>| {
                response.extensions_mut().insert(served_by);
                response
            };
            (member.stack.clone(), addressed(member, transport.clone()).map_response(label))
        })))
    }
}
