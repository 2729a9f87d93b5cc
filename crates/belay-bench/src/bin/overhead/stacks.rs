//! The contenders, each around the same inner service.

use std::fmt::Debug;
use std::task::Poll;
use std::time::Duration;

use failsafe::futures::CircuitBreaker as _;
use futures_util::TryFutureExt;
use tower::{Layer, Service, ServiceBuilder, service_fn};
use tower_belay::{
    BreakerLayer, BudgetLayer, Classifier, ClassifyLayer, Effect, Events, FallbackLayer, Kind,
    RetryLayer, TimeoutLayer,
};
use tower_resilience::{circuitbreaker, fallback, retry, timelimiter};

const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) trait Contender:
    Service<u64, Error: Debug, Future: Send> + Clone + Send + 'static
{
}

impl<S: Service<u64, Error: Debug, Future: Send> + Clone + Send + 'static> Contender for S {}

pub(crate) trait Inner:
    Service<u64, Response = u64, Error = Fault, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S: Service<u64, Response = u64, Error = Fault, Future: Send> + Clone + Send + Sync + 'static>
    Inner for S
{
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it failed")]
pub(crate) struct Fault;

/// Echoes, at once or after one trip through the scheduler.
pub(crate) fn bare(yields: bool) -> impl Inner {
    service_fn(move |number| {
        let mut pending = yields;
        std::future::poll_fn(move |cx| {
            if std::mem::take(&mut pending) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Poll::Ready(Ok(std::hint::black_box(number)))
        })
    })
}

/// The calls are counted against the run that the harness is in.
pub(crate) fn belay(inner: impl Inner, events: &Events) -> impl Contender {
    ServiceBuilder::new()
        .layer(BudgetLayer::new())
        .layer(
            FallbackLayer::new(Effect::Repeatable, "primary")
                .then("backup", inner.clone())
                .events(events.clone()),
        )
        .layer(RetryLayer::new(Effect::Repeatable))
        .layer(BreakerLayer::new("primary").events(events.clone()))
        .layer(TimeoutLayer::new(TIMEOUT))
        .layer(ClassifyLayer::new(Classifier::new().error(|_: &Fault| Some(Kind::ServerError))))
        .service(inner)
}

pub(crate) fn tower_resilience(inner: impl Inner) -> anyhow::Result<impl Contender> {
    let limited =
        timelimiter::TimeLimiterLayer::builder().timeout_duration(TIMEOUT).build().layer(inner);
    let guarded = circuitbreaker::CircuitBreakerLayer::builder()
        .consecutive_failures(5)
        .build()?
        .layer(limited);
    let retried = retry::RetryLayer::builder().max_attempts(3).build().layer(guarded);
    Ok(fallback::FallbackLayer::value(0).layer(retried))
}

/// tower's retry and timeout, failsafe's breaker, and `or_else`.
pub(crate) fn hand_built(inner: impl Inner) -> impl Contender {
    let (breaker, mut timed) =
        (failsafe::Config::new().build(), tower::timeout::Timeout::new(inner, TIMEOUT));
    let guarded = service_fn(move |number| breaker.call(timed.call(number).map_err(|_| Fault)));
    let retried = tower::retry::Retry::new(Retries(2), guarded);
    ServiceBuilder::new()
        .map_future(|it| TryFutureExt::or_else(it, async |_| Ok::<u64, failsafe::Error<Fault>>(0)))
        .service(retried)
}

#[derive(Clone)]
struct Retries(u8);

impl<E> tower::retry::Policy<u64, u64, E> for Retries {
    type Future = std::future::Ready<()>;

    fn retry(&mut self, _: &mut u64, result: &mut Result<u64, E>) -> Option<Self::Future> {
        self.0 = self.0.checked_sub(1).filter(|_| result.is_err())?;
        Some(std::future::ready(()))
    }

    fn clone_request(&mut self, request: &u64) -> Option<u64> {
        Some(*request)
    }
}
