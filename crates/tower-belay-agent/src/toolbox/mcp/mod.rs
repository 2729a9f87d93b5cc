mod connection;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ResourceContents,
};
use rmcp::service::RunningService;
use rmcp::{Peer, RoleClient, ServiceError};
use serde_json::Value;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_belay::{Effect, EffectOf, Events, Failure, FallbackLayer, InvalidSetting, Kind, Stack};

use self::connection::Connection;
use super::builder::{check, fits_in_name, invalid};
use super::effects::Terms;
use super::result::{Image, Output};
use super::tool::{Calling, Entry};
use crate::schema::Schema;
use crate::util::opaque_debug;

type McpStack = Stack<CallToolRequestParams, CallToolResult>;

const LISTING_TIMEOUT: Duration = Duration::from_secs(30);

/// An MCP server's tools, for [`ToolboxBuilder::mcp`](super::ToolboxBuilder::mcp).
///
/// They share one breaker, which counts protocol failures and timeouts. A result with `isError`
/// reaches the model and counts against nothing, and nor does a request for more input. A call
/// that times out is cancelled on the server. Characters that providers forbid in a tool's name become
/// `_`, and a tool that still cannot be offered is left out with a warning.
#[must_use]
pub struct McpServer {
    name: String,
    connection: Connection,
    tools: Vec<rmcp::model::Tool>,
    stack: McpStack,
    prefix: String,
    trusted: bool,
}

opaque_debug!(McpServer);

impl McpServer {
    /// Asks a connected server for its tools. Keep rmcp's running service alive while they are used.
    pub async fn import(name: &str, peer: &Peer<RoleClient>) -> Result<Self, Failure> {
        let listing = tokio::time::timeout(LISTING_TIMEOUT, peer.list_all_tools()).await;
        let tools = listing.map_err(|_| Failure::new(Kind::Timeout))?.map_err(classify)?;
        let (stack, prefix) = (Stack::new(Effect::Once), String::new());
        Ok(Self {
            name: name.into(),
            connection: Connection::new(peer.clone()),
            tools,
            stack,
            prefix,
            trusted: false,
        })
    }

    /// Believes the server when it marks a tool as read-only or idempotent, so that the tool is
    /// retried. Without this, every tool is [`Effect::Once`].
    pub fn trusted(self) -> Self {
        Self { trusted: true, ..self }
    }

