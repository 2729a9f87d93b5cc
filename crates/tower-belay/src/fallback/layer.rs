use std::sync::Arc;

use tower::{BoxError, Service};

use super::backend::Backup;
use super::hedge::Hedging;
use super::{Backend, Hedge, Memory};
use crate::call::{EffectOf, Events};
use crate::failure::{Category, Failure, Kind, Kinds};

/// Applies [`Fallback`](super::Fallback). See the [module documentation](super).
pub struct FallbackLayer<Req, Res> {
    pub(super) chain: Arc<Chain<Req, Res>>,
}

type Skip<Req> = Arc<dyn Fn(&Req, &Backend) -> Option<Failure> + Send + Sync>;

pub(super) struct Chain<Req, Res> {
    pub(super) effect: EffectOf<Req>,
    pub(super) primary: Backend,
    pub(super) backups: Vec<Backup<Req, Res>>,
    pub(super) memory: Option<Arc<dyn Memory<Req, Res>>>,
    pub(super) default: Option<Arc<dyn Fn(&Req, &Failure) -> Res + Send + Sync>>,
    pub(super) falls_back_on: Kinds,
    pub(super) skips: Vec<Skip<Req>>,
    pub(super) costly_skips: Vec<Skip<Req>>,
    pub(super) describe: Option<Arc<dyn Fn(&Req) -> String + Send + Sync>>,
    pub(super) hedging: Option<Hedging>,
    pub(super) events: Events,
}

unbounded_impls! { FallbackLayer<Req, Res> { chain } }
unbounded_impls!(Chain<Req, Res> { effect, primary, backups, memory, default, falls_back_on, skips, costly_skips, describe, hedging, events });

impl<Req, Res> FallbackLayer<Req, Res> {
    /// Starts a chain. `primary` names the service that this layer will wrap.
    ///
    /// `effect` is an [`Effect`](crate::Effect), or a function from `&Req` to one.
    pub fn new(effect: impl Into<EffectOf<Req>>, primary: impl Into<Backend>) -> Self
    where
        Req: Clone,
    {
        let chain = Chain {
            effect: effect.into(),
            primary: primary.into().at(0),
            backups: Vec::new(),
            memory: None,
            default: None,
            falls_back_on: Kinds::matching(|kind| {
                kind.category() != Category::Business && kind != Kind::InvalidRequest
            }),
            skips: Vec::new(),
            costly_skips: Vec::new(),
            describe: None,
            hedging: None,
            events: Events::new(),
        };
        Self { chain: Arc::new(chain) }
    }

    /// Adds the next backend to try. Each may be of a different service type.
    #[must_use]
    pub fn then<S>(self, backend: impl Into<Backend>, service: S) -> Self
    where
        S: Service<Req, Response = Res, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + 'static,
        Req: Send + 'static,
    {
        self.edit(|chain| {
            chain.backups.push(Backup::new(backend.into().at(chain.backups.len() + 1), service))
        })
    }

    /// Gives full-quality answers to `memory`, and recalls one when no backend answers a repeatable
    /// request. It is labelled as degraded, from `"cache"`, with its age.
    #[must_use]
    pub fn or_recall(self, memory: impl Memory<Req, Res> + 'static) -> Self {
        self.edit(|chain| chain.memory = Some(Arc::new(memory)))
    }

    /// Answers from the request and the last failure when no backend does.
    #[must_use]
    pub fn or_default(
        self,
        default: impl Fn(&Req, &Failure) -> Res + Send + Sync + 'static,
    ) -> Self {
        self.edit(|chain| chain.default = Some(Arc::new(default)))
    }

    /// Also falls back on `kinds`. By default a content filter, a refusal or an invalid request
    /// goes straight to the caller.
    #[must_use]
    pub fn also_on(self, kinds: impl Into<Kinds>) -> Self {
        self.edit(|chain| chain.falls_back_on = chain.falls_back_on.with(kinds))
    }

    /// Sends failures of `kinds` straight to the caller, past the backups and the default.
    #[must_use]
    pub fn never_on(self, kinds: impl Into<Kinds>) -> Self {
        self.edit(|chain| chain.falls_back_on = chain.falls_back_on.without(kinds))
    }

    /// When a backend is slow, asks the next one too, or the same one again if it is alone. The
    /// first answer wins, and a failure never does.
    ///
    /// Only repeatable requests are hedged, and no more than one call in ten over time. The loser is
    /// cancelled, and charged its estimate. A backend that a later one beats has failed, as far as
    /// its breaker is concerned.
    #[must_use]
    pub fn hedge(self, delay: Hedge) -> Self {
        self.edit(|chain| chain.hedging = Some(Hedging::new(delay)))
    }

    /// Passes over a backend, without blame, for a request that it cannot serve. `reason` returns
    /// why, or `None` to let the backend have its turn. A reason with a message is reported as
    /// [`Skipped`](crate::event::What::Skipped), and is in the call's history.
    #[must_use]
    pub fn skip(
        self,
        reason: impl Fn(&Req, &Backend) -> Option<Failure> + Send + Sync + 'static,
    ) -> Self {
        self.edit(|chain| chain.skips.push(Arc::new(reason)))
    }

    /// Like [`skip`](Self::skip), for a `reason` that is costly to find. It is not asked before the
    /// backend's turn has come, so earlier backends count on this one until then.
    #[must_use]
    pub fn skip_when_due(
        self,
        reason: impl Fn(&Req, &Backend) -> Option<Failure> + Send + Sync + 'static,
    ) -> Self {
        self.edit(|chain| chain.costly_skips.push(Arc::new(reason)))
    }

    /// Puts a short description of each request in its call's span, which otherwise has no payload.
    #[must_use]
    pub fn describe(self, describe: impl Fn(&Req) -> String + Send + Sync + 'static) -> Self {
        self.edit(|chain| chain.describe = Some(Arc::new(describe)))
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        self.edit(|chain| chain.events = events)
    }

    fn edit(mut self, change: impl FnOnce(&mut Chain<Req, Res>)) -> Self {
        change(Arc::make_mut(&mut self.chain));
        self
    }
}
