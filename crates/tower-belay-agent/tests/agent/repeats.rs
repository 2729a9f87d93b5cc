//! Which calls count as a loop.

use futures_util::stream;
use tower_belay_agent::{Batch, Tool};

use crate::effects::{Bank, refund};
use crate::*;

fn shop_with_a_ledger() -> Toolbox {
    let tool = |name, effect| Tool::new(name, "", effect, Bank::new([Step::ok("fine")]));
    let tools = Toolbox::builder().tool(tool("refund", Effect::Once));
    tools.tool(tool("check", Effect::Repeatable)).build().expect("valid tools")
}

fn check() -> ToolCall {
    ToolCall::new("check", "check", json!({ "order": "all", "dollars": 0 }))
}

#[tokio::test]
async fn a_read_after_each_new_effect_is_no_loop_but_one_after_the_same_effects_is() {
    for (different_effects, limit) in [(10, None), (2, Some(Limit::Repeats))] {
        let (toolbox, run) = (shop_with_a_ledger(), Run::agent().build().unwrap());
        let calls = (0..10).flat_map(|it| [refund("A", it % different_effects), check()]);
        let results = run.scope(toolbox.turn(calls)).await;
        assert_eq!(results.iter().find_map(ToolResult::limit), limit);
    }
}

#[tokio::test]
async fn each_item_of_a_batch_has_its_own_repeats() {
    for (reads, limit) in [(1, None), (5, Some(Limit::Repeats))] {
        let (toolbox, run) = (shop_with_a_ledger(), Run::agent().build().unwrap());
        let work = async |()| {
            let mut met = None;
            for _ in 0..reads {
                met = met.or(toolbox.turn([check()]).await[0].limit());
            }
            Ok(Outcome::from(met))
        };
        let batch =
            Batch::new(Effect::Repeatable).run(stream::iter((0..8).map(|it| (it, ()))), work);
        let report = run.scope(batch).await.unwrap();
        assert_eq!(report.items.iter().find_map(|it| *it.value()?), limit);
    }
}
