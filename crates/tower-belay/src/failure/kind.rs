use std::fmt;

named_enum! {
    /// What went wrong. Retry, fallback and the breaker each decide from this.
    Kind {
        /// The connection could not be made, or broke.
        Unreachable = "unreachable",
        /// The backend has no capacity just now.
        Overloaded = "overloaded",
        /// The backend failed while it worked on the request.
        ServerError = "server_error",
        /// An attempt ran out of time.
        Timeout = "timeout",
        /// The backend asks this caller to slow down.
        RateLimited = "rate_limited",
        /// The output cannot be parsed, or breaks its schema.
        Malformed = "malformed",
        /// The output has no content.
        Empty = "empty",
        /// The output was cut short.
        Truncated = "truncated",
        /// A content filter blocked the input or the output.
        ContentFilter = "content_filter",
        /// The model declined to answer.
        Refusal = "refusal",
        /// The request is wrong, and will be wrong next time too.
        InvalidRequest = "invalid_request",
        /// The request is too large for this backend.
        ContextOverflow = "context_overflow",
        /// The credentials are wrong, expired or not allowed to do this.
        Auth = "auth",
        /// The account has no credit or quota left.
        QuotaExhausted = "quota_exhausted",
        /// The model, deployment or resource does not exist.
        NotFound = "not_found",
        /// The breaker is open, so nothing was sent.
        CircuitOpen = "circuit_open",
        /// A budget refused the call.
        BudgetExhausted = "budget_exhausted",
        /// The run's time is up.
        DeadlineExceeded = "deadline_exceeded",
        /// No classifier recognised the error.
        Unknown = "unknown",
    }
}

named_enum! {
    /// A family of [`Kind`]s that are handled alike.
    Category {
        /// Likely to pass by itself.
        Transient = "transient",
        /// An answer came, but it is unusable.
        Format = "format",
        /// The provider's policy forbids an answer.
        Business = "business",
        /// The request is at fault.
        Request = "request",
        /// Lasts until an operator acts.
        Fatal = "fatal",
        /// Decided in this process, by a breaker, budget or deadline.
        Local = "local",
        /// Not classified.
        Unknown = "unknown",
    }
}

named_enum! {
    /// How far a request got. Later variants are less safe to repeat.
    Delivery {
        /// It never left this process, or no connection was made.
        NotSent = "not_sent",
        /// The backend turned it down without acting on it.
        Rejected = "rejected",
        /// The backend may have acted on it.
        PossiblyExecuted = "possibly_executed",
    }
}

named_enum! {
    /// Why there was no further attempt. Outer retry layers stand down on any of these.
    Stop {
        /// Every attempt was used.
        AttemptsUsed = "attempts_used",
        /// Every repair round was used.
        RepairsUsed = "repairs_used",
        /// The backend's share of retries is spent.
        AllowanceSpent = "allowance_spent",
        /// The backend asked for a longer wait than is allowed.
        WaitTooLong = "wait_too_long",
        /// The next attempt would start after the deadline.
        Deadline = "deadline",
        /// The breaker opened.
        CircuitOpen = "circuit_open",
        /// A backup was waiting, and the backend timed out or would have kept the call too long.
        BackupWaiting = "backup_waiting",
        /// The server said not to retry, often because it has retried already.
        ServerDeclined = "server_declined",
        /// The request cannot be sent again, to this backend or any other.
        NotReplayable = "not_replayable",
        /// The request may have taken effect, and is not safe to repeat.
        OutcomeUnknown = "outcome_unknown",
    }
}

impl Kind {
    /// The family that this kind belongs to.
    pub const fn category(self) -> Category {
        use Kind::*;
        match self {
            Unreachable | Overloaded | ServerError | Timeout | RateLimited => Category::Transient,
            Malformed | Empty | Truncated => Category::Format,
            ContentFilter | Refusal => Category::Business,
            InvalidRequest | ContextOverflow => Category::Request,
            Auth | QuotaExhausted | NotFound => Category::Fatal,
            CircuitOpen | BudgetExhausted | DeadlineExceeded => Category::Local,
            Unknown => Category::Unknown,
        }
    }

    /// The safe assumption when a classifier does not say how far the request got.
    pub(super) const fn assumed_delivery(self) -> Delivery {
        match (self, self.category()) {
            (_, Category::Local) => Delivery::NotSent,
            (Kind::Overloaded | Kind::RateLimited, _) => Delivery::Rejected,
            (_, Category::Request | Category::Fatal) => Delivery::Rejected,
            _ => Delivery::PossiblyExecuted,
        }
    }

    /// The value of the last of `rules` that covers this kind.
    pub(crate) fn latest_rule<T: Copy>(self, rules: &[(Kinds, T)]) -> Option<T> {
        rules.iter().rev().find(|(kinds, _)| kinds.contains(self)).map(|(_, value)| *value)
    }

    /// Whether the run itself is over, whichever backend is asked next.
    pub(crate) const fn ends_the_run(self) -> bool {
        matches!(self, Kind::BudgetExhausted | Kind::DeadlineExceeded)
    }
}

/// A set of [`Kind`]s. Settings take a kind, a [`Category`] or an array of either.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Kinds(pub(crate) u32);

impl Kinds {
    pub(crate) const NONE: Self = Self(0);

    /// Whether `kind` is in the set.
    pub fn contains(self, kind: Kind) -> bool {
        self.0 & Self::from(kind).0 != 0
    }

    pub(crate) fn matching(wanted: impl Fn(Kind) -> bool) -> Self {
        Kind::ALL.iter().filter(|kind| wanted(**kind)).fold(Self(0), |set, kind| set.with(*kind))
    }

    pub(crate) fn with(self, other: impl Into<Self>) -> Self {
        Self(self.0 | other.into().0)
    }

    pub(crate) fn without(self, other: impl Into<Self>) -> Self {
        Self(self.0 & !other.into().0)
    }
}

impl From<Kind> for Kinds {
    fn from(kind: Kind) -> Self {
        Self(1 << kind as u32)
    }
}

impl From<Category> for Kinds {
    fn from(category: Category) -> Self {
        Self::matching(|kind| kind.category() == category)
    }
}

impl<T: Into<Kinds>, const N: usize> From<[T; N]> for Kinds {
    fn from(members: [T; N]) -> Self {
        members.into_iter().fold(Self(0), Self::with)
    }
}

impl FromIterator<Kind> for Kinds {
    fn from_iter<I: IntoIterator<Item = Kind>>(kinds: I) -> Self {
        kinds.into_iter().fold(Self::NONE, Self::with)
    }
}

impl fmt::Debug for Kinds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(Kind::ALL.iter().filter(|kind| self.contains(**kind))).finish()
    }
}
