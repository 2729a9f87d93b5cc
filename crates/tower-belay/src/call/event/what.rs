#[cfg(doc)]
use super::Event;

named_enum! {
    /// What an [`Event`] is about.
    What {
        /// Breaker: an attempt succeeded. For a stream, this comes at its end.
        AttemptSucceeded = "attempt_succeeded",
        /// Breaker: an attempt failed.
        AttemptFailed = "attempt_failed",
        /// Breaker: a call was turned away or held, because the backend is down, slow or has no room.
        TurnedAway = "turned_away",
        /// Breaker: it opened, for [`Event::wait`] unless it was forced.
        Opened = "opened",
        /// Breaker: a probe failed, and it is open for a further [`Event::wait`].
        Reopened = "reopened",
        /// Breaker: the cooldown is over, and a probe is going out.
        HalfOpened = "half_opened",
        /// Breaker: it closed.
        Closed = "closed",
        /// Breaker: a retry hint paused the backend for [`Event::wait`].
        Paused = "paused",
        /// Retry: another attempt follows after [`Event::wait`].
        Retrying = "retrying",
        /// Retry: it stopped on a failure of a kind that it retries.
        GaveUp = "gave_up",
        /// Repair: the request is being asked again.
        Repairing = "repairing",
        /// Fallback: [`Event::backend`] is passed over for the next.
        FellBack = "fell_back",
        /// Fallback, or a standard stack with no fallback around it: the primary answered.
        Answered = "answered",
        /// Fallback: a backup answered.
        Rescued = "rescued",
        /// Fallback: no backend answered, and the default was used.
        Defaulted = "defaulted",
        /// Fallback, or a standard stack with no fallback around it: the caller gets a failure.
        Unanswered = "unanswered",
        /// Spend: an attempt was paid for.
        Charged = "charged",
        /// Budget or spend: a call or an attempt was refused.
        BudgetRefused = "budget_refused",
        /// Budget: the last handle to a run that was given [events](crate::Limits::events) is gone.
        RunEnded = "run_ended",
        /// A `Once` or keyed request may have taken effect, and nobody knows whether it
        /// did. Its reply was lost, or its caller left while it was in flight.
        InDoubt = "in_doubt",
        /// Breaker: a stream failed after its caller had been told of an answer.
        StreamCut = "stream_cut",
        /// Admission: a call has joined the queue, and expects to wait for [`Event::wait`].
        Queued = "queued",
        /// Admission: a call has left the queue after [`Event::wait`], whether or not it was sent.
        LeftQueue = "left_queue",
        /// Admission: a call was not sent, because the backend had no room for it in time.
        HeldBack = "held_back",
        /// Fallback or retry: an attempt is overdue, so [`Event::backend`] is asked too.
        Hedged = "hedged",
        /// Balance: [`Event::backend`] is passed over for another member of its pool.
        Spilled = "spilled",
        /// A stream that was cut by [`Event::failure`] goes on from [`Event::backend`].
        Resumed = "resumed",
        /// A layer is stacked or set up so that it cannot do its job. [`Event::message`] says what
        /// to change. Each layer says so once.
        Warning = "warning",
        /// Whatever [`Event::message`] says. It is for layers that are not this crate's.
        Other = "other",
        /// Breaker: an attempt was dropped before its end, as when its rival has answered.
        AttemptCancelled = "attempt_cancelled",
        /// Spend: an answer has reached the limit on output that a budget gave it.
        CutByBudget = "cut_by_budget",
        /// Fallback: [`Event::backend`] had no turn, because it cannot serve the request.
        Skipped = "skipped",
        /// An MCP tool has answered with an error of its own. Its call still counts as answered.
        ToolError = "tool_error",
        /// A model's answer is passed on although it has a flaw, which is [`Event::failure`].
        Flawed = "flawed",
        /// A request or its answer has been changed, in the way that [`Event::message`] names.
        Repaired = "repaired",
    }
}
