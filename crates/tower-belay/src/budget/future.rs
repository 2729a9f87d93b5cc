use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep_until};
use tower::{BoxError, Service};

use super::Config;
use crate::call::event::What;
use crate::call::{
    Claim, Deferred, Dropping, Ending, Events, Funding, Listener, POLLED_AFTER_END, Party, Payers,
    ResponseNote, WarnOnce, note_unanswered,
};
use crate::failure::{Delivery, Failure, Limit};
use crate::util::{after, poll_timer};

/// A timeout inside gets this long to meet the deadline first, because it knows more about the call,
/// and leaves a fallback its default.
const GRACE: Duration = Duration::from_millis(10);

static UNSET: Config = Config {
    funding: Funding { budget: None, optional: false },
    only_sent: false,
    groups_failures: false,
    events: Events::new(),
};

const NO_METER: &str = "this run limits tokens or money, but no `Meter` has charged it; \
    `BudgetLayer` counts only calls, so give each model a `SpendLayer` or `Stack::meter`";

pin_project! {
    /// The future of [`Budgeted`](super::Budgeted).
    pub struct ResponseFuture<S, Req, F> {
        #[pin]
        call: Deferred<S, Req, F>,
        #[pin]
        deadline: Option<Sleep>,
        config: Option<Arc<Config>>,
        of_meter: Option<Arc<WarnOnce>>,
        call_in_progress: Option<Call>,
        listener: Listener,
    }
}

/// A call that the budgets have admitted.
struct Call {
    payers: Payers,
    /// It is only reserved so far, and counts unless it turns out never to have been sent.
    reserved: bool,
}

impl Call {
    #[inline]
    fn begin(config: &Config, cx: &Context<'_>) -> Poll<Result<Self, Failure>> {
        let payers = config.funding.payers_of_calls()?;
        ready!(payers.begin_call(cx.waker()))?;
        let mut call = Self { payers, reserved: true };
        if !config.only_sent {
            call.settle(true);
        }
        Poll::Ready(Ok(call))
    }

    #[inline]
    fn settle(&mut self, was_sent: bool) {
        if std::mem::take(&mut self.reserved) {
            self.payers.settle(Claim::new(Limit::Calls, 1), was_sent.into());
        }
    }

    #[inline]
    fn end(&self, ending: Ending<'_>) {
        match ending {
            Ending::Succeeded(_) => self.payers.end_call(true),
            // Another limit has spoken; counting that as a failure would hide which one.
            Ending::Failed(failure) if failure.kind().ends_the_run() => {}
            Ending::Failed(_) => self.payers.end_call(false),
            Ending::Abandoned => {}
        }
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        self.settle(true);
    }
}

opaque_debug!(ResponseFuture<S, Req, F>);

impl<S, Req, F> ResponseFuture<S, Req, F> {
    #[inline]
    pub(super) fn new(
        call: impl FnOnce() -> Deferred<S, Req, F>,
        config: Option<Arc<Config>>,
        of_meter: Option<Arc<WarnOnce>>,
    ) -> Self {
        Self {
            call: call(),
            deadline: None,
            config,
            of_meter,
            call_in_progress: None,
            listener: Listener::new(),
        }
    }
}

impl<S, Req, F> Future for ResponseFuture<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    type Output = Result<S::Response, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let config = this.config.as_deref().unwrap_or(&UNSET);
        if this.call_in_progress.is_none() {
            let call = ready!(Call::begin(config, cx)).inspect_err(|refusal| {
                this.call.as_mut().cancel();
                note_unanswered(refusal);
                config.events.emit(What::BudgetRefused, |event| event.failure = Some(refusal));
            })?;
            *this.call_in_progress = Some(call);
        }
        let future = ready!(this.call.as_mut().start(|_, _| Poll::Ready(Ok(()))))?;
        let is_late = this.deadline.is_some() && has_fired(this.deadline.as_mut(), cx);
        let result = match config.funding.lend(|| this.listener.listen(|| future.poll(cx))) {
            Poll::Ready(result) => result.map_err(Failure::from_error),
            Poll::Pending if is_late => Err(cut_off(this.call)),
            Poll::Pending => {
                let end = this.call_in_progress.as_ref().and_then(|call| call.payers.deadline());
                if let Some(end) = end.filter(|_| this.deadline.is_none()) {
                    this.deadline.set(Some(sleep_until(after(end, GRACE))));
                    if has_fired(this.deadline, cx) {
                        cx.waker().wake_by_ref();
                    }
                }
                return Poll::Pending;
            }
        };

        let mut call = this.call_in_progress.take().expect(POLLED_AFTER_END);
        call.settle(!matches!(&result, Err(it) if it.facts().likely_delivery == Delivery::NotSent));
        // A quota on one backend's use says nothing of the rest of the run.
        if let Some(once) = this.of_meter.take()
            && result.is_ok()
            && !config.only_sent
            && call.payers.awaits_meter()
        {
            let events = config.events.clone();
            call.payers.warn_if_unmetered(move || events.warn(&once, NO_METER));
        }
        match (&result, this.listener.take()) {
            (Err(_), _) | (_, Some(ResponseNote::Defaulted)) if config.groups_failures => {}
            (Err(failure), _) => call.end(Ending::Failed(failure)),
            (Ok(_), Some(ResponseNote::Defaulted)) => call.payers.end_call(false),
            (Ok(_), Some(ResponseNote::Unsettled(stream)))
                if stream.is_free_of(&[Party::Budget]) =>
            {
                stream.join(Party::Budget, move |ending| call.end(ending));
            }
            (Ok(_), _) => call.end(Ending::Succeeded(None)),
        }
        Poll::Ready(result)
    }
}

fn has_fired(timer: Pin<&mut Option<Sleep>>, cx: &mut Context<'_>) -> bool {
    timer.as_pin_mut().is_some_and(|it| poll_timer(it, cx).is_ready())
}

#[cold]
fn cut_off<S, Req, F>(call: Pin<&mut Deferred<S, Req, F>>) -> Failure {
    Dropping::default().during(|| call.cancel()).explain(Failure::cut_off_at_deadline())
}
