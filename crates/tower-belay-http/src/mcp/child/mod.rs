//! A server that is a child process, and is started again whenever it dies or hangs.

mod running;

use std::io;
use std::process::Stdio;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::Command;
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tower::Service;
use tower_belay::process::Tree;
use tower_belay::{Delivery, Failure, Kind};

use self::running::Ending;
use super::exchange::{Exchange, Intent, Response};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// The longest backoff, and for how long calls wait through restarts before they fail between them.
const AFTER_A_CRASH: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(10));
/// A server that was killed from outside may well be sound.
const AFTER_A_KILL: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(40));

/// An MCP server on stdio, for one client.
///
/// If it dies, it is started again with backoff and given the client's handshake. So it is if it hangs:
/// that is, if it writes nothing, even when pinged, for as long as any call to it may take. Whatever it
/// writes that is not JSON-RPC is logged. Its whole process tree ends when the client leaves, when this
/// value and its clones are dropped, or, on Unix, when this process is killed.
#[derive(Clone, Debug)]
pub struct ChildServer {
    jobs: mpsc::Sender<Job>,
    stopping: CancellationToken,
}

#[derive(Debug)]
struct Job {
    exchange: Exchange,
    reply: Reply,
}

type Reply = oneshot::Sender<Result<Response, Failure>>;

pub(super) struct Process {
    pub(super) input: Box<dyn AsyncWrite + Send + Unpin>,
    pub(super) output: Box<dyn AsyncRead + Send + Unpin>,
    pub(super) tree: Option<Tree>,
}

impl ChildServer {
    /// Starts `command`, with pipes for its input and output. It must be called in a runtime.
    pub fn start(mut command: Command) -> io::Result<Self> {
        Self::start_with(move || {
            let mut tree = Tree::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
            let pipes = tree.child().stdin.take().zip(tree.child().stdout.take());
            let (input, output) = pipes.expect("both have been asked for");
            Ok(Process { input: Box::new(input), output: Box::new(output), tree: Some(tree) })
        })
    }

    pub(super) fn start_with(
        mut start: impl FnMut() -> io::Result<Process> + Send + 'static,
    ) -> io::Result<Self> {
        let ((jobs, queue), stopping) = (mpsc::channel(1), CancellationToken::new());
        let supervisor =
            Supervisor { queue, next: None, stopping: stopping.clone(), client: SetOnce::new() };
        tokio::spawn(supervisor.supervise(start()?, start));
        Ok(Self { jobs, stopping })
    }
}

impl Service<Exchange> for ChildServer {
    type Response = Response;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, exchange: Exchange) -> Self::Future {
        let Self { jobs, stopping } = self.clone();
        Box::pin(async move {
            let ended = || unsent("the server has been stopped".into());
            match exchange.intent {
                // All that it says comes on its one output.
                Intent::Listen => Ok(Response::default()),
                Intent::Close => {
                    stopping.cancel();
                    jobs.closed().await;
                    Ok(Response::default())
                }
                Intent::Send(_) => {
                    exchange.set_may_have_run(false);
                    let (reply, replied) = oneshot::channel();
                    jobs.send(Job { exchange, reply }).await.map_err(|_| ended())?;
                    replied.await.map_err(|_| ended())?
                }
            }
        })
    }
}

struct Supervisor {
    queue: mpsc::Receiver<Job>,
    /// A job that has left the queue, and has not been written.
    next: Option<Job>,
    stopping: CancellationToken,
    /// The way to the client, once it has written.
    client: SetOnce<Exchange>,
}

impl Supervisor {
    async fn supervise(mut self, first: Process, mut start: impl FnMut() -> io::Result<Process>) {
        let (mut next, mut backoff, mut last_well) = (Ok(first), Duration::ZERO, Instant::now());
        loop {
            let Ending { trouble, was_well, was_killed } = match next {
                Ok(process) => running::run(&mut self, process).await,
                Err(error) => {
                    let trouble = format!("could not be started: {error}");
                    Ending { trouble, was_well: false, was_killed: false }
                }
            };
            if self.stopping.is_cancelled() {
                return;
            }
            let (longest_backoff, waited_for) =
                if was_killed { AFTER_A_KILL } else { AFTER_A_CRASH };
            backoff = (backoff * 2).clamp(FIRST_BACKOFF, longest_backoff);
            if was_well {
                (backoff, last_well) = (Duration::ZERO, Instant::now());
            }
            tracing::warn!("the MCP server {trouble}; it will be started again");
            self.client.get().inspect(|it| it.caller.session.tools.note_restart());
            let is_waited_for = last_well.elapsed() < waited_for;
            let stopping = self.stopping.clone();
            let wait = self.wait(backoff, (!is_waited_for).then_some(&trouble));
            if stopping.run_until_cancelled(wait).await.flatten().is_none() {
                return;
            }
            next = start();
        }
    }

    /// With some `trouble`, it refuses calls meanwhile, and goes on only if there has been one.
    async fn wait(&mut self, backoff: Duration, trouble: Option<&String>) -> Option<()> {
        let (mut over, mut is_wanted) = (std::pin::pin!(sleep(backoff)), trouble.is_none());
        loop {
            tokio::select! {
                biased;
                () = &mut over, if is_wanted => return Some(()),
                job = self.queue.recv(), if trouble.is_some() => {
                    let why = format!("the server does not stay up; it {}", trouble?);
                    _ = job?.reply.send(Err(unsent(why)));
                    is_wanted = true;
                }
            }
        }
    }
}

fn unsent(why: String) -> Failure {
    Failure::new(Kind::Unreachable).with_message(why).with_delivery(Delivery::NotSent)
}
