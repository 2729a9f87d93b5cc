use std::sync::Arc;

use crate::Failure;

named_enum! {
    /// How good a backend's answers are, best first.
    Quality {
        /// As good as the primary's.
        Full = "full",
        /// Usable, but weaker or older.
        Degraded = "degraded",
        /// The least that keeps the caller going. A default is always this.
        Minimal = "minimal",
    }
}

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
pub struct Provenance {
    pub(super) source: Arc<str>,
    pub(super) role: Role,
    pub(super) quality: Quality,
    pub(super) passed_over: Vec<Failure>,
}

impl Provenance {
    /// The name of the backend that answered, or `"default"`.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether that was the primary, a backup or the default.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The quality declared for that backend.
    pub fn quality(&self) -> Quality {
        self.quality
    }

    /// The failure of each backend that was tried first, in order.
    pub fn passed_over(&self) -> &[Failure] {
        &self.passed_over
    }
}

/// An answer, labelled with its [`Provenance`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// The answer.
    pub value: T,
    /// Where it came from.
    pub provenance: Provenance,
}

impl<T> Outcome<T> {
    /// Changes the value and keeps the label.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Outcome<U> {
        Outcome { value: change(self.value), provenance: self.provenance }
    }
}
