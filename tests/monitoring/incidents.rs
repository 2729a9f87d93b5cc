//! When alerts, reminders and recoveries are sent, on the paused clock.

use NoticeKind::{Alert, Recovery, Reminder};

use crate::*;

fn scene() -> Scene {
    Scene::new(Monitor::builder())
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_has_one_alert_hourly_reminders_and_one_recovery() {
    let scene = scene();
    scene.live(2 * 3_600 + 600, Step::fail(Kind::ServerError)).await;
    let backend = &scene.monitor.status().tools[0].backends[1];
    assert_eq!((&*backend.name, backend.state), ("web", State::Open));
    assert!(backend.next_probe_seconds.is_some_and(|seconds| seconds <= 30));

    scene.live(600, Step::ok(())).await;
    assert_eq!(
        scene.told(),
        [Alert, Reminder, Reminder, Recovery].map(|kind| (kind, Cause::BreakerOpen))
    );
    let reminder = &scene.notices.all()[1].text;
    assert!(
        reminder.starts_with("Still, after 1h")
            && reminder.ends_with("Answering instead: archive."),
        "{reminder}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_flapping_breaker_is_one_incident() {
    let scene = scene();
    for _ in 0..10 {
        scene.live(10, Step::fail(Kind::ServerError)).await;
        scene.live(50, Step::ok(())).await;
    }
    scene.live(100, Step::ok(())).await;
    assert_eq!(scene.told(), [(Alert, Cause::BreakerOpen), (Recovery, Cause::BreakerOpen)]);
    let closed = r#"belay_breaker_transitions_total{tool="search",backend="web",to="closed"}"#;
    assert_eq!(metric(&scene.monitor.metrics().unwrap(), closed), 10.0);
}

#[tokio::test(start_paused = true)]
async fn no_credit_alerts_at_once_though_no_breaker_opens_and_a_missing_page_does_not() {
    let scene = scene();
    scene.live(3, Step::fail(Kind::NotFound)).await;
    assert_eq!(scene.told(), []);
    scene.live(3, Step::fail(Kind::QuotaExhausted)).await;
    assert_eq!(scene.told(), [(Alert, Cause::Fatal)]);
    assert!(scene.notices.all()[0].text.contains("out of credit"));
}

#[tokio::test(start_paused = true)]
async fn fallback_use_alerts_only_when_it_stays_high() {
    let scene = scene();
    scene.live(200, Step::fail(Kind::ContextOverflow)).await;
    scene.live(200, Step::ok(())).await;
    assert_eq!(scene.told(), []);

    scene.live(400, Step::fail(Kind::ContextOverflow)).await;
    scene.live(100, Step::ok(())).await;
    assert_eq!(scene.told(), [(Alert, Cause::FallbackUse), (Recovery, Cause::FallbackUse)]);
}

#[tokio::test(start_paused = true)]
async fn a_budget_alerts_as_it_nears_and_reaches_its_limit_and_its_run_is_measured() {
    let scene = scene();
    let events = scene.monitor.events("night");
    let run = Run::builder().max_tokens(1_050).events(events.clone()).build().unwrap();
    scene.monitor.watch("client", run.budget());
    let meter = Meter::tokens(|()| Usage::new(100, 0), |()| None);
    let model = Stack::llm(Effect::Repeatable).meter(meter).events(events).named("model");
    let model = model.layer(Script::new([Step::ok(())]));

    for (calls, alerts) in [(8, 0), (1, 1), (9, 2)] {
        for _ in 0..calls {
            _ = run.scope(model.clone().oneshot(())).await;
        }
        assert!(scene.monitor.flush(PATIENCE).await);
        assert_eq!(
            scene.told(),
            [(Alert, Cause::BudgetNear), (Alert, Cause::BudgetReached)][..alerts]
        );
    }
    let [incident] = &scene.monitor.status().incidents[..] else {
        panic!("one limit is one incident")
    };
    assert_eq!((&*incident.subject, incident.cause), ("client", Cause::BudgetReached));
    drop(run);
    scene.monitor.watch("client", Run::builder().build().unwrap().budget());
    let metrics = scene.monitor.metrics().unwrap();
    assert_eq!(metric(&metrics, r#"belay_run_tokens_sum{run="night"}"#), 1_000.0);
    assert_eq!(metric(&metrics, r#"belay_calls_total{tool="night",outcome="failed"}"#), 8.0);
}

struct Hangs;

impl Receiver for Hangs {
    fn deliver<'a>(&'a self, _: &'a Notice) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(std::future::pending())
    }
}

#[tokio::test(start_paused = true)]
async fn a_receiver_that_hangs_slows_no_call_and_no_other_receiver_and_its_queue_is_bounded() {
    let (scene, start) =
        (Scene::new(Monitor::builder().receiver(Hangs).remind_every(secs(1))), Instant::now());
    scene.live(600, Step::fail(Kind::Auth)).await;
    assert_eq!(start.elapsed(), secs(600));
    assert!(!scene.monitor.flush(secs(1)).await);

    let (sent, lost) = (scene.notices.all().len() as u64, scene.monitor.status().notices_lost);
    assert!(sent >= 595 && (256..=258).contains(&(sent - lost)), "{sent} {lost}");
}

#[test]
fn a_nonsense_setting_is_refused() {
    assert_eq!(
        Monitor::builder().fallback_alert(20.0, secs(1)).start().unwrap_err().setting(),
        "fallback_alert"
    );
    assert_eq!(Monitor::builder().start().unwrap_err().setting(), "start");
}

#[tokio::test(start_paused = true)]
async fn one_runs_refusal_is_not_an_incident_for_ever() {
    let (scene, run) = (scene(), Run::builder().max_calls(1).build().unwrap());
    let tool =
        BudgetLayer::new().events(scene.monitor.events("agent")).layer(Script::new([Step::ok(())]));
    for _ in 0..2 {
        _ = run.scope(tool.clone().oneshot(())).await;
    }
    sleep(secs(7_200)).await;
    assert_eq!(scene.told(), [(Alert, Cause::BudgetReached), (Recovery, Cause::BudgetReached)]);
}

#[tokio::test(start_paused = true)]
async fn the_page_names_who_stands_in_for_a_shared_backend_and_counts_every_incident() {
    let monitor = scene().monitor;
    let stack = |name| Stack::new(Effect::Repeatable).events(monitor.events("first")).named(name);
    let slow = Step::ok(()).after(std::time::Duration::from_millis(1_500));
    let chain = FallbackLayer::new(Effect::Repeatable, "shared")
        .then("spare", stack("spare").layer(Script::new([slow])))
        .events(monitor.events("second"))
        .layer(stack("shared").layer(Script::new([Step::fail(Kind::ServerError)])));
    let is_well = std::sync::Arc::new(std::sync::OnceLock::new());
    let mended = is_well.clone();
    monitor.depend_on("disk", move || mended.get().is_none().then(|| "full".into()));
    for _ in 0..20 {
        chain.clone().oneshot(()).await.unwrap();
    }
    is_well.set(()).unwrap();

    let page = monitor.status().to_html();
    for words in ["Answering instead: spare.", "95% in 1.5 s", " recovering</h1>"] {
        assert!(page.contains(words), "{words}: {page}");
    }
}
