//! The one body wrapper: it holds a response until it commits, enforces the time limits, and
//! settles the breaker and the budget exactly once.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use http_body::{Body as _, Frame};
use tokio::time::{Sleep, sleep, timeout};
use tower_belay::{Failure, Kinds, Settlement, Usage};

use super::patience::Patience;
use super::reader::Reader;
use crate::model::{Background, Report, Skim, Stage, cut_short};
use crate::wire::{Body, Buffer};

/// How long a finish reason is kept back for the usage that follows it. Many callers stop reading there.
const COUNT_PATIENCE: Duration = Duration::from_millis(250);

pub(super) struct Feed {
    body: Body,
    reader: Box<dyn Reader>,
    rejected: Kinds,
    pub(super) patience: Patience,
    /// The start of the response, read and not yet passed on.
    pub(super) held: Buffer,
    /// What follows `held`: a chunk that did not fit, or trailers.
    after_held: Option<Frame<Bytes>>,
    at_end: bool,
    has_failed: bool,
    settlement: Option<Settlement>,
    /// The piece with the finish reason, and how long it may wait.
    finish: Option<(Frame<Bytes>, Pin<Box<Sleep>>)>,
    /// What was read behind it.
    after_finish: Option<Piece>,
    has_waited_for_count: bool,
    has_been_read: bool,
    skim: Option<Box<Skim>>,
    pub(super) background: Option<(Arc<Background>, Role)>,
}

type Piece = Result<Option<Frame<Bytes>>, Failure>;

/// What a stream has to do with a response in the background.
pub(super) enum Role {
    Starts,
    /// It reads on in one that an earlier request started.
    Follows,
}

/// Why holding stopped.
#[derive(PartialEq)]
pub(super) enum Held {
    Enough,
    TooLarge,
    /// Other bodies have taken up the [`BufferLimit`](crate::BufferLimit).
    NoRoom,
}

impl Feed {
    pub(super) fn new(
        body: Body,
        reader: impl Reader,
        rejected: Kinds,
        patience: Patience,
        held: Buffer,
    ) -> Self {
        Self {
            body,
            reader: Box::new(reader),
            rejected,
            patience,
            held,
            after_held: None,
            at_end: false,
            has_failed: false,
            settlement: None,
            finish: None,
            after_finish: None,
            has_waited_for_count: false,
            has_been_read: false,
            skim: None,
            background: None,
        }
    }

    pub(super) fn stage(&self) -> Stage {
        self.reader.stage()
    }

    /// Whether there is nothing more to wait for.
    pub(super) fn is_over(&self) -> bool {
        self.at_end || self.stage() == Stage::Ended
    }

    pub(super) fn report(&self) -> Result<Report, Failure> {
        self.reader.report().rejecting(self.rejected)
    }

    /// Reads until `stage` or the end, or until that would mean holding over `largest` bytes.
    pub(super) async fn hold(&mut self, stage: Stage, largest: usize) -> Result<Held, Failure> {
        while self.stage() < stage {
            let Some(frame) = poll_fn(|cx| self.poll_next_piece(cx)).await? else { break };
            let stopped = match frame.data_ref() {
                Some(data) if self.held.len() + data.len() > largest => Some(Held::TooLarge),
                Some(data) if self.held.try_extend(data) => continue,
                Some(_) => Some(Held::NoRoom),
                None => None,
            };
            self.after_held = Some(frame);
            if let Some(stopped) = stopped {
                return Ok(stopped);
            }
        }
        Ok(Held::Enough)
    }

    /// The response, once it has been held to its end.
    pub(super) fn into_whole(mut self) -> Body {
        let rest = self.after_held.take().map(|frame| Body::from_frames(stream::iter([Ok(frame)])));
        rest.unwrap_or_default().after(self.held.take())
    }

    /// Reads on for a moment, if what is held ends with the finish reason and has no usage.
    pub(super) async fn hold_for_count(&mut self, largest: usize) -> Result<Held, Failure> {
        if !self.reader.awaits_count() || self.after_held.is_some() {
            return Ok(Held::Enough);
        }
        self.has_waited_for_count = true;
        timeout(COUNT_PATIENCE, self.hold(Stage::Ended, largest)).await.unwrap_or(Ok(Held::Enough))
    }

    /// For JSON that is too large to hold.
    pub(super) fn skim(&mut self, mut skim: Skim) {
        skim.push(self.held.as_slice());
        self.skim = Some(skim.into());
    }

