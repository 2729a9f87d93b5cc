//! Accepts connections, and lets them finish at the end.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_belay_http::mcp::McpLayer;

use crate::app::App;
use crate::output::lock;
use crate::socket::Socket;

const TIMED_OUT: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
/// As in nginx. Anybody can send a head, so an unfinished one must cost little.
const LARGEST_HEAD: usize = 32 << 10;
const LINGER: Duration = Duration::from_secs(1);

/// The configuration that new requests get.
pub(crate) type Current = watch::Receiver<Arc<App>>;

pub(crate) async fn serve(listener: TcpListener, current: Current, stop: impl Future) {
    let (state, mut stop) = (current.borrow().state.clone(), pin!(stop));
    let (connections, cut) = (TaskTracker::new(), CancellationToken::new());
    loop {
        tokio::select! {
            _ = &mut stop => break,
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    connections.spawn(converse(socket, current.clone(), state.draining.child_token(), cut.clone()));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(500)).await;
                }
            },
        }
    }
    drop(listener);
    tracing::info!("draining {} connections", connections.len());
    state.draining.cancel();
    lock(&state.mcp).values().for_each(McpLayer::drain);
    connections.close();
    let patience = current.borrow().config.limits.drain_timeout.0;
    if timeout(patience, connections.wait()).await.is_err() {
        tracing::warn!("{} connections outlasted drain_timeout, and are cut", connections.len());
        state.cutoff.set();
        lock(&state.mcp).values().for_each(McpLayer::stop);
        cut.cancel();
        _ = timeout(LINGER, connections.wait()).await;
    }
}

async fn converse(
    socket: TcpStream,
    current: Current,
    draining: CancellationToken,
    cut: CancellationToken,
) {
    let limits = current.borrow().config.limits;
    _ = socket.set_nodelay(true);
    let served = AtomicBool::new(false);
    let service = service_fn(|request: http::Request<_>| {
        served.store(true, Relaxed);
        let app = current.borrow().clone();
        app.handle(request.map(axum::body::Body::new)).map(Ok::<_, Infallible>).boxed()
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(limits.header_timeout.0)
        .max_header_size(LARGEST_HEAD);
    let socket = Socket::new(socket, limits.write_timeout.0);
    let mut connection = builder.serve_connection(TokioIo::new(socket), service);
    let result = match draining.run_until_cancelled(&mut connection).await {
        Some(result) => result,
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            match cut.run_until_cancelled(&mut connection).await {
                Some(result) => result,
                None => (&mut connection).await,
            }
        }
    };

    // hyper only closes. A connection that is idle between requests needs no answer.
    let parts = connection.into_parts();
    let mut socket = parts.io.into_inner().into_inner();
    if result.is_err_and(|error| error.is_timeout())
        && !(served.load(Relaxed) && parts.read_buf.is_empty())
    {
        _ = timeout(LINGER, socket.write_all(TIMED_OUT)).await;
    }
    // Closing with a refused body unread would reset the connection, and could lose the refusal.
    _ = socket.shutdown().await;
    if !draining.is_cancelled() {
        _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
    }
}
