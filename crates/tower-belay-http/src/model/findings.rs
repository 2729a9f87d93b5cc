//! Reads one body or event in one pass, for everything that the tables ask about.

use tower_belay::Kind;

use super::apis::{self, APIS, CHOICES, Meaning, WRITTEN};
use super::usage::{Count, GOOGLE_SEARCHES, HOSTED_CALLS, ITERATIONS, PLACES, SPEEDS, Tokens};
use crate::dialect::{Dialect, Sign};
use crate::wire::json::{Invalid, Json, Paths};

/// A dialect's tables, as one set of paths.
struct Questions {
    paths: Paths<Question>,
    /// The signs that cannot be told from one value, and what each would mean.
    compound: Vec<(Sign, Conclusion)>,
}

#[derive(Clone, Copy)]
enum Conclusion {
    Fails,
    /// The index of an API, and a meaning in it.
    Means(usize, Meaning),
}

enum Question {
    Simple(Sign, Conclusion),
    Compound(Sign, usize),
    Finish(usize),
    Count(Count),
    Iteration,
    Speed,
    HostedCall,
    Search,
    Written,
    ChoiceIndex,
    ChoiceEnd,
    Wrapped,
    Id,
    Stored,
    Store,
    Item,
    Container,
    Ping,
}

/// A set of choices, by the low bits of their index.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Choices {
    pub(super) seen: u128,
    pub(super) finished: u128,
}

