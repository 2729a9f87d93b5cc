use std::sync::{Arc, Mutex};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, ListToolsResult, PaginatedRequestParams,
};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt as _, RequestContext, RunningService};
use rmcp::{ErrorData, RoleClient, RoleServer, ServerHandler, ServiceExt as _};
use tower_belay_agent::McpServer;

use crate::*;

/// Keeps the name of each tool called, and notes each cancellation.
#[derive(Clone, Default)]
struct Server(Arc<Mutex<Vec<String>>>);

impl Server {
    fn count(&self, entry: &str) -> usize {
        self.0.lock().expect("no panic").iter().filter(|it| *it == entry).count()
    }
}

impl ServerHandler for Server {
    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = ["clock.now", "complains", "crashes", "hangs", "asks", "draws"].map(|name| {
            json!({ "name": name, "inputSchema": { "type": "object" }, "annotations": { "readOnlyHint": true } })
        });
        Ok(serde_json::from_value(json!({ "tools": tools })).expect("a list of tools"))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        self.0.lock().expect("no panic").push(call.name.to_string());
        if call.name == "hangs" {
            context.ct.cancelled().await;
            self.0.lock().expect("no panic").push("cancelled".into());
        }
        if call.name == "crashes" {
            return Err(ErrorData::internal_error("boom", None));
        }
        if call.name == "asks" {
            let needed = json!({ "resultType": "input_required", "inputRequests": { "a": { "method": "roots/list" } } });
            return Ok(CallToolResponse::InputRequired(
                serde_json::from_value(needed).expect("a request"),
            ));
        }
        if call.name == "draws" {
            let image =
                json!({ "type": "image", "mimeType": "image/png", "data": "A".repeat(99_999) });
            let result = json!({ "content": [image, { "type": "text", "text": "A chart." }] });
            return Ok(CallToolResponse::Complete(
                serde_json::from_value(result).expect("a result"),
            ));
        }
        let text = json!([{ "type": "text", "text": format!("{} speaks", call.name) }]);
        let result = json!({ "content": text, "isError": call.name == "complains" });
        Ok(CallToolResponse::Complete(serde_json::from_value(result).expect("a result")))
    }
}

struct Connected {
    toolbox: Toolbox,
    server: Server,
    serving: RunningService<RoleServer, Server>,
    _client: RunningService<RoleClient, ()>,
}

async fn connect(configure: fn(McpServer) -> McpServer) -> Connected {
    connect_by(ClientLifecycleMode::Initialize, configure).await
}

async fn connect_by(
    lifecycle: ClientLifecycleMode,
    configure: fn(McpServer) -> McpServer,
) -> Connected {
    let (server, (near, far)) = (Server::default(), tokio::io::duplex(4_096));
    // Without a handshake, the server starts serving only at the first request.
    let import = async {
        let client = ().serve_with_lifecycle(near, lifecycle).await.expect("a client");
        (McpServer::import("local", client.peer()).await.expect("its tools"), client)
    };
    let (serving, (imported, client)) = tokio::join!(server.clone().serve(far), import);
    let serving = serving.expect("a server");
    let toolbox = Toolbox::builder().mcp(configure(imported)).build().expect("valid tools");
    Connected { toolbox, server, serving, _client: client }
}

#[tokio::test(start_paused = true)]
async fn is_error_reaches_the_model_and_counts_against_nothing() {
    let (mcp, run) = (connect(McpServer::trusted).await, Run::agent().build().unwrap());
    for number in 0..6 {
        let result = call(&mcp.toolbox, &run, "complains", json!({ "n": number })).await;
        assert_eq!(
            (result.status(), result.data()),
            (Status::Failed, Some(&json!("complains speaks")))
        );
    }
    assert_eq!(
        call(&mcp.toolbox, &run, "clock_now", "").await.data(),
        Some(&json!("clock.now speaks"))
    );
    assert_eq!(mcp.server.count("complains"), 6);
}

