import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = """\
{%- if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
{%- if message.role == "critic" %}{{ raise_exception("No critic: " + message.content) }}{% endif %}
{{- "<|start|>" + message.role + "\\n" }}
{%- if message.role == "assistant" and loop.last %}<think>{{ message.reasoning_content }}</think>{% endif %}
{%- generation %}{{ message.content }}{% endgeneration %}
{%- for call in message.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}
{{- "<|end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- "<|start|>assistant\\n" + ("<think></think>" if enable_thinking is false else "") }}
{%- endif %}"""


@pytest.fixture
def chat_model(tmp_path):
    """A folder with a tokenizer of bytes and a template that reasons and calls tools. It has no weights."""

    def make(template=TEMPLATE):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
        folder = tmp_path / "house-32b"
        folder.mkdir(exist_ok=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        return folder

    return make


@pytest.fixture
def log(tmp_path):
    def write(*rows):
        path = tmp_path / "log.jsonl"
        path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
        return path

    return write
