use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::waiting::Waiting;
use super::{Config, NO_METER};
use crate::call::event::What;
use crate::call::{
    Deferred, Ending, Held, Listener, Party, Payers, Terms, note_cut, note_unanswered,
};
use crate::failure::{Failure, Kind, Limit};

pin_project! {
    /// The future of [`Spend`](super::Spend).
    pub struct ResponseFuture<S, Req, Res, F> {
        #[pin]
        call: Deferred<S, Req, F>,
        config: Option<Arc<Config<Req, Res>>>,
        waiting: Waiting,
        held: Option<Held>,
        listener: Listener,
    }
}

opaque_debug!(ResponseFuture<S, Req, Res, F>);

impl<S, Req, Res, F> ResponseFuture<S, Req, Res, F> {
    pub(super) fn new(service: S, request: Req, config: Arc<Config<Req, Res>>) -> Self {
        Self::with(Deferred::new(service, request), Some(config))
    }

    #[inline]
    pub(super) fn passing(future: F) -> Self {
        Self::with(Deferred::Started { future }, None)
    }

    #[inline]
    fn with(call: Deferred<S, Req, F>, config: Option<Arc<Config<Req, Res>>>) -> Self {
        Self { call, config, waiting: Waiting::default(), held: None, listener: Listener::new() }
    }
}

impl<S, Req, Res, F> Future for ResponseFuture<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Res, S::Error>>,
{
    type Output = Result<Res, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let metered = this.config.as_deref().and_then(|it| Some((it, it.meter.as_ref()?)));
        let Some((config, meter)) = metered else {
            let future = ready!(this.call.start(|_, _| Poll::Ready(Ok(()))))?;
            let response = ready!(future.poll(cx)).map_err(Failure::from_error)?;
            let config = this.config.as_ref().filter(|it| it.of_runs.is_due());
            if let Some(config) = config.filter(|_| Payers::of_run().awaits_meter()) {
                config.events.warn(&config.of_runs, NO_METER);
            }
            return Poll::Ready(Ok(response));
        };
        let admit = |_: &mut S, request: &mut Req| {
            let reservation = ready!(this.waiting.poll(request, meter, &config.events, cx))?;
            if meter.funding.budget.is_none() {
                config.note_run(!reservation.payers().is_empty());
            }
            *this.held = Some(Held::new(reservation));
            Poll::Ready(Ok(()))
        };
        let future = ready!(this.call.start(admit)).inspect_err(|refusal| {
            note_unanswered(refusal);
            if !Terms::current().is_rival {
                config.events.emit(What::BudgetRefused, |event| event.failure = Some(refusal));
            }
        })?;
        let held = this.held.as_mut().expect("a call that has started holds its reservation");

        let result = ready!(held.lend(|| this.listener.listen(|| future.poll(cx))));
        let result = result.map_err(Failure::from_error);
        let Some(mut reservation) = held.take() else { return Poll::Ready(result) };
        let usage = result.as_ref().ok().and_then(|response| meter.usage.as_ref()?(response));
        // A response that says what it used is not the stream that a nested stack has returned.
        let nested: &[_] =
            if usage.is_some() { &[Party::Spend, Party::Breaker] } else { &[Party::Spend] };
        Poll::Ready(match (result, this.listener.take_stream(nested)) {
            (Err(failure), _) => {
                reservation.settle(Ending::Failed(&failure));
                Err(failure)
            }
            (Ok(response), Some(stream)) => {
                reservation.start_streaming(&stream);
                stream.join(Party::Spend, |ending| reservation.settle(ending));
                Ok(response)
            }
            // The attempt that it races has more room, and must not lose to an answer for being cut.
            (Ok(_), None)
                if Terms::current().is_rival
                    && let Some(used) = usage.filter(|it| reservation.cut_at(*it).is_some()) =>
            {
                let failure = Limit::Tokens
                    .reached()
                    .with_message("a rival had too little room")
                    .with_usage(used);
                reservation.settle(Ending::Failed(&failure));
                Err(failure)
            }
            (Ok(response), None) => {
                if let Some(limit) = usage.and_then(|it| reservation.cut_at(it)) {
                    let why = format!("the budget had room for only {limit} tokens of output");
                    note_cut(&Failure::new(Kind::Truncated).with_message(why).unattempted());
                }
                reservation.settle(Ending::Succeeded(usage));
                Ok(response)
            }
        })
    }
}
