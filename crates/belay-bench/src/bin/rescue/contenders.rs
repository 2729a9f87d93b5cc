//! No protection, tower-resilience, and tower-belay, each over the same backends.

use std::time::Duration;

use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::{
    AdmissionPolicy, BalanceLayer, Classifier, Effect, Failure, FallbackLayer, Hedge, Kind, Meter,
    RepairLayer, Stack, Usage,
};

use crate::backend::{Answer, Ask, Fault, TOKENS};
use crate::peer;

pub(crate) const COOLDOWN: Duration = Duration::from_secs(30);

pub(crate) type Protected = BoxCloneSyncService<Ask, Answer, BoxError>;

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

/// What the user has switched on, beyond the defaults.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Prevention {
    None,
    Hedging,
    /// This many requests a second.
    Pacing(u32),
    LearntPacing,
    Concurrency(u32),
    /// The backends are equal, and each takes this many requests a second.
    Pool(u32),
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
    pub(crate) fn protect(
        self,
        job: Job,
        prevention: Prevention,
        backends: Vec<Protected>,
    ) -> Protected {
        match self {
            Self::Unprotected if matches!(prevention, Prevention::Pool(_)) => {
                by_conversation(backends)
            }
            Self::Unprotected => backends[0].clone(),
            Self::Peer => peer::protect(job, prevention, backends),
            Self::Belay => belay(job, prevention, backends),
        }
    }
}

pub(crate) fn boxed<S>(service: S) -> Protected
where
    S: Service<Ask, Response = Answer, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    Protected::new(service.map_err(Into::into))
}

pub(crate) fn by_conversation(services: Vec<Protected>) -> Protected {
    boxed(tower::service_fn(move |ask: Ask| {
        services[ask.conversation as usize % services.len()].clone().oneshot(ask)
    }))
}

fn belay(job: Job, prevention: Prevention, backends: Vec<Protected>) -> Protected {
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

    let limits = AdmissionPolicy::builder();
    let stack = match prevention {
        Prevention::None | Prevention::Hedging => stack,
        Prevention::Pacing(rate) | Prevention::Pool(rate) => stack
            .admission(limits.requests_per_minute(60 * u64::from(rate)).build().expect("valid")),
        Prevention::LearntPacing => {
            stack.learn_limits(|answer: &Answer| answer.limit.into_iter().collect())
        }
        Prevention::Concurrency(most) => {
            stack.admission(limits.max_concurrent(most).build().expect("valid"))
        }
    };
    if let Prevention::Pool(_) = prevention {
        let members = (0..).zip(backends).map(|(n, backend)| (stack.named(n.to_string()), backend));
        let balance = BalanceLayer::new(effect).affinity(|ask: &Ask| Some(ask.conversation));
        return boxed(stack.pool("keys", balance).layer(members));
    }

    let mut stacks = (0..)
        .zip(backends)
        .map(|(n, backend)| (n.to_string(), stack.named(n.to_string()).layer(backend)));
    let (name, primary) = stacks.next().expect("a primary");
    let chain = stacks
        .fold(FallbackLayer::new(effect, name), |chain, (name, backup)| chain.then(name, backup));
    let chain = if prevention == Prevention::Hedging { chain.hedge(Hedge::Auto) } else { chain };
    boxed(chain.layer(primary).map_response(|outcome| outcome.value))
}
