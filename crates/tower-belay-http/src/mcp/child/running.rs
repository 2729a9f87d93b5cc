//! One process of a server, from its start to its end.

use std::collections::HashMap;
use std::future::pending;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, SetOnce, mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tower_belay::{Effect, Failure, Kind, Stop};

use super::{Job, Process, Reply, Supervisor, unsent};
use crate::mcp::exchange::{Exchange, PATIENCE_FOR_A_READ, Response};
use crate::mcp::gather::{self, Gathered, Lines};
use crate::mcp::message::{Id, RpcMessage, members};
use crate::mcp::session::Flight;
use crate::wire::lock;

/// For the last words of a server that has ended, whose own children may keep its output open.
const LAST_WORDS: Duration = Duration::from_millis(100);
const TIME_FOR_A_PING: Duration = Duration::from_secs(5);
const TIME_FOR_A_HANDSHAKE: Duration = Duration::from_mins(2);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A request is not sent again once the server has crashed so often over it.
const MOST_CRASHES: u32 = 2;
const KEPT_APART: Duration = Duration::from_secs(2);
const LONGEST_LOGGED: usize = 2_000;

pub(super) struct Ending {
    pub(super) trouble: String,
    pub(super) was_well: bool,
    /// Something else has killed it.
    pub(super) was_killed: bool,
}

pub(super) async fn run(supervisor: &mut Supervisor, process: Process) -> Ending {
    let (Process { input, output, mut tree }, Supervisor { queue, next, stopping, client }) =
        (process, supervisor);
    let (state, owes, wanted) = Default::default();
    let running = Running { client, state, owes, wanted };
    let exit = async {
        let Some(tree) = &mut tree else { return pending().await };
        _ = tree.child().wait().await;
        sleep(LAST_WORDS).await;
    };
    let trouble = tokio::select! {
        biased;
        () = stopping.cancelled() => Some("has been stopped"),
        () = running.read(output) => None,
        trouble = running.write(input, queue, next) => trouble,
        () = running.watch() => Some("hung"),
        () = exit => None,
    };
    if queue.is_closed() {
        stopping.cancel();
    }
    let status = match tree {
        Some(tree) => tree.end(stopping.is_cancelled()).await,
        None => None,
    };
    let was_killed = status.is_some_and(is_from_outside);
    let has_crashed = trouble.is_none() && !was_killed;
    let ended = || status.map_or("ended".into(), |it| format!("ended ({it})"));
    let trouble = trouble.map_or_else(ended, Into::into);

    let State { owed, has_served, last_heard, .. } = std::mem::take(&mut *lock(&running.state));
    let lost = Failure::new(Kind::Unreachable).with_message(format!("the server {trouble}"));
    if let Some(client) = client.get() {
        stopping.run_until_cancelled(client.abandon_questions()).await;
    }
    // One that dies only of a request is no server that will not stay up.
    let was_well =
        has_served || (last_heard.is_some() && owed.values().any(|it| it.flight.is_some()));
    for Owed { reply, flight, .. } in owed.into_values() {
        let flight = flight.filter(|_| has_crashed && last_heard.is_some());
        let crashes = flight.map_or(0, |it| {
            it.note_crash();
            it.crashes()
        });
        let lost = if was_well { lost.clone().only_this_request() } else { lost.clone() };
        _ = reply.send(Err(if crashes >= MOST_CRASHES {
            lost.with_stop(Stop::AttemptsUsed)
        } else {
            lost
        }));
    }
    Ending { trouble, was_well, was_killed }
}

/// SIGKILL and SIGTERM, also as a shell reports them.
fn is_from_outside(status: ExitStatus) -> bool {
    #[cfg(unix)]
    let signal = std::os::unix::process::ExitStatusExt::signal(&status);
    #[cfg(not(unix))]
    let signal = None;
    matches!(signal.or(status.code().map(|it| it - 128)), Some(9 | 15))
}

struct Running<'a> {
    client: &'a SetOnce<Exchange>,
    state: Mutex<State>,
    /// It has come to owe an answer.
    owes: Notify,
    /// There is a message of ours to write.
    wanted: Notify,
}

#[derive(Default)]
struct State {
    /// A request stays here after its caller has left, until the server next speaks.
    owed: HashMap<Id, Owed>,
    last_heard: Option<Instant>,
    /// We are waiting for the client, so its silence is not its own.
    is_held_up: bool,
    is_pinged: bool,
    has_served: bool,
    own_messages: Vec<RpcMessage>,
}

struct Owed {
    reply: Reply,
    since: Instant,
    patience: Option<Duration>,
    is_write: bool,
    /// `None` for a request of our own.
    flight: Option<Arc<Flight>>,
}

