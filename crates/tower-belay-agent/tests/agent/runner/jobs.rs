use tower_belay::Budget;
use tower_belay::budget::KeyedBudgets;
use tower_belay_agent::checkpoint::conformance;
use tower_belay_agent::{LastGood, Message, ToolContext};
use tower_belay_test::{CrashingStore, Effects, crash_at_every_write};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_job_is_answered_once_and_a_further_message_continues_it() {
    let ((toolbox, bank), (model, requests)) = (shop(Step::ok("paid"), |it| it), model(clerk));
    let (agent, run) = (Agent::new(model, toolbox).system("Be kind."), unlimited());
    drop(agent.start("job", "A", &run).await.unwrap());
    agent.start("job", "B", &run).await.unwrap_err();
    for mut updates in
        [agent.follow("job").await.unwrap(), agent.start("job", "A", &run).await.unwrap()]
    {
        assert!(matches!(updates.next().await, Some(Update::Call(_))));
        assert!(matches!(updates.next().await, Some(Update::Result(_))));
        assert!(matches!(updates.next().await, Some(Update::Text(_))));
        assert_eq!(told(&updates.end().await)["data"], "paid");
    }
    assert_eq!((ask(&agent, "A", &run).await.conversation.len(), count(&requests)), (4, 2));
    assert_eq!((ask(&agent, "B", &run).await.conversation.len(), bank.calls()), (8, 2));
    ask(&agent, "A", &run).await;
    assert_eq!(
        (bank.calls(), &requests.lock().unwrap()[3]["messages"][0]["content"]),
        (2, &json!("Be kind."))
    );
    agent.send("job", "B", &run).await.unwrap().end().await;
    assert_eq!(bank.calls(), 3);

    agent.start("job", "B", &Run::builder().tenant("globex").build().unwrap()).await.unwrap_err();
    agent.clone().named("other").follow("job").await.unwrap_err();
    agent.delete("job").await.unwrap();
    agent.follow("job").await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn another_worker_goes_on_after_an_approval_with_the_tenant_the_context_and_the_spending() {
    let (store, (model, requests)) = (MemoryStore::new(), model(clerk));
    let worker = || {
        let pay = async |refund: Refund| {
            let it = ToolContext::current();
            let run = Run::current().unwrap();
            let most = run.budgets().filter_map(|it| it.limit(Limit::Tokens)).min();
            let spent = run.budgets().any(|it| it.spent(Limit::Tokens) > 0);
            Ok::<_, Failure>(json!([
                refund.dollars,
                it.tenant,
                it.job,
                it.call_id,
                it.idempotency_key,
                it.value::<u8>().ok(),
                most,
                spent
            ]))
        };
        let refund =
            Tool::from_fn("refund", "", Effect::keyed("key"), pay).needs_approval(|_| true);
        Agent::new(model.clone(), Toolbox::builder().tool(refund).build().unwrap())
            .store(store.clone())
    };
    let tenants = KeyedBudgets::new(Budget::builder().max_tokens(9_000), secs(86_400), 9).unwrap();
    let run = Run::agent().within(&tenants.get("acme").unwrap()).build().unwrap();
    let end =
        worker().start("job", Message::new("A").context(json!(7)), &run).await.unwrap().end().await;
    let JobStatus::Paused(waiting) = end.status else { panic!("{end:?}") };

    let second = worker();
    second.recover().await.unwrap();
    assert_eq!(second.waiting().await.unwrap()[0].approvals.len(), 1);
    waiting[0].approve_with(&store, json!({ "order": "A", "dollars": 20 }), "").await.unwrap();
    tokio::time::sleep(secs(5)).await;
    assert_eq!((count(&requests), second.waiting().await.unwrap().len()), (2, 0));
    let told = told(&second.follow("job").await.unwrap().end().await);
    assert_eq!(told["data"], json!([20, "acme", "job", "c", "key", 7, 9_000, true]));
    assert!(told["message"].as_str().unwrap().contains(r#""dollars":20"#));
}

#[tokio::test(start_paused = true)]
async fn an_approval_that_has_expired_or_is_changed_to_another_effect_runs_nothing() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| by_order(it).needs_approval(|_| true));
    let store = MemoryStore::new();
    let agent = Agent::new(model(clerk).0, toolbox).store(store.clone());
    let JobStatus::Paused(waiting) = ask(&agent, "A", &unlimited()).await.status else { panic!() };
    for arguments in [json!({ "order": "B", "dollars": 1 }), json!({ "order": "A" })] {
        agent.approve_with(&waiting[0], arguments, "").await.unwrap_err();
    }
    waiting[0].approve_with(&store, json!({ "order": "B", "dollars": 1 }), "").await.unwrap();
    assert_eq!(told(&ask(&agent, "A", &unlimited()).await)["status"], "failed");

    let refund = Tool::new("refund", "", Effect::Once, bank.clone()).needs_approval(|_| true);
    let toolbox = Toolbox::builder().tool(refund).approvals_expire_after(secs(0)).build().unwrap();
    let told = told(&ask(&Agent::new(model(clerk).0, toolbox), "A", &unlimited()).await);
    assert!(
        told["message"].as_str().unwrap().contains("has run out") && bank.calls() == 0,
        "{told}"
    );
}

#[tokio::test(start_paused = true)]
async fn crashed_at_any_write_it_repeats_no_effect_and_the_helper_notices_a_tool_that_does() {
    for (effect, repeats) in [(Effect::Once, 0), (Effect::Repeatable, 1)] {
        let process = async |store: CrashingStore, effects: Effects| {
            let done = effects.clone();
            let pay = move |it: Refund| {
                done.record(it.order);
                std::future::ready(Ok::<_, Failure>(()))
            };
            let refund = Tool::from_fn("refund", "", effect.clone(), pay).needs_approval(|_| true);
            let agent =
                Agent::new(model(clerk).0, Toolbox::builder().tool(refund).build()?).store(store);
            loop {
                match agent.start("job", "A", &unlimited()).await?.end().await.status {
                    JobStatus::Paused(calls) => agent.approve(&calls[0], "").await?,
                    JobStatus::InDoubt(steps) => {
                        agent.resolve("job", &steps[0], effects.all().first()).await?
                    }
                    status => {
                        return (matches!(status, JobStatus::Answered(_))
                            && !effects.all().is_empty())
                        .then_some(())
                        .ok_or(format!("{status:?}").into());
                    }
                }
            }
        };
        let report = crash_at_every_write(process).await.unwrap();
        assert!(report.crashes > 20 && report.repeated.len() == repeats, "{report:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_tenant_is_not_served_anothers_cached_answer() {
    let bank = Script::<Refund, &str>::new([Step::ok("secret"), Step::fail(Kind::Auth)]);
    let tool = Tool::new("look", "", Effect::Repeatable, bank).or_recall(LastGood::new(
        9,
        secs(60),
        |_| String::new(),
    ));
    let toolbox = Toolbox::builder().tool(tool).build().unwrap();
    for (tenant, status) in
        [("a", Status::Succeeded), ("b", Status::Failed), ("a", Status::Degraded)]
    {
        let run = Run::builder().tenant(tenant).build().unwrap();
        assert_eq!(
            call(&toolbox, &run, "look", json!({ "order": "A", "dollars": 1 })).await.status(),
            status
        );
    }
}

#[tokio::test]
async fn the_store_in_memory_conforms() {
    conformance(MemoryStore::new()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_follower_of_a_job_that_is_deleted_gets_an_end() {
    let ((toolbox, _), store) = (shop(Step::ok("paid"), |it| it), MemoryStore::new());
    let [here, there] =
        [(); 2].map(|()| Agent::new(model(clerk).0, toolbox.clone()).store(store.clone()));
    let first = here.start("job", "A", &unlimited()).await.unwrap();
    let (near, far) = (here.follow("job").await.unwrap(), there.follow("job").await.unwrap());
    first.end().await;
    here.delete("job").await.unwrap();
    assert!(near.end().await.text().is_some());
    assert!(matches!(far.end().await.status, JobStatus::Failed(_)));
}

#[tokio::test(start_paused = true)]
async fn a_follower_on_another_worker_stops_at_the_answer_to_its_own_message() {
    let ((toolbox, _), store) = (shop(Step::ok("paid"), |it| it), MemoryStore::new());
    let [here, there] =
        [(); 2].map(|()| Agent::new(model(clerk).0, toolbox.clone()).store(store.clone()));
    let first = here.start("job", "A", &unlimited()).await.unwrap();
    let far = there.follow("job").await.unwrap();
    first.end().await;
    assert_eq!(ask(&here, "B", &unlimited()).await.conversation.len(), 8);
    assert_eq!(far.end().await.conversation.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn jobs_that_share_a_run_do_not_take_each_others_calls_for_repeats() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it);
    let (agent, run) = (Agent::new(model(clerk).0, toolbox), Run::agent().build().unwrap());
    let finish =
        async |job: u8| agent.start(&job.to_string(), "A", &run).await.unwrap().end().await;
    futures_util::future::join_all((0..8).map(finish)).await;
    assert_eq!(bank.calls(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_finding_that_is_sent_twice_does_not_settle_the_next_doubt() {
    let (toolbox, bank) = shop(Step::fail(Kind::Timeout), by_order);
    let agent = Agent::new(model(clerk).0, toolbox);
    let (mut status, mut settled) = (ask(&agent, "A", &unlimited()).await.status, Vec::new());
    for sent in 1..6 {
        let JobStatus::InDoubt(doubts) = status else { panic!("{status:?}") };
        for earlier in &settled {
            agent.resolve("job", String::as_str(earlier), None::<()>).await.unwrap_err();
        }
        assert_eq!((bank.calls(), &agent.waiting().await.unwrap()[0].doubts), (sent, &doubts));
        agent.resolve("job", &doubts[0], None::<()>).await.unwrap();
        settled.extend(doubts);
        status = agent.follow("job").await.unwrap().end().await.status;
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_with_a_deadline_is_still_charged_after_an_approval_and_its_time_does_not_matter() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|_| true));
    let (agent, run) = (Agent::new(model(clerk).0, toolbox), Run::builder().max_time(secs(60)));
    let run = run.build().unwrap();
    let JobStatus::Paused(calls) = ask(&agent, "A", &run).await.status else { panic!("no pause") };
    let before = run.budget().spent(tower_belay::Limit::Tokens);
    tokio::time::sleep(secs(100)).await;
    agent.approve(&calls[0], "").await.unwrap();
    assert!(agent.follow("job").await.unwrap().end().await.text().is_some());
    assert!(run.budget().spent(tower_belay::Limit::Tokens) > 2 * before && bank.calls() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_message_with_an_id_is_known_however_late_it_comes_again() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it);
    let agent = Agent::new(model(clerk).0, toolbox);
    for (id, order, paid) in
        [("1", "A", 1), ("2", "B", 2), ("3", "C", 3), ("2", "B", 3), ("4", "C", 4)]
    {
        let end = agent.start("job", Message::new(order).id(id), &unlimited()).await.unwrap().end();
        assert_eq!(
            (end.await.conversation.len(), bank.calls()),
            (4 * id.parse::<usize>().unwrap(), paid)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_decision_that_comes_while_the_job_is_stopping_has_it_go_on() {
    let call = |index: u8| {
        let function = json!({ "name": "refund", "arguments": json!({ "order": index.to_string(), "dollars": 5 }).to_string() });
        json!({ "index": index, "id": index.to_string(), "function": function })
    };
    let reply = move |messages: &[Value]| match messages.len() {
        1 => json!({ "tool_calls": [call(0), call(1)] }),
        _ => says("Done."),
    };
    for (gap, is_followed) in (0..20).flat_map(|it| [(it, true), (it, false)]) {
        let (toolbox, bank) = shop(Step::ok("paid"), |it| by_order(it).needs_approval(|_| true));
        let agent = Agent::new(model(reply).0, toolbox).store(crate::server::Server::default());
        let JobStatus::Paused(calls) = ask(&agent, "Go.", &unlimited()).await.status else {
            panic!("no pause")
        };
        agent.approve(&calls[0], "").await.unwrap();
        tokio::time::sleep(Duration::from_millis(gap)).await;
        agent.approve(&calls[1], "").await.unwrap();
        match is_followed {
            true => {
                assert_eq!(agent.follow("job").await.unwrap().end().await.text(), Some("Done."))
            }
            false => tokio::time::sleep(secs(10)).await,
        }
        assert_eq!(bank.calls(), 2, "{gap}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_emptied_under_a_job_does_not_end_its_followers_updates() {
    use tower_belay_agent::checkpoint::Store;

    let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|_| true));
    let store = crate::server::Server::default();
    let agent = Agent::new(model(clerk).0, toolbox).store(store.clone());
    let JobStatus::Paused(calls) = ask(&agent, "A", &unlimited()).await.status else {
        panic!("no pause")
    };
    calls[0].approve(&store, "").await.unwrap();
    let lose = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        store.clear("job").await.unwrap();
    };
    let (end, ()) = tokio::join!(agent.follow("job").await.unwrap().end(), lose);
    assert!(end.text().is_some() && bank.calls() == 1, "{:?}", end.status);
}

#[test]
fn a_job_that_keeps_killing_its_process_is_picked_up_ever_later() {
    let store = MemoryStore::new();
    // Each process ends as the tool begins.
    let seconds_lived = |is_first: bool| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            // Each runtime's clock starts afresh, and must not be behind the rows of the first.
            tokio::time::sleep(secs(if is_first { 0 } else { 2 })).await;
            let (crash, start) =
                (Arc::new(tokio::sync::Notify::new()), tokio::time::Instant::now());
            let crashing = crash.clone();
            let read = move |_: Refund| {
                crashing.notify_one();
                std::future::pending::<Result<(), Failure>>()
            };
            let toolbox =
                Toolbox::builder().tool(Tool::from_fn("refund", "", Effect::Repeatable, read));
            let agent = Agent::new(model(clerk).0, toolbox.build().unwrap()).store(store.clone());
            agent.recover().await.unwrap();
            if is_first {
                drop(agent.start("job", "A", &unlimited()).await.unwrap());
            }
            crash.notified().await;
            start.elapsed().as_secs_f64()
        })
    };
    seconds_lived(true);
    for longest in [0, 0, 0, 0, 0, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900].map(f64::from) {
        let lived = seconds_lived(false);
        assert!((longest / 2.0..longest + 0.01).contains(&lived), "{lived} s, not {longest}");
    }
}
