"""What a log's columns mean, and when it must not size a fleet."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import specplan
from benchmarks.request_logs import judge, write_log
from specplan import SpecplanError
from specplan.core.stored_rows import connect
from specplan.engines.readers.traffic import read_traffic
from specplan.validation.prompts import read_prompts

FIXTURES = Path(__file__).parent.parent / "fixtures" / "traffic"
MODEL = str(Path(__file__).parents[2] / "examples" / "llama-3.1-8b.json")
NOON = 1_793_707_200


@pytest.fixture
def read(tmp_path):
    def run(text, *models):
        (tmp_path / "log").write_text(text if isinstance(text, str) else "\n".join(map(json.dumps, text)))
        return read_traffic(str(tmp_path / "log"), *models)

    return run


def log(header, row, count=40):
    """Two requests a second, of 1,000 and 3,000 tokens in turn."""
    return "\n".join([header, *(row(at / 2, 1000 + at % 2 * 2000) for at in range(count))]) + "\n"


def figures(traffic):
    return traffic.requests, traffic.prompt_tokens.mean, traffic.output_tokens.mean, traffic.requests_per_s


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("requests-*")), ids=lambda path: path.name)
def test_one_log_saved_in_many_ways(path):
    assert figures(read_traffic(str(path))) == pytest.approx((26, 4000, 740, 5), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "expected", "cached_share"),
    [
        ("openai-responses-cached.jsonl", (11, 16_000, 200, 2), 0.95),
        ("litellm-spend-logs.json", (11, 10_000, 300, 1), 0.9),
        ("gemini-usage-thoughts.jsonl", (6, 1000, 2000, 1), None),
        ("langfuse-observations.json", (6, 4000, 1000, 1), 0.9),
        ("openai-usage-page.json", (900, 2000, 400, 7.5), 0),
        ("aiperf-summary.csv", (320, 2500, 400, 3.7), None),
    ],
)
def test_each_source_is_counted_as_it_means(name, expected, cached_share):
    traffic = read_traffic(str(FIXTURES / name))
    assert (*figures(traffic), traffic.cached_share) == pytest.approx((*expected, cached_share))


def test_generated_logs_are_read_right_unless_their_times_have_no_unit(tmp_path):
    for seed in range(80):
        requests, choices = write_log(seed, tmp_path / "log")
        verdict, why = judge(tmp_path / "log", requests)
        assert verdict == "right" or (verdict == "refused" and "no unit" in choices["time"]), (seed, why)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("date,time,isl,osl", lambda t, p: f"4/3/2026,10:00:{t:04.1f},{p},50"),
        ("Zeitpunkt;isl;osl", lambda t, p: f"04.03.2026 10:00:{t:04.1f};{p};50"),
        ("time_ms,created,isl,osl", lambda t, p: f"{p},{NOON + t},{p},50"),
        ("timestamp_ms,isl,osl", lambda t, p: f"{NOON + t},{p},50"),
        ("start_ns,isl,osl", lambda t, p: f"{2.5e15 + t * 1e9:.0f},{p},50"),
        ("timestamp,isl,osl", lambda t, p: f"{t},{p},50"),
        ("time_s,context_tokens,input_len,osl", lambda t, p: f"{t},8192,{p},50"),
        ("time_s,prompt_length,prompt_tokens,osl", lambda t, p: f"{t},{4 * p},{p},50"),
        ("time_s,input_tokens,prompt_tokens,osl,total_tokens", lambda t, p: f"{t},7,{p},50,{p + 50}"),
        ("time_s,isl,output_token_count,reasoning_token_count,osl", lambda t, p: f"{t},{p},30,20,50"),
        ("count,request_time,ts,isl,osl,cached", lambda t, p: f"{2 * t + 1:.0f},{p / 999},{t},{p},50,0.5"),
        ("time_s,input_tokens,total_tokens", lambda t, p: f"{t},{p},{p + 50}"),
        ("time_s,prompt_tokens,cached_tokens,osl", lambda t, p: f"{t},100,{p - 100},50"),
        ("time_s,isl,osl,cached_tokens,cache_hit", lambda t, p: f"{t},{p},50,{p - 1000},{p > 1000}"),
        ("time_s,isl,osl,note", lambda t, p: f"{t},{p},50,one, two"),
        ("time_s,isl,osl,note", lambda t, p: f"{t},{p},50," + {3: '"5 inch', 9: '7"'}.get(t, "ok")),
        ("# time_s isl osl", lambda t, p: f"  {t}   {p}  50"),
        ("| time_s | isl | osl |\n|---|---|---|", lambda t, p: f"| {t} | {p:,} | 50 |"),
        ("", lambda t, p: f'2026-03-04 10:00:{t:04.1f} INFO usage {{"isl": {p}, "osl": 50}}'),
    ],
)
def test_values_outrank_names_and_places(header, row, read):
    traffic = read(log(header, row))
    assert (figures(traffic), traffic.warnings) == (pytest.approx((40, 2000, 50, 2)), [])


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("timestamp,isl,osl", lambda t, p: f"{t * 1000:.0f},{p},50", "could be in seconds or milliseconds"),
        ("date,isl,osl", lambda t, p: f"2026-03-0{1 + t // 5:.0f},{p},50", "too coarse"),
        ("ts,isl,osl", lambda t, p: f"3/14/2026 23:5{t // 10:.0f},{p},50", "too coarse"),
        ("ts,isl,osl", lambda t, p: f"1.79371E+12,{p},50", "too coarse"),
        ("ts,isl,osl", lambda t, p: f"12:{t:04.1f},{p},50", "has no dates"),
        ("ts,isl,osl", lambda t, p: f"{20260304235900 + int(t)},{p},50", "no times that can be read"),
        ("ts,isl,osl", lambda t, p: f"03/0{1 + t // 10 * 8:.0f}/2026 10:00:{t:04.1f},{p},50", "or day first"),
        ("time_ms,isl,osl", lambda t, p: f"{p + t},{p},50", "may be no time of arrival"),
        ("ts,timestamp,isl,osl", lambda t, p: f"{NOON + t},{NOON + 99 * t},{p},50", "could both be"),
    ],
)
def test_unclear_times_give_lengths_but_no_rate(header, row, message, read):
    traffic = read(log(header, row))
    assert figures(traffic) == (40, 2000, 50, None)
    assert message in traffic.rate_problem
    assert traffic.warnings == [traffic.rate_problem]


@pytest.mark.parametrize("row", [lambda t, p: f"{t * 2.5:.0f},{p},50", lambda t, p: f"{t * 25},{p},50"])
def test_a_busy_logs_milliseconds_are_not_taken_for_seconds(row, read):
    traffic = read(log("timestamp,isl,osl", row, 1000))
    assert traffic.requests_per_s is None
    assert "could be in seconds or milliseconds" in traffic.rate_problem


def _row(at, **fields):
    return {"ts": NOON + at, "isl": 1000, "osl": 50} | fields


@pytest.mark.parametrize(
    ("rows", "left_out"),
    [
        pytest.param(
            [_row(at, request_id=f"r{at}") for at in [*range(30), *range(10, 40)]], 20, id="overlap"
        ),
        pytest.param([_row(at, id=at) for at in [*range(40), 7]], 1, id="overlap of a table"),
        pytest.param(
            [
                _row(at, uuid=f"{at}{n}", message={"id": f"m{at}"}, osl=n)
                for n in (1, 50, 9)
                for at in range(40)
            ],
            80,
            id="a stream's chunks",
        ),
        pytest.param(
            [_row(at, id=f"{kind}{at}", run_type=kind) for at in range(40) for kind in ("chain", "llm")],
            40,
            id="parents",
        ),
        pytest.param([_row(at, id=at % 20) for at in range(40)], 0, id="a counter that restarts"),
        pytest.param([_row(at, id="chatcmpl-1") for at in range(40)], 0, id="a placeholder"),
        pytest.param([_row(at, id=None if at < 3 else f"r{at}") for at in range(40)], 0, id="no id"),
        pytest.param(
            [_row(at, request_id=f"r{at // 2}", isl=500 + at % 2 * 1000) for at in range(40)],
            0,
            id="two calls for one request",
        ),
    ],
)
def test_a_request_counts_once(rows, left_out, read, monkeypatch):
    monkeypatch.setattr("specplan.core.tables._CHUNK_LINES", 16)
    traffic = read(rows)
    assert figures(traffic) == (40, 1000, 50, 1)
    assert [one.split(" that repeat")[0] for one in traffic.warnings] == [f"Left out {left_out} rows"][
        :left_out
    ]


def test_no_fleet_is_sized_from_unclear_times(tmp_path):
    (path := tmp_path / "log.csv").write_text(log("timestamp,isl,osl", lambda t, p: f"{t * 1000:.0f},{p},50"))
    settings = {"model": MODEL, "gpu": "h100", "method": "ngram", "traffic": str(path), "tp": 1}
    with pytest.raises(SpecplanError, match=r"seconds or milliseconds.*--requests-per-s"):
        specplan.capacity(**settings)
    assert specplan.capacity(**settings, requests_per_s=2).traffic.requests == 40


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("input_tokens,prompt_tokens,osl", lambda t, p: f"{p},{2 * p},50", "input_tokens and prompt_tokens"),
        ("context_length,osl", lambda t, p: "32768,50", "like a limit"),
        ("isl;osl", lambda t, p: "5.000;1.000", "ones or thousands"),
        (
            "isl,osl",
            lambda t, p: f"{p},{'n/a' if t < 2 else 50}",
            "4 of the 40 rows.*line 2 lacks its output",
        ),
        ("isl,osl,note", lambda t, p: f"{p - 500:,},50,ok", "20 of the 40 rows.*line 3 has more cells"),
        ("isl,osl,model", lambda t, p: f"{p + 123:,},50,qwen", "line 2 has more cells"),
        ("isl,osl", lambda t, p: f"{p / 1000}k,50", "1.0k is no count"),
        ("isl,osl", lambda t, p: f"{p},50" if t != 9 else "osl,isl", "line 20 is a second header"),
        ("ts,isl,osl", lambda t, p: f"{NOON + t if t > 5 else ''},{p},50", "line 2 lacks a time"),
        ("isl,osl", lambda t, p: f"{p},{50 * (t < 2)}", "36 of the 40 rows .* have 0 output"),
        ("ts,num_requests,isl,osl", lambda t, p: f"{NOON + t},8,{p},50", "counts several requests"),
        (
            "prompt_tokens_total,generation_tokens_total",
            lambda t, p: f"{9 + t * 800},{9 + t * 80}",
            "counters",
        ),
        ("minute,isl,osl", lambda t, p: f"{NOON + 120 * t},{p},50", "does not count their requests"),
    ],
)
def test_what_cannot_be_settled_is_refused(header, row, message, read):
    with pytest.raises(SpecplanError, match=message):
        read(log(header, row))


def test_failures_spans_and_a_gateways_hits_are_no_load(read):
    good = [{"time_s": at, "isl": 100, "osl": 10, "cache_hit": str(at % 2 == 1)} for at in range(21)]
    traffic = read(good + [{"status": 429}, {"error": {"message": "Busy"}}, {"type": "SPAN"}] * 9)
    assert figures(traffic) == (11, 100, 10, 0.5)
    assert [warning[:20] for warning in traffic.warnings] == ["Left out 27 of 48 ro", "Left out 10 requests"]


def test_cloudflares_own_hits_and_new_apis_cached_tokens(read):
    traffic = read([_row(at, cached=at % 2 == 1, other='{"cache_tokens": 250}') for at in range(41)])
    assert (*figures(traffic), traffic.cached_share) == (21, 1000, 50, 0.5, 0.25)


def test_what_appears_late_in_a_log_still_counts(read, monkeypatch):
    monkeypatch.setattr("specplan.core.tables._CHUNK_LINES", 16)
    early = [{"created": NOON + at, "model": "other", "isl": 9, "osl": 9} for at in range(40)]
    late = [
        {"ts": NOON + 40 + at, "model": "mine", "input_tokens": 80, "output_tokens": 5} for at in range(40)
    ]
    late[-1] |= {"cache_read_input_tokens": 800}
    traffic = read(early + late, "mine")
    assert (*figures(traffic), traffic.cached_share) == pytest.approx((40, 100, 5, 1, 0.2))
    assert (traffic.uncached_tokens.mean, traffic.uncached_tokens.variation) == (80, 0)
    assert traffic.columns["prompt"] == "isl or input_tokens + cache_read_input_tokens"
    # Only the 13th shows that the day comes first.
    dates = read(
        log("ts,isl,osl", lambda t, p: f"{12 + t // 19.5:.0f}/03/2026 00:00:{t % 19.5:04.1f},{p},50")
    )
    assert dates.duration_s == 86_400


def test_a_log_of_several_models_is_read_for_one(read):
    text = log("time_s,model,isl,osl", lambda t, p: f"{t},{'vllm/qwen3-32b' if p > 1000 else 'small'},{p},50")
    with pytest.raises(SpecplanError, match=r"several models: small \(20\), vllm/qwen3-32b \(20\)"):
        read(text)
    with pytest.raises(SpecplanError, match="no request for large"):
        read(text, "large")
    assert figures(read(text, None, "Qwen/Qwen3-32B")) == (20, 3000, 50, 1)
    assert figures(read(text, "small", "Qwen/Qwen3-32B")) == (20, 1000, 50, 1)
    assert figures(read(text, "all")) == (40, 2000, 50, 2)


def test_totals_give_means_and_the_busiest_minute(read):
    header = "start_time,project,num_model_requests,input_tokens,output_tokens\n"
    rows = [(0, "a,60,6000,600"), (0, "b,120,30000,300"), (1, ",,,"), (2, "a,60,12000,1500"), (3, "a,0,0,0")]
    rows += [(5, "a,120,24000,1200")]
    traffic = read(header + "\n".join(f"{NOON + 60 * at},{row}" for at, row in rows))
    assert (*figures(traffic), traffic.peak_requests_per_s) == (360, 200, 10, 1, 3)
    assert (traffic.sample, traffic.prompt_tokens.p99, traffic.warnings) == ([], None, [])
    daily = read(header + "\n".join(f"{NOON + 86_400 * at},{row}" for at, row in rows))
    assert (daily.peak_requests_per_s, "hide the peak" in daily.rate_problem) == (None, True)


def test_times_in_whole_minutes_give_the_rate_of_the_full_ones(read):
    traffic = read(
        "ts,isl,osl\n" + "".join(f"3/14/2026 9:0{at},9,9\n" * n for at, n in enumerate((5, 60, 120, 5)))
    )
    assert (traffic.requests_per_s, traffic.peak_requests_per_s) == (1.5, 2)


@pytest.mark.parametrize(
    "value",
    [
        {
            "count": 2,
            "sum": {"isl": 400, "osl": 10},
            "rows": [{"isl": 100, "osl": 5}, {"isl": 300, "osl": 5}],
        },
        {"isl": [100, 300], "osl": [5, 5]},
        {"isl": {"0": 100, "1": 300}, "osl": {"0": 5, "1": 5}},
        {"columns": ["isl", "osl"], "index": [0, 1], "data": [[100, 5], [300, 5]]},
    ],
)
def test_rows_within_one_object(value, read):
    assert figures(read([value])) == (2, 200, 5, None)


def test_aiperfs_printed_table(read):
    traffic = read(
        "   NVIDIA AIPerf | LLM Metrics\n┏━━━┳━━━┓\n┃ Metric ┃ avg ┃ p99 ┃\n"
        "│ Output Sequence Length (tokens) │ 400.00 │ 419.00 │\n"
        "│ Input Sequence Length │ 2,500.00 │ 2,598.00 │\n"
        "│ (tokens) │ │ │\n│ Request Throughput (requests/sec) │ 3.70 │ N/A │\n"
        "│ Overall Usage Prompt Cache Read % (%) │ 75.00 │ N/A │\n"
    )
    assert (*figures(traffic), traffic.cached_share) == (None, 2500, 400, 3.7, 0.75)


def test_utf_16_needs_no_byte_order_mark(tmp_path):
    (tmp_path / "log").write_bytes("prompt_tokens,output_tokens\n100,5\n".encode("utf-16-le"))
    assert figures(read_traffic(str(tmp_path / "log"))) == (1, 100, 5, None)


def test_a_large_array_is_streamed(read, monkeypatch):
    monkeypatch.setattr("specplan.core.stored_rows._LARGE_BYTES", 10)
    monkeypatch.setattr("specplan.engines.readers.sources.MAX_FILE_BYTES", 10)
    text = json.dumps([{"isl": 100, "osl": 5}] * 3, indent=1)
    assert figures(read(text)) == (3, 100, 5, None)
    with pytest.raises(SpecplanError, match="not a whole, valid JSON file"):
        read(text[:-9])


def test_a_gzip_file_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "log.gz").write_bytes(
        gzip.compress(log("isl,osl", lambda t, p: f"{p},{t:.0f}").encode())[:-12]
    )
    with pytest.raises(SpecplanError, match="cut short"):
        read_traffic(str(tmp_path / "log.gz"))


def test_parquet_is_one_local_file_whatever_its_name(tmp_path):
    for name, tokens in (("a*'[1].parquet", 100), ("ab'1.parquet", 900)):
        duckdb.sql(f"SELECT {tokens} AS isl, 5 AS osl, 'Why?' AS prompt").write_parquet(str(tmp_path / "new"))
        (tmp_path / "new").rename(tmp_path / name)
    path = tmp_path / "a*'[1].parquet"
    assert figures(read_traffic(str(path))) == (1, 100, 5, None)
    assert [prompt.text for prompt in read_prompts(str(path))] == ["Why?"]
    for missing in (str(tmp_path / "*.parquet"), "s3://bucket/log.parquet"):
        with pytest.raises(SpecplanError, match="Cannot read"):
            read_traffic(missing)
    with connect(path) as database:
        for setting in (
            "autoinstall_known_extensions",
            "autoload_known_extensions",
            "enable_external_access",
        ):
            assert database.sql(f"SELECT current_setting('{setting}')").fetchall() == [(False,)]
        with pytest.raises(duckdb.PermissionException):
            database.execute("FROM read_parquet(?)", [str(tmp_path / "ab'1.parquet")])


def test_a_plain_log_loads_no_database():
    code = "import sys; from specplan.engines.readers.traffic import read_traffic"
    code += "; read_traffic(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, FIXTURES / "requests-clean.csv"]
    assert not {"duckdb", "dateutil"} & set(subprocess.check_output(command, text=True).split())
