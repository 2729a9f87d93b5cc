//! The attempts that run beside an overdue one, on the same backend or pool.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::call::{AnyTurn, Attempts, Failed};
use crate::failure::{Failure, Stop};

/// The most rivals that one call sends.
const MOST_RIVALS: u32 = 2;

/// `T` is the type of a turn.
pub(super) struct Rivals<T> {
    turns: Vec<Pin<Box<T>>>,
    sent: u32,
    /// How the first attempt ended. It decides what follows, unless a rival answers.
    first: Option<Failed>,
    /// Why a layer nearer the fault has given up. It must not be made to start again.
    stop: Option<Stop>,
    /// The backend had no room for the latest rival.
    pub(super) was_refused: bool,
}

impl<T> Default for Rivals<T> {
    fn default() -> Self {
        Self { turns: Vec::new(), sent: 0, first: None, stop: None, was_refused: false }
    }
}

impl<T> Rivals<T> {
    /// `attempts` is the user's number, if there is one.
    pub(super) fn has_room(&self, attempts: Option<u32>) -> bool {
        self.stop.is_none()
            && self.sent < MOST_RIVALS
            && attempts.is_none_or(|most| self.sent + 1 < most)
    }

    pub(super) fn add(&mut self, turn: Pin<Box<T>>) {
        self.turns.push(turn);
        (self.sent, self.was_refused) = (self.sent + 1, false);
    }

    pub(super) fn first_is_running(&self) -> bool {
        self.first.is_none()
    }

    /// A rival's answer, or the first attempt's failure once no rival is left.
    pub(super) fn poll<Res>(
        &mut self,
        first: Option<Failed>,
        attempts: &mut Attempts,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Failed>>
    where
        T: AnyTurn<Res>,
    {
        let sent = first.as_ref().filter(|it| it.failure.attempts() > 0);
        self.stop = self.stop.or(sent.and_then(|it| it.failure.stop()));
        self.first = self.first.take().or(first);
        while let Poll::Ready(result) = attempts.poll_twins(&mut self.turns, cx) {
            match result {
                Ok(response) => return Poll::Ready(Ok(response)),
                Err(Failed { failure, .. }) if failure.attempts() > 0 => {
                    self.stop = self.stop.or(failure.stop());
                    attempts.move_on(failure);
                }
                Err(_) => (self.sent, self.was_refused) = (self.sent - 1, true),
            }
        }
        let Some(Failed { failure, remark }) = self.first.take_if(|_| self.turns.is_empty()) else {
            return Poll::Pending;
        };
        let stop = self.stop.filter(|_| failure.stop().is_none());
        Poll::Ready(Err(Failed {
            failure: stop.into_iter().fold(failure, Failure::with_stop),
            remark,
        }))
    }
}
