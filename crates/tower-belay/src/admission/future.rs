use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::Config;
use super::permit::{Arrival, Permit, Queued};
use crate::call::{
    Deferred, Ending, Listener, POLLED_AFTER_END, Party, Readiness, Roles, Terms, has_it_first_hand,
};
use crate::failure::Failure;

const MISORDERED: &str = "`AdmissionLayer` is outside a retry, so retries are not paced; put it \
    between the retry and the breaker, or use `Stack`";

const NO_METER: &str = "`tokens_per_minute` needs a meter that counts tokens";

pin_project! {
    /// The future of [`Admission`](super::Admission).
    pub struct ResponseFuture<S, Req, Res, F> {
        #[pin]
        state: State<S, Req, Res, F>,
    }
}

opaque_debug!(ResponseFuture<S, Req, Res, F>);

pin_project! {
    #[project = StateProjection]
    enum State<S, Req, Res, F> {
        Passing { #[pin] future: F },
        // Boxed, so that a stack with no limits does not carry its size.
        Limited { call: Pin<Box<Limited<S, Req, Res, F>>> },
    }
}

pin_project! {
    struct Limited<S, Req, Res, F> {
        // Before the permit, so that an attempt has stopped when its place goes to the next.
        #[pin]
        call: Deferred<S, Req, F>,
        queued: Option<(Arrival, Queued)>,
        waited: Option<Duration>,
        permit: Option<Permit>,
        readiness: Readiness,
        is_first_hand: bool,
        listener: Listener,
        config: Arc<Config<Req, Res>>,
    }
}

impl<S, Req, Res, F> ResponseFuture<S, Req, Res, F> {
    #[inline]
    pub(super) fn passing(future: F) -> Self {
        Self { state: State::Passing { future } }
    }

    pub(super) fn limited(service: S, request: Req, config: Arc<Config<Req, Res>>) -> Self {
        let call = Limited {
            call: Deferred::new(service, request),
            queued: None,
            waited: None,
            permit: None,
            readiness: Readiness::Unknown,
            is_first_hand: has_it_first_hand(),
            listener: Listener::new(),
            config,
        };
        Self { state: State::Limited { call: Box::pin(call) } }
    }
}

impl<S, Req, Res, F> Future for ResponseFuture<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Res, S::Error>>,
{
    type Output = Result<Res, Failure>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::Passing { future } => future.poll(cx).map_err(Failure::from_error),
            StateProjection::Limited { call } => call.as_mut().poll(cx),
        }
    }
}

impl<S, Req, Res, F> Future for Limited<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Res, S::Error>>,
{
    type Output = Result<Res, Failure>;

    #[inline(never)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Config { handle, meter, learn, run_of, events, of_order } = &**this.config;
        // The breaker must not send a call that has had its turn to the back of the line.
        this.waited.filter(|_| this.permit.is_some()).into_iter().for_each(Terms::note_held);
        let admit = |service: &mut S, request: &mut Req| {
            while this.permit.is_none() {
                let arrival = match this.queued {
                    Some((arrival, queued)) => {
                        Terms::note_held(*this.waited.insert(ready!(queued.poll(cx))));
                        arrival.clone()
                    }
                    None => {
                        let estimate = meter.estimate.as_ref().map(|estimate| estimate(request));
                        if estimate.is_none() && handle.gate().policy.tokens_per_minute.is_some() {
                            return Poll::Ready(Err(Failure::unmeterable(NO_METER)));
                        }
                        let run = run_of.as_ref().and_then(|run_of| run_of(request));
                        Arrival {
                            handle: handle.clone(),
                            estimate: estimate.unwrap_or_default(),
                            run,
                        }
                    }
                };
                match arrival.enter(*this.waited, events).inspect_err(|_| *this.queued = None)? {
                    Ok(permit) => (*this.permit, *this.queued) = (Some(permit), None),
                    Err((waiting, expected)) => {
                        let join = || Queued::new(&arrival, expected, *this.is_first_hand, events);
                        let (_, queued) =
                            this.queued.get_or_insert_with(|| (arrival.clone(), join()));
                        queued.waiting = Some(waiting);
                    }
                }
            }
            let (poll, _, inside) =
                Roles::NONE.poll_ready(|| this.readiness.wait(service, Roles::ALL, cx));
            if inside.has(Roles::RETRY) && !Terms::current().is_retried {
                events.warn(of_order, MISORDERED);
            }
            poll
        };
        let result = match ready!(this.call.start(admit)) {
            Ok(future) => {
                ready!(this.listener.listen(|| future.poll(cx))).map_err(Failure::from_error)
            }
            Err(refusal) if this.permit.is_none() => return Poll::Ready(Err(refusal)),
            Err(unready) => Err(unready),
        };
        let permit = this.permit.take().expect(POLLED_AFTER_END);
        if let (Ok(response), Some(learn)) = (&result, learn) {
            permit.learn(&learn(response));
        }
        match (&result, this.listener.take_stream(&[])) {
            (Ok(_), Some(stream)) => stream.join(Party::Admission, |ending| permit.end(ending)),
            (Ok(response), None) => {
                permit
                    .end(Ending::Succeeded(meter.usage.as_ref().and_then(|usage| usage(response))));
            }
            (Err(failure), _) => permit.end(Ending::Failed(failure)),
        }
        Poll::Ready(result)
    }
}