#[tokio::test(start_paused = true)]
async fn only_timeouts_and_lost_connections_count_against_the_whole_server() {
    let mcp = connect(McpServer::trusted).await;
    for _ in 0..10 {
        call(&mcp.toolbox, &unlimited(), "crashes", "").await;
    }
    assert_eq!(call(&mcp.toolbox, &unlimited(), "clock_now", "").await.status(), Status::Succeeded);
    for _ in 0..10 {
        call(&mcp.toolbox, &unlimited(), "hangs", "").await;
    }
    let breakers = serde_json::to_value(mcp.toolbox.snapshot(&unlimited())).unwrap();
    let states = breakers["breakers"]["clock_now"].as_object().unwrap();
    assert_eq!(states.values().collect::<Vec<_>>(), ["open"]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_cancels_and_only_a_trusted_servers_hint_allows_a_retry() {
    let untrusted: fn(McpServer) -> McpServer = |server| server;
    for (configure, status, calls) in
        [(untrusted, Status::InDoubt, 1), (McpServer::trusted, Status::Failed, 3)]
    {
        let mcp = connect(configure).await;
        assert_eq!(call(&mcp.toolbox, &unlimited(), "hangs", "").await.status(), status);
        tokio::time::sleep(secs(1)).await;
        assert_eq!((mcp.server.count("hangs"), mcp.server.count("cancelled")), (calls, calls));
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_gone_leaves_no_doubt_about_later_calls() {
    let mcp = connect(|server| server.prefix("time_").only(|name| name == "clock.now")).await;
    mcp.serving.cancel().await.unwrap();
    tokio::time::sleep(secs(10)).await;
    let result = call(&mcp.toolbox, &unlimited(), "time_clock_now", "").await;
    assert_eq!(
        (result.status(), result.failure().unwrap().kind()),
        (Status::Failed, Kind::Unreachable)
    );
}

#[tokio::test(start_paused = true)]
async fn an_image_is_passed_on_or_named_and_the_text_after_it_is_kept() {
    use tower_belay_agent::Format;
    let mcp = connect(|server| server).await;
    let result = call(&mcp.toolbox, &unlimited(), "draws", "").await;
    assert_eq!(result.data(), Some(&json!("[an image, image/png]\nA chart.")));
    assert_eq!(
        result.to_json(Format::Anthropic)["content"][1]["source"]["data"],
        "A".repeat(99_999)
    );
    assert_eq!(result.to_json(Format::Mcp)["content"][1]["mimeType"], "image/png");
    assert!(result.to_json(Format::OpenAi).to_string().len() < 300);
    assert_eq!(
        mcp.toolbox.definitions(Format::OpenAi)[0]["function"]["parameters"]["properties"],
        json!({})
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_for_input_reaches_the_model_and_blames_nobody() {
    let preferred_versions = vec![rmcp::model::ProtocolVersion::V_2026_07_28];
    let mcp = connect_by(ClientLifecycleMode::Discover { preferred_versions }, |server| {
        server.stack(|it| it.breaker(tower_belay::BreakerPolicy::default()))
    })
    .await;
    for _ in 0..6 {
        let result = call(&mcp.toolbox, &unlimited(), "asks", "").await;
        assert!(result.failure().is_none(), "{result:?}");
        assert!(result.data().unwrap().to_string().contains("needs more input"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_gone_is_reconnected_once_for_all_its_callers() {
    static RESTARTED: std::sync::LazyLock<Server> = std::sync::LazyLock::new(Server::default);
    let mcp = connect(|server| {
        server.reconnect(async || {
            RESTARTED.0.lock().unwrap().push("started".into());
            let (near, far) = tokio::io::duplex(4_096);
            tokio::spawn(async { RESTARTED.clone().serve(far).await.unwrap().waiting().await });
            ().serve(near).await
        })
    })
    .await;
    mcp.serving.cancel().await.unwrap();
    tokio::time::sleep(secs(10)).await;
    let calls = [1, 2].map(|n| ToolCall::new("id", "clock_now", json!({ "n": n })));
    let results = unlimited().scope(mcp.toolbox.turn(calls)).await;
    assert!(results.iter().all(|it| it.status() == Status::Succeeded), "{results:?}");
    assert_eq!((RESTARTED.count("started"), RESTARTED.count("clock.now")), (1, 2));
}
