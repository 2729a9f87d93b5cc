//! The attempts at one call that run beside its first, or after it.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::turn::{AnyTurn, BoxTurn};
use super::{Attempts, Failed};
use crate::call::context::Dropping;

/// `T` is the type of a turn on backend 0.
pub(crate) struct Race<T, Res> {
    /// A second attempt on backend 0.
    twin: Option<Pin<Box<T>>>,
    others: Vec<(usize, BoxTurn<Res>)>,
}

pub(crate) struct Ended<Res> {
    pub(crate) backend: usize,
    pub(crate) is_twin: bool,
    pub(crate) result: Result<Res, Failed>,
}

impl<T, Res> Race<T, Res> {
    pub(crate) fn new() -> Self {
        Self { twin: None, others: Vec::new() }
    }

    pub(crate) fn add(&mut self, backend: usize, turn: BoxTurn<Res>) {
        self.others.push((backend, turn));
    }

    pub(crate) fn add_twin(&mut self, turn: Pin<Box<T>>) {
        self.twin = Some(turn);
    }

    /// The backends that are at work.
    pub(crate) fn running(&self) -> impl Iterator<Item = usize> {
        self.twin.iter().map(|_| 0).chain(self.others.iter().map(|(backend, _)| *backend))
    }

    /// The next attempt to end.
    pub(crate) fn poll(&mut self, attempts: &mut Attempts, cx: &mut Context<'_>) -> Poll<Ended<Res>>
    where
        T: AnyTurn<Res>,
    {
        if let Some(Poll::Ready(result)) =
            self.twin.as_mut().map(|it| it.as_mut().poll(attempts, cx))
        {
            self.twin = None;
            return Poll::Ready(Ended { backend: 0, is_twin: true, result });
        }
        for (index, (_, turn)) in self.others.iter_mut().enumerate() {
            if let Poll::Ready(result) = turn.as_mut().poll(attempts, cx) {
                return Poll::Ready(Ended {
                    backend: self.others.remove(index).0,
                    is_twin: false,
                    result,
                });
            }
        }
        Poll::Pending
    }

    /// Cancels the losers. Those that are ahead of `winner` in the order have been outrun.
    pub(crate) fn finish(self, winner: usize) -> Vec<usize> {
        let outrun = self.others.into_iter().filter(|(backend, _)| *backend < winner);
        outrun.map(|(backend, turn)| (Dropping::OUTRUN.during(|| drop(turn)), backend).1).collect()
    }
}
