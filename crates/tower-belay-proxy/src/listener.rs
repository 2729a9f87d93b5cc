//! Accepts connections, and lets them finish at the end.

use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::Service;

use crate::config::Limits;
use crate::socket::Socket;

const TIMED_OUT: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
const LINGER: Duration = Duration::from_secs(1);

pub(crate) async fn serve(listener: TcpListener, app: Router, limits: &Limits, stop: impl Future) {
    let (connections, draining, mut stop) =
        (TaskTracker::new(), CancellationToken::new(), pin!(stop));
    loop {
        tokio::select! {
            _ = &mut stop => break,
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    connections.spawn(converse(socket, app.clone(), *limits, draining.child_token()));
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
    draining.cancel();
    connections.close();
    if timeout(limits.drain_timeout.0, connections.wait()).await.is_err() {
        tracing::warn!("{} connections outlasted drain_timeout, and are cut", connections.len());
    }
}

async fn converse(socket: TcpStream, app: Router, limits: Limits, draining: CancellationToken) {
    _ = socket.set_nodelay(true);
    let served = AtomicBool::new(false);
    let service = service_fn(|request| {
        served.store(true, Relaxed);
        app.clone().call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(limits.header_timeout.0);
    let socket = Socket::new(socket, limits.write_timeout.0);
    let mut connection = builder.serve_connection(TokioIo::new(socket), service);
    let result = match draining.run_until_cancelled(&mut connection).await {
        Some(result) => result,
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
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

/// Finishes at SIGTERM or Ctrl-C.
pub(crate) fn stop_signal() -> io::Result<impl Future> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    })
}