    /// Says how to start or reach the server again once it has gone. The next call runs `connect`,
    /// and the toolbox keeps the service that it returns. The tools are not listed again.
    pub fn reconnect<F, S, E>(mut self, connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RunningService<RoleClient, S>, E>> + Send + 'static,
        S: rmcp::Service<RoleClient>,
        E: Into<BoxError>,
    {
        self.connection.reconnect = Some(Box::new(move || {
            let connecting = connect();
            Box::pin(async move {
                let running = connecting.await.map_err(Into::into)?;
                Ok((running.peer().clone(), Some(Box::new(running) as _)))
            })
        }));
        self
    }

    /// Puts `prefix` before each tool's name, to tell it from another server's.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Keeps only the tools whose names `wanted` accepts.
    pub fn only(mut self, wanted: impl Fn(&str) -> bool) -> Self {
        self.tools.retain(|tool| wanted(&tool.name));
        self
    }

    /// Changes the stack's settings: `.stack(|stack| stack.timeout(limit))`.
    pub fn stack(self, change: impl FnOnce(McpStack) -> McpStack) -> Self {
        Self { stack: change(self.stack), ..self }
    }

    fn effect(&self) -> EffectOf<CallToolRequestParams> {
        let harmless = self.tools.iter().filter(|tool| {
            let hints =
                tool.annotations.iter().flat_map(|it| [it.read_only_hint, it.idempotent_hint]);
            self.trusted && hints.flatten().any(|hint| hint)
        });
        let harmless: HashSet<_> = harmless.map(|tool| tool.name.clone()).collect();
        EffectOf::from(move |call: &CallToolRequestParams| match harmless.contains(&call.name) {
            true => Effect::Repeatable,
            false => Effect::Once,
        })
    }

    pub(super) fn into_entries(self, events: &Events) -> Vec<Entry> {
        let (effect, connection) = (self.effect(), Arc::new(self.connection));
        let stack = self.stack.effect(effect.clone()).events(events.clone().tool(&*self.name));
        let stack = stack.named(&*self.name);
        let server = stack.layer(service_fn(move |call| send(connection.clone(), call)));

        let entry = |tool: rmcp::model::Tool| -> Result<_, InvalidSetting> {
            let name = format!("{}{}", self.prefix, tool.name).replace(|c| !fits_in_name(c), "_");
            let schema = Schema::new((*tool.input_schema).clone().into())
                .map_err(|why| invalid(&name, &why))?;
            let labelled =
                FallbackLayer::new(effect.clone(), &*self.name).events(events.clone().tool(&*name));
            let labelled = labelled.layer(server.clone());
            let is_once =
                effect.get(&CallToolRequestParams::new(tool.name.clone())) == Effect::Once;
            let call = move |arguments: Value| -> Calling {
                let mut call = CallToolRequestParams::new(tool.name.clone());
                call.arguments = serde_json::from_value(arguments).ok();
                let outcome = labelled.clone().oneshot(call);
                Box::pin(async { Ok(outcome.await?.map(output)) })
            };
            let (description, breakers) =
                (tool.description.unwrap_or_default().into(), vec![stack.breaker()]);
            Ok(Entry {
                name,
                description,
                schema,
                call: Box::new(call),
                terms: Box::new(move |_| Terms { is_once, ..Terms::default() }),
                breakers,
                may_repeat: false,
            })
        };
        let mut entries = Vec::new();
        for tool in self.tools.into_iter().map(entry) {
            let usable =
                |it: Entry| check(&it, &entries).map_err(|why| invalid(&it.name, why)).map(|()| it);
            // The server can change under a program, which must still be able to start.
            match tool.and_then(usable) {
                Ok(tool) => entries.push(tool),
                Err(why) => tracing::warn!(server = self.name, "an MCP tool is left out: {why}"),
            }
        }
        entries
    }
}

/// rmcp tells the server when this future is dropped.
async fn send(
    connection: Arc<Connection>,
    call: CallToolRequestParams,
) -> Result<CallToolResult, Failure> {
    let peer = connection.peer().await?;
    let unfinished = |why: String| CallToolResult::error(vec![ContentBlock::text(why)]);
    Ok(match peer.call_tool_once(call).await.map_err(classify)? {
        CallToolResponse::Complete(result) => result,
        CallToolResponse::InputRequired(needed) => {
            let asked = serde_json::to_string(&needed.input_requests).unwrap_or_default();
            unfinished(format!("The tool has not finished, because it needs more input: {asked}"))
        }
        _ => return Err(classify(ServiceError::UnexpectedResponse)),
    })
}

fn classify(error: ServiceError) -> Failure {
    let kind = match &error {
        ServiceError::McpError(error) => match error.code.0 {
            -32700 | -32602..=-32600 | -32022..=-32020 => Kind::InvalidRequest,
            -32002 => Kind::NotFound,
            -32603 => Kind::ServerError,
            _ => Kind::Unknown,
        },
        ServiceError::TransportSend(_) | ServiceError::TransportClosed => Kind::Unreachable,
        ServiceError::Timeout { .. } => Kind::Timeout,
        _ => Kind::Unknown,
    };
    match error {
        ServiceError::McpError(error) => Failure::new(kind).with_message(error.message),
        // An HTTP transport's error prints its URL, which can hold a key.
        ServiceError::TransportSend(_) => {
            Failure::new(kind).with_message("the call could not be sent")
        }
        other => Failure::new(kind).with_message(other.to_string()),
    }
}

fn output(result: CallToolResult) -> Output {
    let is_error = result.is_error == Some(true);
    let (mut texts, mut images) = (Vec::new(), Vec::new());
    for block in result.content {
        texts.push(match block {
            ContentBlock::Text(block) => block.text,
            ContentBlock::Image(image) => {
                let named = format!("[an image, {}]", image.mime_type);
                images.push(Image { media_type: image.mime_type, base64: image.data });
                named
            }
            // Base64 would crowd out the text, and no model can read it.
            ContentBlock::Audio(sound) => format!("[a sound, {}]", sound.mime_type),
            ContentBlock::Resource(embedded) => match embedded.resource {
                ResourceContents::BlobResourceContents { uri, .. } => format!("[a file, {uri}]"),
                other => serde_json::to_string(&other).unwrap_or_default(),
            },
            other => serde_json::to_string(&other).unwrap_or_default(),
        });
    }
    // An error's text is meant for the model, even when there is structured content beside it.
    let structured = result.structured_content.filter(|_| !is_error || texts.is_empty());
    Output {
        data: structured.unwrap_or_else(|| texts.join("\n").into()),
        images,
        is_error,
        is_repeat: false,
    }
}
