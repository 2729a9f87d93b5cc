use std::io::{Read, Seek};

use tower::Layer;
use tower_belay::{Effect, FallbackLayer, Stack};

use crate::*;

async fn rescue_one_call(events: Events) {
    let stack = Stack::search(Effect::Repeatable).retry(steady().build().unwrap());
    let stack = stack.breaker(opens_after(3)).events(events.clone());
    let service = FallbackLayer::new(Effect::Repeatable, "web")
        .then("archive", stack.named("archive").layer(healthy()))
        .events(events)
        .layer(stack.named("web").layer(failing(Kind::Overloaded)));
    call(&service).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn listeners_get_the_tool_backend_kind_attempt_and_wait() {
    let lines = Arc::new(Mutex::new(Vec::new()));
    let record = lines.clone();
    rescue_one_call(Events::new().tool("search").listen(move |event| {
        assert_eq!(event.tool(), Some("search"));
        let kind = event.kind().map_or("-", Kind::as_str);
        let (attempt, wait) = (event.attempt().unwrap_or(0), event.wait().unwrap_or_default());
        let line =
            format!("{} {} {kind} {attempt} {wait:?}", event.what(), event.backend().unwrap());
        record.lock().unwrap().push(line);
    }))
    .await;

    let expected = [
        "attempt_failed web overloaded 1 0ns",
        "retrying web overloaded 1 1s",
        "attempt_failed web overloaded 2 0ns",
        "retrying web overloaded 2 2s",
        "attempt_failed web overloaded 3 0ns",
        "opened web overloaded 0 30s",
        "gave_up web overloaded 3 0ns",
        "fell_back web overloaded 0 0ns",
        "attempt_succeeded archive - 1 0ns",
        "rescued archive overloaded 0 0ns",
    ];
    assert_eq!(*lines.lock().unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn tracing_gets_the_same_fields() {
    let mut file = Arc::new(tempfile::tempfile().unwrap());
    // Tracing caches whether a call site is wanted, and with a single subscriber it asks whichever
    // thread gets there first. A second one makes it ask them all.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let subscriber =
        tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::DEBUG);
    let _default = tracing::subscriber::set_default(subscriber.with_writer(file.clone()).finish());
    rescue_one_call(Events::new().tool("search")).await;

    let mut log = String::new();
    file.rewind().unwrap();
    file.read_to_string(&mut log).unwrap();
    let retrying =
        r#"retrying tool="search" backend="web" kind="overloaded" attempt=2 wait_ms=2000"#;
    assert!(
        log.contains(retrying)
            && log.lines().any(|line| line.contains("WARN") && line.contains("opened")),
        "{log}"
    );
}
