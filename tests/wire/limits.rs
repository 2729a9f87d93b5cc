use async_compression::tokio::bufread::{BrotliEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::io::{AsyncRead, AsyncReadExt};
use tower::ServiceExt;
use tower_belay::{Effect, Kind, Limit, Run, Stop};
use tower_belay_http::{Api, BufferLimit, Hold, RelayLayer, ReplayLayer};

use crate::*;

fn chunked(chunks: usize) -> (Request<Body>, Vec<u8>) {
    let chunks: Vec<_> = (0..chunks).map(|index| vec![index as u8; 100]).collect();
    let whole = chunks.concat();
    let frames = chunks.into_iter().map(|chunk| Ok::<_, Failure>(Frame::data(Bytes::from(chunk))));
    (post("/upload", Body::new(StreamBody::new(stream::iter(frames)))), whole)
}

fn uploader(primary: &Provider, backup: &Provider) -> Client {
    let upstream = |host| web().endpoint(endpoint(host)).effect(Effect::Repeatable);
    let http = Reqwest::new().expect("a client");
    let layer = ClientLayer::new(upstream(primary)).then(upstream(backup), http.clone());
    layer.replay(ReplayLayer::new().limit(1_000)).layer(http)
}

#[tokio::test]
async fn a_streamed_body_within_the_limit_is_replayed_byte_for_byte() {
    let (primary, backup) =
        (provider([Reply::status(503)]).await, provider([Reply::status(200)]).await);
    let (request, whole) = chunked(10);
    uploader(&primary, &backup).send(request).await.unwrap();
    let sent = [primary.requests(), backup.requests()].concat();
    assert_eq!(sent.iter().map(|it| it.body().to_vec()).collect::<Vec<_>>(), vec![whole; 4]);
}

#[tokio::test]
async fn a_body_over_the_limit_is_sent_once_and_intact() {
    let primary = provider([Reply::status(200), Reply::status(503).body("busy")]).await;
    let backup = provider([Reply::status(200)]).await;
    let (client, (request, whole)) = (uploader(&primary, &backup), chunked(50));
    client.send(request).await.unwrap();
    assert_eq!(primary.requests()[0].body(), &whole);

    let failure = client.send(chunked(50).0).await.unwrap_err();
    let reply = tower_belay_http::Reply::of(&failure).unwrap();
    assert_eq!((reply.status().as_u16(), &reply.body()[..]), (503, &b"busy"[..]));
    assert_eq!(
        (failure.stop(), primary.calls(), backup.calls()),
        (Some(Stop::NotReplayable), 2, 0)
    );
}

#[tokio::test]
async fn an_endless_error_body_is_cut_at_its_limit() {
    let host = provider([Reply::status(400).body(vec![b'x'; 1 << 20]).then_hang()]).await;
    let failure = chain([web()]).send(get(&host.url("/"))).await.unwrap_err();
    assert_eq!(tower_belay_http::Reply::of(&failure).unwrap().body().len(), 64 << 10);
    assert!(failure.to_string().len() < 600);
}

#[tokio::test]
async fn too_much_before_the_commit_or_in_one_event_names_its_setting() {
    let pings = Reply::chat_stream().body(": ping\n\n".repeat(1_000)).then_hang();
    let endless_event =
        Reply::chat_stream().body(format!("data: {}", "x".repeat(2_000))).then_hang();
    for (reply, setting) in [(pings, "max_held"), (endless_event, "max_event")] {
        let host = provider([reply]).await;
        let small = model("m", &host).inspect(|it| it.max_held(4_000).max_event(1_000));
        let failure = chain([small]).send(chat(true)).await.unwrap_err();
        assert!(failure.to_string().contains(setting), "{failure}");
        assert_eq!(host.calls(), 1);
    }
}

#[tokio::test]
async fn a_live_stream_may_be_longer_than_what_can_be_held() {
    let long = (0..200).fold(Reply::chat_stream(), |reply, _| reply.text("word ")).finish("stop");
    let host = provider([long]).await;
    let small = model("m", &host).inspect(|it| it.max_held(1_000).max_event(1_000));
    let events = text(chain([small]).send(chat(true)).await.unwrap()).await.unwrap();
    assert_eq!(events.matches("word ").count(), 200);
}

pub(crate) async fn compressed(status: u16, media: &str, encoding: &str, plain: &[u8]) -> Reply {
    let mut encoder: Box<dyn AsyncRead + Unpin> = match encoding {
        "gzip" => Box::new(GzipEncoder::new(plain)),
        "deflate" => Box::new(ZlibEncoder::new(plain)),
        "br" => Box::new(BrotliEncoder::new(plain)),
        _ => Box::new(ZstdEncoder::new(plain)),
    };
    let mut bytes = Vec::new();
    encoder.read_to_end(&mut bytes).await.expect("compression in memory");
    Reply::status(status)
        .header("content-type", media)
        .header("content-encoding", encoding)
        .body(bytes)
}

#[tokio::test]
async fn compressed_replies_are_classified_like_plain_ones() {
    let error = r#"{"error":{"code":"insufficient_quota"}}"#;
    for encoding in ["gzip", "deflate", "br", "zstd"] {
        for reply in [
            compressed(429, "application/json", encoding, error.as_bytes()).await,
            compressed(200, "application/json", encoding, error.as_bytes()).await,
            compressed(200, "text/event-stream", encoding, format!("data: {error}\n\n").as_bytes())
                .await,
        ] {
            let host = provider([reply]).await;
            let failure = chain([model("m", &host)]).send(chat(false)).await.unwrap_err();
            assert_eq!(failure.kind(), Kind::QuotaExhausted, "{encoding}");
        }
    }
}

#[tokio::test]
async fn a_decompressed_answer_has_headers_to_match_and_one_too_large_to_hold_passes_through() {
    let answer = r#"{"choices":[{"message":{"content":"Oslo."},"finish_reason":"stop"}]}"#;
    let host = provider([
        compressed(200, "application/json", "gzip", answer.as_bytes()).await,
        compressed(200, "application/json", "zstd", &vec![b' '; 8 << 20]).await,
    ]);
    let host = host.await;
    let client = chain([model("m", &host).inspect(|it| it.max_held(100_000))]);

    let response = client.send(chat(false)).await.unwrap();
    assert!(!response.headers().contains_key("content-encoding"));
    assert_eq!(text(response).await.unwrap(), answer);
    assert_eq!(text(client.send(chat(false)).await.unwrap()).await.unwrap().len(), 8 << 20);
}

#[tokio::test]
async fn an_answer_too_large_to_hold_passes_through_and_is_charged_its_usage() {
    let long = "x".repeat(200_000);
    let stream =
        Reply::chat_stream().text("A").text(&long[..50_000]).text(&long[..50_000]).finish("stop");
    for (reply, is_json) in [(Reply::chat(&long), true), (stream, false)] {
        for (max_held, room) in [(70_000, usize::MAX), (usize::MAX, 1_000)] {
            let (host, limit) = (provider([reply.clone()]).await, BufferLimit::new(room));
            let upstream = model("m", &host).inspect(|it| it.max_held(max_held).hold(Hold::Whole));
            let client =
                ClientLayer::new(upstream).buffer_limit(&limit).layer(Reqwest::new().unwrap());
            let run = Run::builder().build().unwrap();
            let answer = text(run.scope(client.send(chat(!is_json))).await.unwrap()).await.unwrap();
            assert!(answer.matches('x').count() >= 100_000);
            assert_eq!((run.budget().spent(Limit::Tokens), limit.used()), (30, 0));
        }
    }
}

/// A body of `mebibytes` that takes 100 ms for each.
fn upload(mebibytes: usize, says_its_length: bool) -> Body {
    struct Sized<B>(B, Option<u64>);
    impl<B: http_body::Body + Unpin> http_body::Body for Sized<B> {
        type Data = B::Data;
        type Error = B::Error;
        fn poll_frame(
            mut self: std::pin::Pin<&mut Self>,
            cx: &mut std::task::Context<'_>,
        ) -> std::task::Poll<Option<Result<Frame<B::Data>, B::Error>>> {
            std::pin::Pin::new(&mut self.0).poll_frame(cx)
        }
        fn size_hint(&self) -> http_body::SizeHint {
            self.1.map(http_body::SizeHint::with_exact).unwrap_or_default()
        }
    }
    let chunks = futures_util::StreamExt::then(stream::iter(0..mebibytes), async |_| {
        tokio::time::sleep(ms(100)).await;
        Ok::<_, Failure>(Frame::data(Bytes::from(vec![0; 1 << 20])))
    });
    Body::new(Sized(
        StreamBody::new(Box::pin(chunks)),
        says_its_length.then_some((mebibytes << 20) as u64),
    ))
}

#[tokio::test(start_paused = true)]
async fn large_bodies_share_a_limit_without_starving_each_other_or_small_ones() {
    for says_its_length in [true, false] {
        let limit = BufferLimit::new(32 << 20);
        let large = futures_util::future::join_all(
            (0..20).map(|_| limit.read(upload(4, says_its_length), 8 << 20)),
        );
        let results = large.await;
        let (held, refused): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
        assert!(held.len() >= 4 && limit.used() <= 32 << 20, "{} in {}", held.len(), limit.used());
        assert!(refused.into_iter().all(|it| it.unwrap_err().retry_after().is_some()));

        let start = tokio::time::Instant::now();
        limit.read(Body::from("small"), 8 << 20).await.unwrap();
        drop(held);
        assert_eq!((start.elapsed(), limit.used()), (Duration::ZERO, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_upload_keeps_no_room_for_what_has_not_come() {
    let limit = BufferLimit::new(64 << 20);
    let reading = tokio::spawn({
        let limit = limit.clone();
        async move { limit.read(upload(50, true), 64 << 20).await.map(drop) }
    });
    tokio::time::sleep(ms(1_250)).await;
    assert!(limit.used() < 20 << 20, "{}", limit.used());
    reading.abort();
}

#[tokio::test]
async fn a_relay_blanks_a_key_in_a_reply_that_was_compressed_unasked_and_leaves_any_other_as_it_came()
 {
    let unreadable = Reply::json(200, &1.into()).header("content-encoding", "deflate");
    let download = Reply::status(200).header("content-encoding", "gzip").body("2");
    let leaking = async |media| compressed(200, media, "gzip", b"saw sk-12345678").await;
    let (held, live) = (leaking("application/json").await, leaking("text/html").await);
    let tool = provider([unreadable, download, held, live]).await;
    let endpoint = endpoint(&tool).key("sk-12345678").unwrap();
    let relay = RelayLayer::new(Api::Plain).redact(&endpoint);
    let relay = relay.layer(chain([web().endpoint(endpoint)]));
    let blanked = (false, "saw ***********");
    for (is_packed, body) in [(true, "1"), (true, "2"), blanked, blanked] {
        let Ok(response) = relay.clone().oneshot(get("/")).await;
        assert_eq!(response.headers().contains_key("content-encoding"), is_packed);
        assert_eq!(text(response).await.unwrap(), body);
    }
}
