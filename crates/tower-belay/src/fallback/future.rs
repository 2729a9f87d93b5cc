use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};
use tower::{BoxError, Service};

use super::Outcome;
use super::backend::{Terms, Turn};
use super::layer::Chain;
use super::race::Race;
use super::walk::{Step, Walk};
use crate::context::{AttemptContext, Cutoff, Effects};
use crate::event::What;
use crate::failure::History;
use crate::util::earliest;
use crate::watch::Watch;
use crate::{Delivery, Effect, Failure, Kind};

pin_project! {
    /// The future of [`Fallback`](super::Fallback).
    #[project = Projection]
    pub struct ResponseFuture<S, Req, Res, F> {
        #[pin]
        primary: Option<Turn<S, Req, F>>,
        // The primary's service after its turn, in case it gets another.
        idle_primary: Option<Box<S>>,
        walk: Option<Box<Walk<Res>>>,
        // When the next backup starts, if the backends at work have not answered by then.
        #[pin]
        hedge: Option<Sleep>,
        race: Option<Box<Race<Turn<S, Req, F>>>>,
        // How many turns had started when `hedge` was set.
        hedged_turns: u32,
        request: Req,
        chain: Arc<Chain<Req, Res>>,
        watch: Option<Watch>,
        effects: Effects,
        // The request is `Once`, and has not been refused by every backend.
        may_have_effect: bool,
        has_ended: bool,
    }

    impl<S, Req, Res, F> PinnedDrop for ResponseFuture<S, Req, Res, F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            if !*this.has_ended && *this.may_have_effect {
                this.chain.events.cancelled(true, || {
                    this.primary.set(None);
                    *this.walk = None;
                });
            }
        }
    }
}

opaque_debug!(ResponseFuture<S, Req, Res, F>);

impl<S, Req: Clone, Res, F> ResponseFuture<S, Req, Res, F> {
    #[inline]
    pub(super) fn new(primary: S, request: Req, chain: Arc<Chain<Req, Res>>) -> Self {
        let terms = Terms { backup_takes: chain.backup_takes(0, &request), ..Terms::default() };
        Self {
            primary: Some(Turn::new(&chain.primary, primary, request.clone(), terms)),
            idle_primary: None,
            walk: None,
            hedge: None,
            race: None,
            hedged_turns: 0,
            may_have_effect: false,
            has_ended: false,
            request,
            chain,
            watch: None,
            effects: Effects::new(),
        }
    }
}

impl<S, Req, Res, F> Future for ResponseFuture<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Clone,
{
    type Output = Result<Outcome<Res>, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let watch = this.watch.take().unwrap_or_else(|| this.begin());
        let mut effects = std::mem::replace(this.effects, Effects::new());
        let poll = watch.enter(|| {
            let result = ready!(effects.watch(|| this.poll_chain(cx)));
            *this.has_ended = true;
            this.chain.report(&result, &watch);
            Poll::Ready(result)
        });
        effects.report(*this.may_have_effect);
        (*this.watch, *this.effects) = (Some(watch), effects);
        poll
    }
}

impl<S, Req, Res, F> Projection<'_, S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Clone,
{
    /// The work of the first poll. Doing it in `new` would make each call copy the future again.
    #[inline]
    fn begin(&mut self) -> Watch {
        let effect = self.chain.effect.get(self.request);
        *self.may_have_effect = effect == Effect::Once;
        if let (Some(hedging), Effect::Repeatable) = (&self.chain.hedging, effect) {
            *self.race = Some(Race::new(hedging));
        }
        if let Some(reason) = self.chain.skips(0, self.request) {
            self.primary.set(None);
            *self.walk = Some(Walk::without_primary(reason, self.chain, self.request));
        }
        let describe = self.chain.describe.as_ref();
        Watch::call(&self.chain.events, || describe.map(|describe| describe(self.request)))
    }

