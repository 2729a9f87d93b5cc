//! No protection, tower-resilience, and tower-belay, each over the same backends.

use std::sync::Arc;
use std::time::Duration;

use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::{
    Classifier, Effect, Failure, FallbackLayer, Kind, Meter, RepairLayer, Stack, Usage,
};
use tower_resilience::circuitbreaker::{CircuitBreakerError, CircuitBreakerLayer};
use tower_resilience::retry::{ExponentialRandomBackoff, RetryLayer};
use tower_resilience::timelimiter::{TimeLimiterError, TimeLimiterLayer};
use tower_resilience::{fallback, retry};

use crate::backend::{Ask, Fault, TOKENS};

/// The peer's breaker reads the real clock. Its runs are held to this many times real time, and its
/// cooldown is shortened to match.
pub(crate) const SPEED: u32 = 500;
pub(crate) const COOLDOWN: Duration = Duration::from_secs(30);

pub(crate) type Protected = BoxCloneSyncService<Ask, usize, BoxError>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contender {
    Unprotected,
    Peer,
    Belay,
}

/// What the user knows of the job. Ours takes only the effect; the peer's settings follow from both.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Job {
    Interactive,
    /// There is no backup, or no hurry, so it pays to keep trying.
    Patient,
    SideEffect,
}

impl Contender {
    pub(crate) const ALL: [Self; 3] = [Self::Unprotected, Self::Peer, Self::Belay];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Unprotected => "no protection",
            Self::Peer => "tower-resilience",
            Self::Belay => "tower-belay",
        }
    }

    /// The first backend is the primary.
    pub(crate) fn protect(self, job: Job, backends: Vec<Protected>) -> Protected {
        match self {
            Self::Unprotected => backends[0].clone(),
            Self::Peer => peer(job, backends),
            Self::Belay => belay(job, backends),
        }
    }
}

pub(crate) fn boxed<S>(service: S) -> Protected
where
    S: Service<Ask, Response = usize, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    Protected::new(service.map_err(Into::into))
}

fn belay(job: Job, backends: Vec<Protected>) -> Protected {
    let effect = if job == Job::SideEffect { Effect::Once } else { Effect::Repeatable };
    let classify = |fault: &Fault| {
        Some(match *fault {
            Fault::RateLimited(wait) => {
                Failure::new(Kind::RateLimited).with_retry_after(Duration::from_secs(wait))
            }
            Fault::BadJson => Kind::Malformed.into(),
            Fault::Filtered => Kind::ContentFilter.into(),
            Fault::ExpiredKey => Kind::Auth.into(),
            Fault::Unavailable => Kind::Overloaded.into(),
            Fault::ReplyLost => Kind::Unreachable.into(),
        })
    };
    let meter = Meter::tokens(|_| Usage::new(TOKENS + 100, 0), |_| Some(Usage::new(TOKENS, 0)));
    let stack = Stack::llm(effect.clone()).dedicated().classify(Classifier::new().error(classify));
    let stack = stack.meter(meter.optional()).repair(RepairLayer::new(|ask: &Ask, _| Some(*ask)));

    let mut stacks = (0..)
        .zip(backends)
        .map(|(n, backend)| (n.to_string(), stack.named(n.to_string()).layer(backend)));
    let (name, primary) = stacks.next().expect("a primary");
    let chain = stacks
        .fold(FallbackLayer::new(effect, name), |chain, (name, backup)| chain.then(name, backup));
    boxed(chain.layer(primary).map_response(|outcome| outcome.value))
}

type PeerError = CircuitBreakerError<TimeLimiterError<BoxError>>;

fn fault_in(error: &TimeLimiterError<BoxError>) -> Option<Fault> {
    match error {
        TimeLimiterError::Inner(error) => error.downcast_ref().copied(),
        TimeLimiterError::Timeout => None,
    }
}

fn peer(job: Job, backends: Vec<Protected>) -> Protected {
    let has_backup = backends.len() > 1;
    let stacks = backends.into_iter().map(|backend| {
        let limited = TimeLimiterLayer::builder()
            .timeout_duration(Duration::from_secs(120))
            .build()
            .layer(backend);
        let blames = |result: &Result<usize, TimeLimiterError<BoxError>>| {
            let excused = |error| {
                matches!(
                    fault_in(error),
                    Some(Fault::RateLimited(_) | Fault::BadJson | Fault::Filtered)
                )
            };
            result.as_ref().is_err_and(|error| !excused(error))
        };
        let breaker =
            CircuitBreakerLayer::builder().consecutive_failures(5).permitted_calls_in_half_open(1);
        let breaker =
            breaker.wait_duration_in_open(COOLDOWN / SPEED).failure_classifier(blames).build();
        let retries = retrying(3, move |error: &PeerError| match error {
            CircuitBreakerError::OpenCircuit => false,
            CircuitBreakerError::Inner(error) => match fault_in(error) {
                Some(Fault::Filtered | Fault::ExpiredKey) => false,
                Some(Fault::RateLimited(_) | Fault::Unavailable) => true,
                Some(_) => job != Job::SideEffect,
                None => job != Job::SideEffect && !has_backup,
            },
        });
        let guarded = breaker.expect("valid settings").layer(limited);
        if job == Job::Patient {
            boxed(guarded.map_err(flatten))
        } else {
            boxed(retries.layer(guarded).map_err(flatten))
        }
    });
    let chain = stacks.rev().reduce(|backup, primary| {
        let backup = Arc::new(backup);
        let layer =
            fallback::FallbackLayer::builder().service(move |ask| (*backup).clone().oneshot(ask));
        let layer =
            layer.handle(|error: &BoxError| error.downcast_ref() != Some(&Fault::Filtered)).build();
        boxed(layer.layer(primary).map_err(fallback::FallbackError::into_inner))
    });
    let chain = chain.expect("a primary");
    if job == Job::Patient { boxed(retrying(20, |_: &BoxError| true).layer(chain)) } else { chain }
}

/// From 1 s doubling to 30 s, with jitter. Its backoff is not shown the error, so it cannot obey a hint.
fn retrying<E>(
    attempts: usize,
    when: impl Fn(&E) -> bool + Send + Sync + 'static,
) -> retry::RetryLayer<Ask, usize, E> {
    let backoff =
        ExponentialRandomBackoff::new(Duration::from_secs(1), 0.5).expect("a valid factor");
    RetryLayer::builder()
        .max_attempts(attempts)
        .backoff(backoff.max_interval(COOLDOWN))
        .retry_on(when)
        .build()
}

fn flatten(error: PeerError) -> BoxError {
    match error {
        CircuitBreakerError::Inner(TimeLimiterError::Inner(error)) => error,
        other => other.to_string().into(),
    }
}
