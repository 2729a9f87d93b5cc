use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio::task::futures::TaskLocalFuture;
use tokio::time::Instant;
use tracing::Span;

use super::context::ambient::Carried;
use super::watch::RunSpan;
use crate::call::{Budget, Limits};

tokio::task_local! {
    static CURRENT: Option<Run>;
}

/// One job's budget and deadline, shared by every stack that the job calls.
///
/// A run is ambient, like a tracing span, because the call sites inside generated clients have no
/// room for an extra argument. It does not follow `tokio::spawn`; use [`Run::carry`].
///
/// ```
/// use tower::{ServiceBuilder, ServiceExt};
/// use tower_belay::{BudgetLayer, Failure, Limit, Run};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let tool = ServiceBuilder::new()
///     .layer(BudgetLayer::new())
///     .service_fn(async |n: u32| Ok::<_, Failure>(n + 1));
///
/// let run = Run::builder().max_calls(1).build()?;
/// assert_eq!(run.scope(tool.clone().oneshot(1)).await?, 2);
///
/// let refused = run.scope(tool.oneshot(2)).await.unwrap_err();
/// assert_eq!(refused.limit(), Some(Limit::Calls));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Run {
    budget: Budget,
    /// Within `budget` and the runs around it, where it was entered inside any.
    nested: Option<Budget>,
}

impl Run {
    /// Starts with no limits. A run without any still counts what is spent.
    pub fn builder() -> Limits<Run> {
        Limits::none()
    }

    /// Starts with limits that suit an agent: 50 calls, 100,000 tokens, 3 reflections, 5 failures
    /// in a row, and 3 repeats of the same call with the same result.
    pub fn agent() -> Limits<Run> {
        let limits = Self::builder().max_calls(50).max_tokens(100_000).max_reflections(3);
        limits.max_failures_in_a_row(5).max_repeats(3)
    }

    /// The run that the current task is in.
    #[inline]
    pub fn current() -> Option<Run> {
        CURRENT.try_with(Clone::clone).ok().flatten()
    }

    /// Runs `future` in this run. Runs nest: if another is current where the scope is made or
    /// first polled, the work counts against that one too, and obeys its limits and deadline.
    pub fn scope<F: Future>(&self, future: F) -> Scope<F> {
        Scope {
            state: State::Unpolled { start: Some((self.clone().nest(), future)) },
            carried: None,
            span: None,
        }
    }

    /// Runs `future` in no run. For work that the current run's limits should not stop, such as a
    /// job that outlives its request: `Run::outside(async move { job.scope(work).await })`.
    pub fn outside<F: Future>(future: F) -> Scope<F> {
        Scope {
            state: State::Entered { inner: CURRENT.scope(None, future) },
            carried: None,
            span: None,
        }
    }

    /// Takes the current run and span, if any, into a future that another task will poll:
    /// `tokio::spawn(Run::carry(work))`. Inside a layer or a backend, the current
    /// [`Attempt`](crate::Attempt) goes along, and so does the way back to the layers above.
    pub fn carry<F: Future>(future: F) -> Scope<F> {
        let carried = Some(Box::new(Carried::current()));
        let span = Some(Span::current()).filter(|it| !it.is_disabled()).map(Box::new);
        Scope {
            state: State::Entered { inner: CURRENT.scope(Self::current(), future) },
            carried,
            span,
        }
    }

    /// The run's own limits, deadline and spending.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Its own budget, and every other that its work counts against, each once.
    pub fn budgets(&self) -> impl Iterator<Item = &Budget> {
        self.payer().lineage().skip(self.nested.is_some().into())
    }

    /// Whose work it is: the [tenant](Budget::tenant) of the nearest of its budgets that has one.
    pub fn tenant(&self) -> Option<std::sync::Arc<str>> {
        self.budgets().find_map(Budget::tenant)
    }

    /// When time runs out, for this run or any around it.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.payer().deadline()
    }

    /// The run's one value of type `T`, made on first use. It is for a layer that has to remember
    /// something for the length of a job. A run inside one that already has such a value shares it.
    pub fn state<T: Default + Send + Sync + 'static>(&self) -> std::sync::Arc<T> {
        self.budget.state_among(self.budgets().skip(1))
    }

    #[inline]
    fn payer(&self) -> &Budget {
        self.nested.as_ref().unwrap_or(&self.budget)
    }

    /// Makes it count against the current run too.
    #[inline]
    fn nest(self) -> Self {
        let nested = Self::with_payer(|outer| {
            let is_new = !self.payer().is_or_is_within(outer);
            is_new.then(|| Budget::within_all([outer, self.payer()].map(Budget::clone).into()))
        });
        Self { nested: nested.or(self.nested), ..self }
    }

    #[inline]
    pub(super) fn with_payer<R>(read: impl FnOnce(&Budget) -> Option<R>) -> Option<R> {
        CURRENT.try_with(|run| read(run.as_ref()?.payer())).ok().flatten()
    }

    /// False if the current run is in sight, and has no limit that is still without a meter.
    #[inline]
    pub(crate) fn may_await_meter() -> bool {
        Self::with_payer(|payer| Some(payer.lineage().any(Budget::awaits_meter))).unwrap_or(true)
    }

    /// Calls with no run are one job together.
    pub(crate) fn current_job() -> u64 {
        Self::with_payer(|payer| Some(payer.job())).unwrap_or(0)
    }

    #[inline]
    pub(crate) fn current_deadline() -> Option<Instant> {
        Self::with_payer(Budget::deadline)
    }
}

impl From<Budget> for Run {
    fn from(budget: Budget) -> Self {
        budget.mark_as_run();
        Self { budget, nested: None }
    }
}

pin_project! {
    /// A future inside a [`Run`].
    #[must_use = "futures do nothing unless polled"]
    pub struct Scope<F> {
        #[pin]
        state: State<F>,
        carried: Option<Box<Carried>>,
        span: Option<Box<Span>>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F> {
        Unpolled { start: Option<(Run, F)> },
        Entered { #[pin] inner: TaskLocalFuture<Option<Run>, F> },
    }
}

opaque_debug!(Scope<F>);

impl<F: Future> Future for Scope<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = self.project();
        if let StateProjection::Unpolled { start } = this.state.as_mut().project()
            && let Some((run, future)) = start.take()
        {
            *this.span = run.budget.span().and_then(RunSpan::to_enter).map(Box::new);
            this.state.set(State::Entered { inner: CURRENT.scope(Some(run.nest()), future) });
        }
        let StateProjection::Entered { inner } = this.state.project() else {
            unreachable!("it was entered just above")
        };
        let _entered = this.span.as_deref().map(Span::enter);
        match this.carried {
            Some(carried) => carried.enter(|| inner.poll(cx)),
            None => inner.poll(cx),
        }
    }
}