    #[inline]
    fn poll_chain(&mut self, cx: &mut Context<'_>) -> Poll<Result<Outcome<Res>, Failure>> {
        loop {
            let ended = match (self.primary.as_mut().as_pin_mut(), self.race.as_mut()) {
                (None, _) => Poll::Pending,
                (Some(primary), None) => primary.poll(cx),
                (Some(primary), Some(race)) => race.poll_primary(primary, cx),
            };
            let mut ended = ended.map(|it| (0, it));
            if let (Poll::Pending, Some(walk)) = (&ended, self.walk.as_mut()) {
                ended = walk.poll(cx);
            }
            if let (Some(race), Poll::Ready((position, result))) = (self.race.as_mut(), &ended) {
                race.ended(*position, result.is_ok());
            }
            match ended {
                Poll::Ready((position, Ok(value))) => {
                    let history = self.walk.take().map_or_else(History::default, |walk| {
                        walk.finish(position, self.chain, || self.primary.set(None))
                    });
                    if self.race.take().is_some() {
                        self.primary.set(None);
                    }
                    let outcome = self.chain.answered(position, self.request, value, history);
                    return Poll::Ready(Ok(outcome));
                }
                Poll::Ready((position, Err(failure))) => {
                    if let Some(result) = self.failed(position, failure) {
                        return Poll::Ready(result);
                    }
                }
                Poll::Pending => {
                    ready!(self.poll_hedge(cx));
                    if Effects::any_inside() {
                        return Poll::Pending;
                    }
                    self.start_hedge();
                }
            }
        }
    }

    /// The call's result, if this failure ends it.
    #[cold]
    fn failed(
        &mut self,
        position: usize,
        failure: Failure,
    ) -> Option<Result<Outcome<Res>, Failure>> {
        let failure = Effects::account_for(failure, &self.chain.effect.get(self.request));
        if position == 0 {
            let turn = self.primary.as_ref().get_ref().as_ref().filter(|_| failure.facts().yielded);
            *self.idle_primary = turn.map(|turn| Box::new(turn.service.clone()));
            self.primary.set(None);
        }
        let walk = self.walk.get_or_insert_with(Walk::new);
        match walk.failed(position, failure, self.chain, self.request) {
            Step::Wait => None,
            Step::RestartPrimary(terms) => {
                let service = *self.idle_primary.take().expect("a primary that yields is kept");
                let turn = Turn::new(&self.chain.primary, service, self.request.clone(), terms);
                self.primary.set(Some(turn));
                None
            }
            Step::GiveUp(failure, history) => {
                *self.walk = None;
                *self.may_have_effect &=
                    history.delivery_with(&failure) == Delivery::PossiblyExecuted;
                Some(self.chain.give_up(self.request, failure, history))
            }
        }
    }

    /// Ready when a rival is due for the backend that started last.
    #[inline]
    fn poll_hedge(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let reached = self.reached();
        let turns = reached as u32 + 1;
        if std::mem::replace(self.hedged_turns, turns) != turns {
            let last_chance = self.last_chance_for_backup();
            let too_slow = self.race.as_mut().and_then(|race| race.started(reached, last_chance));
            self.hedge.set(earliest(too_slow, last_chance).map(sleep_until));
        }
        self.hedge.as_mut().as_pin_mut().map_or(Poll::Pending, |hedge| hedge.poll(cx))
    }

    #[inline]
    fn reached(&self) -> usize {
        self.walk.as_ref().map_or(0, |walk| walk.reached())
    }

    #[inline]
    fn has_backup(&self) -> bool {
        self.chain.backup_takes(self.reached(), self.request).contains(Kind::Timeout)
    }

    /// When the next backup has to start, or it would have no time to answer.
    #[inline]
    fn last_chance_for_backup(&self) -> Option<Instant> {
        let end = || earliest(AttemptContext::current().deadline(), Cutoff::current());
        let end = self.has_backup().then(end).flatten();
        let end = end.filter(|_| self.chain.effect.get(self.request) == Effect::Repeatable)?;
        Some(end - (end - Instant::now()) / 2)
    }

    #[cold]
    fn start_hedge(&mut self) {
        let (reached, has_backup) = (self.reached(), self.has_backup());
        self.hedge.set(None);
        if let Some(race) = self.race.as_mut().filter(|race| !race.is_urgent()) {
            let lone = self
                .primary
                .as_ref()
                .get_ref()
                .as_ref()
                .filter(|_| reached == 0 && !race.is_asked_again);
            if !has_backup && lone.is_none() {
                return;
            }
            if let Err(again) = race.may_hedge(reached) {
                return self.hedge.set(Some(sleep_until(again)));
            }
            if let (Some(turn), false) = (lone, has_backup) {
                race.start_twin(Turn::new(
                    &self.chain.primary,
                    turn.service.clone(),
                    self.request.clone(),
                    Terms::TWIN,
                ));
            }
        }
        if has_backup {
            self.walk.get_or_insert_with(Walk::new).start_next(self.chain, self.request);
        }
        let rival = self.chain.backend(self.reached());
        self.chain.events.emit(What::Hedged, |event| event.backend = Some(&rival.name));
    }
}