    /// Commits. The layers above hear the result when the body ends.
    pub(super) fn go_live(mut self) -> Body {
        let is_free = matches!(self.background, Some((_, Role::Follows)));
        (self.settlement, self.patience.is_live) = ((!is_free).then(Settlement::defer), true);
        let held = self.held.take();
        Body::from_frames(self).after(held)
    }

    /// The next piece for the caller.
    fn poll_live(&mut self, cx: &mut Context<'_>) -> Poll<Piece> {
        if let Some(piece) = self.after_finish.take() {
            return Poll::Ready(piece);
        }
        if self.finish.is_none() {
            match ready!(self.poll_next_piece(cx))? {
                Some(frame) if self.reader.awaits_count() && !self.has_waited_for_count => {
                    self.finish = Some((frame, Box::pin(sleep(COUNT_PATIENCE))));
                    self.has_waited_for_count = true;
                }
                frame => return Poll::Ready(Ok(frame)),
            }
        }
        match self.poll_next_piece(cx) {
            Poll::Ready(piece) => self.after_finish = Some(piece),
            Poll::Pending => ready!(self.finish.as_mut().expect("it is set").1.as_mut().poll(cx)),
        }
        Poll::Ready(Ok(self.finish.take().map(|(frame, _)| frame)))
    }

    fn poll_next_piece(&mut self, cx: &mut Context<'_>) -> Poll<Piece> {
        while self.stage() < Stage::Ended {
            if let Some(frame) = self.reader.pull()? {
                return Poll::Ready(Ok(Some(frame)));
            }
            if self.at_end {
                let is_whole = self.stage() >= Stage::Complete;
                return Poll::Ready(if is_whole {
                    Ok(None)
                } else {
                    Err(self.reader.billed(cut_short()))
                });
            }
            let source = |cx: &mut Context<'_>| Pin::new(&mut self.body).poll_frame(cx);
            let frame = match ready!(self.patience.wait(&*self.reader, cx, source))
                .and_then(Option::transpose)
            {
                Err(_) if self.stage() == Stage::Complete => None,
                frame => frame.map_err(|failure| self.reader.billed(failure))?,
            };
            self.at_end = frame.is_none();
            self.reader.push(frame);
        }
        Poll::Ready(Ok(None))
    }

    /// A response in the background is paid for when it is over, whichever stream sees that.
    fn settle_background(&mut self) {
        let Some(((background, role), (id, is_over))) =
            self.background.as_ref().zip(self.reader.job())
        else {
            return;
        };
        match role {
            Role::Follows if is_over => background.end(id, self.billed()),
            Role::Starts if !is_over => {
                if let Some(settlement) = self.settlement.take() {
                    background.keep(id.into(), settlement);
                }
            }
            Role::Follows | Role::Starts => {}
        }
    }

    fn settle(&mut self, failure: Option<&Failure>) {
        self.settle_background();
        match (self.settlement.take(), failure) {
            (Some(settlement), Some(failure)) => settlement.fail(failure),
            (Some(settlement), None) => settlement.succeed(self.billed()),
            (None, _) => {}
        }
    }

    fn billed(&self) -> Option<Usage> {
        self.skim.as_ref().map_or_else(|| self.reader.report().billed(), |it| it.usage())
    }
}

impl Stream for Feed {
    type Item = Result<Frame<Bytes>, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if !std::mem::replace(&mut self.has_been_read, true) {
            self.settlement.iter().for_each(Settlement::start_reading);
        }
        let mut next = match self.after_held.take() {
            _ if self.has_failed => return Poll::Ready(None),
            Some(frame) => Ok(Some(frame)),
            None => ready!(self.poll_live(cx)),
        };
        if let (Some(skim), Ok(Some(frame))) = (&mut self.skim, &next) {
            skim.push(frame.data_ref().map_or(&[], |it| it));
        }
        // Settling before the last event goes out matters, because SDKs stop reading at it.
        let is_last = self.stage() == Stage::Ended && self.after_finish.is_none();
        if next.is_ok() && (is_last || matches!(next, Ok(None))) {
            next = self.report().and(next);
            self.settle(next.as_ref().err());
        }
        let Err(failure) = next else { return Poll::Ready(next.transpose()) };
        self.has_failed = true;
        self.settle(Some(&failure));
        Poll::Ready(Some(self.reader.error_frame(&failure).ok_or(failure)))
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.settle_background();
        if self.reader.may_be_left() {
            self.settle(None);
        }
        self.settlement.iter().zip(self.billed()).for_each(|(it, usage)| it.delivered(usage));
    }
}
