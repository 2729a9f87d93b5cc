//! The toolbox's MCP client, against a server that writes raw JSON.

use std::sync::{Arc, Mutex};

use rmcp::service::RunningService;
use rmcp::{RoleClient, ServiceExt as _};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tower_belay_agent::{Format, McpServer};

use crate::*;

struct Connected {
    tools: Arc<Mutex<Value>>,
    client: RunningService<RoleClient, ()>,
}

/// `answer` gives the lines for a request, which come 20 s apart. The last is its response.
async fn connect(names: &[&str], answer: fn(&Value) -> Vec<Value>) -> Connected {
    let tools = names.iter().map(|name| json!({ "name": name, "inputSchema": {} }));
    let (tools, (near, far)) =
        (Arc::new(Mutex::new(Value::from_iter(tools))), tokio::io::duplex(65_536));
    let (listed, (input, mut output)) = (tools.clone(), tokio::io::split(far));
    tokio::spawn(async move {
        let mut input = BufReader::new(input).lines();
        while let Ok(Some(line)) = input.next_line().await {
            let request: Value = serde_json::from_str(&line).expect("JSON");
            let capabilities = json!({ "tools": { "listChanged": true } });
            let mut lines = match request["method"].as_str() {
                _ if request["id"].is_null() => continue,
                Some("initialize") => vec![json!({ "result": {
                    "protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": { "name": "", "version": "" },
                } })],
                Some("tools/list") => {
                    vec![json!({ "result": { "tools": *listed.lock().expect("no panic") } })]
                }
                _ => answer(&request),
            };
            lines.last_mut().expect("a response")["id"] = request["id"].clone();
            for (at, mut line) in lines.into_iter().enumerate() {
                tokio::time::sleep(secs(20) * u32::from(at > 0)).await;
                line["jsonrpc"] = "2.0".into();
                _ = output.write_all(format!("{line}\n").as_bytes()).await;
            }
        }
    });
    Connected { tools, client: ().serve(near).await.expect("a client") }
}

impl Connected {
    async fn import(&self) -> McpServer {
        McpServer::import("local", self.client.peer()).await.expect("its tools")
    }

    async fn toolbox(&self) -> Toolbox {
        Toolbox::builder().mcp(self.import().await).build().expect("valid tools")
    }
}

fn text(text: &Value) -> Value {
    json!({ "content": [{ "type": "text", "text": text }] })
}

fn own_name(request: &Value) -> Vec<Value> {
    vec![json!({ "result": text(&request["params"]["name"]) })]
}

fn offered(toolbox: &Toolbox) -> Vec<String> {
    let name = |it: &Value| it["name"].as_str().expect("a name").into();
    toolbox.definitions(Format::Mcp).iter().map(name).collect()
}

#[tokio::test(start_paused = true)]
async fn every_tool_is_offered_whatever_its_name_or_schema() {
    let (long, longer) = ("x".repeat(70), "x".repeat(128));
    let names = ["a.b", "a_b", "查询", "删除", &long, &longer, "c.d"];
    let mcp = connect(&names, own_name).await;
    mcp.tools.lock().unwrap()[6]["inputSchema"] = json!({ "$ref": "https://example.org/schema" });
    let toolbox = mcp.toolbox().await;
    assert_eq!(offered(&toolbox).len(), names.len());
    for (offered, name) in offered(&toolbox).iter().zip(names) {
        assert_eq!(call(&toolbox, &unlimited(), offered, "").await.data(), Some(&json!(name)));
    }
    assert_eq!([&offered(&toolbox)[1], &offered(&toolbox)[6]], ["a_b", "c_d"]);
}

