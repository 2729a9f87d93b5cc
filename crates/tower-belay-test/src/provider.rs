use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::Instant;

use crate::{Faults, Reply, in_turn, lock};

/// An HTTP server on a free loopback port. It keeps every request, and stops when it is dropped.
pub struct Provider {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    server: JoinHandle<()>,
}

struct State {
    answer: Box<dyn FnMut(&Request<Bytes>) -> Reply + Send>,
    requests: Vec<Request<Bytes>>,
    /// Each unfinished reply holds a clone.
    in_flight: Arc<()>,
}

impl Provider {
    /// Answers each request with `answer`.
    pub async fn from_fn(
        answer: impl FnMut(&Request<Bytes>) -> Reply + Send + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let state =
            State { answer: Box::new(answer), requests: Vec::new(), in_flight: Arc::default() };
        let (address, state) = (listener.local_addr()?, Arc::new(Mutex::new(state)));
        Ok(Self { address, server: tokio::spawn(serve(listener, state.clone())), state })
    }

    /// Sends `replies` in turn, and repeats the last for ever.
    ///
    /// # Panics
    ///
    /// If there are no replies.
    pub async fn new(replies: impl IntoIterator<Item = Reply>) -> io::Result<Self> {
        let mut next = in_turn(replies.into_iter().collect());
        Self::from_fn(move |_| next()).await
    }

    /// Misbehaves as `faults` says, and otherwise answers with `healthy`.
    pub async fn faulty(
        mut faults: Faults,
        mut healthy: impl FnMut(&Request<Bytes>) -> Reply + Send + 'static,
    ) -> io::Result<Self> {
        let mut started = None;
        Self::from_fn(move |request| {
            let elapsed = started.get_or_insert_with(Instant::now).elapsed();
            faults.next(elapsed).unwrap_or_else(|| healthy(request))
        })
        .await
    }

    /// Replaces the rest of the script, to start or end an outage.
    pub fn switch_to(&self, replies: impl IntoIterator<Item = Reply>) {
        let mut next = in_turn(replies.into_iter().collect());
        lock(&self.state).answer = Box::new(move |_| next());
    }

    /// The URL of `path`, which starts with a slash.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// How many requests it has read.
    pub fn calls(&self) -> usize {
        lock(&self.state).requests.len()
    }

    /// How many replies are unfinished, with a client still waiting.
    pub fn in_flight(&self) -> usize {
        Arc::strong_count(&lock(&self.state).in_flight) - 1
    }

    /// Every request so far.
    pub fn requests(&self) -> Vec<Request<Bytes>> {
        lock(&self.state).requests.clone()
    }

    /// Dies: open connections are cut, and new ones are refused.
    pub async fn kill(mut self) {
        self.server.abort();
        _ = (&mut self.server).await;
    }
}

async fn serve(listener: TcpListener, state: Arc<Mutex<State>>) {
    // Owning the connections here ends them with the server.
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        _ = socket.set_nodelay(true);
        let state = state.clone();
        let service = hyper::service::service_fn(move |request| {
            let state = state.clone();
            async move {
                let (reply, in_flight) = receive(request, &state).await?;
                reply.send(in_flight).await
            }
        });
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

async fn receive(request: Request<Incoming>, state: &Mutex<State>) -> io::Result<(Reply, Arc<()>)> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let request = Request::from_parts(head, body);

    let mut state = lock(state);
    let reply = (state.answer)(&request);
    state.requests.push(request);
    Ok((reply, state.in_flight.clone()))
}

impl Drop for Provider {
    fn drop(&mut self) {
        self.server.abort();
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").field("address", &self.address).finish_non_exhaustive()
    }
}
