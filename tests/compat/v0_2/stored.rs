use std::sync::atomic::{AtomicU32, Ordering};

use tower::BoxError;
use tower_belay::{Effect, Failure, Limit, Run};
use tower_belay_agent::checkpoint::{self, Checkpoint, SqliteStore};
use tower_belay_agent::{Status, Tool, ToolCall, Toolbox, Turn};
use tower_belay_fleet::{LocalBudgets, Period};

#[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: String,
    dollars: u32,
}

/// In the file, A was paid, B's reply was lost, C was rejected, and D waits for approval.
#[tokio::test]
async fn a_paused_conversation_resumes() -> Result<(), BoxError> {
    static PAID: AtomicU32 = AtomicU32::new(0);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("copy.db");
    std::fs::write(&path, include_bytes!("approvals.db"))?;
    let store = SqliteStore::open(path).await?;

    let steps = checkpoint::inspect(&store, "ticket").await?;
    let in_doubt: Vec<_> = steps.iter().filter(|it| it.in_doubt).map(|it| &it.name).collect();
    assert_eq!(in_doubt, ["effect/refund/B/0"]);
    assert!(!checkpoint::delete_unless_in_doubt(&store, "ticket").await?);

    let waiting = checkpoint::awaiting_approval(&store).await?;
    assert_eq!(waiting.iter().map(|it| it.call.id()).collect::<Vec<_>>(), ["D"]);
    waiting[0].approve(&store, "Approved.").await?;

    let pay = async |refund: Refund| {
        PAID.fetch_add(refund.dollars, Ordering::Relaxed);
        Ok::<_, Failure>("paid now")
    };
    let refund = Tool::from_fn("refund", "Refunds an order.", Effect::Once, pay)
        .same_effect(|refund| refund.order.clone())
        .needs_approval(|refund| refund.dollars > 100);
    let toolbox = Toolbox::builder().tool(refund).build()?;
    let calls = [("A", 10), ("B", 20), ("C", 300), ("D", 400)].map(|(order, dollars)| {
        ToolCall::new(order, "refund", format!(r#"{{"order": "{order}", "dollars": {dollars}}}"#))
    });
    let checkpoint = Checkpoint::open(store, "ticket", &Run::agent().build()?).await?;
    let Turn::Done(results) = toolbox.turn_in(&checkpoint, "turn 1", calls).await? else {
        return Err("the turn is still paused".into());
    };

    let statuses: Vec<_> = results.iter().map(|it| it.status()).collect();
    assert_eq!(statuses, [Status::Succeeded, Status::InDoubt, Status::Failed, Status::Succeeded]);
    assert_eq!(serde_json::to_value(&results[0])?["data"], "paid then");
    assert_eq!(PAID.load(Ordering::Relaxed), 400);
    Ok(())
}

#[test]
fn a_state_file_keeps_its_spending() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("copy.json");
    std::fs::write(&path, include_bytes!("spend.json"))?;
    let budgets = LocalBudgets::open(path)?;
    let budget = budgets.budget("acme", Period::Forever).max_tokens(1_000).build()?;
    assert_eq!([Limit::Calls, Limit::Tokens, Limit::Money].map(|it| budget.spent(it)), [1, 30, 50]);
    budgets.save()?;
    assert_eq!(budgets.trouble(), None);
    Ok(())
}
