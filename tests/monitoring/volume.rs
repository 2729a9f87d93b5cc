//! Logs, spans and labels stay small, however much goes wrong.

use tracing::Level;

use crate::*;

#[tokio::test(start_paused = true)]
async fn a_hundred_thousand_failures_make_under_twenty_lines_with_the_count_intact() {
    let (scene, (lines, _guard)) =
        (Scene::new(Monitor::builder()), log(Level::INFO, FmtSpan::NONE));
    let failure = Failure::new(Kind::ServerError).with_message("the disk is on fire");
    let stack = Stack::new(Effect::Repeatable)
        .retry(RetryPolicy::never())
        .breaker(tower_belay::BreakerPolicy::default())
        .events(scene.monitor.events("ocr"));
    let ocr = stack.named("ocr").layer(Script::<(), ()>::new([Step::fail(failure)]));
    for number in 0..100_000 {
        ocr.clone().oneshot(()).await.unwrap_err();
        if number % 1_000 == 0 {
            sleep(secs(80)).await;
        }
    }
    scene.monitor.shutdown(PATIENCE).await;

    let lines = lines.all();
    let count =
        |line: &String| line.split_once("repeats=").map_or(1, |(_, it)| it.trim().parse().unwrap());
    let counted: u64 = lines.iter().filter(|line| line.contains("digest")).map(count).sum();
    assert!(lines.len() < 20 && counted == 100_000, "{counted}: {lines:#?}");
    assert!(lines[0].contains("the disk is on fire"));
}

#[tokio::test(start_paused = true)]
async fn labels_are_bounded_and_an_open_breaker_is_not_forgotten() {
    let scene = Scene::new(Monitor::builder());
    scene.live(5, Step::fail(Kind::ServerError)).await;
    let keyed =
        Stack::new(Effect::Once).keyed(1_000, u32::to_string).events(scene.monitor.events("fetch"));
    let fetch = keyed.named("web").layer(Script::new([Step::ok(())]));
    let mut series = Vec::new();
    for number in 0..4_000_u32 {
        fetch.clone().oneshot(number).await.unwrap();
        let tool = if number % 2 == 0 { number.to_string() } else { "search".into() };
        let stack =
            Stack::new(Effect::Once).events(scene.monitor.events(&tool)).named(number.to_string());
        stack.layer(Script::new([Step::ok(())])).oneshot(()).await.unwrap();
        if number % 2_000 == 1_999 {
            series.push(scene.monitor.metrics().unwrap().lines().count());
        }
    }
    assert_eq!(series[0], series[1]);
    let state = r#"belay_breaker_state{tool="search",backend="web"}"#;
    assert_eq!(metric(&scene.monitor.metrics().unwrap(), state), 2.0);
}

#[tokio::test(start_paused = true)]
async fn each_call_and_attempt_has_a_span_with_no_payload_but_the_description() {
    let (lines, _guard) = log(Level::INFO, FmtSpan::CLOSE);
    let events = tower_belay::Events::new().tool("search");
    let meter = Meter::tokens(|_| Usage::new(99, 0), |_| Some(Usage::new(7, 3)));
    let web = Stack::new(Effect::Repeatable).meter(meter).named("web");
    let chain = FallbackLayer::new(Effect::Repeatable, "web")
        .describe(|it: &&str| format!("{} bytes", it.len()));
    let search = (BudgetLayer::new(), chain.events(events), web)
        .layer(Script::new([Step::fail(Kind::Timeout), Step::ok("answer")]));
    Run::builder().build().unwrap().scope(search.oneshot("private")).await.unwrap();

    let [failed, succeeded, call, run] = &lines.all()[..] else { panic!("{:#?}", lines.all()) };
    assert!(call.contains("run:call{") && !run.contains("call{"), "{call}\n{run}");
    for (line, fields) in [
        (
            failed,
            [
                "gen_ai.operation.name=\"execute_tool\" gen_ai.tool.name=\"search\"",
                "belay.attempt=1",
                "error.type=\"timeout\"",
            ],
        ),
        (
            succeeded,
            [
                "service.peer.name=\"web\" peer.service=\"web\"",
                "belay.attempt=2",
                "gen_ai.usage.input_tokens=7",
            ],
        ),
        (call, ["call{", "belay.description=\"7 bytes\"", "belay.source=\"web\""]),
    ] {
        assert!(fields.iter().all(|field| line.contains(field)), "{line}");
        assert!(!line.contains("private") && !line.contains("answer"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_models_span_is_no_tools_and_stays_in_its_run_on_another_task() {
    let (lines, _guard) = log(Level::INFO, FmtSpan::CLOSE);
    let model = Stack::llm(Effect::Repeatable).events(tower_belay::Events::new().tool("smart"));
    let model = model.named("gpt").layer(Script::new([Step::ok("answer")]));
    let work = async { tokio::spawn(Run::carry(model.oneshot("question"))).await };
    Run::builder().build().unwrap().scope(work).await.unwrap().unwrap();

    let lines = lines.all().concat();
    assert!(lines.contains("run:call{") && lines.contains("operation.name=\"chat\""), "{lines}");
    assert!(!lines.contains("tool"), "{lines}");
}
