//! A layer of your own, written on tower-belay's public items alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tower::{BoxError, Layer, Service};
use tower_belay::event::{Event, What};
use tower_belay::{Attempts, EffectOf, Events, Failure, Kind, Settlement};

/// Asks once more after a refused key, as a client whose token may just have been renewed would.
/// It also counts the responses that are still arriving.
#[derive(Clone)]
pub(crate) struct SecondChanceLayer<Req> {
    effect: EffectOf<Req>,
    events: Events,
    open: Arc<AtomicUsize>,
}

impl<Req> SecondChanceLayer<Req> {
    pub(crate) fn new(effect: impl Into<EffectOf<Req>>, events: Events) -> Self {
        Self { effect: effect.into(), events, open: Arc::default() }
    }

    /// The calls whose response, or stream, has not ended.
    pub(crate) fn open(&self) -> usize {
        self.open.load(Relaxed)
    }
}

impl<S, Req: Clone> Layer<S> for SecondChanceLayer<Req> {
    type Service = SecondChance<S, Req>;

    fn layer(&self, inner: S) -> Self::Service {
        SecondChance { inner, layer: self.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct SecondChance<S, Req> {
    inner: S,
    layer: SecondChanceLayer<Req>,
}

impl<S, Req> Service<Req> for SecondChance<S, Req>
where
    S: Service<Req, Response: Send, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    Req: Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<S::Response, Failure>>;

    /// `Attempts::send` waits for the inner service.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (inner, SecondChanceLayer { effect, events, open }) =
            (self.inner.clone(), self.layer.clone());
        // It guards side effects, including those of a handler further in.
        let mut attempts = Attempts::new(effect.get(&request), &events);
        let call = async move {
            match attempts.send(inner.clone(), request.clone()).await {
                Err(failure) if failure.kind() == Kind::Auth && attempts.may_repeat() => {
                    events.report(Event::new(What::Retrying).with_failure(&failure));
                    attempts.send(inner, request).await
                }
                result => result,
            }
        };
        Box::pin(async move {
            open.fetch_add(1, Relaxed);
            Settlement::watch(call, move |_ending| _ = open.fetch_sub(1, Relaxed)).await
        })
    }
}