#[derive(Default)]
pub(super) struct Findings<'a> {
    pub(super) fails: bool,
    meanings: [u16; APIS.len()],
    /// For each API, the worst reason for stopping, and what is wrong with it.
    finishes: [Option<(&'a [u8], Option<Kind>)>; APIS.len()],
    pub(super) tokens: Tokens,
    /// An estimate of the tokens that the model wrote in it.
    pub(super) written: u64,
    pub(super) choices: Choices,
    /// The Responses API wraps its object in its events, and Groq its errors and usage.
    pub(super) wrapped: Option<Json<'a>>,
    pub(super) id: Option<Json<'a>>,
    /// It is an object that the backend keeps.
    pub(super) is_stored: bool,
    /// It says that the backend will not keep it after all.
    pub(super) is_unkept: bool,
    /// The ids of a response's items, and of a container that was made for it.
    pub(super) items: Vec<Json<'a>>,
    pub(super) container: Option<Json<'a>>,
    pub(super) is_ping: bool,
    compound_begun: u64,
    choice: (u64, bool),
}

impl Questions {
    fn of(dialect: &Dialect) -> Self {
        let mut questions = Self { paths: Paths::default(), compound: Vec::new() };
        dialect.fails_when().iter().for_each(|sign| questions.ask(*sign, Conclusion::Fails));
        questions.paths.add("type", Question::Ping);
        if dialect.is_model() {
            questions.ask_about_answers();
        }
        questions
    }

    fn ask(&mut self, sign: Sign, conclusion: Conclusion) {
        if sign.is_simple() {
            return self.paths.add(sign.path(), Question::Simple(sign, conclusion));
        }
        self.paths.add(sign.path(), Question::Compound(sign, self.compound.len()));
        self.compound.push((sign, conclusion));
    }

    fn ask_about_answers(&mut self) {
        for (index, api) in APIS.iter().enumerate() {
            for (meaning, signs) in api.signs {
                signs.iter().for_each(|sign| self.ask(*sign, Conclusion::Means(index, *meaning)));
            }
            api.finish.iter().for_each(|path| self.paths.add(path, Question::Finish(index)));
        }
        for (objects, counts) in PLACES {
            for (object, (name, count)) in
                objects.iter().flat_map(|it| counts.iter().map(move |c| (it, c)))
            {
                self.paths.add(&format!("{object}/{name}"), Question::Count(*count));
            }
        }
        for choice in CHOICES {
            self.paths.add(&format!("{choice}/index"), Question::ChoiceIndex);
            self.paths.add(choice, Question::ChoiceEnd);
        }
        self.paths.add(ITERATIONS, Question::Iteration);
        SPEEDS.iter().for_each(|path| self.paths.add(path, Question::Speed));
        WRITTEN.iter().for_each(|path| self.paths.add(path, Question::Written));
        self.paths.add(HOSTED_CALLS, Question::HostedCall);
        self.paths.add(GOOGLE_SEARCHES, Question::Search);
        self.paths.add("response", Question::Wrapped);
        self.paths.add("x_groq", Question::Wrapped);
        self.paths.add("id", Question::Id);
        self.paths.add("message/id", Question::Id);
        self.paths.add("object", Question::Stored);
        self.paths.add("store", Question::Store);
        for path in [
            "item/id",
            "output/*/id",
            "output/*/container_id",
            "output/*/content/*/annotations/*/file_id",
        ] {
            self.paths.add(path, Question::Item);
        }
        for path in ["container/id", "message/container/id", "delta/container/id"] {
            self.paths.add(path, Question::Container);
        }
    }
}

impl<'a> Findings<'a> {
    /// Reads `text`, and returns it as JSON.
    pub(super) fn read(&mut self, dialect: &Dialect, text: &'a [u8]) -> Result<Json<'a>, Invalid> {
        let Questions { paths, compound } = dialect.compiled(Questions::of);
        let whole = paths.scan(text, &mut |question, value| self.take(question, value))?;
        while self.compound_begun != 0 {
            let (sign, conclusion) = compound[self.compound_begun.trailing_zeros() as usize];
            self.compound_begun &= self.compound_begun - 1;
            if sign.shows(whole) {
                self.conclude(conclusion);
            }
        }
        Ok(whole)
    }

    /// The first API whose shape it has.
    pub(super) fn api(&self) -> Option<usize> {
        (0..APIS.len()).find(|api| self.shows(*api, Meaning::Recognised))
    }

    pub(super) fn shows(&self, api: usize, meaning: Meaning) -> bool {
        self.meanings[api] & 1 << meaning as u16 != 0
    }

    pub(super) fn finish(&self, api: usize) -> Option<(&'a [u8], Option<Kind>)> {
        self.finishes[api]
    }

    #[inline]
    fn take(&mut self, question: &Question, value: Json<'a>) {
        match *question {
            Question::Simple(sign, conclusion) if sign.fits(value) => self.conclude(conclusion),
            Question::Compound(sign, index) if sign.fits(value) => {
                self.compound_begun |= 1 << index
            }
            Question::Simple(..) | Question::Compound(..) => {}
            Question::Finish(api) => self.take_finish(api, value),
            Question::Count(count) => self.tokens.set(count, value),
            Question::Iteration => self.tokens.add_iteration(value),
            Question::Speed => self.tokens.set_speed(value),
            Question::HostedCall => self.tokens.add_hosted_call(value),
            Question::Search => self.tokens.add_search(),
            Question::Written => {
                self.written += value.inside_quotes().map_or(0, super::text::in_answer)
            }
            Question::ChoiceIndex => self.choice.0 = value.as_u64().unwrap_or(0),
            Question::ChoiceEnd => {
                let (index, is_finished) = std::mem::take(&mut self.choice);
                self.choices.seen |= 1 << (index % 128);
                self.choices.finished |= u128::from(is_finished) << (index % 128);
            }
            Question::Wrapped => self.wrapped = self.wrapped.or(value.is_object().then_some(value)),
            Question::Id => self.id = Some(value),
            Question::Stored => self.is_stored = value.inside_quotes() == Some(b"response"),
            Question::Store => self.is_unkept = value.text() == b"false",
            Question::Item => self.items.push(value),
            Question::Container => self.container = Some(value),
            Question::Ping => {
                self.is_ping = matches!(value.inside_quotes(), Some(b"ping" | b"keepalive"))
            }
        }
    }

    fn take_finish(&mut self, api: usize, value: Json<'a>) {
        // DashScope writes "null" in quotes.
        let Some(reason) = value.inside_quotes().filter(|it| !matches!(*it, b"" | b"null")) else {
            return;
        };
        let kind = apis::meaning_of(reason);
        let severity = |kind: Option<Kind>| kind.map(is_failure);
        self.choice.1 = true;
        if self.finishes[api].is_none_or(|(_, known)| severity(kind) > severity(known)) {
            self.finishes[api] = Some((reason, kind));
        }
    }

    fn conclude(&mut self, conclusion: Conclusion) {
        match conclusion {
            Conclusion::Fails => self.fails = true,
            Conclusion::Means(api, meaning) => self.meanings[api] |= 1 << meaning as u16,
        }
    }
}

/// Whether a reason for stopping is an error, and not a flaw that the caller may have asked for.
pub(super) fn is_failure(kind: Kind) -> bool {
    matches!(kind, Kind::ServerError | Kind::Overloaded | Kind::Malformed)
}
