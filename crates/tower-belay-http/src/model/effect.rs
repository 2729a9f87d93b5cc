//! What repeating a request means.

use http::{Method, Request};
use tower_belay::Effect;

use super::ModelRequest;
use super::path::{is_free, manages_state};
use crate::dialect::Dialect;
use crate::wire::{Replay, idempotency};

impl Dialect {
    /// What repeating `request` means.
    ///
    /// An [`Effect`] in the request's extensions decides. Otherwise reads are repeatable, and so
    /// are a model's calls, except those that create jobs or files. Any other request with an
    /// `Idempotency-Key` is keyed, as is a `PUT` or `DELETE` with a key in a header such as
    /// `X-Idempotency-Key`. Without a key, those two are repeatable, and the rest are once.
    ///
    /// An [`Upstream`](crate::Upstream) also reads the body. It counts `"background": true` as a job. A
    /// request is once if it adds to a stored conversation, may call hosted MCP tools, names a container,
    /// or gives one a network.
    pub fn effect<B>(&self, request: &Request<B>) -> Effect {
        effect_of_head(request, self.is_model() && !manages_state(request.uri().path()))
    }
}

impl ModelRequest {
    /// Whether it asks for more than an answer.
    pub(crate) fn may_act(&self) -> bool {
        self.background || self.acts_whatever_its_key()
    }

    /// No provider says that a key keeps these from happening twice.
    fn acts_whatever_its_key(&self) -> bool {
        self.has_hosted_tools || self.is_appended
    }
}

pub(crate) fn effect(dialect: &Dialect, request: &Request<Replay>) -> Effect {
    match dialect.is_model().then(|| ModelRequest::of(request.body())).flatten() {
        // Counting a prompt's tokens changes nothing.
        Some(_) if is_free(request.uri().path()) => dialect.effect(request),
        Some(it) if it.acts_whatever_its_key() => {
            request.extensions().get().cloned().unwrap_or(Effect::Once)
        }
        // A background job outlives its connection, so each sending may be billed.
        Some(it) if it.background => effect_of_head(request, false),
        _ => dialect.effect(request),
    }
}

fn effect_of_head<B>(request: &Request<B>, asks_a_model: bool) -> Effect {
    let (headers, is_idempotent) = (request.headers(), Method::is_idempotent(request.method()));
    // Another header is too weak a promise to retry a `POST` on, but shows that a backup would act again.
    let other = || idempotency::any_key(headers).filter(|_| is_idempotent);
    let key = || idempotency::key(headers).or_else(other)?.to_str().ok();
    match request.extensions().get::<Effect>() {
        Some(declared) => declared.clone(),
        None if asks_a_model || request.method().is_safe() => Effect::Repeatable,
        None => match key() {
            Some(key) => Effect::keyed(key),
            None if is_idempotent => Effect::Repeatable,
            None => Effect::Once,
        },
    }
}
