//! One connection to a backend is nobody else's problem.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use crate::server::{answer, provider};
use crate::tls::Tls;
use crate::*;

async fn over_tls(settings: &str) -> (Server, Tls) {
    let backend = Tls::start().await;
    let config = format!(
        "backends.a = {{ url = '{}', {settings} }}\nroutes.r.backends = ['a']\ntools.t.backends = ['a']",
        backend.url
    );
    (
        Server::start_with(
            &config,
            &[("SSL_CERT_FILE", "ca.pem")],
            &[("ca.pem", &backend.certificate)],
        )
        .await,
        backend,
    )
}

fn ask(proxy: &Server, query: &str) -> impl Future<Output = reqwest::Response> {
    send(
        proxy
            .request("POST", &format!("/v1/chat/completions?{query}"))
            .json(&json!({ "model": "r" })),
    )
}

#[tokio::test]
async fn when_its_connections_go_silent_one_attempt_is_lost_and_the_rest_get_new_ones() {
    let (proxy, backend) = over_tls("timeout = '2s', rivals = false").await;
    join_all((0..8).map(|_| ask(&proxy, ""))).await;
    backend.silence.send_replace(());
    for attempts in ["2", "1", "1"] {
        let response = ask(&proxy, "").await;
        assert_eq!(
            (response.status().as_u16(), response.headers()["x-belay-attempts"].to_str().unwrap()),
            (200, attempts)
        );
    }
}

#[tokio::test]
async fn streams_run_at_once_past_a_connections_limit_and_one_that_is_not_read_holds_up_no_other() {
    let (proxy, _backend) = over_tls("timeout = '20s'").await;
    let unread = join_all((0..3).map(|_| ask(&proxy, "endless"))).await;
    let mut open = join_all((0..50).map(|_| ask(&proxy, "open"))).await;
    for stream in &mut open {
        assert!(stream.status() == 200 && stream.chunk().await.unwrap().is_some());
    }
    assert!(ask(&proxy, "").await.status() == 200 && unread.iter().all(|it| it.status() == 200));
}

#[tokio::test]
async fn a_server_that_closes_each_connection_after_so_many_requests_fails_no_tool_call() {
    let (proxy, backend) = over_tls("attempts = 3").await;
    let calls = stream::iter(0..300).map(|_| send(proxy.request("POST", "/tools/t/pay").body("1")));
    assert!(calls.buffer_unordered(20).all(async |it| it.status() == 200).await);
    assert_eq!(backend.requests.load(Relaxed), 300);
}

#[tokio::test]
async fn a_host_that_never_completes_a_connection_was_not_sent_the_request() {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (listener, spare) = (socket.listen(1).unwrap(), provider([answer()]).await);
    // The first calls meet silence in the TLS handshake. The queue is then full, and SYNs are dropped.
    let config = format!(
        "backends.a = {{ url = 'https://{}', attempts = 1 }}\nbackends.b.url = '{}'\ntools.t.backends = ['a', 'b']",
        listener.local_addr().unwrap(),
        spare.url("")
    );
    let proxy = Server::start(&config, &[]).await;
    let calls =
        join_all((0..4).map(|_| send(proxy.request("POST", "/tools/t/pay").timeout(ms(30_000)))))
            .await;
    assert!(calls.iter().all(|it| it.headers()["x-belay-source"] == "b"));
}

#[tokio::test]
async fn a_key_file_is_read_however_it_is_written_and_again_after_a_401() {
    let backend = provider([answer()]).await;
    let config = format!(
        "backends.a = {{ url = '{}', api_key_file = 'key' }}\nroutes.r.backends = ['a']",
        backend.url("/v1")
    );
    for written in [
        "sk-new-marker==\r\n",
        "\"sk-new-marker==\"",
        "export API_KEY='sk-new-marker=='",
        "api_key = sk-new-marker==",
        "\"openai.api_key=sk-new-marker==\" \r\n",
    ] {
        let proxy = Server::start(&config, &[("key", "sk-old-marker")]).await;
        backend.switch_to([
            answer(),
            Reply::chat_error(401, "invalid_api_key", "Expired."),
            Reply::chat("It is sk-new-marker=="),
        ]);
        send(proxy.chat("r", false)).await;
        proxy.write("key", written);
        assert!(body(send(proxy.chat("r", false)).await).await.contains("It is ***"));
        assert_eq!(
            backend.requests().last().unwrap().headers()["authorization"],
            "Bearer sk-new-marker=="
        );
    }
}
