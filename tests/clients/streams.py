"""Each API's stream for a thought, some words, and perhaps a call: its tool and its arguments."""

import json


def chat(name, words, call, _):
    def chunk(delta, finish=None):
        return {"id": name, "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk({"role": "assistant"})
    yield from (chunk({"content": it}) for it in words)
    if call:
        function = {"name": call[0]["name"], "arguments": json.dumps(call[1])}
        yield chunk({"tool_calls": [{"index": 0, "id": f"call_{name}", "type": "function", "function": function}]})
    yield chunk({}, "tool_calls" if call else "stop")
    yield dict(chunk({}), choices=[], usage={"prompt_tokens": 90, "completion_tokens": 9, "total_tokens": 99})
    yield "[DONE]"


def messages(name, words, call, _):
    usage = {"input_tokens": 90, "output_tokens": 1}
    yield {"type": "message_start", "message": {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}}
    thought = [{"type": "thinking_delta", "thinking": "Hm."}, {"type": "signature_delta", "signature": "signed"}]
    blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thought), ({"type": "text", "text": ""}, [{"type": "text_delta", "text": it} for it in words])]
    if call:
        block = {"type": "tool_use", "id": f"toolu_{name}", "name": call[0]["name"], "input": {}}
        blocks.append((block, [{"type": "input_json_delta", "partial_json": json.dumps(call[1])}]))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": it} for it in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}, "usage": {"output_tokens": 9}}
    yield {"type": "message_stop"}


def responses(name, words, call, issued):
    part = {"type": "output_text", "text": "".join(words), "annotations": [], "logprobs": []}
    items = [
        {"type": "reasoning", "id": f"rs_{name}", "summary": [], "encrypted_content": f"sealed_{name}"},
        {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": "completed", "content": [part]},
    ]
    if call:
        (tool, arguments), item = call, {"call_id": f"call_{name}", "status": "completed"}
        item.update({key: tool[key] for key in ("name", "namespace") if key in tool})
        is_custom = tool["type"] == "custom"
        items.append(dict(item, type="custom_tool_call", id=f"ctc_{name}", **arguments) if is_custom else dict(item, type="function_call", id=f"fc_{name}", arguments=json.dumps(arguments)))
    issued.update([it["id"] for it in items], [f"sealed_{name}"])
    response = {"id": f"resp_{name}", "object": "response", "created_at": 1, "model": "m", "status": "in_progress", "output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    events = [("created", {"response": response})]
    for index, item in enumerate(items):
        blank = {key: type(item[key])() for key in ("content", "arguments", "input") if key in item}
        inside = {"output_index": index, "item_id": item["id"]}
        events.append(("output_item.added", {"output_index": index, "item": {**item, **blank}}))
        if item["type"] == "message":
            inside["content_index"] = 0
            events.append(("content_part.added", dict(inside, part=dict(part, text=""))))
            events += [("output_text.delta", dict(inside, delta=it, logprobs=[])) for it in words]
            events += [("output_text.done", dict(inside, text=part["text"], logprobs=[])), ("content_part.done", dict(inside, part=part))]
        if item["type"] == "function_call":
            events.append(("function_call_arguments.delta", dict(inside, delta=item["arguments"])))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    usage = {"input_tokens": 90, "output_tokens": 9, "total_tokens": 99, "input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    events.append(("completed", {"response": dict(response, status="completed", output=items, usage=usage)}))
    return (dict(fields, type=f"response.{kind}", sequence_number=number) for number, (kind, fields) in enumerate(events))
