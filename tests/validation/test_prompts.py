import json

import pytest

from specplan.core.errors import SpecplanError
from specplan.validation.prompts import read_prompts, split_prompts


def read(tmp_path, text, name="prompts.jsonl", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_prompts(str(tmp_path / name))


@pytest.mark.parametrize(
    "item",
    [
        "Why?",
        {"prompt": "Why?"},
        {"question_id": 81, "turns": ["Why?", "And then?"]},
        {"instruction": "Why?", "input": ""},
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
    ],
)
def test_the_usual_layouts_give_one_prompt(tmp_path, item):
    for text in (f"{json.dumps(item)}\n\n{json.dumps(item)}\n", json.dumps([item, item], indent=2)):
        assert [p.messages for p in read(tmp_path, text)] == 2 * [[{"role": "user", "content": "Why?"}]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_one_prompt_a_line(tmp_path, encoding):
    prompts = read(tmp_path, "{name} is à\u2028b\r\n\r\n[1, 2]\r\n", "prompts.txt", encoding)
    assert [prompt.text for prompt in prompts] == ["{name} is à\u2028b", "[1, 2]"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": ', "line 2 is not a JSON"),
        ('{"answer": 4}', "no prompt"),
        ('[\n  {"prompt": "a"},\n  {"prompt": ', "ends early"),
        ("[]", "holds no prompts"),
        (" \n", "empty"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(tmp_path, text, message):
    with pytest.raises(SpecplanError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
@pytest.mark.parametrize(
    "text",
    [
        '# mine\n{"prompt": "a // b",}\n// more\n{"prompt": "# c"} // last\n',
        '{"prompt": "a // b"},\n{"prompt": "# c"},\n',
        '// mine\n[\n  {"prompt": "a // b"}, /* more */\n  "# c",\n]\n',
        '[{"prompt": "a // b"},\n {"prompt": "# c"}]\n',
        '```json\n{"prompt": "a // b"}\n{"prompt": "# c"}\n```\n',
        "{'prompt': 'a // b', 'id': None}\n{'prompt': '# c'}\n",
    ],
)
def test_json_may_have_comments_and_trailing_commas(tmp_path, text, name):
    assert [prompt.text for prompt in read(tmp_path, text, name)] == ["a // b", "# c"]


@pytest.mark.parametrize("first", ["# Title", '{"a": 1} is what?', "[INST] Hi [/INST]", "{name}", '"Hi"'])
def test_text_that_starts_like_json_stays_text(tmp_path, first):
    assert [prompt.text for prompt in read(tmp_path, f"{first}\nWhy?\n", "prompts.txt")] == [first, "Why?"]


def test_roles_in_any_case_and_half_an_emoji_are_read(tmp_path):
    turns = [{"from": "Human", "value": "Why \ud83d"}, {"from": "GPT", "value": "Because."}]
    (prompt,) = read(tmp_path, json.dumps({"conversations": turns}))
    assert prompt.messages == [{"role": "user", "content": "Why \ufffd"}]


def test_a_table_is_not_taken_for_lines_of_text(tmp_path):
    with pytest.raises(SpecplanError, match="is CSV"):
        read(tmp_path, "id,prompt\n1,Why?\n", "prompts.csv")
    with pytest.raises(SpecplanError, match="Cannot read"):
        read_prompts("~prompts.txt")


def test_timed_prompts_cover_every_category_and_none_is_held_out_too():
    prompts = sorted(read_prompts(None), key=lambda prompt: prompt.category)
    categories = {prompt.category for prompt in prompts}
    timed, others = split_prompts(prompts, len(categories))
    assert {prompt.category for prompt in timed} == {prompt.category for prompt in others} == categories
    assert not {prompt.text for prompt in timed} & {prompt.text for prompt in others}
