"""From a log's rows to the tokens that the target read and wrote."""

import csv
import json

import pytest
from tokenizers import Tokenizer

import specplan
from specplan import SpecplanError
from specplan.core import samples
from specplan.core.notes import Notes
from specplan.validation.prompts import read_prompts
from specplan.validation.replies.log import read_log
from specplan.validation.replies.tokens import ChatFormat

ASKED = [{"role": "user", "content": "Rain?"}]
PROMPT = "<|start|>user\nRain?<|end|>\n<|start|>assistant\n"
CALL = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": '{"city": "Oslo"}'}}
ANSWER = {"role": "assistant", "content": "I will look.", "reasoning_content": "Hm.", "tool_calls": [CALL]}
WRITTEN = "<think>Hm.</think>I will look.sky(Oslo)<|end|>"
OPENAI = {"choices": [{"index": 0, "message": ANSWER, "finish_reason": "tool_calls"}]}
BLOCKS = [
    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
    {"type": "text", "text": "I will look."},
    {"type": "tool_use", "id": "1", "name": "sky", "input": {"city": "Oslo"}},
]
DELTAS = [
    {"role": "assistant", "reasoning": "Hm."},
    {"content": "I will"},
    {"content": " look."},
    {"tool_calls": [{"index": 0, "function": {"name": "sky", "arguments": '{"city": '}}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": '"Oslo"}'}}]},
]
CHUNKS = [{"choices": [{"index": 0, "delta": delta}]} for delta in DELTAS]
LAYOUTS = {
    "gateway": {"request": {"messages": ASKED}, "response": OPENAI},
    "as text": {"request_body": json.dumps({"messages": ASKED}), "response_body": json.dumps(OPENAI)},
    "flat": {"messages": ASKED, **OPENAI},
    "batch": {"body": {"messages": ASKED}, "response": {"status_code": 200, "body": OPENAI}},
    "litellm": {"messages": {}, "proxy_server_request": {"messages": ASKED}, "response": OPENAI},
    "langfuse": {"input": {"messages": ASKED}, "output": ANSWER},
    "langfuse as text": {"input": json.dumps(ASKED), "output": json.dumps(ANSWER)},
    "dataset": {"messages": [*ASKED, ANSWER]},
    "bare list": [*ASKED, ANSWER],
    "events": {
        "request": {"messages": ASKED},
        "response": "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n",
    },
    "anthropic": {"request": {"messages": ASKED}, "response": {"role": "assistant", "content": BLOCKS}},
    "inline reasoning": {
        "messages": [*ASKED, {"role": "assistant", "content": "<think>Hm.</think>\nI will look.sky(Oslo)"}]
    },
    "responses": {
        "request": {"input": "Rain?"},
        "response": {
            "text": {"format": {"type": "text"}},
            "output": [
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
                {"type": "message", "content": [{"type": "output_text", "text": "I will look."}]},
                {"type": "function_call", "call_id": "1", **CALL["function"]},
            ],
        },
    },
    "gemini": {
        "request": {"contents": [{"role": "user", "parts": [{"text": "Rain?"}]}]},
        "response": {
            "candidates": [
                {
                    "content": {
                        "role": "model",
                        "parts": [
                            {"text": "Hm.", "thought": True},
                            {"text": "I will look."},
                            {"functionCall": {"name": "sky", "args": {"city": "Oslo"}}},
                        ],
                    }
                }
            ]
        },
    },
    "bedrock": {
        "input": {"inputBodyJson": {"messages": [{"role": "user", "content": [{"text": "Rain?"}]}]}},
        "output": {
            "outputBodyJson": {
                "output": {
                    "message": {
                        "role": "assistant",
                        "content": [
                            {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                            {"text": "I will look."},
                            {"toolUse": {"toolUseId": "1", "name": "sky", "input": {"city": "Oslo"}}},
                        ],
                    }
                }
            }
        },
    },
    "opentelemetry": {
        "attributes": {
            "gen_ai.input.messages": '[{"role": "user", "parts": [{"type": "text", "content": "Rain?"}]}]',
            "gen_ai.output.messages": [
                {
                    "role": "assistant",
                    "parts": [
                        {"type": "reasoning", "content": "Hm."},
                        {"type": "text", "content": "I will look."},
                        {"type": "tool_call", "name": "sky", "arguments": {"city": "Oslo"}},
                    ],
                }
            ],
        }
    },
    "ollama": {
        "request": {"messages": ASKED},
        "response": {
            "done": True,
            "message": {
                "content": "I will look.",
                "thinking": "Hm.",
                "tool_calls": [{"function": {"name": "sky", "arguments": {"city": "Oslo"}}}],
            },
        },
    },
}

STREAMS = {
    "openai": CHUNKS,
    "anthropic": [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "I will"}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": " look."}},
        {"type": "content_block_start", "index": 2, "content_block": BLOCKS[2] | {"input": {}}},
        *(
            {
                "type": "content_block_delta",
                "index": 2,
                "delta": {"type": "input_json_delta", "partial_json": x},
            }
            for x in ('{"city": ', '"Oslo"}')
        ),
        {"type": "message_stop"},
    ],
    "responses": [
        {"type": "response.created", "response": {"output": []}},
        {"type": "response.output_text.delta", "delta": "I will look."},
        {"type": "response.completed", "response": LAYOUTS["responses"]["response"]},
    ],
    "ollama": [
        {"message": {key: value}, "done": False}
        for key, value in LAYOUTS["ollama"]["response"]["message"].items()
    ],
    "gemini": [
        {"candidates": [{"content": {"parts": [part]}}]}
        for part in LAYOUTS["gemini"]["response"]["candidates"][0]["content"]["parts"]
    ],
}
LAYOUTS |= {
    f"{api} {form}": {"request": {"messages": ASKED}, "response": response}
    for api, events in STREAMS.items()
    for form, response in {
        "events": events,
        "events as text": json.dumps(events),
        "on the wire": ": ping\r\n\r\n"
        + "".join(f"event: x\r\ndata:{json.dumps(e)}\r\n\r\n" for e in events),
    }.items()
}
LAYOUTS["ollama lines"] = {"messages": ASKED, "response": "\n".join(map(json.dumps, STREAMS["ollama"]))}


def texts(folder, path):
    """Each reply's prompt and its own text, decoded from its tokens."""
    chat, tokenizer = ChatFormat(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    replies = [reply for one in read_log(path, str(folder), None, 0, Notes()) for reply in one.replies]
    return [
        tuple(
            tokenizer.decode(part.tolist(), skip_special_tokens=False) for part in (ids[:start], ids[start:])
        )
        for ids, start in map(chat.tokens, replies)
    ]


def said(text, **fields):
    return {"messages": ASKED, "response": {"choices": [{"message": {"content": text}}]}, **fields}


def warnings(folder, path, **settings):
    return " ".join(specplan.acceptance(model=folder, method="ngram", replies=path, **settings).warnings)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tokens_and_the_same_prompt(chat_model, log, layout):
    path = log(LAYOUTS[layout], LAYOUTS[layout])
    assert texts(chat_model(), path) == 2 * [(PROMPT, WRITTEN)]
    assert read_prompts(str(path))[0].messages == ASKED


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"conversations": [{"from": "human", "value": "Rain?"}, {"from": "gpt", "value": "No."}]}, "No."),
        ({"messages": [*ASKED, {"role": "assistant", "content": "No."}], "answer": "0 mm"}, "No."),
        ({"instruction": "Rain?", "output": "No."}, "No."),
        ({"prompt": "Rain?", "completion": '{"content": "no"}'}, '{"content": "no"}'),
        ({"input": "Rain?", "output": {"rain": False}}, '{"rain": false}'),
    ],
)
def test_without_reasoning_the_empty_thought_is_part_of_the_prompt(chat_model, log, row, reply):
    assert texts(chat_model(), log(row)) == [(PROMPT + "<think></think>", reply + "<|end|>")]


