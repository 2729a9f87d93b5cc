//! Serves one client, a line for each message.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::mcp::exchange::{Caller, Exchange, Frame, Intent};
use crate::mcp::gather::{self, Gathered, Lines};
use crate::mcp::layer::Mcp;
use crate::mcp::message::RpcMessage;

/// The messages in progress take a place for each `PLACE` bytes.
const PLACES: usize = 1_024;
const PLACE: usize = 64 << 10;
/// For the calls that are in progress when the input ends, as when it is piped from a file.
const TIME_TO_FINISH: Duration = Duration::from_secs(5);
const TIME_TO_CLOSE: Duration = Duration::from_secs(3);

/// What is to be done about one line.
enum Job<'a> {
    Take(Result<RpcMessage, bytes::Bytes>, SemaphorePermit<'a>),
    Nothing,
}

impl Mcp {
    /// Serves one client until its `input` ends, and then ends its session on the servers.
    ///
    /// It reads no faster than the server does, and reads the server no faster than the client does.
    pub async fn serve(
        &self,
        input: impl AsyncRead + Unpin,
        output: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let ((sink, frames), all_sent) = (mpsc::channel(1), CancellationToken::new());
        let caller =
            Caller { session: Arc::new(self.new_session().lasting(None)), sink, head: None };
        let answer = async {
            self.answer_all(&caller, input).await;
            all_sent.cancel();
            sleep(TIME_TO_CLOSE).await;
        };
        let listen = async {
            caller.session.initialized.cancelled().await;
            _ = self.0.listen(&Exchange::new(Intent::Listen, &caller)).await;
            pending().await
        };
        let result = tokio::select! {
            biased;
            () = answer => Ok(()),
            result = write_all(frames, output, &all_sent) => result,
            () = listen => Ok(()),
        };
        _ = timeout(TIME_TO_CLOSE, self.0.close(&caller)).await;
        result.or_else(|it| if it.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(it) })
    }

    async fn answer_all(&self, caller: &Caller, input: impl AsyncRead + Unpin) {
        // An answer or a cancellation must not wait for the calls that are waiting for it.
        let rooms = [(); 2].map(|()| Semaphore::new(PLACES));
        let (ended, stopping) = (CancellationToken::new(), &self.0.memory.stopping);
        let lines = Lines::new(input, caller.session.max_message);
        let jobs = stream::unfold(lines, async |mut lines| {
            let Ok(Some(line)) = lines.next().await else {
                ended.cancel();
                return None;
            };
            Some((self.admit(caller, line, &rooms).await, lines))
        });
        let work = jobs.take_until(stopping.cancelled()).for_each_concurrent(None, async |job| {
            let Job::Take(message, _place) = job else { return };
            let is_notification = message.as_ref().is_ok_and(|it| !it.is_request());
            let result = match message {
                Ok(message) => self.0.take_message(caller, message).await,
                Err(text) => self.0.take(caller, text).await,
            };
            match result {
                Ok(_) if is_notification => {}
                Ok(response) => _ = caller.sink.send(response.frame).await,
                Err(failure) => tracing::warn!("a message did not reach the MCP server: {failure}"),
            }
        });
        let give_up = async {
            tokio::select! { () = ended.cancelled() => {}, () = stopping.cancelled() => {} }
            // A subscription has no end to wait for.
            let finish = async {
                while caller.session.has_work() {
                    sleep(Duration::from_millis(20)).await
                }
            };
            _ = timeout(TIME_TO_FINISH, finish).await;
            sleep(Duration::from_millis(100)).await;
        };
        tokio::select! { biased; () = work => {}, () = give_up => {} }
    }

    async fn admit<'a>(
        &self,
        caller: &Caller,
        line: Gathered,
        rooms: &'a [Semaphore; 2],
    ) -> Job<'a> {
        let limit = caller.session.max_message;
        let text = match line {
            Gathered::Whole(text) => text,
            // The server is waiting for an answer, and gets this one.
            Gathered::TooLong(Some(it)) if it.is_response() => {
                gather::refusal(Some(&it), limit).text().clone()
            }
            Gathered::TooLong(outline) => {
                _ = caller.sink.send(gather::refusal(outline.as_ref(), limit).into()).await;
                return Job::Nothing;
            }
        };
        let places = text.len().div_ceil(PLACE).clamp(1, PLACES) as u32;
        let message = RpcMessage::parse(text.clone()).ok_or(text);
        let request = message.as_ref().ok().filter(|it| it.is_request());
        let mut wait = std::pin::pin!(rooms[usize::from(request.is_some())].acquire_many(places));
        loop {
            match (timeout(Duration::from_millis(100), &mut wait).await, request) {
                (Ok(place), _) => return place.map_or(Job::Nothing, |it| Job::Take(message, it)),
                // The client's answer would be behind this line.
                (Err(_), Some(request)) if caller.session.is_asking() => {
                    let why = "belay: too many requests are in progress, so this one was not sent";
                    _ = caller.sink.send(request.error(-32603, why).into()).await;
                    return Job::Nothing;
                }
                (Err(_), _) => {}
            }
        }
    }
}

async fn write_all(
    mut frames: mpsc::Receiver<Frame>,
    mut output: impl AsyncWrite + Unpin,
    all_sent: &CancellationToken,
) -> io::Result<()> {
    loop {
        let frame = tokio::select! {
            biased;
            Some(frame) = frames.recv() => frame,
            () = all_sent.cancelled() => return Ok(()),
        };
        let mut line = Vec::new();
        frame.message.iter().for_each(|it| it.write_line(&mut line));
        output.write_all(&line).await?;
        output.flush().await?;
    }
}
