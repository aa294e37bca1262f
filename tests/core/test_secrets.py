"""Finding secrets however they are spelled, and removing them without harming other text."""

import json
import os
import re
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan.core.secrets import (
    forget_secrets,
    remember_secrets,
    shell_text,
    without_echoes,
    without_secrets,
)

SPELLINGS = [
    "--api-key {0} {0}2 --seed 1",
    "--api-key {0},{0}2",
    "--api_key={0}",
    "--hf_token {0}",
    "-hft {0}",
    "--admin-api-key {0}",
    "--ssl-keyfile-password {0}",
    "--otlp-traces-endpoint http://user:{0}@host:4317",
    "--model-url 'https://host/m.gguf?a=1&token={0}'",
    """--loader-config '{{"s3": {{"secretAccessKey": "{0}"}}, "threads": 4}}'""",
    """--config '{{"api_keys": ["{0}", "{0}2"]}}'""",
    "--loader-config.auth_token={0}",
    "--header 'Authorization: Bearer {0}'",
    "env AWS_SECRET_ACCESS_KEY={0} vllm",
    "docker run -e HF_TOKEN={0} --env=PGPASSWORD={0}2 image",
    "env MY_TOKEN_2={0} MYSQL_PWD={0}2 vllm",
    "--model-url 'https://host/m.gguf?key={0}'",
    "sh -c 'vllm serve --api-key {0}'",
]


@pytest.mark.parametrize("secret", ["Zq", "Zq7-long/secret+value"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_secret_is_removed_however_it_is_given(spelling, secret):
    words = shlex.split(spelling.format(secret.replace("/", "%2F") if "@" in spelling else secret))
    remember_secrets(words)
    for text in (" ".join(words), repr(words), json.dumps(words), shlex.join(words)):
        assert "Zq" not in without_secrets(text)
    assert "Zq" not in shell_text(words)


@given(
    st.text(st.characters(min_codepoint=33, max_codepoint=300, exclude_characters=",\x85\xa0"), min_size=8)
)
def test_any_long_key_is_removed_in_any_escaping(tail):
    forget_secrets()
    remember_secrets(["--api-key", key := f"Zq{tail}"])
    for text in (key, repr(key), json.dumps(key), shlex.quote(key)):
        assert "Zq" not in without_secrets(f"refused {text}.")


def test_a_shell_rebuilds_the_command_from_variables_and_stops_without_them(monkeypatch):
    monkeypatch.setenv("MY_HUB_TOKEN", "hf_0123456789")
    words = ["printf", "%s\\n", "--api-key", "it's a $key", "--json", '{"token": "hf_0123456789"}', ""]
    remember_secrets(words)
    command = shell_text(words)
    assert re.findall(r"\$\{(\w+)", command) == ["API_KEY", "MY_HUB_TOKEN"]

    def run(**variables):
        return subprocess.run(command, shell=True, env=os.environ | variables, capture_output=True, text=True)

    assert run(API_KEY="it's a $key").stdout.splitlines() == words[2:]
    assert run().returncode


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN_READ", "hf_{}"),
        ("GITHUB_PAT", "ghp_{}"),
        ("AWS_SECRET_ACCESS_KEY", "/{}/K7+b"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer {},tenant=a"),
        ("MODEL_URL", "https://host/m.gguf?X-Amz-Signature={}&a=1"),
    ],
)
def test_a_secret_in_the_environment_is_removed(monkeypatch, name, value):
    monkeypatch.setenv(name, value := value.format("Zq0123456789abcdefgh"))
    remember_secrets()
    assert "Zq" not in without_secrets(f"{name}: {value}")


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("[{'msg': 'Field required', 'input': {'content': 'my salary'}}]", "Field required"),
        ("Input should be a list [type=list_type, input_value='my salary']", "should be a list"),
        ("Failed to parse input at pos 12: my\nsalary", "Failed to parse"),
    ],
)
def test_a_servers_error_does_not_quote_the_conversation(said, kept):
    assert kept in without_echoes(said)
    assert "salary" not in without_echoes(said)


def test_a_traceback_has_no_secret(cli, monkeypatch):
    monkeypatch.setenv("SPECPLAN_DEBUG", "1")
    monkeypatch.setenv("HF_TOKEN", "hf_Zq0123456789")
    monkeypatch.setattr("specplan.cli.app.build_app", lambda _: int(os.environ["HF_TOKEN"]))
    error = cli("gpus").err
    assert "Traceback" in error
    assert "Zq" not in error


def test_other_text_is_left_alone(monkeypatch):
    variables = {"VLLM_API_KEY": "vllm", "DB_PASSWORD": "postgres", "HF_TOKEN_PATH": "/home/me/token"}
    for name, value in (
        variables | {"CACHE_KEY": "llama-3.1-8b", "SECRET_NAME": "llama-3.1-8b", "MAX_TOKENS": "12345678"}
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SSH_AUTH_SOCK", "agent.0123456789abcdef")
    words = shlex.split("--tokenizer org/tokenizer --max-num-batched-tokens 8192 --eos-token '<|end|>'")
    words += ["--tokenizer-revision", "0123456789abcdef0123", "--api-key-file", "agent.0123456789abcdef"]
    remember_secrets([*words, "--api-key", "1", "vllm"])
    text = '{"engine": "vllm", "batch": 1, "model": "/home/postgres/llama-3.1-8b", "step_s": 0.12345678}'
    assert without_secrets(text) == text
    assert shell_text(words) == shlex.join(words)


@pytest.mark.parametrize("secret", ['Zq-before"Zq-after', "Zq-before'Zq-after", "Zq-before\\Zq-after"])
def test_a_quote_does_not_end_a_secret_in_json(secret):
    remember_secrets(words := ["--loader-config", json.dumps({"password": secret, "threads": 4})])
    for text in (secret, " ".join(words), repr(words), json.dumps(words), shell_text(words)):
        assert "Zq" not in without_secrets(text)


def test_a_numeric_key_leaves_other_figures_whole():
    remember_secrets(["--api-key", "99999999"])
    text = json.dumps({"share": 0.7 + 0.1, "rate": 0.99999999, "bytes": 1999999990})
    assert without_secrets(f"{text} refused 99999999.") == f"{text} refused [secret]."


def test_a_server_cannot_echo_a_short_key():
    remember_secrets(["--api-key", "s3cr3", "1"])
    assert without_echoes("Wrong key given: s3cr3. Rank 1") == "Wrong key given: [secret]. Rank 1"


def test_several_flags_in_one_word_hold_only_their_own_secrets():
    remember_secrets(["--seed 1 --api-key planted-1 --hf-token=planted-2", "launch-logs"])
    assert without_secrets("planted-1 planted-2 launch-logs") == "[secret] [secret] launch-logs"
    assert "PLANTED" not in shell_text(["planted-1", "planted-2"])


def test_the_verb_pass_names_no_secret():
    remember_secrets(["DB_PASSWORD=a"])
    assert without_secrets("or pass a copy, --pass a") == "or pass a copy, --pass [secret]"
