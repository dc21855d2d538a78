"""Tool calls and reasoning on DeepSeek V3.2 and V4, through llama.cpp's chat templates."""

import json

import llama_cpp
import pytest
from scripted import scripted
from serving import TOOLS, Writer, live_server, save_model

pytestmark = pytest.mark.slow

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# In the published vocabularies this part of each tag is a token, and the whole tag is not.
DSML = f"{_BAR}DSML{_BAR}"
END_OF_TURN = f"<{_BAR}end\N{LOWER ONE EIGHTH BLOCK}of\N{LOWER ONE EIGHTH BLOCK}sentence{_BAR}>"
MARKERS = [f"<{_BAR}User{_BAR}>", f"<{_BAR}Assistant{_BAR}>", END_OF_TURN, DSML]


def written_calls(block, *paths):
    calls = "".join(
        f'<{DSML}invoke name="read_file">\n'
        f'<{DSML}parameter name="path" string="true">{path}</{DSML}parameter>\n'
        f"</{DSML}invoke>\n"
        for path in paths
    )
    return f"\n\n<{DSML}{block}>\n{calls}</{DSML}{block}>"


@pytest.mark.parametrize(
    ("family", "template", "block"),
    [("deepseek_v4", "V4", "tool_calls"), ("deepseek_v32", "V3.2", "function_calls")],
)
def test_calls_are_read_and_their_results_hit_past_them(tmp_path, family, template, block):
    model = save_model(tmp_path, family, template=None)
    model.tokenizer.add_tokens(MARKERS, special_tokens=True)
    model.tokenizer.eos_token = END_OF_TURN
    model.tokenizer.save_pretrained(tmp_path)
    file = llama_cpp.source() / "models" / "templates" / f"deepseek-ai-DeepSeek-{template}.jinja"

    with live_server(tmp_path, chat_template=file) as live, scripted(model) as script:

        def ask(messages, thinks, **fields):
            variables = {"chat_template_kwargs": {"enable_thinking": thinks}}
            return live.client.chat.completions.create(
                model="served", messages=messages, tools=TOOLS, extra_body=variables, **fields
            )

        for thinks in (False, True):
            messages = [Writer(thinks).say("user")]
            thought = "Two files.</think>" if thinks else ""
            script.reply = f"{thought}{written_calls(block, 'a <b>', '12')}{END_OF_TURN}"
            first = ask(messages, thinks, tool_choice="required" if thinks else "auto")
            message = first.choices[0].message
            arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
            assert arguments == [{"path": "a <b>"}, {"path": "12"}]
            assert getattr(message, "reasoning_content", None) == ("Two files." if thinks else None)

            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "ok"})
            script.reply = thought + "Done." + END_OF_TURN
            second = ask(messages, thinks)
            assert second.choices[0].message.content == "Done."
            assert len(script.check()) == second.usage.prompt_tokens
            # Without reasoning, V3.2's template begins a reply otherwise than it shows it later.
            if thinks or template == "V4":
                cached = second.usage.prompt_tokens_details.cached_tokens
                assert cached >= first.usage.total_tokens - 1