@pytest.mark.parametrize(
    "failure",
    [
        {"response": json.dumps(OPENAI)[:60]},
        {"response": "<html>Bad Gateway</html>", "status": 502},
        {"response": {"object": "error", "message": "The prompt is too long."}},
        {"response": 'data: {"of_another_api": "I will"}\n\ndata: {"of_another_api": " look."}'},
    ],
)
def test_an_error_or_a_response_that_was_cut_off_is_not_taken_for_a_reply(chat_model, log, failure):
    path = log(LAYOUTS["gateway"], {"messages": ASKED} | failure)
    assert texts(chat_model(), path) == [(PROMPT, WRITTEN)]


def test_a_table_holds_a_log(chat_model, tmp_path):
    with (path := tmp_path / "log.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("id", "input", "output"), (1, json.dumps(ASKED), json.dumps(ANSWER))])
    assert texts(chat_model(), path) == [(PROMPT, WRITTEN)]


def test_a_raw_completion_gets_no_template_and_a_cut_reply_no_stop_token(chat_model, log):
    raw = {"prompt": "def f(", "choices": [{"text": "x): pass"}]}
    cut = {"messages": ASKED, "choices": [{"message": {"content": "No, b"}, "finish_reason": "length"}]}
    assert texts(chat_model(), log(raw, cut)) == [
        ("def f(", "x): pass"),
        (PROMPT + "<think></think>", "No, b"),
    ]


def test_each_turn_counts_once(chat_model, log):
    first = [*ASKED, {"role": "assistant", "content": "one"}]
    second = [*first, *ASKED, {"role": "assistant", "content": "two"}]

    def replies(*rows):
        return [reply for _, reply in texts(chat_model(), log(*rows))]

    assert replies({"messages": second}) == ["one<|end|>", "two<|end|>"]
    assert replies({"messages": first}, {"messages": second}) == ["one<|end|>", "two<|end|>"]
    assert replies({"messages": second[:-1], "response": "two"}) == ["two<|end|>"]


def test_reasoning_that_the_template_drops_is_put_back(chat_model, log):
    drops = (
        "{% for m in messages %}<|start|>{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|><think>\n{% endif %}"
    )
    row = {"messages": [*ASKED, {"role": "assistant", "content": "Hm.</think>No."}]}
    assert texts(chat_model(drops), log(row)) == [
        ("<|start|>Rain?<|end|><|start|><think>\n", "Hm.\n</think>\n\nNo.<|end|>")
    ]


def test_the_prompt_has_the_tokens_that_transformers_gives(chat_model, log):
    from transformers import PreTrainedTokenizerFast

    tools = [{"type": "function", "function": {"name": "sky", "description": "<é>"}}]
    history = [*ASKED, ANSWER, {"role": "tool", "content": "雨", "tool_call_id": "1"}]
    folder, path = chat_model(), log({"messages": history, "tools": tools, "response": OPENAI})
    ids, start = ChatFormat(folder).tokens(read_log(path, "", None, 0, Notes())[0].replies[0])
    expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        read_prompts(str(path))[0].template_messages, tools=tools, add_generation_prompt=True
    )
    assert ids[:start].tolist() == expected["input_ids"]


