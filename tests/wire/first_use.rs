//! A plain function with reqwest and `anyhow`, protected with no classifier.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::net::TcpListener;
use tower_belay::retry::Backoff;
use tower_belay::{Delivery, Effect, Failure, Kind, RetryPolicy, Stack};

async fn fetch(url: &str) -> anyhow::Result<String> {
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(1)).build()?;
    Ok(client.get(url).send().await?.error_for_status()?.text().await?)
}

async fn protected(url: &str) -> Result<String, Failure> {
    let backoff = Backoff::exponential(Duration::from_millis(1), Duration::from_millis(1));
    let retry = RetryPolicy::builder().backoff(backoff).build().expect("valid");
    Stack::new(Effect::Repeatable).retry(retry).named("site").call(|| fetch(url)).await
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}/?key=secret", listener.local_addr().expect("an address"));
    (listener, url)
}

#[tokio::test]
async fn a_status_from_error_for_status_gets_its_kind() {
    let cases = [(429, None), (503, None), (500, None), (400, Some(Kind::InvalidRequest))];
    for (status, lasting) in cases.into_iter().chain([(404, Some(Kind::NotFound))]) {
        let ((listener, url), seen) = (listen().await, Arc::new(AtomicUsize::new(0)));
        let page = async move || match seen.fetch_add(1, SeqCst) {
            0 => (StatusCode::from_u16(status).unwrap(), "no"),
            _ => (StatusCode::OK, "the page"),
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(page)).into_future());
        let result = protected(&url).await;
        assert!(!format!("{result:?}").contains("secret"));
        assert_eq!(result.map_err(|it| it.kind()), lasting.map_or(Ok("the page".into()), Err));
    }
}

#[tokio::test]
async fn a_refused_a_closed_and_a_silent_connection_get_theirs() {
    let verdict = async |url: &str| {
        let failure = Failure::from(tower::BoxError::from(fetch(url).await.unwrap_err()));
        (failure.kind(), failure.delivery())
    };
    let (listener, url) = listen().await;
    let closes = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        tokio::io::AsyncReadExt::read(&mut socket, &mut [0; 4_096]).await.unwrap()
    };
    let (closed, _) = tokio::join!(verdict(&url), closes);
    assert_eq!(closed, (Kind::Unreachable, Delivery::PossiblyExecuted));
    assert_eq!(verdict(&url).await, (Kind::Timeout, Delivery::PossiblyExecuted));
    drop(listener);
    assert_eq!(verdict(&url).await, (Kind::Unreachable, Delivery::PossiblyExecuted));
}
