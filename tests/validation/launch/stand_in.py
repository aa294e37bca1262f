"""A stand-in for an engine's program. It reads any engine's flags, and its costs are those of --behaviour.

It stamps each event with the time that its cost curve gives, and never waits. Like a real engine it has a
worker process, and this one ignores SIGTERM and leaves its process group.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

GOLDEN = (5**0.5 - 1) / 2
PREFILL_S_PER_TOKEN = 1e-4


def flag(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


def draft_length():
    if config := flag("--speculative-config"):
        return json.loads(config)["num_speculative_tokens"]
    if flag("--config") and (found := re.search(r"max_draft_len: (\d+)", Path(flag("--config")).read_text())):
        return int(found[1])
    return int(flag("--speculative-num-steps") or flag("--spec-draft-n-max") or 0)


BEHAVIOUR = json.loads(Path(flag("--behaviour")).read_text())
RECORDS = Path(BEHAVIOUR["records"])
NUMBER = len(list(RECORDS.glob("*.start")))
LENGTH = draft_length()
FAULT = BEHAVIOUR["faults"].get(str(LENGTH))
OWNER = BEHAVIOUR["owner"]
LOCK = threading.Lock()
ACCEPTED = Counter()
"""Rounds, by the tokens that they accepted."""
served = 0


def accepted_in_next_round():
    """Each token is accepted with a chance of alpha. Evenly spread draws keep the sampling noise small."""
    with LOCK:
        draw = (ACCEPTED.total() + 1) * GOLDEN % 1
        accepted = sum(draw < BEHAVIOUR["alpha"] ** depth for depth in range(1, LENGTH + 1))
        ACCEPTED[accepted] += 1
    return accepted


def events(body):
    slowdown = BEHAVIOUR["slowdown"] ** NUMBER
    round_s = BEHAVIOUR["step_s"] * BEHAVIOUR["round_in_steps"][LENGTH] * slowdown
    prompt_tokens = 10 + sum(len(message["content"]) for message in body["messages"]) // 4
    time_s, sent, tokens = prompt_tokens * PREFILL_S_PER_TOKEN, 0, 1
    word = BEHAVIOUR["words"].get(str(LENGTH), "word ")
    while True:
        sent += tokens
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": sent}
        yield {"choices": [{"delta": {"content": word * tokens}}], "usage": usage, "at": time_s}
        if sent >= body["max_tokens"]:
            break
        tokens = min(1 + accepted_in_next_round(), body["max_tokens"] - sent)
        time_s += round_s
    yield {"choices": [{"finish_reason": "length"}], "usage": usage, "at": time_s}


def metrics():
    rounds = ACCEPTED.total()
    tails = [sum(n for k, n in ACCEPTED.items() if k > place) for place in range(LENGTH)]
    samples = {"num_draft_tokens_total": rounds * LENGTH, "num_accepted_tokens_total": sum(tails)}
    if OWNER == "tensorrt_llm":
        for place, count in enumerate(tails):
            samples[f'drafted_tokens_total{{token_position="{place}"}}'] = rounds
            samples[f'accepted_tokens_total{{token_position="{place}"}}'] = count
        return "".join(f"trtllm_spec_decode_{name} {value}\n" for name, value in samples.items())
    samples["num_drafts_total"] = rounds
    for place, count in enumerate(tails):
        samples[f'num_accepted_tokens_per_pos_total{{position="{place}"}}'] = count
    return "".join(f"vllm:spec_decode_{name} {value}\n" for name, value in samples.items())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        if self.path == "/health":
            self.answer(503 if FAULT == "never ready" else 200)
        elif self.path == "/version" and (version := RECORDS / "version").exists():
            self.answer(200, json.dumps({"version": version.read_text()}))
        elif self.path == "/v1/models":
            self.answer(200, json.dumps({"data": [{"id": "served", "owned_by": OWNER}]}))
        elif self.path == ("/prometheus/metrics" if OWNER == "tensorrt_llm" else "/metrics"):
            self.answer(200, metrics() if LENGTH else "")
        else:
            self.answer(*((200, "[]") if self.path == "/metrics" else (404,)))

    def do_POST(self):
        global served
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with LOCK, (RECORDS / f"{NUMBER}.requests").open("a") as record:
            served += 1
            record.write(json.dumps(body) + "\n")
        if FAULT == "dies serving" and served > BEHAVIOUR["dies_after"]:
            print("(EngineCore pid=7) RuntimeError: CUDA error: an illegal memory access was encountered")
            os._exit(1)
        if FAULT == "hangs":
            (RECORDS / "hanging").touch()
            time.sleep(60)
        if not body.get("stream"):
            self.answer(400)
            return
        lines = (f"data: {json.dumps(event)}\n\n" for event in events(body))
        self.answer(200, "".join(lines) + "data: [DONE]\n\n")


def main():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker = os.fork()
    if not worker:
        if sys.platform == "linux":
            os.setsid()
        time.sleep(120)
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    forced = {name: value for name, value in os.environ.items() if name.startswith("SGLANG_")}
    record = {"arguments": sys.argv[1:], "pids": [os.getpid(), worker], "environment": forced}
    (RECORDS / f"{NUMBER}.start").write_text(json.dumps(record))
    if BEHAVIOUR.get("prints_secrets"):
        print("ValueError: bad arguments:", sys.argv[3:], *sys.argv[3:], json.dumps(sys.argv))
        print("ValueError: bad environment:", [one for one in os.environ.values() if "PLANTED" in one])
    print("(EngineCore pid=7) INFO 01-01 00:00:00 [runner.py:1] Starting to load model served...")
    if FAULT == "dies loading":
        print("(EngineCore pid=7) ERROR 01-01 00:00:01 [core.py:9] Traceback (most recent call last):")
        print("(EngineCore pid=7) ERROR 01-01 00:00:01 [core.py:9] torch.OutOfMemoryError: Tried 2.00 GiB")
        print("RuntimeError: Engine core initialization failed. See root cause above.")
        sys.exit(3)
    print(f"GPU KV cache size: {400_000 - 1000 * LENGTH:,} tokens")
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()


main()
