"""A client for an OpenAI-compatible server: finding its engine and model, and sending it requests."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.names import EngineName
from specplan.core.secrets import without_secrets
from specplan.engines.http import StatusError, endpoint, error_text, fetch_lines, shown
from specplan.engines.readers.prometheus import Scrape
from specplan.engines.readers.sources import metrics_lines
from specplan.engines.table import all_engines, get_engine
from specplan.validation.prompts import Prompt
from specplan.validation.server.reply import Event, read_events
from specplan.validation.settings import ValidationSettings

_OWNERS = {engine.api.owner: name for name, engine in all_engines().items() if engine.api.owner}
_NOT_THERE = (404, 405, 501)
_ALTERNATIVES = 5
_VERSIONS = {"/version": "version", "/server_info": "version", "/props": "build_info"}
"""The path and the key: vLLM's and TensorRT-LLM's, then SGLang's, then llama.cpp's."""


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    model: str
    engine: EngineName | None
    settings: ValidationSettings
    chat: bool = True
    """False for a model with no chat template, which gets plain completions."""
    ignores_eos: bool = False
    """Make every reply run to its limit on tokens."""

    @property
    def name(self) -> str:
        return shown(self.url)

    def stream(self, prompt: Prompt, max_tokens: int | None = None) -> tuple[float, list[Event]]:
        """Send a streamed request. Returns the time at which it was sent, and the reply's events."""
        settings = self.settings
        sampling = {"top_k": settings.top_k, "top_p": settings.top_p, "seed": settings.seed}
        body = {
            **self._body(prompt, max_tokens or settings.max_new_tokens),
            "stream": True,
            "stream_options": {"include_usage": True},
            **get_engine(self.engine).api.stream_keys,
            **{key: value for key, value in sampling.items() if settings.temperature and value is not None},
        }
        sent_s = time.perf_counter()
        lines = fetch_lines(self._completions, settings.timeout_s, body, is_engine=True)
        return sent_s, read_events(lines, self.name)

    def choices(self, prompt: Prompt) -> list[tuple[str, dict[str, float]]]:
        """Each token of the reply with the top log-probabilities there. Empty if the server gives none."""
        asked = (
            {"logprobs": True, "top_logprobs": _ALTERNATIVES} if self.chat else {"logprobs": _ALTERNATIVES}
        )
        body = self._body(prompt, self.settings.max_new_tokens) | asked
        try:
            found = _json(self._completions, self.settings.timeout_s, body)["choices"][0]["logprobs"]
            if "content" not in found:
                return list(zip(found["tokens"], found["top_logprobs"], strict=True))
            return [
                (step["token"], {other["token"]: float(other["logprob"]) for other in step["top_logprobs"]})
                for step in found["content"]
            ]
        except (SpecplanError, LookupError, TypeError, ValueError):
            return []

    def scrape(self) -> Scrape:
        """The server's /metrics, or an empty scrape if it has none."""
        try:
            return Scrape(metrics_lines(self.url, self.settings.timeout_s, is_engine=True))
        except SpecplanError:
            return Scrape()

    def version(self) -> str | None:
        for path, key in _VERSIONS.items():
            with suppress(SpecplanError, LookupError, TypeError):
                return error_text(_json(endpoint(self.url, path), self.settings.timeout_s)[key])
        return None

    @property
    def _completions(self) -> str:
        return endpoint(self.url, "/v1/chat/completions" if self.chat else "/v1/completions")

    def _body(self, prompt: Prompt, max_tokens: int) -> dict[str, Any]:
        """Our sampling replaces the model's defaults, so that the server runs what was predicted."""
        request = prompt.chat_fields if self.chat else {"prompt": prompt.text}
        return request | {
            **get_engine(self.engine).api.neutral_sampling,
            **({"ignore_eos": True} if self.ignores_eos else {}),
            "model": self.model,
            "max_tokens": max_tokens,
            "temperature": self.settings.temperature,
        }


def connect(url: str, settings: ValidationSettings) -> Server:
    """Ask the server what it serves, and try one tiny request, so that a fault shows before the long run."""
    owners = _listed_models(url, settings.timeout_s)
    model = _choose_model(list(owners), settings, shown(url))
    server = Server(url, model, _OWNERS.get(owners.get(model, ""), settings.engine), settings)
    greeting = Prompt([{"role": "user", "content": "Hello"}])
    refusals: list[StatusError] = []
    for attempt in (server, replace(server, chat=False)):
        try:
            attempt.stream(greeting, max_tokens=2)
        except StatusError as error:
            if error.status not in (400, 429, *_NOT_THERE):
                raise
            if error.status != 429:  # a rate limit is no refusal: the timed requests wait and retry
                refusals.append(error)
                continue
        return attempt
    hint = "" if owners else f" If it does not call its model {model!r}, give the name as --served-model."
    raise SpecplanError(f"{refusals[0]}{hint}")


def _json(url: str, timeout_s: float, body: dict[str, Any] | None = None) -> Any:
    try:
        return json.loads("\n".join(fetch_lines(url, timeout_s, body, is_engine=True)))
    except (ValueError, RecursionError):
        return None


def _listed_models(url: str, timeout_s: float) -> dict[str, str]:
    """Each model's name, and its owner, which identifies the engine. Empty if the server has no list."""
    try:
        listing = _json(endpoint(url, "/v1/models"), timeout_s)
        return {without_secrets(str(item["id"])): str(item.get("owned_by")) for item in listing["data"]}
    except StatusError as error:
        if error.status in (429, *_NOT_THERE):
            return {}
        raise
    except (LookupError, TypeError):
        return {}


def _choose_model(names: list[str], settings: ValidationSettings, place: str) -> str:
    wanted = settings.served_model or settings.model
    if wanted in names or not names:
        return wanted
    if settings.served_model is None and len(names) == 1:
        return names[0]
    fault = f"has no model named {wanted!r}" if settings.served_model else "has several models"
    raise SpecplanError(
        f"{place} {fault}. It serves {', '.join(names[:20])}: give one as --served-model."
        f"{did_you_mean(wanted, names)}"
    )
