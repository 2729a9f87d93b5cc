//! tower-resilience, set as well as it allows for each job.

use std::sync::Arc;
use std::time::Duration;

use tower::{BoxError, Layer, ServiceExt};
use tower_resilience::bulkhead::BulkheadLayer;
use tower_resilience::circuitbreaker::{CircuitBreakerError, CircuitBreakerLayer};
use tower_resilience::hedge::HedgeLayer;
use tower_resilience::ratelimiter::RateLimiterLayer;
use tower_resilience::retry::{ExponentialRandomBackoff, RetryLayer};
use tower_resilience::timelimiter::{TimeLimiterError, TimeLimiterLayer};
use tower_resilience::{fallback, retry};

use crate::backend::{Answer, Ask, Fault};
use crate::contenders::{COOLDOWN, Job, Prevention, Protected, boxed, by_conversation};
use crate::pace::SPEED;

const LONGEST_WAIT: Duration = Duration::from_secs(110);

pub(crate) fn protect(job: Job, prevention: Prevention, backends: Vec<Protected>) -> Protected {
    let limited: Vec<_> = backends.into_iter().map(|backend| limit(prevention, backend)).collect();
    match prevention {
        // It cannot learn a delay, so it is given the one that no answer exceeds. Its hedges go to
        // the same chain, so it needs several.
        Prevention::Hedging if job != Job::SideEffect => {
            let hedge = HedgeLayer::builder()
                .delay(Duration::from_millis(1_600))
                .max_hedged_attempts(8)
                .build();
            let cloneable = chain(job, limited).map_err(|error| error.to_string());
            boxed(hedge.layer(cloneable).map_err(|error| error.into_inner()))
        }
        // It has no pools, so each conversation gets a chain that starts at its own key.
        Prevention::Pool(_) => {
            let starting_at = |at| chain(job, [&limited[at..], &limited[..at]].concat());
            by_conversation((0..limited.len()).map(starting_at).collect())
        }
        _ => chain(job, limited),
    }
}

fn limit(prevention: Prevention, backend: Protected) -> Protected {
    let own = |error: Option<BoxError>| error.unwrap_or_else(|| Fault::RateLimited(1).into());
    match prevention {
        Prevention::Pacing(rate) | Prevention::Pool(rate) => {
            let limiter =
                RateLimiterLayer::per_second(rate as usize).timeout_duration(LONGEST_WAIT).build();
            boxed(
                limiter
                    .expect("valid settings")
                    .layer(backend)
                    .map_err(move |it| own(it.into_inner())),
            )
        }
        Prevention::Concurrency(most) => {
            let bulkhead = BulkheadLayer::builder().max_concurrent_calls(most as usize);
            let bulkhead =
                bulkhead.max_wait_duration(LONGEST_WAIT).build().expect("valid settings");
            boxed(bulkhead.layer(backend).map_err(move |it| own(it.into_inner())))
        }
        Prevention::None | Prevention::Hedging | Prevention::LearntPacing => backend,
    }
}

type PeerError = CircuitBreakerError<TimeLimiterError<BoxError>>;

fn fault_in(error: &TimeLimiterError<BoxError>) -> Option<Fault> {
    match error {
        TimeLimiterError::Inner(error) => error.downcast_ref().copied(),
        TimeLimiterError::Timeout => None,
    }
}

fn chain(job: Job, backends: Vec<Protected>) -> Protected {
    let has_backup = backends.len() > 1;
    let stacks = backends.into_iter().map(|backend| {
        let limited = TimeLimiterLayer::builder()
            .timeout_duration(Duration::from_secs(600))
            .build()
            .layer(backend);
        let blames = |result: &Result<Answer, TimeLimiterError<BoxError>>| {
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
) -> retry::RetryLayer<Ask, Answer, E> {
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
