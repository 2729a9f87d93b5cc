use std::error::Error;
use std::fmt;
use std::time::Duration;

use super::urls::without_url_secrets;
use super::{Failure, Kind, Stop, causes};

impl Failure {
    pub(super) fn cause_texts(&self) -> Vec<String> {
        let mut texts: Vec<String> = Vec::new();
        for text in self
            .source()
            .into_iter()
            .flat_map(causes)
            .map(|it| without_url_secrets(&it.to_string()))
        {
            // Many wrappers print their source's text as their own.
            if !texts
                .last()
                .map(String::as_str)
                .or(self.message())
                .is_some_and(|it| it.ends_with(&text))
            {
                texts.push(text);
            }
        }
        self.facts().context.iter().cloned().chain(texts).collect()
    }

    /// Keeps what `wrappers`, the errors around it, have to add.
    pub(super) fn within<'a>(
        self,
        wrappers: impl Iterator<Item = &'a (dyn Error + 'static)>,
    ) -> Self {
        let own = self.to_string();
        let said = wrappers.map(|wrapper| {
            without_url_secrets(wrapper.to_string().replace(&own, "").trim_matches([':', ' ']))
        });
        let said: Vec<_> = said.filter(|text| !text.is_empty()).collect();
        if said.is_empty() {
            self
        } else {
            self.edit(|facts| drop(facts.context.splice(..0, said)))
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.note_printing();
        self.write(true, f)
    }
}

impl Failure {
    /// The same text, without what only a programmer or an operator could act on. It suits a model.
    pub fn without_advice(&self) -> impl fmt::Display {
        fmt::from_fn(|f| self.write(false, f))
    }

    fn write(&self, advises: bool, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(backend) = self.backend() {
            write!(f, "{backend}: ")?;
        }
        f.write_str(headline(self.kind()))?;
        if let Some(kind) = self.opened_by() {
            write!(f, " ({})", headline(kind))?;
        }
        if let Some(message) = self.message() {
            // Our messages about a program's mistakes give the fact, and then the remedy.
            let fact = message.split_once("; ").filter(|_| !advises && self.facts().misconfigured);
            let message = fact.map_or(message, |(fact, _)| fact);
            write!(f, ": {}", OneLine(message))?;
        }
        if f.alternate() {
            self.cause_texts().iter().try_for_each(|text| write!(f, ": {}", OneLine(text)))?;
        }
        if self.attempts() > 1 {
            write!(f, "; {} attempts in all", self.attempts())?;
        }
        if let Some(reason) = self.stop().and_then(why_stopped) {
            write!(f, "; {reason}")?;
        }
        if let Some(wait) = self.retry_after() {
            let millis = u64::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
            write!(f, "; try again in {:?}", Duration::from_millis(millis))?;
        }
        if let Some(advice) = self.facts().misordered.or_else(|| advice(self)).filter(|_| advises) {
            write!(f, "; {advice}")?;
        }
        // Earlier attempts that only repeat this failure tell the reader nothing.
        let is_news = |earlier: &&Failure| {
            (earlier.backend(), earlier.kind()) != (self.backend(), self.kind())
        };
        for earlier in self.earlier().iter().filter(is_news) {
            if f.alternate() {
                write!(f, " [earlier: {:#}]", fmt::from_fn(|f| earlier.write(advises, f)))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("kind", &self.kind())
            .field("message", &self.message())
            .field("backend", &self.backend())
            .field("delivery", &self.delivery())
            .field("attempts", &self.attempts())
            .field("stop", &self.stop())
            .field("retry_after", &self.retry_after())
            .field("causes", &self.cause_texts())
            .field("earlier", &self.earlier())
            .finish_non_exhaustive()
    }
}

/// Text from a backend must not forge log lines or steer a terminal.
struct OneLine<'a>(&'a str);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.replace(char::is_control, " "))
    }
}

fn headline(kind: Kind) -> &'static str {
    match kind {
        Kind::Unreachable => "connection failed",
        Kind::Overloaded => "overloaded",
        Kind::ServerError => "server error",
        Kind::Timeout => "timed out",
        Kind::RateLimited => "rate limited",
        Kind::Malformed => "malformed output",
        Kind::Empty => "empty output",
        Kind::Truncated => "truncated output",
        Kind::ContentFilter => "blocked by a content filter",
        Kind::Refusal => "the model refused",
        Kind::InvalidRequest => "invalid request",
        Kind::ContextOverflow => "request too large",
        Kind::Auth => "not authorised",
        Kind::QuotaExhausted => "out of credit or quota",
        Kind::NotFound => "not found",
        Kind::CircuitOpen => "circuit open",
        Kind::BudgetExhausted => "refused by the budget",
        Kind::DeadlineExceeded => "deadline exceeded",
        Kind::Unknown => "failed",
    }
}

fn why_stopped(stop: Stop) -> Option<&'static str> {
    Some(match stop {
        // The count of attempts has said it.
        Stop::AttemptsUsed => return None,
        Stop::RepairsUsed => "repair did not help",
        Stop::AllowanceSpent => "this backend's retry allowance is spent",
        Stop::WaitTooLong => "the wait is longer than allowed",
        Stop::Deadline => "no time was left to retry",
        Stop::CircuitOpen => "the breaker has opened",
        Stop::BackupWaiting => "not retried, as a backup was waiting",
        Stop::ServerDeclined => "the server said not to retry",
        Stop::NotReplayable => "the request cannot be sent twice",
        Stop::OutcomeUnknown => "outcome unknown: check whether it took effect before repeating it",
    })
}

fn advice(failure: &Failure) -> Option<&'static str> {
    Some(match failure.opened_by().unwrap_or(failure.kind()) {
        Kind::ContextOverflow => "shorten the input or use a larger model",
        Kind::Auth => "check the key and its permissions",
        Kind::QuotaExhausted => "check the account's balance and limits",
        Kind::NotFound => "check the name or URL",
        Kind::Unknown if failure.facts().guessed => {
            "a `Classifier` can give it a kind, so that it is retried"
        }
        _ => return None,
    })
}
