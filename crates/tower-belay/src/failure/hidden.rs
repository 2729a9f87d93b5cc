//! Finds errors that a wrapper hides.
//!
//! `anyhow`, `eyre` and `#[error(transparent)]` leave the error that they wrap out of the chain of
//! sources, so no downcast reaches it. They do still ask it to print itself.

use std::cell::RefCell;
use std::error::Error;
use std::fmt::{self, Write};

use super::recognise::of_status;
use super::{Delivery, Failure, Kind};

/// Enough for the wrappers, a long URL and the field after it.
const LONGEST_SHAPE: usize = 16 << 10;

thread_local! {
    /// The failures that have printed themselves, while someone is listening.
    static PRINTED: RefCell<Option<Vec<Failure>>> = const { RefCell::new(None) };
}

impl Failure {
    pub(super) fn note_printing(&self) {
        _ = PRINTED
            .try_with(|all| all.borrow_mut().iter_mut().for_each(|it| it.push(self.clone())));
    }
}

/// A [`Failure`] that `error` prints. Of several, the one that got furthest.
pub(super) fn failure_in(error: &(dyn Error + 'static)) -> Option<Failure> {
    struct Listening(Option<Vec<Failure>>);

    impl Drop for Listening {
        fn drop(&mut self) {
            PRINTED.set(self.0.take());
        }
    }

    let _outer = Listening(PRINTED.try_with(|all| all.replace(Some(Vec::new()))).ok()?);
    error.to_string();
    PRINTED.take()?.into_iter().rev().max_by_key(|it| (it.is_in_doubt(), it.delivery()))
}

/// What `{:#?}` prints, without white space, and from where the wrappers' names end.
///
/// No crate promises to keep that text, so this is the last resort, and only ever a guess.
/// A message is printed in quotes, so text from a backend can never be taken for a type.
pub(super) struct Shape(String);

impl Write for Shape {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = LONGEST_SHAPE.checked_sub(self.0.len()).ok_or(fmt::Error)?;
        self.0.extend(text.chars().filter(|it| !it.is_whitespace()).take(room + 1));
        Ok(())
    }
}

impl Shape {
    pub(super) fn of(error: &(dyn Error + 'static)) -> Self {
        let mut shape = Self(String::new());
        _ = write!(shape, "{error:#?}");
        shape
    }

    /// What follows `start`, if the error or one that it plainly wraps begins so.
    fn after(&self, start: &str) -> Option<&str> {
        fn unwrap<'a>(shape: &&'a str) -> Option<&'a str> {
            shape.trim_start_matches(|it: char| it.is_alphanumeric()).strip_prefix('(')
        }
        std::iter::successors(Some(&*self.0), unwrap).find_map(|it| it.strip_prefix(start))
    }

    /// The name of an I/O error's kind.
    pub(super) fn io_kind(&self) -> Option<&str> {
        let of_os = || Some(self.after("Os{code:")?.split_once(",kind:")?.1);
        let rest = of_os().or_else(|| self.after("Kind(")).or_else(|| self.after("Custom{kind:"));
        rest?.split(',').next()
    }

    /// The errors of tokio's timer, reqwest and hyper.
    pub(super) fn recognise(&self) -> Option<Failure> {
        if let Some(status) = self.after("reqwest::Error{kind:Status(") {
            return Some(of_status(status.get(..3)?.parse().ok()?));
        }
        let is = |start| self.after(start).is_some();
        match () {
            () if is("hyper_util::client::legacy::Error(Connect,") => {
                Some(Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent))
            }
            () if is("hyper::Error(IncompleteMessage,") => Some(Kind::Unreachable.into()),
            () if is("Elapsed((),") || self.0 == "TimedOut" => Some(Kind::Timeout.into()),
            () => None,
        }
    }
}
