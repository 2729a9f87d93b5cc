use std::time::Duration;

use tower_belay::Quality;
use tower_belay_http::{LastResortLayer, Owner};

use super::*;

fn both(layer: ClientLayer) -> ClientLayer {
    layer.last_resort(
        LastResortLayer::new().last_good(Duration::from_hours(1)).default_answer("Try \"later\"."),
    )
}

#[tokio::test(start_paused = true)]
async fn an_earlier_answer_and_then_the_default_come_in_the_callers_form() {
    for (path, is_stream) in callers() {
        let rig = Rig::scripted(&["main"], both, &[text("Oslo"), error(401, "No.")]);
        rig.post(path, &question(path, !is_stream, "")).await.unwrap();
        for (minutes, words, quality) in
            [(30, "Oslo", Quality::Degraded), (31, r#"Try \"later\"."#, Quality::Minimal)]
        {
            tokio::time::sleep(Duration::from_mins(minutes)).await;
            let got = rig.post(path, &question(path, is_stream, "")).await.unwrap();
            let age = got.provenance.age().map(|it| it.as_secs() / 60);
            assert_eq!((got.provenance.quality(), age), (quality, (minutes == 30).then_some(30)));
            let media = if is_stream { "text/event-stream" } else { "application/json" };
            let again = Response::builder()
                .header("content-type", media)
                .body(Bytes::from(got.text.clone()))
                .unwrap();
            assert!(
                got.text.contains(words)
                    && Dialect::openai().read(&again).unwrap().flaw().is_none(),
                "{}",
                got.text
            );
        }
        assert_eq!(
            [What::Rescued, What::Defaulted, What::Unanswered].map(|it| rig.count(it)),
            [1, 1, 0]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_earlier_answer_is_only_its_own_callers_and_never_has_a_call() {
    let ask = |owner: &str, key: &str| {
        let request =
            Request::post(PATHS[0]).extension(Owner::new(owner)).header("authorization", key);
        request.body(Body::from(question(PATHS[0], false, "").to_string())).unwrap()
    };
    for (first, (owner, key), source) in [
        (text("Oslo"), ("ann", "a"), "cache"),
        (text("Oslo"), ("bot", "a"), "default"),
        (text("Oslo"), ("ann", "b"), "default"),
        (Said { text: "Oslo", ..call(r#"{"city":""}"#) }, ("ann", "a"), "default"),
        (Said { finish: Some("length"), ..text("Os") }, ("ann", "a"), "default"),
    ] {
        let rig = Rig::scripted(&["main"], both, &[first, error(401, "No.")]);
        rig.send(ask("ann", "a")).await.unwrap();
        assert_eq!(rig.send(ask(owner, key)).await.unwrap().provenance.source(), source);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_at_fault_or_that_cannot_use_the_text_keeps_its_error() {
    for (terms, said) in [
        ("", error(400, "prompt is too long")),
        ("", error(400, "No.")),
        ("forced", error(401, "No.")),
        ("structured", error(401, "No.")),
    ] {
        let rig = Rig::scripted(&["main"], both, &[said]);
        assert!(rig.post(PATHS[0], &question(PATHS[0], false, terms)).await.is_err());
        assert_eq!(rig.count(What::Unanswered), 1);
    }
}