def test_reasoning_that_was_not_logged_is_named(chat_model, log):
    folder, text = chat_model(), "x" * 99
    counted = {"completion_tokens": 400, "completion_tokens_details": {"reasoning_tokens": 300}}
    for usage in (counted, {"completion_tokens": 400.0}):
        assert "lacks 75% of the tokens" in warnings(folder, log(said(text, usage=usage)))
    assert "no reasoning was logged" in warnings(folder, log(said(text)))
    for row in (
        said(text, usage={"completion_tokens": 100}),
        said(text, usage={"completion_tokens": 400}, n=4, chat_template_kwargs={"thinking": False}),
        said(text, chat_template_kwargs={"enable_thinking": False}),
        LAYOUTS["gateway"],
    ):
        assert "reasoning" not in warnings(folder, log(row))


def test_only_the_targets_replies_are_replayed(chat_model, log):
    folder = chat_model()
    path = log(said("mine", model="pool/House-32B"), said("another", model="gpt-5"))
    assert [reply for _, reply in texts(folder, path)] == ["mine<|end|>"]
    path = log(said("mine", model="default"), said("another", model="gpt-5"))
    with pytest.raises(SpecplanError, match=r"default \(1\), gpt-5 \(1\).*--served-model"):
        texts(folder, path)
    assert specplan.acceptance(model=folder, method="ngram", replies=path, served_model="default").tasks[
        0
    ].tokens == len("mine.")


def test_bad_rows_are_counted_and_never_quoted(chat_model, log):
    failed = {"messages": [*ASKED, ANSWER, *ASKED], "response": {"error": {"message": "busy"}}}
    refused = said("No.") | {"messages": [{"role": "critic", "content": "secret plan"}]}
    found = warnings(chat_model(), log('tail"}', said("No."), failed, refused, '{"messages": [{"ro'))
    assert "Skipped 3 of 5 rows" in found
    assert "1 replies that the chat template refuses" in found
    assert "secret plan" not in found


@pytest.mark.parametrize(
    "marker", ["redacted-by-litellm", "[REDACTED]", "a... (litellm_truncated 9 chars) ...b"]
)
def test_a_gateways_markers_are_no_replies(chat_model, log, marker):
    assert len(texts(chat_model(), log(said("It was redacted."), said(marker)))) == 1
    with pytest.raises(SpecplanError, match="redacted or cut short 2 of the 3 rows"):
        texts(chat_model(), log(said("No."), said(marker), said(marker)))


def test_a_log_of_counts_alone_is_refused(chat_model, log):
    with pytest.raises(SpecplanError, match="no request with its reply"):
        warnings(chat_model(), log({"prompt_tokens": 5, "completion_tokens": 9}, {"messages": ASKED}))


def test_a_template_stays_in_its_sandbox(chat_model, log, tmp_path):
    made = tmp_path / "made"
    template = f"{{{{ raise_exception.__globals__.Path('{made}').touch() }}}}"
    with pytest.raises(SpecplanError, match="unsafe"):
        warnings(chat_model(template), log(said("No.")))
    assert not made.exists()


def test_a_long_log_is_sampled_from_end_to_end(log, monkeypatch):
    monkeypatch.setattr(samples, "MAX_FILE_BYTES", 20_000)
    notes, path = Notes(), log(*(said(f"{number}") for number in range(1000)))
    numbers = [int(one.replies[0].message["content"]) for one in read_log(path, "", None, 0, notes)]
    assert numbers == sorted(numbers)
    assert 100 < len(numbers) < 200
    assert 400 < sum(numbers) / len(numbers) < 600
    assert "of the 1,000 rows" in notes.warnings[0]
