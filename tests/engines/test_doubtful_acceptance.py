"""Figures that are no real acceptance, or that show a fault, and the drafter trainers' own results."""

import json
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.engines.readers.acceptance import read_acceptance

LLAMA = Path(__file__).parents[2] / "examples/llama-3.1-8b.json"
SUMMARY = "Acceptance length: 1.48\nDrafts: 40000\nDraft tokens: 160000\nAccepted tokens: 19200\n"
TABLE = [
    ["subset", "acceptance_length", "pos_0", "pos_1", "pos_2", "pos_3"],
    ["question", "2.400", "65.0%", "40.0%", "22.0%", "13.0%"],
    ["writing", "2.400", "63.0%", "39.0%", "24.0%", "14.0%"],
]


@pytest.fixture
def saved(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "saved.txt").write_bytes(text.encode(encoding))
        return str(tmp_path / "saved.txt")

    return write


def plan(method="eagle3", **settings):
    return specplan.recommend(model=LLAMA, gpu="h100", method=method, **settings)


@pytest.mark.parametrize(
    "text",
    [
        f"Namespace(dataset_name='NAME', random_input_len=1024)\n{SUMMARY}",
        f"$ vllm bench serve --dataset-name NAME --random-input-len 1024\n{SUMMARY}",
        json.dumps({"dataset_name": "NAME", "random_input_len": 1024, "accept_length": 1.48}),
    ],
)
def test_acceptance_on_random_tokens_is_not_planned_on(saved, text):
    random = plan(acceptance_from=saved(text.replace("NAME", "random")), accept_length_at=4)
    assert (random.speedup, random.acceptance.guessed) == (plan().speedup, True)
    assert "random tokens" in " ".join(random.warnings)
    real = plan(acceptance_from=saved(text.replace("NAME", "sharegpt")), accept_length_at=4)
    assert real.acceptance.accept_length == pytest.approx(1.48)


@pytest.mark.parametrize(
    ("method", "rates", "broken"),
    [
        ("dflash", "0.25,0,0,0", True),
        ("eagle3", "0.7,0.002,0", True),
        ("mtp", "0.25,0.1", True),
        ("eagle3", "0.1,0.05", True),
        ("eagle3", "0.33,0.1,0.035", False),
        ("mtp", "0.85,0.4,0.1", False),
        ("ngram", "0.1,0,0", False),
    ],
)
def test_a_broken_setup_is_told_from_a_weak_drafter(cli, method, rates, broken):
    page = cli(
        "recommend", "--model", LLAMA, "--gpu", "h100", "--method", method, "--accept-rates", rates
    ).out
    assert ("setup fault" in " ".join(page.split())) == broken
    assert page.startswith("The drafter's setup looks broken") == broken


def test_specforges_result_gives_each_length_and_skips_its_baseline(saved):
    def runs(*lengths):
        return [
            {
                "steps": steps,
                "topk": 1,
                "num_draft_tokens": steps and steps + 1,
                "metrics": [{"accept_length": one}],
            }
            for steps, one in zip((0, 3, 5), (1, *lengths), strict=True)
        ]

    assert read_acceptance(saved(json.dumps({"a": runs(2.3, 2.6)}, indent=1))).by_draft_length == [
        (3, 2.3),
        (5, 2.6),
    ]
    two = read_acceptance(saved(json.dumps({"a": runs(2, 2.5), "b": runs(3, 3.5)})))
    assert (two.by_draft_length, len(two.warnings)) == ([(3, 2.5), (5, 3)], 1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            "Results\n" + "\n| --- |\n".join(f"| {' | '.join(row)} |" for row in TABLE) + "\n\nDone in 3 s",
            "utf-8",
        ),
        ("\r\n".join(",".join(row) for row in TABLE).replace("pos", "acceptance_at_pos"), "utf-8-sig"),
        ("\n".join(";".join(row) for row in TABLE).replace(".", ",").replace("%", ""), "utf-16"),
    ],
)
def test_a_table_of_rates_by_position(saved, text, encoding):
    assert read_acceptance(saved(text, encoding)).per_position == pytest.approx([0.64, 0.395, 0.23, 0.135])


def test_a_tables_rows_weigh_by_their_rounds_and_must_add_up(saved):
    header = "num_drafts,acceptance_length,pos_0,pos_1\n"
    assert read_acceptance(saved(header + "300,2.4,0.8,0.6\n100,1.6,0.4,0.2")).per_position == pytest.approx(
        [0.7, 0.5]
    )
    assert read_acceptance(saved(header + "300,2.2,0.8,0.5")).per_position == pytest.approx(
        [0.8, 0.4]
    )  # conditional
    spreadsheet = header.upper() + '"3,000",2.4,8e-01,0.6\n"1,000",1.6,0.4,0.2\nTotal,4,1.2,0.8'
    assert read_acceptance(saved(spreadsheet)).per_position == pytest.approx([0.7, 0.5])
    for row, cause in (("300,2.9,0.8,0.5", "do not add up"), ("300,2.3,0.8", "lacks a number")):
        with pytest.raises(SpecplanError, match=cause):
            read_acceptance(saved(header + row))
