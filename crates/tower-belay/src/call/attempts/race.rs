//! The attempts at one call that run beside its first, or after it.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::turn::{AnyTurn, BoxTurn};
use super::{Attempts, Failed};
use crate::call::context::{Dropping, ambient};

/// A breaker's word that an attempt should get a rival. It is repeated while the attempt lasts.
#[derive(Clone, Copy)]
pub(crate) struct Overdue {
    /// The attempt is the latest that its call has started.
    attempt: u32,
    /// If not, it is only near its deadline, and the breaker will say if that calls for a rival.
    pub(crate) wants_rival: bool,
    /// The same backend may be asked again, if no other can be.
    pub(crate) may_twin: bool,
    /// It is on this member of a pool, so a rival can go to another.
    pub(crate) member: Option<u16>,
}

impl Overdue {
    pub(crate) fn new(wants_rival: bool) -> Self {
        Self { attempt: 0, wants_rival, may_twin: true, member: None }
    }

    pub(crate) fn on_member(self, member: usize) -> Self {
        Self { member: Some(member as u16), ..self }
    }

    /// Tells the layer that made the attempt which is being polled.
    #[cold]
    pub(crate) fn pass_up(self) {
        ambient::frames(|frames| {
            if let Some(frame) = frames.last_mut() {
                let overdue = Some(Self { attempt: frame.attempt, ..self });
                frame.record.edit(|record| record.rare.get_or_insert_default().overdue = overdue);
            }
        });
    }
}

impl Attempts {
    /// Whether a rival is wanted and safe, as of the last poll. Only the newest of the attempts in
    /// flight can ask for one.
    #[inline]
    pub(crate) fn take_overdue(&mut self) -> Option<Overdue> {
        let overdue = self.record.edit(|record| record.rare.as_mut()?.overdue.take())?;
        let is_newest = self.running == 1 || overdue.attempt == self.started;
        (is_newest && !self.is_exposed()).then_some(overdue)
    }
}

/// `T` is the type of a turn on backend 0.
pub(crate) struct Race<T, Res> {
    /// Further attempts on backend 0, oldest first.
    twins: Vec<Pin<Box<T>>>,
    others: Vec<(usize, BoxTurn<Res>)>,
}

pub(crate) struct Ended<Res> {
    pub(crate) backend: usize,
    pub(crate) is_twin: bool,
    pub(crate) result: Result<Res, Failed>,
}

impl<T, Res> Race<T, Res> {
    pub(crate) fn new() -> Self {
        Self { twins: Vec::new(), others: Vec::new() }
    }

    pub(crate) fn add(&mut self, backend: usize, turn: BoxTurn<Res>) {
        self.others.push((backend, turn));
    }

    pub(crate) fn add_twin(&mut self, turn: Pin<Box<T>>) {
        self.twins.push(turn);
    }

    /// The backends that are at work.
    pub(crate) fn running(&self) -> impl Iterator<Item = usize> {
        self.twins.iter().map(|_| 0).chain(self.others.iter().map(|(backend, _)| *backend))
    }

    /// The next attempt to end.
    pub(crate) fn poll(&mut self, attempts: &mut Attempts, cx: &mut Context<'_>) -> Poll<Ended<Res>>
    where
        T: AnyTurn<Res>,
    {
        if let Poll::Ready(result) = attempts.poll_twins(&mut self.twins, cx) {
            return Poll::Ready(Ended { backend: 0, is_twin: true, result });
        }
        for (index, (_, turn)) in self.others.iter_mut().enumerate() {
            if let Poll::Ready(result) = turn.as_mut().poll(attempts, cx) {
                let backend = self.others.remove(index).0;
                return Poll::Ready(Ended { backend, is_twin: false, result });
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

impl Attempts {
    /// Takes the next of `twins` to end.
    pub(crate) fn poll_twins<T: AnyTurn<Res>, Res>(
        &mut self,
        twins: &mut Vec<Pin<Box<T>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Failed>> {
        for index in 0..twins.len() {
            if let Poll::Ready(result) = twins[index].as_mut().poll(self, cx) {
                twins.remove(index);
                return Poll::Ready(result);
            }
        }
        Poll::Pending
    }
}
