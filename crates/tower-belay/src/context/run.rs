use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio::task::futures::TaskLocalFuture;
use tokio::time::Instant;

use super::ambient::Carried;
use crate::{Budget, Limits};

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

    /// Runs `future` in this run, and not in any run around it. To count against both, build this
    /// one [`within`](Limits::within) the other's budget.
    pub fn scope<F: Future>(&self, future: F) -> Scope<F> {
        Scope { inner: CURRENT.scope(Some(self.clone()), future), carried: None }
    }

    /// Takes the current run, if any, into a future that another task will poll:
    /// `tokio::spawn(Run::carry(work))`. Inside a layer or a backend, the current
    /// [`Attempt`](crate::Attempt) goes along, and so does the way back to the layers above.
    pub fn carry<F: Future>(future: F) -> Scope<F> {
        let carried = Some(Box::new(Carried::current()));
        Scope { inner: CURRENT.scope(Self::current(), future), carried }
    }

    /// The run's limits, deadline and spending.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The run's one value of type `T`, made on first use. A run [within](Limits::within) one that
    /// already has such a value shares it.
    #[doc(hidden)]
    pub fn state<T: Default + Send + Sync + 'static>(&self) -> std::sync::Arc<T> {
        self.budget.state()
    }

    /// Calls with no run are one job together.
    pub(crate) fn current_job() -> u64 {
        Self::current().map_or(0, |run| run.budget.job())
    }

    pub(crate) fn into_budget(self) -> Budget {
        self.budget
    }

    #[inline]
    pub(crate) fn current_deadline() -> Option<Instant> {
        CURRENT.try_with(|run| run.as_ref()?.budget.deadline()).ok().flatten()
    }
}

impl From<Budget> for Run {
    fn from(budget: Budget) -> Self {
        budget.mark_as_run();
        Self { budget }
    }
}

pin_project! {
    /// A future inside a [`Run`].
    #[must_use = "futures do nothing unless polled"]
    pub struct Scope<F> {
        #[pin]
        inner: TaskLocalFuture<Option<Run>, F>,
        carried: Option<Box<Carried>>,
    }
}

opaque_debug!(Scope<F>);

impl<F: Future> Future for Scope<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        match this.carried {
            Some(carried) => carried.enter(|| this.inner.poll(cx)),
            None => this.inner.poll(cx),
        }
    }
}
