"""A stand-in for a serving engine, on a loopback port, with a clock of its own so that no test waits."""

import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from specplan.validation.server import client

PREFILL_S = 5.0


@dataclass
class Engine:
    """Its rounds accept `accepts` in turn. It sends a round's tokens in one chunk, stamped with its time."""

    owner: str = "vllm"
    models: tuple = ("served",)
    step_s: float = 0.01
    draft_length: int = 0
    accepts: tuple = (0,)
    prompt_tokens: int = 100
    word: str = "word "
    key: str | None = None
    chat: bool = True
    metrics: bool = True
    gap: float | None = None
    """Between its token and "ward ", in the log-probabilities that it gives."""
    faults: dict = field(default_factory=dict)
    """By the number of the completion request, from 0: an HTTP status, "drop", "hang", "error",
    "abort", or "ping", which hangs while it sends keep-alive comments."""
    requests: list = field(default_factory=list)
    keys_seen: set = field(default_factory=set)
    counts: Counter = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)
    closing: threading.Event = field(default_factory=threading.Event)
    url: str = ""

    def events(self, body):
        sent, histogram = 1, [0] * (self.draft_length + 1)
        yield self.chunk(body, 1, sent, PREFILL_S)
        while sent < body["max_tokens"]:
            accepted = self.accepts[sum(histogram) % len(self.accepts)]
            histogram[accepted] += 1
            tokens = min(1 + accepted, body["max_tokens"] - sent)
            sent += tokens
            yield self.chunk(body, tokens, sent, PREFILL_S + sum(histogram) * self.step_s)
        with self.lock:
            self.counts.update(dict(enumerate(histogram)))
        yield {"choices": [{"finish_reason": "length"}]}
        if body.get("return_spec_tokens_details") and self.draft_length:
            details = {
                "spec_correct_drafts_histogram": histogram,
                "spec_num_proposed_drafts": sum(histogram) * self.draft_length,
            }
            yield {"choices": [], "sglext": {"spec_tokens_details": details}}
        yield {"choices": [], "usage": {"prompt_tokens": self.prompt_tokens, "completion_tokens": sent}}

    def chunk(self, body, tokens, sent, time_s):
        text = self.word * tokens
        event = {"choices": [{"delta": {"content": text}} if self.chat else {"text": text}], "at": time_s}
        if body["stream_options"].get("continuous_usage_stats"):
            event["usage"] = {"completion_tokens": sent}
        return event

    def scrape(self):
        rounds = sum(self.counts.values())
        tails = [sum(n for k, n in self.counts.items() if k > i) for i in range(self.draft_length)]
        samples = {
            "drafts_total": rounds,
            "draft_tokens_total": rounds * self.draft_length,
            "accepted_tokens_total": sum(tails),
            **{f'accepted_tokens_per_pos_total{{position="{i}"}}': n for i, n in enumerate(tails)},
        }
        return "".join(f"vllm:spec_decode_num_{name} {value}\n" for name, value in samples.items())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=""):
        self.send_response(status)
        self.send_header("Retry-After", "0.001")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def refused(self):
        given = self.headers.get("Authorization")
        self.server.engine.keys_seen.add(given)
        if self.server.engine.key and given != f"Bearer {self.server.engine.key}":
            self.answer(401, {"error": {"message": f"Incorrect API key: {given}"}})
            return True
        return False

    def do_GET(self):
        engine = self.server.engine
        if self.refused():
            return
        if self.path == "/v1/models":
            self.answer(200, {"data": [{"id": name, "owned_by": engine.owner} for name in engine.models]})
        elif self.path.startswith("/metrics") and engine.metrics and engine.draft_length:
            self.answer(200, engine.scrape())
        else:
            self.answer(404)

    def do_POST(self):
        engine = self.server.engine
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with engine.lock:
            fault = engine.faults.get(len(engine.requests))
            engine.requests.append(body)
        if isinstance(fault, int):
            self.answer(fault)
        elif ("chat" in self.path) != engine.chat:
            self.answer(400, {"message": "This model has no chat template"})
        elif not body.get("stream"):
            top = [
                {"token": engine.word, "logprob": -1},
                {"token": "ward ", "logprob": -1 - (engine.gap or 0)},
            ]
            content = [{"token": engine.word, "top_logprobs": top}]
            self.answer(200, {"choices": [{"logprobs": engine.gap and {"content": content}}]})
        else:
            self.stream(engine, body, fault)

    def stream(self, engine, body, fault):
        lines = [f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in engine.events(body)]
        endings = {"error": 'data: {"error": {"message": "out of memory"}}\n\n', "drop": "", "hang": ""}
        endings |= {"ping": "", "abort": 'data: {"choices": [{"finish_reason": "abort"}]}\n\n' + lines[-1]}
        self.answer(
            200,
            ": ping\n\n" + "".join([*lines[:2], endings[fault]] if fault else [*lines, "data: [DONE]\n\n"]),
        )
        if fault == "hang":
            engine.closing.wait(10)
        with suppress(OSError):  # the client hangs up
            for _ in range(100 if fault == "ping" else 0):
                if not engine.closing.wait(0.05):
                    self.wfile.write(b": ping\n\n")


@pytest.fixture
def start(monkeypatch):
    """Start an `Engine` with the given fields. The client takes each event's time from its stamp."""
    read_events = client.read_events
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=float))
    monkeypatch.setattr(
        client, "read_events", lambda *given: [(e.get("at", 0), e) for _, e in read_events(*given)]
    )
    monkeypatch.delenv("SPECPLAN_API_KEY", raising=False)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    servers = []

    def run(**fields):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.engine = Engine(url=f"http://127.0.0.1:{server.server_port}", **fields)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        servers.append(server)
        return server.engine

    yield run
    for server in servers:
        server.engine.closing.set()
        server.shutdown()
        server.server_close()
