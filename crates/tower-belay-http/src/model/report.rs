use tower_belay::{Failure, Kind, Usage};

/// What inspection learned of a successful response. It is in the response's extensions.
///
/// A live stream's report is made when it commits, so it has no flaw or usage. Nor has that of an
/// answer that was too large to hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    flaw: Option<Kind>,
    usage: Option<Usage>,
    pub(crate) attempts: u32,
}

impl Report {
    pub(crate) fn new(flaw: Option<Kind>, usage: Option<Usage>) -> Self {
        Self { flaw, usage, attempts: 0 }
    }

    /// `Truncated`, `Empty`, `Refusal` or `ContentFilter`, if the model's answer was that, or
    /// `Unknown` if it stopped for a reason that we do not know.
    ///
    /// The caller may have asked for it, with a low `max_tokens` say, so it is a failure only for
    /// the kinds given to [`InspectLayer::reject`](crate::InspectLayer::reject).
    pub fn flaw(self) -> Option<Kind> {
        self.flaw
    }

    /// The tokens that the provider reported.
    pub fn usage(self) -> Option<Usage> {
        self.usage
    }

    /// How many requests the call had sent by now, to all backends.
    pub fn attempts(self) -> u32 {
        self.attempts
    }

    pub(crate) fn rejecting(self, kinds: tower_belay::Kinds) -> Result<Self, Failure> {
        match self.flaw.filter(|flaw| kinds.contains(*flaw)) {
            Some(flaw) => Err(self.usage.into_iter().fold(flaw.into(), Failure::with_usage)),
            None => Ok(self),
        }
    }
}
