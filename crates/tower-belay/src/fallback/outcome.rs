use std::sync::Arc;
use std::time::Duration;

use crate::call::{Quality, note_cut, note_unanswered};
use crate::failure::{Failure, Kind, Limit};

named_enum! {
    /// The place in the chain that an answer came from.
    Role {
        /// The wrapped service.
        Primary = "primary",
        /// One of the backups.
        Backup = "backup",
        /// The default: no backend answered, so this is not a success.
        Default = "default",
    }
}

/// Where an answer came from, and what failed on the way to it.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Provenance {
    pub(super) source: Arc<str>,
    pub(super) role: Role,
    pub(super) quality: Quality,
    pub(super) age: Option<Duration>,
    pub(super) passed_over: Vec<Failure>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(super) replaces_effect: bool,
}

impl Provenance {
    #[inline]
    pub(super) fn new(
        source: Arc<str>,
        role: Role,
        quality: Quality,
        passed_over: Vec<Failure>,
    ) -> Self {
        Self { source, role, quality, age: None, passed_over, replaces_effect: false }
    }

    /// The name of the backend that answered, or `"default"`.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Names the part of that backend that answered, such as the member of a pool.
    #[must_use]
    pub fn with_source(self, source: impl Into<Arc<str>>) -> Self {
        Self { source: source.into(), ..self }
    }

    /// Marks the answer as degraded at best, and adds `flaw` to [`passed_over`](Self::passed_over) as the reason.
    #[must_use]
    pub fn with_flaw(mut self, flaw: Failure) -> Self {
        if self.quality == Quality::Full {
            self.quality = Quality::Degraded;
        }
        let flaw = flaw.at(&self.source);
        // Each layer that labels the answer may have heard of it.
        self.passed_over.pop_if(|it| (it.kind(), it.backend()) == (flaw.kind(), flaw.backend()));
        self.passed_over.push(flaw);
        self
    }

    /// Says that a stored answer is being used again. If a budget had cut it short, the layers around
    /// this call label their own answers, as they would for a new one.
    pub fn note_replayed(&self) {
        // A backend that was passed over for its cut answer is not the one that answered.
        let is_cut =
            |it: &&Failure| it.kind() == Kind::Truncated && it.backend() == Some(self.source());
        if let Some(cut) = self.passed_over.last().filter(is_cut) {
            note_cut(cut);
            note_unanswered(&Limit::Tokens.reached());
        }
    }

    /// Whether that was the primary, a backup or the default.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The quality declared for that backend, or less if the answer has a [flaw](Self::with_flaw).
    pub fn quality(&self) -> Quality {
        self.quality
    }

    /// How old the answer was, if it was [recalled](super::FallbackLayer::or_recall).
    pub fn age(&self) -> Option<Duration> {
        self.age
    }

    /// Whether this is the default of a call with a side effect, which therefore did not happen. The
    /// default of a read says nothing of what was done with it. This is not serialized.
    pub fn replaces_effect(&self) -> bool {
        self.replaces_effect
    }

    /// The failure of each backend that was tried first, in order.
    pub fn passed_over(&self) -> &[Failure] {
        &self.passed_over
    }
}

/// An answer, labelled with its [`Provenance`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Outcome<T> {
    /// The answer.
    pub value: T,
    /// Where it came from.
    pub provenance: Provenance,
}

/// An answer that came through no fallback. Its source is `"primary"`.
impl<T> From<T> for Outcome<T> {
    fn from(value: T) -> Self {
        Self::new(
            value,
            Provenance::new("primary".into(), Role::Primary, Quality::Full, Vec::new()),
        )
    }
}

impl<T> Outcome<T> {
    /// Gives `value` the label of the answer that it was made from.
    pub fn new(value: T, provenance: Provenance) -> Self {
        Self { value, provenance }
    }

    /// Changes the value and keeps the label.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Outcome<U> {
        Outcome { value: change(self.value), provenance: self.provenance }
    }
}
