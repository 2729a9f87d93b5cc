//! Four ways to call the same servers, each set up as its own users would.

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use tokio::time::{sleep, timeout};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::{
    Attempt, BalanceLayer, Category, Effect, Failure, FallbackLayer, Kind, Settlement, Stack,
};
use tower_resilience::circuitbreaker::{CircuitBreakerError, CircuitBreakerLayer};
use tower_resilience::retry::{ExponentialRandomBackoff, RetryLayer};

use crate::pace::SPEED;
use crate::server::{Reply, Server, luck, seconds};
use crate::workload::{Preset, Workload};

/// A reply, and for a stream under tower-belay, the way to say that it has ended.
type Head = (Reply, Option<Settlement>);
pub(crate) type Client = BoxCloneSyncService<u64, Head, Failure>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Contender {
    Unprotected,
    Sdk,
    Peer,
    Belay,
}

impl Contender {
    pub(crate) fn client(self, workload: &Workload, servers: &[Arc<Server>]) -> Client {
        let limit = seconds(workload.preset.timeout());
        let each =
            |wrap: fn(Client) -> Client| servers.iter().map(|it| wrap(bare(it, limit))).collect();
        match self {
            Self::Unprotected => in_turn(each(|it| it), 1, workload.is_pool),
            Self::Sdk => in_turn(each(sdk), 2, workload.is_pool),
            Self::Peer => in_turn(each(peer), servers.len(), workload.is_pool),
            Self::Belay => belay(workload, servers),
        }
    }
}

fn bare(server: &Arc<Server>, limit: Duration) -> Client {
    let server = server.clone();
    Client::new(service_fn(move |call| {
        let reply = timeout(limit, server.clone().send(call));
        async { Ok((reply.await.map_err(|_| Kind::Timeout)??, None)) }
    }))
}

/// Asks up to `most` of the clients, until one answers. In a pool, calls start at each in turn.
fn in_turn(clients: Arc<[Client]>, most: usize, is_pool: bool) -> Client {
    Client::new(service_fn(move |call: u64| {
        let clients = clients.clone();
        async move {
            let (first, mut result) =
                (if is_pool { call as usize } else { 0 }, Err(Kind::Unknown.into()));
            for next in first..first + most.min(clients.len()) {
                result = clients[next % clients.len()].clone().oneshot(call).await;
                if result.is_ok() {
                    break;
                }
            }
            result
        }
    }))
}

/// Two retries, after 0.5 s and 1 s less up to a quarter, or after a hint of up to a minute.
fn sdk(client: Client) -> Client {
    Client::new(service_fn(move |call| {
        let client = client.clone();
        async move {
            for (retry, backoff) in [(0, 0.5), (1, 1.0)] {
                let hint = match client.clone().oneshot(call).await {
                    Err(failure) if may_pass(&failure) => failure.retry_after(),
                    result => return result,
                };
                let backoff = seconds(backoff * luck(0, call, retry).random_range(0.75..1.0));
                sleep(hint.filter(|it| it.as_secs_f64() <= 60.0).unwrap_or(backoff)).await;
            }
            client.oneshot(call).await
        }
    }))
}

/// Three attempts around a breaker that excuses rate limits and bad requests.
fn peer(client: Client) -> Client {
    let blames = |result: &Result<Head, Failure>| {
        result.as_ref().is_err_and(|it| may_pass(it) && it.kind() != Kind::RateLimited)
    };
    let breaker =
        CircuitBreakerLayer::builder().consecutive_failures(5).permitted_calls_in_half_open(1);
    let breaker = breaker.wait_duration_in_open(seconds(30.0) / SPEED).failure_classifier(blames);
    let guarded =
        breaker.build().expect("valid settings").layer(client).map_err(|error| match error {
            CircuitBreakerError::Inner(failure) => failure,
            CircuitBreakerError::OpenCircuit => Kind::CircuitOpen.into(),
        });
    let backoff = ExponentialRandomBackoff::new(seconds(1.0), 0.5).expect("a valid factor");
    let is_retried = |it: &Failure| may_pass(it) && it.kind() != Kind::CircuitOpen;
    let retry = RetryLayer::<u64, Head, Failure>::builder().max_attempts(3).backoff(backoff);
    Client::new(retry.retry_on(is_retried).build().layer(guarded))
}

fn may_pass(failure: &Failure) -> bool {
    failure.kind().category() == Category::Transient
}

fn belay(workload: &Workload, servers: &[Arc<Server>]) -> Client {
    let stack = match workload.preset {
        Preset::Search => Stack::search(Effect::Repeatable),
        Preset::New => Stack::new(Effect::Repeatable),
        Preset::Llm => Stack::llm(Effect::Repeatable),
    };
    let streams = workload.answers.silent_part.is_some();
    let mut members = servers.iter().cloned().enumerate().map(|(number, server)| {
        let backend = service_fn(move |call| {
            let reply = server.clone().send(call);
            async move {
                if streams {
                    Attempt::current().expect_stream();
                }
                Ok::<Head, Failure>((reply.await?, streams.then(Settlement::defer)))
            }
        });
        (stack.named(number.to_string()), backend)
    });
    if workload.is_pool {
        return Client::new(
            stack.pool("pool", BalanceLayer::new(Effect::Repeatable)).layer(members),
        );
    }
    let mut next = || members.next().map(|(stack, backend)| stack.layer(backend));
    let primary = next().expect("a primary");
    let Some(backup) = next() else { return Client::new(primary) };
    let chain = FallbackLayer::new(Effect::Repeatable, "0").then("1", backup);
    Client::new(chain.layer(primary).map_response(|outcome| outcome.value))
}
