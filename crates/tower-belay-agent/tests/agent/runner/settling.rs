//! How a job goes on once a person has decided a call or resolved a doubt.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_doubt_stops_the_job_until_it_is_resolved() {
    for (result, payments) in [(Some("by hand"), 1), (None, 2)] {
        let (toolbox, bank) = shop(Step::fail(Kind::Timeout), |it| it);
        let agent = Agent::new(model(clerk).0, toolbox);
        ask(&agent, "A", &unlimited()).await;
        let JobStatus::InDoubt(steps) = ask(&agent, "A", &unlimited()).await.status else {
            panic!()
        };
        assert_eq!((&agent.waiting().await.unwrap()[0].doubts, bank.calls()), (&steps, 1));
        agent.delete("job").await.unwrap_err();
        bank.switch_to([Step::ok("paid")]);
        agent.resolve("job", &steps[0], result).await.unwrap();
        let end = agent.follow("job").await.unwrap().end().await;
        assert_eq!(
            (&told(&end)["data"], bank.calls()),
            (&json!(result.unwrap_or("paid")), payments)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_doubt_is_resolved_as_done_a_further_message_can_ask_for_the_same_action() {
    let (toolbox, bank) = shop(Step::fail(Kind::Timeout), |it| it);
    let (agent, run) = (Agent::new(model(clerk).0, toolbox), unlimited());
    let JobStatus::InDoubt(steps) = ask(&agent, "A", &run).await.status else { panic!() };
    bank.switch_to([Step::ok("paid")]);
    agent.resolve("job", &steps[0], Some("by hand")).await.unwrap();
    assert_eq!(told(&agent.follow("job").await.unwrap().end().await)["data"], "by hand");
    let again = agent.send("job", "A", &run).await.unwrap().end().await;
    assert_eq!((&told(&again)["data"], bank.calls()), (&json!("paid"), 2));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_picked_up_in_an_outage_waits_for_five_minutes() {
    for (outage, status, limits, ends_within) in [
        (200, 503, Run::builder(), 200..240),
        (900, 503, Run::builder(), 265..310),
        (900, 503, Run::builder().max_time(secs(60)), 20..60),
        (900, 401, Run::builder(), 0..5),
    ] {
        let (toolbox, _) = shop(Step::ok("paid"), |it| it.needs_approval(|_| true));
        let worker = |model, store| Agent::new(model, toolbox.clone()).store(store);
        let store = MemoryStore::new();
        let paused =
            ask(&worker(model(clerk).0, store.clone()), "A", &limits.build().unwrap()).await;
        let JobStatus::Paused(calls) = paused.status else { panic!("no pause") };

        let start = tokio::time::Instant::now();
        let (model, requests) = model(move |it| match start.elapsed() < secs(outage) {
            true => json!({ "status": status }),
            false => clerk(it),
        });
        let restarted = worker(model, store);
        restarted.approve(&calls[0], "").await.unwrap();
        let end = restarted.follow("job").await.unwrap().end().await;
        assert_eq!(end.text().is_some(), outage == 200, "{:?}", end.status);
        assert!(ends_within.contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
        assert!(count(&requests) < 80, "{}", count(&requests));
    }
}

#[tokio::test(start_paused = true)]
async fn going_on_after_a_decision_counts_no_earlier_call_as_a_repeat() {
    let (model, _) = model(|messages| match messages.len() {
        place @ ..16 => calls("refund", &json!({ "order": "A", "dollars": place })),
        _ => says("Done."),
    });
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|_| true));
    let (agent, run) = (Agent::new(model, toolbox), Run::agent().build().unwrap());
    let mut end = ask(&agent, "A", &run).await;
    while let JobStatus::Paused(calls) = &end.status {
        agent.approve(&calls[0], "").await.unwrap();
        end = agent.follow("job").await.unwrap().end().await;
    }
    let repeats = run.budget().spent(Limit::Repeats);
    assert_eq!((end.text(), bank.calls(), repeats), (Some("Done."), 8, 0));
}

#[tokio::test(start_paused = true)]
async fn a_changed_call_that_is_resolved_as_done_is_told_as_changed_and_can_be_made_again() {
    let (model, _) = model(|messages| match messages.last().unwrap()["content"].as_str() {
        Some("Again.") => calls("refund", &json!({ "order": "A", "dollars": 150 })),
        _ => clerk(messages),
    });
    let (toolbox, bank) = shop(Step::fail(Kind::Timeout), |it| it.needs_approval(|_| true));
    let (agent, run) = (Agent::new(model, toolbox), unlimited());
    let end = async || agent.follow("job").await.unwrap().end().await;
    let JobStatus::Paused(calls) = ask(&agent, "A", &run).await.status else { panic!() };
    agent.approve_with(&calls[0], json!({ "order": "A", "dollars": 150 }), "Less.").await.unwrap();
    let JobStatus::InDoubt(steps) = end().await.status else { panic!() };
    agent.resolve("job", &steps[0], Some("by hand")).await.unwrap();
    let message = told(&end().await)["message"].to_string();
    assert!(message.contains("150") && message.contains("Less."), "{message}");

    bank.switch_to([Step::ok("paid")]);
    let JobStatus::Paused(calls) = ask(&agent, "Again.", &run).await.status else { panic!() };
    agent.approve(&calls[0], "").await.unwrap();
    assert_eq!((&told(&end().await)["data"], bank.calls()), (&json!("paid"), 2));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_resolved_as_done_counts_as_a_success_and_as_a_repeat() {
    for (is_a_loop, payments) in [(false, 8), (true, 4)] {
        let (model, _) = model(move |messages| match messages.len() {
            place @ ..16 => {
                let dollars = if is_a_loop { 0 } else { place };
                calls("refund", &json!({ "order": "A", "dollars": dollars }))
            }
            _ => says("Done."),
        });
        let (toolbox, bank) = shop(Step::fail(Kind::Timeout), |it| it);
        let agent = Agent::new(model, toolbox);
        let mut status = ask(&agent, "A", &Run::agent().build().unwrap()).await.status;
        while let JobStatus::InDoubt(steps) = status {
            agent.resolve("job", &steps[0], Some("paid")).await.unwrap();
            status = agent.follow("job").await.unwrap().end().await.status;
        }
        let has_looped = matches!(status, JobStatus::WrappedUp(_, Limit::Repeats));
        assert_eq!((has_looped, bank.calls()), (is_a_loop, payments), "{status:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_turns_later_effects_wait_for_one_that_is_in_doubt() {
    let (model, _) = model(|messages| {
        let call = |index: usize, order| {
            let arguments = json!({ "order": order, "dollars": 1 }).to_string();
            json!({ "index": index, "id": order, "function": { "name": "refund", "arguments": arguments } })
        };
        match messages.len() {
            1 => json!({ "tool_calls": [call(0, "A"), call(1, "B")] }),
            _ => says("Done."),
        }
    });
    let (toolbox, bank) = shop(Step::fail(Kind::Timeout), |it| it);
    let agent = Agent::new(model, toolbox);
    let JobStatus::InDoubt(steps) = ask(&agent, "Go.", &unlimited()).await.status else { panic!() };
    bank.switch_to([Step::ok("paid")]);
    agent.resolve("job", &steps[0], None::<()>).await.unwrap();
    assert_eq!(agent.follow("job").await.unwrap().end().await.text(), Some("Done."));
    assert_eq!(Vec::from_iter(bank.requests().into_iter().map(|it| it.order)), ["A", "A", "B"]);
}
