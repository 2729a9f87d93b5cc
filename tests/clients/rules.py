"""What each API refuses. A check gives a request's tools, and the results in its history."""

import json
import re

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def only(value, keys):
    assert set(value) <= set(keys.split()), f"unknown fields: {set(value) - set(keys.split())}"


def check_function(name, schema):
    assert NAME.fullmatch(name), f"a bad tool name: {name}"
    assert schema["type"] == "object" and "properties" in schema, f"a bad schema: {name}"
    assert not {"oneOf", "anyOf", "allOf"} & set(schema), f"a union at the root: {name}"


def chat(body, _):
    only(body, "model messages tools tool_choice stream stream_options max_tokens max_completion_tokens user reasoning_effort parallel_tool_calls temperature top_p")
    for tool in body.get("tools", []):
        check_function(tool["function"]["name"], tool["function"]["parameters"])
    waiting, results = [], []
    for turn in body["messages"]:
        only(turn, "role content tool_calls tool_call_id refusal")
        if turn["role"] == "tool":
            waiting.remove(turn["tool_call_id"])
            results.append(turn["content"])
            continue
        assert not waiting, "a call has no result"
        waiting = [call["id"] for call in turn.get("tool_calls", [])]
        assert all(len(it) <= 40 for it in waiting)
    return [it["function"] for it in body.get("tools", [])], results


def messages(body, is_translated):
    if is_translated:
        only(body, "model messages system tools tool_choice stream max_tokens metadata output_config temperature top_p")
    assert body["max_tokens"] > 0 and "belay:" not in json.dumps(body)
    for tool in body.get("tools", []) if is_translated else []:
        check_function(tool["name"], tool["input_schema"])
    waiting, results, previous = [], [], None
    for turn in body["messages"]:
        assert turn["role"] != "system" or previous == "user", "a system turn must follow the user's"
        assert previous != "system" or turn["role"] == "assistant", "only the assistant follows a system turn"
        blocks = turn["content"] if isinstance(turn["content"], list) else []
        for block in blocks:
            assert block["type"] != "text" or block["text"].strip(), "a blank block"
            assert block["type"] != "thinking" or block["signature"] == "signed", "a bad signature"
            if block["type"] == "tool_result":
                waiting.remove(block["tool_use_id"])
                results.append(json.dumps(block.get("content")))
            else:
                assert not waiting, "results must come first"
        waiting, previous = [it["id"] for it in blocks if it["type"] == "tool_use"], turn["role"]
    return body.get("tools", []), results


def responses(body, issued):
    """`issued` has the ids and the encrypted content that this provider has given out."""
    tools, calls, results = list(body.get("tools", [])), [], []
    for item in body["input"] if isinstance(body["input"], list) else []:
        kind, name = item.get("type", "message"), item.get("id") or ""
        if kind in ("reasoning", "item_reference"):
            sealed = item.get("encrypted_content")
            assert (sealed or name) in issued, "invalid_encrypted_content" if sealed else f"Item with id '{name}' not found"
        assert name in issued or not re.search("_belay|_first|_backup", name), f"another provider's id: {name}"
        if kind == "additional_tools":
            tools += item["tools"]
        elif kind.endswith("_call"):
            assert 0 < len(item["call_id"]) <= 64
            calls.append(item["call_id"])
        elif kind.endswith("_call_output"):
            calls.remove(item["call_id"])
            results.append(json.dumps(item["output"]))
    assert not calls, "a call has no result"
    inner = [dict(it, namespace=space["name"]) for space in tools for it in space.get("tools", [])]
    return [it for it in tools + inner if "name" in it and "tools" not in it], results
