//! Shares calls between equal backends: several keys, regions or replicas.
//!
//! ```
//! use tower::{Layer, ServiceExt, service_fn};
//! use tower_belay::{BalanceLayer, Effect, Failure, Stack};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Failure> {
//! let region = |name| service_fn(move |_chat: u64| async move { Ok::<_, Failure>(name) });
//! let stack = Stack::llm(Effect::Repeatable);
//! let balance = BalanceLayer::new(Effect::Repeatable).affinity(|chat: &u64| Some(*chat));
//! let members = ["east", "west"].map(|name| (stack.named(name), region(name)));
//! let model = stack.pool("model", balance).layer(members);
//!
//! assert_eq!(model.clone().oneshot(7).await?, model.oneshot(7).await?);
//! # Ok(()) }
//! ```
//!
//! Calls with the same [affinity](BalanceLayer::affinity) go to the same member, so that its prompt
//! cache is used. Calls with none go to each member in turn. A member that fails quickly attracts no
//! traffic. In a [stack's pool](crate::Stack::pool), one that is much slower than the fastest loses its own.
//!
//! If a member is paused, open or full, or fails, the call goes at once to the next in its own
//! order. A failure that is about the request, or that leaves a side effect in doubt, goes to the
//! caller. If every member is full, the call queues at its own, unless another's wait is much
//! shorter. One attempt is sent to no more than three members that then fail.
//!
//! - **Readiness** is always granted. Each member is polled ready in its turn.
//! - **Cloning** is needed of the request and the members.
//! - **Cancellation** ends the turn in progress, and no other starts.
//! - **Cost** is two allocations for each call.

mod rank;
mod walk;

use std::cmp::Reverse;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tower::{BoxError, Layer, Service};

use crate::call::{Attempts, Effect, EffectOf, Events, Roles};
use crate::failure::Failure;

/// Makes a [`Balance`] of a list of named services. See the [module documentation](self).
///
/// [`Stack::pool`](crate::Stack::pool) puts it in its place among the other layers.
pub struct BalanceLayer<Req> {
    effect: EffectOf<Req>,
    affinity: Arc<dyn Fn(&Req) -> Option<u64> + Send + Sync>,
    can_serve: Arc<dyn Fn(&Req, &str) -> bool + Send + Sync>,
    events: Events,
}

unbounded_impls!(BalanceLayer<Req> { effect, affinity, can_serve, events });

impl<Req> BalanceLayer<Req> {
    /// `effect` is an [`Effect`], or a function from `&Req` to one.
    pub fn new(effect: impl Into<EffectOf<Req>>) -> Self {
        let (affinity, can_serve) = (Arc::new(|_: &Req| None), Arc::new(|_: &Req, _: &str| true));
        Self { effect: effect.into(), affinity, can_serve, events: Events::new() }
    }

    /// Keeps calls with the same key, such as a hash of a conversation's id, on one member. A key's
    /// member depends only on the members' names, so it is the same in every process.
    #[must_use]
    pub fn affinity(self, key: impl Fn(&Req) -> Option<u64> + Send + Sync + 'static) -> Self {
        Self { affinity: Arc::new(key), ..self }
    }

    /// Sends a request only to members for whose names `can_serve` is true.
    #[must_use]
    pub fn only(self, can_serve: impl Fn(&Req, &str) -> bool + Send + Sync + 'static) -> Self {
        Self { can_serve: Arc::new(can_serve), ..self }
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        Self { events, ..self }
    }
}

impl<Req, Members, Name, S> Layer<Members> for BalanceLayer<Req>
where
    Members: IntoIterator<Item = (Name, S)>,
    Name: Into<Arc<str>>,
{
    type Service = Balance<S, Req>;

    fn layer(&self, members: Members) -> Balance<S, Req> {
        let members = members.into_iter().map(|(name, it)| (name.into(), Mutex::new(it))).collect();
        Balance(Arc::new(Pool { layer: self.clone(), members, next: AtomicUsize::new(0) }))
    }
}

/// Answers from any of its members.
pub struct Balance<S, Req>(Arc<Pool<S, Req>>);

opaque_debug!(Balance<S, Req>);

impl<S, Req> Clone for Balance<S, Req> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

struct Pool<S, Req> {
    layer: BalanceLayer<Req>,
    /// The locks spare the services from having to be `Sync`.
    members: Vec<(Arc<str>, Mutex<S>)>,
    next: AtomicUsize,
}

impl<S, Req> Pool<S, Req> {
    /// The members that can serve `request`, best first. By rendezvous hashing, a member that is
    /// lost or added moves only its own conversations, and those spread over all the others.
    fn order(&self, request: &Req, effect: &Effect) -> Vec<usize> {
        let name = |at: usize| &*self.members[at].0;
        let mut order: Vec<_> = (0..self.members.len())
            .filter(|at| (self.layer.can_serve)(request, name(*at)))
            .collect();
        // A keyed request has to find the same member again.
        let key = (self.layer.affinity)(request).or(effect.key().as_deref().map(rank::of_key));
        let turn = key.is_none().then(|| self.next.fetch_add(1, Relaxed));
        let first = turn.and_then(|turn| Some(order[turn.checked_rem(order.len())?]));
        order
            .sort_by_key(|at| (Some(*at) != first, Reverse(rank::of_member(name(*at), key, turn))));
        order
    }
}

impl<S, Req> Service<Req> for Balance<S, Req>
where
    S: Service<Req, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    Req: Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, Failure>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Roles::REPEATER.poll_ready(|| Poll::Ready(Ok(()))).0
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let attempts = Attempts::new(self.0.layer.effect.get(&request), &self.0.layer.events);
        Box::pin(walk::walk(self.0.clone(), request, attempts))
    }
}
