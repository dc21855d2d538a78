"""The three dialects behind one interface, each through its official SDK.

A test writes messages in the Chat Completions form. `Reply.echo` is a reply as the SDK gave it,
for the next request's `then`.
"""

import json
from types import SimpleNamespace as Reply

import anthropic
import serving


class Chat:
    path = "/v1/chat/completions"

    def __init__(self, live):
        self.client = live.client

    def body(self, messages, tools=()):
        return {"model": "any", "messages": messages, "tools": list(tools)}

    def force(self, name):
        return {"tool_choice": {"type": "function", "function": {"name": name}}}

    def shape(self, schema):
        named = {"name": "answer", "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    def results(self, calls, text):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, *_ in calls]

    def ask(self, messages, tools=(), stream=False, then=(), **more):
        body, api = self.body(messages, tools) | more, self.client.chat.completions
        body["messages"] = [*messages, *then]
        if stream:
            strict = [{**t, "function": {**t["function"], "strict": True}} for t in tools]
            body |= {"tools": strict, "stream_options": {"include_usage": True}}
            with api.stream(**body) as events:
                reply = events.get_final_completion()
        else:
            reply = api.create(**body)
        message, usage = reply.choices[0].message, reply.usage
        reasoning = getattr(message, "reasoning", "")
        assert reasoning == getattr(message, "reasoning_content", "")
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        return Reply(
            reasoning=reasoning,
            text=message.content or "",
            calls=[(id, name, json.loads(arguments)) for id, name, arguments in calls],
            ending=reply.choices[0].finish_reason,
            echo=[message.model_dump()],
            prompt=usage.prompt_tokens,
            cached=usage.prompt_tokens_details.cached_tokens,
            why=usage.cache_explanation,
        )


class Messages:
    path = "/v1/messages"

    def __init__(self, live):
        self.client = anthropic.Anthropic(
            base_url=str(live.http.base_url),
            api_key="none",
            max_retries=0,
            timeout=60,
            http_client=anthropic.DefaultHttpxClient(**serving.LOOPBACK),
        )

    def body(self, messages, tools=()):
        body = {"model": "any", "max_tokens": 1000}
        if messages[0]["role"] == "system":
            body["system"], messages = messages[0]["content"], messages[1:]
        functions = [tool["function"] for tool in tools]
        body["tools"] = [
            {"input_schema": f["parameters"], "description": f["description"], "name": f["name"]}
            for f in functions
        ]
        return body | {"messages": [self._turn(message) for message in messages]}

    def _turn(self, message):
        if message["role"] == "tool":
            return self.results([[message["tool_call_id"]]], message["content"])[0]
        if "tool_calls" not in message:
            return message
        blocks = [{"type": "thinking", "thinking": message["reasoning_content"], "signature": "x"}]
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return {"role": "assistant", "content": blocks}

    def force(self, name):
        return {"tool_choice": {"type": "tool", "name": name}}

    def shape(self, schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def results(self, calls, text):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, *_ in calls]
        return [{"role": "user", "content": blocks}]

    def ask(self, messages, tools=(), stream=False, then=(), **more):
        body = self.body(messages, tools) | more
        body["messages"] += then
        if stream:
            with self.client.messages.stream(**body) as events:
                (last,) = [event for event in events if event.type == "message_delta"]
                reply = events.get_final_message()
        else:
            last = reply = self.client.messages.create(**body)
            anthropic.types.Message.model_validate(reply.to_dict())
        blocks, usage = reply.content, reply.usage
        assert all(block.signature for block in blocks if block.type == "thinking")
        cached = usage.cache_read_input_tokens
        return Reply(
            reasoning="".join(block.thinking for block in blocks if block.type == "thinking"),
            text="".join(block.text for block in blocks if block.type == "text"),
            calls=[(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"],
            ending=reply.stop_reason,
            echo=[{"role": "assistant", "content": blocks}],
            prompt=usage.input_tokens + usage.cache_creation_input_tokens + cached,
            cached=cached,
            why=last.usage.cache_explanation,
        )


class Responses:
    path = "/v1/responses"

    def __init__(self, live):
        self.client = live.client

    def body(self, messages, tools=()):
        tools = [{**dict(reversed(t["function"].items())), "type": "function"} for t in tools]
        body = {"model": "any", "store": False, "tools": tools}
        if messages[0]["role"] == "system" and isinstance(messages[0]["content"], str):
            body["instructions"], messages = messages[0]["content"], messages[1:]
        return body | {"input": [item for message in messages for item in self._items(message)]}

    def _items(self, message):
        if message["role"] == "tool":
            return self.results([[message["tool_call_id"]]], message["content"])
        if "tool_calls" not in message:
            return [message]
        thought = [{"type": "reasoning_text", "text": message["reasoning_content"]}]
        return [{"type": "reasoning", "summary": [], "content": thought}] + [
            {"type": "function_call", "call_id": call["id"], **call["function"]}
            for call in message["tool_calls"]
        ]

    def force(self, name):
        return {"tool_choice": {"type": "function", "name": name}}

    def shape(self, schema):
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}

    def results(self, calls, text):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, *_ in calls]

    def ask(self, messages, tools=(), stream=False, then=(), **more):
        body = self.body(messages, tools) | more
        body["input"] += then
        if stream:
            with self.client.responses.stream(**body) as stream:
                events = list(stream)
            reply = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            done = [event.item.id for event in events if event.type.endswith("output_item.done")]
            assert done == [item.id for item in reply.output if not is_unfinished_call(item)]
            deltas = [event.delta for event in events if event.type.endswith("output_text.delta")]
            assert "".join(deltas) == reply.output_text
        else:
            reply = self.client.responses.create(**body)
            type(reply).model_validate(reply.to_dict())
        items, usage = reply.output, reply.usage
        calls = [item for item in items if item.type == "function_call"]
        calls = [call for call in calls if not is_unfinished_call(call)]
        return Reply(
            reasoning="".join(item.content[0].text for item in items if item.type == "reasoning"),
            text=reply.output_text,
            calls=[(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
            ending=reply.status,
            echo=items,
            prompt=usage.input_tokens,
            cached=usage.input_tokens_details.cached_tokens,
            why=usage.cache_explanation,
        )


def is_unfinished_call(item):
    return item.type == "function_call" and item.status == "incomplete"


DIALECTS = (Chat, Messages, Responses)
