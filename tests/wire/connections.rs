//! What the library's own client does about its connections. The proxy's tests cover the same over TLS.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_belay::{Delivery, Kind};
use tower_belay_http::Replay;

use crate::*;

#[tokio::test]
async fn after_one_connection_has_gone_silent_the_retry_gets_a_new_one() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                _ = socket.read(&mut [0; 1_000]).await;
                tokio::time::sleep(ms(50)).await;
                _ = socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await;
                std::future::pending::<()>().await;
            });
        }
    });
    let client = chain([web().stack(|it| it.timeout(ms(700)))]);
    futures_util::future::try_join_all((0..10).map(|_| client.send(get(&url)))).await.unwrap();
    let response = client.send(get(&url)).await.unwrap();
    assert_eq!(response.extensions().get::<tower_belay_http::Report>().unwrap().attempts(), 2);
}

#[tokio::test]
async fn a_request_that_an_http2_server_has_not_begun_on_was_not_sent() {
    let goes_away = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let reset = |code| [0, 0, 4, 3, 0, 0, 0, 0, 1, 0, 0, 0, code].to_vec();
    for (frame, delivery) in [
        (goes_away.to_vec(), Delivery::NotSent),
        (reset(7), Delivery::NotSent),
        (reset(2), Delivery::PossiblyExecuted),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let request = Request::post(format!("http://{}", listener.local_addr().unwrap()))
            .body(Replay::from("last"))
            .unwrap();
        let serve = async {
            let (mut socket, mut read) = (listener.accept().await.unwrap().0, Vec::new());
            while !read.windows(4).any(|it| it == b"last") {
                socket.read_buf(&mut read).await.unwrap();
            }
            let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
            socket.write_all(&[&settings, &frame[..]].concat()).await.unwrap();
            socket
        };
        let client =
            Reqwest::without_redirects(Reqwest::builder().http2_prior_knowledge()).unwrap();
        let failure = tokio::join!(client.oneshot(request), serve).0.unwrap_err();
        assert_eq!((failure.kind(), failure.delivery()), (Kind::Unreachable, delivery));
    }
}
