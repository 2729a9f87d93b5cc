use super::*;

fn reader(page: String, takes: Duration) -> Toolbox {
    let pages = Script::<Refund, String>::new([Step::ok(page).after(takes)]);
    Toolbox::builder()
        .tool(Tool::new("read", "", Effect::Repeatable, pages))
        .build()
        .expect("a valid tool")
}

fn reads_on(messages: &[Value]) -> Value {
    calls("read", &json!({ "order": "A", "dollars": messages.len() }))
}

#[tokio::test(start_paused = true)]
async fn near_any_limit_it_gives_a_last_answer_and_stays_within_the_limit() {
    for (limits, page, limit) in [
        (Run::builder().max_tokens(8_000), 400, Limit::Tokens),
        (Run::builder().max_tokens(3_000), 30_000, Limit::Tokens),
        (Run::builder().max_calls(3), 10, Limit::Calls),
        (Run::builder().max_time(secs(50)), 10, Limit::Time),
    ] {
        let (toolbox, run) = (reader("word ".repeat(page / 5), secs(20)), limits.build().unwrap());
        let end = ask(&Agent::new(model(reads_on).0, toolbox), "Read.", &run).await;
        assert!(
            matches!(end.status, JobStatus::WrappedUp(_, it) if it == limit),
            "{limit:?} {:?}",
            end.status
        );
        assert!(
            end.conversation.len() > 2
                && Some(run.budget().spent(limit)) <= run.budget().limit(limit)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_or_a_row_of_failures_is_wrapped_up_even_with_no_limits() {
    for (tool, limit) in [("read", Limit::Repeats), ("missing", Limit::FailuresInARow)] {
        let again = move |messages: &[Value]| {
            calls(
                tool,
                &json!({ "order": "A", "dollars": if tool == "read" { 0 } else { messages.len() } }),
            )
        };
        let end =
            ask(&Agent::new(model(again).0, reader("page".into(), secs(0))), "Read.", &unlimited())
                .await;
        assert!(
            matches!(end.status, JobStatus::WrappedUp(_, it) if it == limit),
            "{:?}",
            end.status
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_reply_and_a_full_context_do_not_end_a_job() {
    let (model, _) = model(|messages| {
        let too_long = json!({ "status": 400, "error": { "code": "context_length_exceeded", "message": "Too long." } });
        match messages.len() {
            _ if json!(messages).to_string().len() > 12_000 => too_long,
            1 if messages[0]["content"] == "Read." => says(""),
            ..30 => reads_on(messages),
            _ => says("Done."),
        }
    });
    let end =
        ask(&Agent::new(model, reader("word ".repeat(400), secs(0))), "Read.", &unlimited()).await;
    assert_eq!(end.text(), Some("Done."), "{:?}", end.status);
}

#[tokio::test(start_paused = true)]
async fn a_failed_job_keeps_its_conversation_and_goes_on_when_it_is_posted_again() {
    let ((toolbox, bank), store) = (shop(Step::ok("paid"), |it| it), MemoryStore::new());
    let broken = model(|it| if it.len() == 1 { clerk(it) } else { json!({ "status": 401 }) }).0;
    let end =
        ask(&Agent::new(broken, toolbox.clone()).store(store.clone()), "A", &unlimited()).await;
    assert!(
        matches!(&end.status, JobStatus::Failed(it) if it.kind() == Kind::Auth)
            && end.conversation.len() == 3,
        "{end:?}"
    );
    let (mended, requests) = model(clerk);
    let end = ask(&Agent::new(mended, toolbox).store(store), "A", &unlimited()).await;
    assert_eq!((&told(&end)["data"], bank.calls(), count(&requests)), (&json!("paid"), 1, 1));
}

#[tokio::test(start_paused = true)]
async fn jobs_that_share_a_budget_or_think_at_length_each_give_a_last_answer() {
    for (jobs, tokens) in
        [(2, 20), (5, 20), (5, 300), (1, 8_000), (3, 3_000), (8, 1_500), (5, 5_000)]
    {
        let thinks = move |messages: &[Value]| {
            let mut delta = reads_on(messages);
            delta["tokens"] = tokens.into();
            delta
        };
        let agent = Agent::new(model(thinks).0, reader("word ".repeat(300), secs(1)));
        let tenant = tower_belay::Budget::builder().max_tokens(30_000).build().unwrap();
        let finish = async |job: u8| {
            let run = Run::agent().within(&tenant).build().unwrap();
            agent.start(&job.to_string(), "Read.", &run).await.unwrap().end().await.status
        };
        for status in futures_util::future::join_all((0..jobs).map(finish)).await {
            assert!(
                matches!(status, JobStatus::WrappedUp(_, Limit::Tokens)),
                "{jobs} {tokens} {status:?}"
            );
        }
        assert!((15_000..=30_000).contains(&tenant.spent(Limit::Tokens)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_message_is_no_repeat_and_ends_a_loop() {
    let (model, _) = model(|messages| {
        let asked = messages.iter().rposition(|it| it["role"] == "user").unwrap();
        let goes_on = messages[asked]["content"] == "Loop." || asked + 1 == messages.len();
        if goes_on { reads_on(&[]) } else { says("Done.") }
    });
    let agent = Agent::new(model, reader("page".into(), secs(0)));
    for text in ["Loop."].into_iter().chain(["Look."; 6]) {
        let end = agent.send("job", text, &unlimited()).await.unwrap().end().await;
        assert_eq!(end.text(), Some(if text == "Loop." { "So far." } else { "Done." }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_counts_against_the_run_that_it_is_started_in() {
    let agent = Agent::new(model(reads_on).0, reader("word ".repeat(80), secs(0)));
    let tenants = Run::builder().tenant("acme").max_tokens(6_000).build().unwrap();
    let end = tenants.scope(ask(&agent, "Read.", &Run::agent().build().unwrap())).await;
    assert!(matches!(end.status, JobStatus::WrappedUp(_, Limit::Tokens)), "{:?}", end.status);
    assert!((3_000..=6_000).contains(&tenants.budget().spent(Limit::Tokens)));
    Run::builder().tenant("globex").build().unwrap().scope(agent.follow("job")).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn keeping_time_back_cuts_no_effect_short() {
    for limit in 30..45 {
        let (toolbox, _) = shop(Step::ok("paid").after(secs(7)), |it| it);
        let pays_on = |messages: &[Value]| {
            calls("refund", &json!({ "order": "A", "dollars": messages.len() }))
        };
        let run = Run::builder().max_time(secs(limit)).build().unwrap();
        let end = ask(&Agent::new(model(pays_on).0, toolbox), "Pay.", &run).await;
        assert!(
            matches!(end.status, JobStatus::WrappedUp(_, Limit::Time)),
            "{limit} {:?}",
            end.status
        );
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_go_on_sharing_a_budget_after_their_approvals() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|it| it.dollars == 1));
    let pays_on =
        |messages: &[Value]| calls("refund", &json!({ "order": "A", "dollars": messages.len() }));
    let (agent, shared) = (
        Agent::new(model(pays_on).0, toolbox),
        tower_belay::Budget::builder().max_calls(10).build().unwrap(),
    );
    for job in ["a", "b", "c"] {
        let run = Run::agent().max_time(secs(600)).within(&shared).build().unwrap();
        agent.start(job, "Pay.", &run).await.unwrap().end().await;
    }
    tokio::time::sleep(secs(3_600)).await;
    for waiting in agent.waiting().await.unwrap() {
        agent.approve(&waiting.approvals[0], "").await.unwrap();
        agent.follow(&waiting.job).await.unwrap().end().await;
    }
    assert_eq!((bank.calls(), shared.spent(Limit::Calls)), (10, 10));
}

#[tokio::test(start_paused = true)]
async fn a_job_with_no_room_for_any_answer_fails_with_its_own_figures() {
    let agent = Agent::new(model(clerk).0, shop(Step::ok("paid"), |it| it).0);
    let end = ask(&agent, "A", &Run::builder().max_tokens(100).build().unwrap()).await;
    let JobStatus::Failed(failure) = end.status else { panic!("{:?}", end.status) };
    assert!(failure.to_string().contains("0 of 100 spent"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_model_that_repeats_a_call_which_is_done_or_rejected_is_wrapped_up() {
    let again = |_: &[Value]| calls("refund", &json!({ "order": "A", "dollars": 250 }));
    for (is_approved, payments) in [(true, 1), (false, 0)] {
        let (toolbox, bank) = shop(Step::ok("paid"), |it| by_order(it).needs_approval(|_| true));
        let ((model, requests), run) = (model(again), Run::agent().build().unwrap());
        let agent = Agent::new(model, toolbox);
        let JobStatus::Paused(calls) = ask(&agent, "A", &run).await.status else { panic!() };
        match is_approved {
            true => agent.approve(&calls[0], "").await.unwrap(),
            false => agent.reject(&calls[0], "").await.unwrap(),
        }
        let status = agent.follow("job").await.unwrap().end().await.status;
        assert!(matches!(status, JobStatus::WrappedUp(_, Limit::Repeats)), "{status:?}");
        assert_eq!((bank.calls(), count(&requests)), (payments, 6));
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_message_ends_a_row_of_failures() {
    let (toolbox, bank) = shop(Step::fail(Kind::InvalidRequest), |it| it);
    let (agent, run) = (Agent::new(model(clerk).0, toolbox), Run::agent().build().unwrap());
    for order in 0..8 {
        assert_eq!(told(&ask(&agent, &order.to_string(), &run).await)["status"], "failed");
    }
    assert_eq!(bank.calls(), 8);
}
