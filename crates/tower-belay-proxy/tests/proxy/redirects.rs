//! A tool's side effect whose result is at another URL.

use crate::server::provider;
use crate::*;

fn pointing(status: u16, location: &str) -> Reply {
    Reply::status(status).header("location", location)
}

#[tokio::test]
async fn a_post_that_redirects_to_its_result_is_followed_through_the_proxy() {
    let created = Reply::status(303).header("location", "/api/orders/1");
    let proxy = Proxy::start(vec![created, Reply::status(200)], vec![streamed()]).await;
    let response = send(proxy.post("/tools/site/orders", &json!({}))).await;
    assert_eq!((response.status().as_u16(), response.url().path()), (200, "/tools/site/orders/1"));
    assert_eq!(proxy.main.requests()[1].uri(), "/api/orders/1");
}

#[tokio::test]
async fn a_post_is_in_doubt_if_the_result_that_it_redirects_to_cannot_be_fetched() {
    for location in ["/api/orders/1?new", "orders/1", "../api/1", "?done", "/api/1?by=O'Brien"] {
        let ending_in =
            |last| [pointing(303, location), pointing(308, "/api/1/"), Reply::status(last)];
        let proxy = Proxy::start([200, 400].map(ending_in).concat(), vec![streamed()]).await;
        for (is_in_doubt, calls) in [(false, 3), (true, 6), (true, 6)] {
            let request = proxy.post("/tools/site/orders", &json!({})).header("x-belay-run", "1");
            let has_header = send(request).await.headers().contains_key("x-belay-in-doubt");
            assert_eq!((has_header, proxy.main.calls()), (is_in_doubt, calls), "{location}");
        }
    }
}

#[tokio::test]
async fn a_result_is_fetched_from_the_backend_that_last_created_one_at_its_path() {
    let record = |name: &'static str| Reply::status(200).body(name);
    let a = provider([Reply::status(404), record("a"), pointing(303, "/1"), record("a")]).await;
    let b = provider([pointing(201, "/1"), record("b")]).await;
    let config = format!(
        "backends.a.url = '{}'\nbackends.b.url = '{}'\ntools.t.backends = ['a', 'b']",
        a.url("/"),
        b.url("/")
    );
    let server = Server::start(&config, &[]).await;
    for (method, path, answer) in [
        ("POST", "new", ""),
        ("GET", "1", "b"),
        ("GET", "1", "b"),
        ("GET", "2", "a"),
        ("POST", "new", "a"),
    ] {
        let response = send(server.request(method, &format!("/tools/t/{path}"))).await;
        assert_eq!(body(response).await, answer, "{method} {path}");
    }
}

#[tokio::test]
async fn a_redirect_that_only_adds_a_slash_to_a_tools_url_is_followed_by_the_proxy() {
    for (method, status) in [("POST", 307), ("GET", 301)] {
        let backend = provider([pointing(status, "/items/"), Reply::status(200)]).await;
        let config =
            format!("backends.a.url = '{}'\ntools.t.backends = ['a']", backend.url("/items"));
        let server = Server::start(&config, &[]).await;
        let response = send(server.request(method, "/tools/t/?q=1").body("order")).await;
        assert_eq!((response.status().as_u16(), response.url().path()), (200, "/tools/t/"));
        let sent = &backend.requests()[1];
        assert_eq!(
            (sent.uri().to_string(), &sent.body()[..]),
            ("/items/?q=1".into(), &b"order"[..])
        );
    }
}
