//! Finds where a continuation's text stops repeating what the caller already has.

use super::Method;

/// Within a word, an overlap this long is no coincidence. It is two Chinese characters.
const CERTAIN_OVERLAP: usize = 6;
/// In characters.
const LONGEST_LEAD_IN: usize = 16;

/// The continuation does not fit what was delivered.
#[derive(Debug, PartialEq)]
pub(crate) struct Diverged;

pub(super) struct Seam {
    method: Method,
    delivered: String,
    /// The whitespace that followed it. A backend is not shown that, and may write it again.
    spaces: String,
    /// The continuation so far, while it may all be a repeat of `delivered[start..]`.
    held: Option<String>,
    start: usize,
    /// Whether a repeat may begin with whitespace of its own.
    may_lead_in: bool,
}

impl Seam {
    pub(super) fn new(delivered: &str, method: Method) -> Self {
        let words = delivered.trim_end();
        let is_compared_whole = method == Method::Afresh && !words.is_empty();
        let (delivered, spaces) =
            delivered.split_at(if is_compared_whole { delivered.len() } else { words.len() });
        // After "1", another "1" is more likely to be news than an echo.
        let may_echo = method == Method::Afresh || words.chars().any(|it| !words.starts_with(it));
        let indent = delivered.len() - delivered.trim_start().len();
        let start = if may_echo { indent } else { delivered.len() };
        Self {
            method,
            delivered: delivered.into(),
            spaces: spaces.into(),
            held: Some(String::new()),
            start,
            may_lead_in: method != Method::Prefill || indent > 0,
        }
    }

    /// The part of `piece`, and of those held before it, that the caller lacks.
    pub(super) fn push(&mut self, piece: &str, is_last: bool) -> Result<String, Diverged> {
        let Some(mut held) = self.held.take() else { return Ok(self.after_spaces(piece)) };
        let before = held.len();
        held += piece;
        let lead_in = self.lead_in(&held);
        let (words, mut agreed) = (&held.as_bytes()[lead_in..], before.saturating_sub(lead_in));
        loop {
            let repeat = &self.delivered.as_bytes()[self.start..];
            let common = repeat.len().min(words.len());
            if repeat[agreed.min(common)..common] == words[agreed.min(common)..common] {
                if common == repeat.len() {
                    let repeated = if common == 0 { 0 } else { lead_in + common };
                    return Ok(self.after_spaces(&held[repeated..]));
                }
                if !is_last {
                    self.held = Some(held);
                    return Ok(String::new());
                }
            }
            (self.start, agreed) = (self.next_start()?, 0);
        }
    }

    /// The length of what may come before a repeat. A model that is told to go on likes an ellipsis.
    fn lead_in(&self, text: &str) -> usize {
        let leads_in = |it: &char| {
            (self.may_lead_in && it.is_whitespace())
                || (self.method == Method::Prompt && matches!(it, '.' | '…'))
        };
        text.chars().take(LONGEST_LEAD_IN).take_while(leads_in).map(char::len_utf8).sum()
    }

    /// The next place from which the continuation could be repeating itself.
    fn next_start(&self) -> Result<usize, Diverged> {
        let text = &self.delivered;
        let may_begin = |at: &usize| {
            let is_word = |it: char| it.is_alphanumeric();
            text.split_at_checked(*at).is_some_and(|(before, rest)| {
                rest.len() >= CERTAIN_OVERLAP
                    || (rest.contains(is_word)
                        && !(before.ends_with(is_word) && rest.starts_with(is_word)))
            })
        };
        match self.method {
            Method::Afresh => Err(Diverged),
            Method::Prefill => Ok(text.len()),
            Method::Prompt => {
                Ok((self.start + 1..text.len()).find(may_begin).unwrap_or(text.len()))
            }
        }
    }

    fn after_spaces(&mut self, mut news: &str) -> String {
        while let Some(next) = news.chars().next().filter(|_| !self.spaces.is_empty()) {
            match self.spaces.split_once(next) {
                Some((_, rest)) => (self.spaces, news) = (rest.into(), &news[next.len_utf8()..]),
                None => self.spaces.clear(),
            }
        }
        news.into()
    }
}

#[cfg(test)]
mod tests {
    use super::Method::*;
    use super::*;

    #[test]
    fn only_news_passes_however_the_continuation_is_split() {
        for (method, delivered, continuation, news) in [
            (Prefill, "The quick ", " brown fox", Some("brown fox")),
            (Prefill, "The quick bro", "wn fox", Some("wn fox")),
            (Prefill, "The quick ", "The quick brown fox", Some("brown fox")),
            (Prefill, "The end. ", " The end is near", Some("The end is near")),
            (Prefill, "The quick", "The", Some("The")),
            (Prefill, "1", "1", Some("1")),
            (Prompt, "The quick bro", "brown fox", Some("wn fox")),
            (Prompt, "The quick brown ", "quick brown fox", Some("fox")),
            (Prompt, "The quick brown ", "The quick brown fox", Some("fox")),
            (Prompt, "We saw the ", "elephant", Some("elephant")),
            (Prompt, "one, two, one, ", "one, three", Some("three")),
            (Prompt, "今天天气很好", "很好，我们", Some("，我们")),
            (Prompt, "f(g(x)", ")", Some(")")),
            (Prompt, "The quick brown ", "\n\n...quick brown fox", Some("fox")),
            (Prompt, "The end", ".\n\nNext", Some(".\n\nNext")),
            (Prompt, "def f():\n    ", "    return", Some("return")),
            (Prefill, "\nThe quick", "The quick fox", Some(" fox")),
            (Prefill, " The quick", " The quick fox", Some(" fox")),
            (Prefill, "ha", " ha ha", Some(" ha ha")),
            (Afresh, "\n\nThe quick ", " The quick brown", Some("brown")),
            (Afresh, "The quick ", "The quick brown", Some("brown")),
            (Afresh, "The quick ", "The quickest", None),
            (Afresh, "The quick ", "The", None),
            (Afresh, "\n", "Hello", Some("Hello")),
        ] {
            for at in (0..=continuation.len()).filter(|at| continuation.is_char_boundary(*at)) {
                let (mut seam, (first, second)) =
                    (Seam::new(delivered, method), continuation.split_at(at));
                let pieces = [(first, false), (second, false), ("", true)];
                let passed: Result<String, _> =
                    pieces.into_iter().map(|(it, is_last)| seam.push(it, is_last)).collect();
                assert_eq!(passed.ok().as_deref(), news, "{delivered}|{first}|{second}");
            }
        }
    }
}
