use super::{Failure, Kind};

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
