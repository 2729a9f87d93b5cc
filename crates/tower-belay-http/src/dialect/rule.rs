use std::time::Duration;

use tower_belay::{Delivery, Kind};

use super::Sign;
use super::complaint::Complaint;

/// One line of a dialect's table: an error that meets every condition has this kind.
///
/// ```
/// use tower_belay::Kind;
/// use tower_belay_http::Rule;
///
/// const NO_CREDIT: Rule = Rule::new(Kind::QuotaExhausted).status(&[429]).code(&["unpaid"]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(super) kind: Kind,
    pub(super) delivery: Option<Delivery>,
    pub(super) wait: Option<Duration>,
    statuses: &'static [u16],
    codes: &'static [&'static str],
    phrases: &'static [&'static str],
    header: Option<(&'static str, &'static str)>,
    sign: Option<Sign>,
}

impl Rule {
    /// A rule with no conditions yet.
    pub const fn new(kind: Kind) -> Self {
        let (statuses, codes, phrases) = (&[], &[], &[]);
        Self {
            kind,
            delivery: None,
            wait: None,
            statuses,
            codes,
            phrases,
            header: None,
            sign: None,
        }
    }

    /// The status is one of these. An error that came under a 200, and names no status of its own,
    /// passes if the rule has a code or phrase as well.
    pub const fn status(self, statuses: &'static [u16]) -> Self {
        Self { statuses, ..self }
    }

    /// The error's code, type or status name is one of these, in any case.
    pub const fn code(self, codes: &'static [&'static str]) -> Self {
        Self { codes, ..self }
    }

    /// The error's message holds one of these, in any case. Messages quote users and models, so
    /// prefer a code, and pair a phrase with a status.
    pub const fn phrase(self, phrases: &'static [&'static str]) -> Self {
        Self { phrases, ..self }
    }

    /// The response has this header, with exactly this value.
    pub const fn header(self, name: &'static str, value: &'static str) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    /// Says how far such a request got, where the kind and status alone would mislead.
    pub const fn delivery(self, delivery: Delivery) -> Self {
        Self { delivery: Some(delivery), ..self }
    }

    /// The wait to assume when the response gives no hint.
    pub const fn wait(self, wait: Duration) -> Self {
        Self { wait: Some(wait), ..self }
    }

    pub(super) const fn sign(self, sign: Sign) -> Self {
        Self { sign: Some(sign), ..self }
    }

    /// Whether it needs a phrase that the message does not have.
    pub(super) fn lacks_phrase(&self, lowercase_message: &str) -> bool {
        let is_there = |phrase: &&str| lowercase_message.contains(&phrase.to_lowercase());
        !self.phrases.is_empty() && !self.phrases.iter().any(is_there)
    }

    pub(super) fn matches(&self, error: &Complaint<'_>) -> bool {
        let status = match error.status {
            _ if self.statuses.is_empty() => true,
            Some(status) => self.statuses.contains(&status),
            None => !self.codes.is_empty() || !self.phrases.is_empty(),
        };
        let has_code = |code: &&str| error.codes.iter().any(|it| it.eq_ignore_ascii_case(code));
        let has_header = |(name, value)| error.headers.get(name).is_some_and(|it| it == value);
        status
            && (self.codes.is_empty() || self.codes.iter().any(has_code))
            && !self.lacks_phrase(&error.lowercase_message)
            && self.header.is_none_or(has_header)
            && self.sign.is_none_or(|sign| sign.shows(error.json))
    }
}
