use arrayvec::ArrayString;
use tower_belay::{Failure, Kind, Usage};

/// What inspection learned of a successful response. It is in the response's extensions.
///
/// A live stream's report is made when it commits, so it has no flaw or usage. Nor has that of an
/// answer that was too large to hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    flaw: Option<Kind>,
    usage: Option<Usage>,
    output_limit: Option<u64>,
    pub(crate) attempts: u32,
    pub(crate) dropped: Dropped,
    /// A bit for each of `REPAIRS`.
    repairs: u8,
}

const REPAIRS: [&str; 7] = [
    "reply",
    "unwrapped_json",
    "interrupted_call",
    "stray_result",
    "output_limit",
    "masked_results",
    "loop_note",
];

/// The names of hints, separated by commas. They are kept inline, as a [`Report`] is `Copy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Dropped(ArrayString<200>);

impl Dropped {
    /// The name may be the caller's, and goes in a header. One that is odd or does not fit is `other`.
    #[cfg(feature = "translate")]
    pub(crate) fn add(&mut self, name: &str) {
        let is_plain =
            !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let fits = name.len() + ", , other".len() <= self.0.remaining_capacity();
        let is_new = |name| self.0.split(", ").all(|it| it != name);
        let name = if !is_new(name) || (is_plain && fits) { name } else { "other" };
        if is_new(name) {
            self.0.push_str(if self.0.is_empty() { "" } else { ", " });
            self.0.push_str(name);
        }
    }

    pub(crate) fn as_header(&self) -> Option<&str> {
        Some(&*self.0).filter(|names| !names.is_empty())
    }
}

impl Report {
    pub(crate) fn new(flaw: Option<Kind>, usage: Option<Usage>, output_limit: Option<u64>) -> Self {
        Self { flaw, usage, output_limit, ..Self::default() }
    }

    /// Takes `counted` in place of an estimate.
    pub(super) fn or_counted(self, counted: Option<Usage>) -> Self {
        Self { usage: self.usage().or(counted).or(self.usage), ..self }
    }

    pub(crate) fn under(self, output_limit: Option<u64>) -> Self {
        Self { output_limit, ..self }
    }

    /// `Truncated`, `Empty`, `Refusal` or `ContentFilter`, if the model's answer was that, or
    /// `Unknown` if it stopped for a reason that we do not know. With the `repair` feature, it is
    /// `Malformed` if the answer does not fit its request.
    ///
    /// The caller may have asked for it, with a low `max_tokens` say, so it is a failure only for
    /// the kinds given to [`InspectLayer::reject`](crate::InspectLayer::reject).
    pub fn flaw(self) -> Option<Kind> {
        self.flaw
    }

    /// The tokens that the provider reported.
    pub fn usage(self) -> Option<Usage> {
        self.usage.filter(|it| !it.is_estimate())
    }

    /// The same, or an estimate from what was delivered.
    pub(crate) fn billed(self) -> Option<Usage> {
        self.usage
    }

    /// The limit on output that a budget gave the request, if it could not cover the request's own.
    pub fn output_limit(self) -> Option<u64> {
        self.output_limit
    }

    /// Whether the answer is truncated because it reached that limit.
    pub fn is_cut_by_budget(self) -> bool {
        // A full context, or a limit of the server's own, stops an answer sooner.
        let has_reached =
            |limit: u64| self.usage().is_none_or(|it| it.output() >= limit - limit / 10);
        self.flaw == Some(Kind::Truncated) && self.output_limit.is_some_and(has_reached)
    }

    /// The same, in words.
    pub(crate) fn cut_by_budget(self) -> Option<Failure> {
        let limit = self.output_limit.filter(|_| self.is_cut_by_budget())?;
        let why = format!("the budget had room for only {limit} tokens of output");
        Some(Failure::new(Kind::Truncated).with_message(why))
    }

    /// How many requests the call had sent by now, to all backends.
    pub fn attempts(self) -> u32 {
        self.attempts
    }

    /// The request's fields that were left out or lowered in translating it for this backend.
    pub fn dropped(&self) -> impl Iterator<Item = &str> {
        self.dropped.0.split_terminator(", ")
    }

    /// What was changed to get this answer: `reply`, `unwrapped_json`, `interrupted_call`, `stray_result`,
    /// `output_limit`, `masked_results` or `loop_note`.
    pub fn repairs(self) -> impl Iterator<Item = &'static str> {
        (0..).zip(REPAIRS).filter(move |(at, _)| self.repairs & 1 << at != 0).map(|(_, name)| name)
    }

    #[cfg(feature = "repair")]
    pub(crate) fn note_repair(&mut self, name: &str) {
        self.repairs |= REPAIRS.iter().position(|it| *it == name).map_or(0, |at| 1 << at);
    }

    #[cfg(feature = "repair")]
    pub(crate) fn note_flaw(&mut self, flaw: Kind) {
        self.flaw = self.flaw.or(Some(flaw));
    }

    pub(crate) fn rejecting(self, kinds: tower_belay::Kinds) -> Result<Self, Failure> {
        match self.flaw.filter(|flaw| kinds.contains(*flaw)) {
            Some(flaw) => {
                let failure = self.cut_by_budget().unwrap_or_else(|| flaw.into());
                Err(self.usage.into_iter().fold(failure, Failure::with_usage))
            }
            None => Ok(self),
        }
    }
}
