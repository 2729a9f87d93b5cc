//! Checks the runs that 0.2.0 wrote to `ticket.db`, `redis.rdb` and `postgres.sql`.
//!
//! In `ticket`, two equal mails were sent. Then A was paid, B's reply was lost, C was rejected, and D
//! waits for approval. A keyed step was cut off. `finished` was finished with a step in doubt.

use tower::BoxError;
use tower_belay::{Effect, Limit, Run};
use tower_belay_agent::checkpoint::{self, Checkpoint, Store};
use tower_belay_agent::{Status, Tool, ToolCall, Toolbox, Turn};
use tower_belay_test::{Script, Step};

type Arguments = serde_json::Map<String, serde_json::Value>;

pub(crate) async fn opens_whole(store: impl Store + Clone) -> Result<(), BoxError> {
    let backend = Script::<Arguments, &str>::new([Step::ok("now")]);
    let refund = Tool::new("refund", "", Effect::Once, backend.clone());
    let refund = refund.same_effect(|it| it["order"].as_str().unwrap_or_default().into());
    let mail = Tool::new("mail", "", Effect::Once, backend.clone());
    // The rule that asked for the approvals is gone.
    let toolbox = Toolbox::builder().tool(refund).tool(mail).build()?;

    let run = Run::agent().build()?;
    let ticket = Checkpoint::open(store.clone(), "ticket", &run).await?;
    assert_eq!(
        (ticket.in_doubt().await?, run.budget().spent(Limit::Calls)),
        (vec!["effect/refund/B/0".into()], 4)
    );
    let take = async |name, calls: Vec<ToolCall>| {
        Ok::<_, BoxError>(match toolbox.turn_in(&ticket, name, calls).await? {
            Turn::Done(results) => Vec::from_iter(results.iter().map(|it| it.status())),
            _ => Vec::new(),
        })
    };
    let mail = |text: &str| vec![ToolCall::new("new", "mail", format!(r#"{{"text": "{text}"}}"#))];
    assert_eq!(take("mail 1", mail("hi")).await?, [Status::Succeeded]);
    assert_eq!(take("mail 2", mail("hello")).await?, [Status::Degraded]);
    let refunds = [("A", 10), ("B", 20), ("C", 300), ("D", 400)].map(|(order, dollars)| {
        ToolCall::new("new", "refund", format!(r#"{{"order": "{order}", "dollars": {dollars}}}"#))
    });
    assert_eq!((take("turn 1", refunds.to_vec()).await?, backend.calls()), (vec![], 0));

    let [waiting] = &checkpoint::awaiting_approval(&store).await?[..] else {
        return Err("not one approval".into());
    };
    waiting.approve(&store, "").await?;
    ticket.resolve("effect/refund/B/0", None::<()>).await?;
    let statuses = [Status::Succeeded, Status::Succeeded, Status::Failed, Status::Succeeded];
    assert_eq!(take("turn 1", refunds.to_vec()).await?, statuses);
    assert_eq!(Vec::from_iter(backend.requests().iter().map(|it| it["order"].clone())), ["B", "D"]);

    let key = async { Ok(Checkpoint::key().map(|it| it.to_string()).into()) };
    let key: Option<String> =
        ticket.step("charge", "card", Effect::keyed("second key"), key).await?.value;
    assert_eq!(key.as_deref(), Some("first key"));
    let finished = Checkpoint::open(store, "finished", &Run::builder().build()?).await?;
    assert_eq!(finished.in_doubt().await?, ["pay"]);
    Ok(())
}