impl Owed {
    fn is_suspect(&self) -> bool {
        self.flight.as_ref().is_some_and(|it| it.crashes() > 0)
    }

    fn patience(&self) -> Option<Duration> {
        let is_unwanted = self.reply.is_closed() && !self.is_write;
        self.patience.map(|it| if is_unwanted { it.min(PATIENCE_FOR_A_READ) } else { it })
    }
}

impl Running<'_> {
    async fn write(
        &self,
        mut input: impl AsyncWrite + Unpin,
        queue: &mut mpsc::Receiver<Job>,
        next: &mut Option<Job>,
    ) -> Option<&'static str> {
        let replay = self.client.get().and_then(|it| lock(&it.caller.session.setup).replay());
        if let Some((initialize, rest)) = replay {
            let (reply, replied) = oneshot::channel();
            self.owe(
                &initialize,
                Owed {
                    reply,
                    since: Instant::now(),
                    patience: None,
                    is_write: false,
                    flight: None,
                },
            );
            write_line(&mut input, &initialize).await.ok()?;
            let accepted = timeout(TIME_FOR_A_HANDSHAKE, replied).await;
            if !matches!(accepted, Ok(Ok(Ok(it))) if it.message().is_some_and(|it| !it.is_error()))
            {
                return Some("did not accept the handshake");
            }
            for message in rest {
                write_line(&mut input, &message).await.ok()?;
            }
        }
        loop {
            if let Some(job) = next {
                self.keep_apart(&job.exchange).await;
            }
            if let Some(Job { exchange, reply }) = next.take()
                && self.deliver(&mut input, &exchange, reply).await.is_err()
            {
                // It may still have answers to give.
                sleep(LAST_WORDS).await;
                return None;
            }
            *next = Some(tokio::select! {
                biased;
                () = self.wanted.notified() => {
                    for message in self.take_own() {
                        write_line(&mut input, &message).await.ok()?;
                    }
                    continue;
                }
                job = queue.recv() => job?,
            });
        }
    }

    async fn deliver(
        &self,
        input: &mut (impl AsyncWrite + Unpin),
        exchange: &Exchange,
        reply: Reply,
    ) -> std::io::Result<()> {
        let Some(message) = exchange.message().filter(|_| !reply.is_closed()) else {
            return Ok(());
        };
        if self.client.get().is_none() {
            _ = self.client.set(exchange.beside(RpcMessage::request("ping", &json!({}))));
        }
        let is_its_client =
            |it: &Exchange| Arc::ptr_eq(&it.caller.session, &exchange.caller.session);
        if !self.client.get().is_some_and(is_its_client) {
            _ = reply.send(Err(unsent("a server on stdio can have only one client".into())));
            return Ok(());
        }
        let closed = || Err(unsent("the server has closed its input".into()));
        let Some(id) = message.id().filter(|_| message.is_request()) else {
            let written = write_line(input, message).await;
            _ = reply.send(if written.is_ok() { Ok(Response::default()) } else { closed() });
            return written;
        };
        let (is_write, flight) = (exchange.effect != Effect::Repeatable, exchange.flight.clone());
        let owed =
            Owed { reply, since: Instant::now(), patience: exchange.patience, is_write, flight };
        self.owe(message, owed);
        exchange.set_may_have_run(true);
        write_line(input, message).await.inspect_err(|_| {
            lock(&self.state)
                .owed
                .remove(id)
                .into_iter()
                .for_each(|it| _ = it.reply.send(closed()));
        })
    }

    /// A read that may be what crashed the server would leave any write beside it in doubt.
    async fn keep_apart(&self, next: &Exchange) {
        let (start, is_write) = (Instant::now(), next.effect != Effect::Repeatable);
        let is_suspect = next.flight.as_ref().is_some_and(|it| it.crashes() > 0);
        let clashes = |it: &Owed| {
            (it.is_write && is_suspect)
                || (is_write && it.is_suspect() && it.since.elapsed() < KEPT_APART)
        };
        while start.elapsed() < KEPT_APART && lock(&self.state).owed.values().any(clashes) {
            sleep(LOOK_EVERY / 10).await;
        }
    }

    fn owe(&self, request: &RpcMessage, owed: Owed) {
        lock(&self.state).owed.extend(request.id().map(|id| (id.clone(), owed)));
        self.owes.notify_one();
    }

    fn send_own(&self, messages: impl IntoIterator<Item = RpcMessage>) {
        let own = &mut lock(&self.state).own_messages;
        own.extend(messages);
        own.truncate(10_000);
        self.wanted.notify_one();
    }

    fn take_own(&self) -> Vec<RpcMessage> {
        std::mem::take(&mut lock(&self.state).own_messages)
    }

    async fn read(&self, output: impl AsyncRead + Unpin) {
        let client = self.client.wait().await;
        let limit = client.caller.session.max_message;
        let mut lines = Lines::new(output, limit);
        while let Ok(Some(line)) = lines.next().await {
            match line {
                Gathered::Whole(line) => {
                    for text in members(&line).unwrap_or_else(|| vec![line]) {
                        self.route(client, text).await;
                    }
                }
                Gathered::TooLong(Some(it)) if it.is_response() => {
                    self.fail(&it, gather::too_long(limit));
                }
                Gathered::TooLong(outline) => {
                    tracing::warn!("the MCP server wrote a line of more than {limit} bytes");
                    let request = outline.filter(RpcMessage::is_request);
                    self.send_own(request.map(|it| gather::refusal(Some(&it), limit)));
                }
            }
        }
    }

    async fn route(&self, client: &Exchange, text: Bytes) {
        // Stray output may lack its line break.
        let starts = memchr::memchr_iter(b'{', &text).take(4);
        let found = starts.filter_map(|at| Some((at, RpcMessage::parse(text.slice(at..))?))).next();
        let stray = &text[..found.as_ref().map_or(text.len(), |it| it.0)];
        match (&found, stray) {
            (_, []) => {}
            (None, _) if let Some(it) = gather::outline(stray).filter(RpcMessage::is_response) => {
                self.fail(&it, gather::unreadable());
            }
            _ => {
                let shown = String::from_utf8_lossy(&stray[..stray.len().min(LONGEST_LOGGED)]);
                tracing::info!("the MCP server wrote: {}", shown.escape_debug());
            }
        }
        let Some((_, message)) = found else { return };
        self.note_heard(true);
        match message.id().filter(|_| message.is_response()).map(|id| self.settle(id)) {
            Some(Some(reply)) => {
                let (turn, over) = oneshot::channel();
                _ = reply.send(Ok(Response { _turn: Some(turn), ..message.into() }));
                _ = over.await;
            }
            // Nobody is waiting for it any more.
            Some(None) => {}
            None => client.tell(message).await,
        }
        self.note_heard(false);
    }

    fn note_heard(&self, is_held_up: bool) {
        let state = &mut *lock(&self.state);
        (state.last_heard, state.is_pinged, state.is_held_up) =
            (Some(Instant::now()), false, is_held_up);
    }

    fn settle(&self, id: &Id) -> Option<Reply> {
        let mut state = lock(&self.state);
        // Some servers give a number back as a string, which the official clients accept.
        let owed = state.owed.remove(id).or_else(|| state.owed.remove(id.trim_matches('"')))?;
        state.has_served |= owed.flight.is_some();
        Some(owed.reply)
    }

    fn fail(&self, response: &RpcMessage, failure: Failure) {
        self.note_heard(false);
        if let Some(reply) = response.id().and_then(|id| self.settle(id)) {
            _ = reply.send(Err(failure));
        }
    }

    /// Ends when the server hangs. One that does its work on its only thread cannot answer a ping
    /// meanwhile, so it is given as long as its most patient caller allows.
    async fn watch(&self) {
        loop {
            let Some((silent, patience)) = self.silence() else {
                self.owes.notified().await;
                continue;
            };
            let is_pinged = lock(&self.state).is_pinged;
            if is_pinged && silent >= patience {
                return;
            }
            if !is_pinged && silent >= patience - TIME_FOR_A_PING.min(patience / 2) {
                lock(&self.state).is_pinged = true;
                self.send_own([RpcMessage::request("ping", &json!({}))]);
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// How long it has been silent while it owed an answer, and how long it may be.
    fn silence(&self) -> Option<(Duration, Duration)> {
        let is_asking = self.client.get().is_some_and(|it| it.caller.session.is_asking());
        let State { owed, last_heard, is_held_up, .. } = &mut *lock(&self.state);
        if is_asking || *is_held_up {
            *last_heard = Some(Instant::now());
        }
        owed.retain(|_, it| !it.reply.is_closed() || Some(it.since) >= *last_heard);
        let timed = || owed.values().filter(|it| it.patience.is_some());
        let first = timed().min_by_key(|it| it.since)?;
        // Reads that wait behind an unwanted one are better sent to a new server.
        let counts =
            |it: &&Owed| it.is_write || it.since == first.since || !first.reply.is_closed();
        let (since, patience) =
            (first.since, timed().filter(counts).filter_map(Owed::patience).max()?);
        Some((last_heard.map_or(since, |it| it.max(since)).elapsed(), patience))
    }
}

async fn write_line(
    input: &mut (impl AsyncWrite + Unpin),
    message: &RpcMessage,
) -> std::io::Result<()> {
    let mut line = Vec::with_capacity(message.text().len() + 1);
    message.write_line(&mut line);
    input.write_all(&line).await
}
