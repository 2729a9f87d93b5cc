//! Calls whose end was not what their caller first saw.

use crate::*;

#[tokio::test(start_paused = true)]
async fn a_doubtful_effect_is_counted_listed_and_alerted_and_never_called_recovered() {
    let scene = Scene::new(Monitor::builder());
    let stack = Stack::new(Effect::Once).events(scene.monitor.events("refund")).named("bank");
    let pay = stack.layer(Script::<(), ()>::new([Step::fail(Kind::Timeout), Step::hang()]));
    pay.clone().oneshot(()).await.unwrap_err();
    sleep(secs(2)).await;
    assert_eq!(scene.told(), [(NoticeKind::Alert, Cause::InDoubt)]);

    tokio::time::timeout(secs(1), pay.oneshot(())).await.unwrap_err();
    sleep(secs(3_600)).await;
    assert_eq!(scene.told()[1..], [(NoticeKind::Reminder, Cause::InDoubt)]);
    assert!(scene.notices.all()[1].text.contains("2 so far"));
    let (status, metrics) = (scene.monitor.status(), scene.monitor.metrics().unwrap());
    assert_eq!((status.in_doubt.len(), status.incidents.len()), (2, 0));
    assert!(status.to_html().contains("bank: failed: it was cancelled in flight"));
    assert_eq!(metric(&metrics, r#"belay_in_doubt_total{tool="refund"}"#), 2.0);
}

#[tokio::test]
async fn a_stream_that_is_cut_after_its_200_shows_as_a_failure() {
    let begun = Reply::chat_stream().text("Oslo").pause(Duration::from_millis(20));
    let llm = Provider::new([begun.clone().finish("stop"), begun.then_hang_up()]).await.unwrap();
    let monitor = Monitor::builder().prometheus().start().unwrap();
    let upstream = Upstream::new("llm", Dialect::openai()).events(monitor.events("chat"));
    let client = ClientLayer::new(upstream).layer(Reqwest::new().unwrap());
    for is_whole in [true, false] {
        let request = http::Request::post(llm.url("/v1/chat/completions"));
        let response = client.send(request.body(r#"{"stream":true}"#.to_owned()).unwrap()).await;
        assert_eq!(response.unwrap().into_body().bytes().await.is_ok(), is_whole);
    }
    assert_eq!(monitor.status().tools[0].failure_rate, Some(0.5));
    assert_eq!(metric(&monitor.metrics().unwrap(), r#"belay_streams_cut_total{tool="chat"}"#), 1.0);
}
