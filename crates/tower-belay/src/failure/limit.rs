use super::{Delivery, Failure, Kind};

named_enum! {
    /// Something that a [`Budget`](crate::Budget) counts, and can limit.
    Limit {
        /// Calls through a [`BudgetLayer`](crate::BudgetLayer), however many attempts each takes.
        Calls = "calls",
        /// Tokens, in and out, over all attempts.
        Tokens = "tokens",
        /// Money, in the units of your [`Price`](crate::Price)s.
        Money = "money",
        /// Calls to [`Budget::reflect`](crate::Budget::reflect).
        Reflections = "reflections",
        /// Calls that failed, or ended in a default, since the last success.
        FailuresInARow = "failures_in_a_row",
        /// The most times that one call has come back with the same result: see [`Budget::observe`](crate::Budget::observe).
        Repeats = "repeats",
        /// Milliseconds since the budget was built.
        Time = "time",
    }
}

impl Limit {
    /// The failure of a call that this limit refuses.
    pub fn reached(self) -> Failure {
        let kind = if self == Self::Time { Kind::DeadlineExceeded } else { Kind::BudgetExhausted };
        Failure::new(kind).edit(|facts| facts.limit = Some(self))
    }
}

impl Failure {
    /// For an attempt that was still running at the deadline.
    #[cold]
    pub(crate) fn cut_off_at_deadline() -> Self {
        let failure = Limit::Time.reached().edit(|facts| facts.attempts = 1);
        failure.with_delivery(Delivery::PossiblyExecuted)
    }
}