#[tokio::test(start_paused = true)]
async fn the_toolbox_follows_a_list_that_changes() {
    let mcp = connect(&["old"], own_name).await;
    let toolbox = mcp.toolbox().await;
    mcp.tools.lock().unwrap()[0]["name"] = "new".into();
    call(&toolbox, &unlimited(), "old", "").await;
    assert_eq!(offered(&toolbox), ["new"]);
    mcp.tools.lock().unwrap()[0]["name"] = "newer".into();
    assert_eq!(call(&toolbox, &unlimited(), "newer", "").await.status(), Status::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn a_call_goes_on_through_progress_a_further_round_and_a_task() {
    let mcp = connect(&["pay"], |request| {
        let token = &request["params"]["_meta"]["progressToken"];
        let progress = json!({ "method": "notifications/progress", "params": { "progressToken": token, "progress": 1 } });
        let mut task = json!({ "resultType": "task", "taskId": "t", "status": "working", "createdAt": "", "lastUpdatedAt": "", "ttlMs": null });
        match (request["method"].as_str(), request["params"]["requestState"].as_str()) {
            (Some("tasks/get"), _) => {
                (task["resultType"], task["status"]) = (json!("complete"), json!("completed"));
                task["result"] = text(&json!("paid"));
                vec![json!({ "result": task })]
            }
            (_, Some("half")) => vec![json!({ "result": task })],
            _ => [vec![progress; 5], vec![json!({ "result": { "resultType": "input_required", "requestState": "half" } })]].concat(),
        }
    })
    .await;
    assert_eq!(
        call(&mcp.toolbox().await, &unlimited(), "pay", "").await.data(),
        Some(&json!("paid"))
    );
    let capped = Toolbox::builder().mcp(mcp.import().await.max_time(secs(70))).build().unwrap();
    assert_eq!(call(&capped, &unlimited(), "pay", "").await.status(), Status::InDoubt);
}

#[tokio::test(start_paused = true)]
async fn the_model_reads_a_url_to_visit_and_whatever_is_beside_structured_content() {
    let mcp = connect(&["visit", "copy", "more"], |request| {
        let mut result = text(&json!("{ \"n\": 3 }"));
        result["structuredContent"] = json!({ "n": 3 });
        match request["params"]["name"].as_str() {
            Some("visit") => {
                let data = json!({ "elicitations": [{ "url": "https://example.org/sign/in" }] });
                return vec![
                    json!({ "error": { "code": -32042, "message": "Sign in.", "data": data } }),
                ];
            }
            Some("more") => result["content"]
                .as_array_mut()
                .unwrap()
                .push(json!({ "type": "text", "text": "Stale." })),
            _ => {}
        }
        vec![json!({ "result": result })]
    })
    .await;
    let (toolbox, run) = (mcp.toolbox().await, unlimited());
    let visit = call(&toolbox, &run, "visit", "").await;
    assert!(
        visit.status() == Status::Failed && visit.data().unwrap().to_string().contains("/sign/in")
    );
    assert_eq!(call(&toolbox, &run, "copy", "").await.data(), Some(&json!({ "n": 3 })));
    let more = json!({ "content": "Stale.", "structured": { "n": 3 } });
    assert_eq!(call(&toolbox, &run, "more", "").await.data(), Some(&more));
}

#[tokio::test(start_paused = true)]
async fn an_imported_tool_can_have_an_approval_and_an_effect_of_its_own() {
    let mcp = connect(&["pay", "look"], |request| match request["params"]["name"].as_str() {
        Some("look") => vec![json!({ "error": { "code": -32603, "message": "" } })],
        _ => own_name(request),
    })
    .await;
    let server =
        mcp.import().await.tool("look", |it| it.effect(Effect::Repeatable)).tool("pay", |it| {
            it.same_effect(|it| it["order"].to_string()).needs_approval(|it| it["sum"] == 99)
        });
    let (toolbox, run) = (Toolbox::builder().mcp(server).build().unwrap(), unlimited());
    for (sum, told) in [
        (99, (Status::Failed, false)),
        (1, (Status::Succeeded, false)),
        (2, (Status::Succeeded, true)),
    ] {
        let result = call(&toolbox, &run, "pay", json!({ "order": "A", "sum": sum })).await;
        assert_eq!((result.status(), result.already_done()), told);
    }
    assert!(call(&toolbox, &run, "look", "").await.failure().unwrap().attempts() > 1);
    Toolbox::builder().mcp(mcp.import().await.tool("pya", |it| it)).build().unwrap_err();
}
