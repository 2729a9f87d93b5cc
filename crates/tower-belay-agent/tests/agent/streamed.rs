use tower_belay_agent::{Format, StreamedCalls};

use crate::*;

fn assembled(events: &[Value]) -> Vec<Value> {
    let mut calls = StreamedCalls::new();
    events.iter().for_each(|event| calls.push(event));
    calls.finish().iter().map(|call| call.to_json(Format::Anthropic)).collect()
}

fn chat(reason: &str) -> Vec<Value> {
    let pieces = [
        json!({ "index": 0, "id": "a", "function": { "name": "add", "arguments": "" } }),
        json!({ "index": 1, "id": "b", "function": { "name": "now" } }),
        json!({ "index": 0, "function": { "arguments": "{\"n\":" } }),
        json!({ "index": 0, "function": { "arguments": "12}" } }),
    ];
    let choices = pieces.map(|piece| json!({ "delta": { "tool_calls": [piece] } }));
    let choices = choices.into_iter().chain([json!({ "delta": {}, "finish_reason": reason })]);
    choices.map(|choice| json!({ "choices": [choice] })).collect()
}

fn messages(reason: &str) -> Vec<Value> {
    vec![
        json!({ "index": 0, "content_block": { "type": "server_tool_use", "id": "s", "name": "web" } }),
        json!({ "index": 0, "delta": { "partial_json": "{}" } }),
        json!({ "index": 1, "content_block": { "type": "tool_use", "id": "a", "name": "add", "input": {} } }),
        json!({ "index": 1, "delta": { "partial_json": "{\"n\":" } }),
        json!({ "index": 1, "delta": { "partial_json": "12}" } }),
        json!({ "index": 2, "content_block": { "type": "tool_use", "id": "b", "name": "now", "input": {} } }),
        json!({ "delta": { "stop_reason": reason } }),
    ]
}

#[test]
fn both_apis_assemble_to_the_same_calls_and_a_cut_stream_to_none() {
    let expected = [
        json!({ "type": "tool_use", "id": "a", "name": "add", "input": { "n": 12 } }),
        json!({ "type": "tool_use", "id": "b", "name": "now", "input": {} }),
    ];
    for events in [chat("tool_calls"), messages("tool_use")] {
        assert_eq!(assembled(&events), expected);
        assert!((0..events.len()).all(|cut| assembled(&events[..cut]).is_empty()));
    }
    assert!(assembled(&chat("length")).is_empty() && assembled(&messages("max_tokens")).is_empty());
}

#[test]
fn an_id_may_come_late_and_a_response_has_calls_too() {
    let piece = |it| json!({ "choices": [{ "delta": { "tool_calls": [it] } }] });
    let chat = vec![
        piece(json!({ "index": 0, "function": { "name": "f", "arguments": "{" } })),
        piece(json!({ "index": 0, "id": "a", "function": { "arguments": "}" } })),
        json!({ "choices": [{ "finish_reason": "tool_calls" }] }),
    ];
    let item = json!({ "type": "function_call", "call_id": "a", "name": "f", "arguments": "{}" });
    let response = vec![
        json!({ "type": "response.output_item.done", "output_index": 0, "item": item }),
        json!({ "type": "response.completed" }),
    ];
    for events in [chat, response] {
        let mut calls = StreamedCalls::new();
        events.iter().for_each(|it| calls.push(it));
        assert_eq!(calls.finish(), [ToolCall::new("a", "f", "{}")]);
    }
}
