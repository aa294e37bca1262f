from pathlib import Path

import pytest

from specplan.core.dtypes import Dtype, parse_dtype
from specplan.core.errors import SpecplanError
from specplan.core.setting_types import as_list
from specplan.core.settings import Scenario


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, []),
        (8, [8]),
        ("a, b.json", ["a, b.json"]),
        (Path("a"), [Path("a")]),
        ({"method": "mtp"}, [{"method": "mtp"}]),
        ((1, 2), [1, 2]),
        ({3}, [3]),
        (range(1, 3), [1, 2]),
    ],
)
def test_one_value_or_several_become_a_list(value, expected):
    assert as_list(value) == expected


@pytest.mark.parametrize(
    "text", ["1,8", "1 8", "1,8,", "64,128", "1,256", "200,400", "1,10,100", "1,100,200", "1, 536", "1,1536"]
)
def test_text_is_split_at_commas_and_spaces(text):
    assert as_list([text, 7], split=True) == [*text.replace(",", " ").split(), 7]


@pytest.mark.parametrize(
    ("text", "number"), [("1,536", 1536), ("8,192", 8192), ("1,024,4096", 1024), ("512,1,536", 1536)]
)
def test_a_thousands_separator_is_never_read_as_two_values(text, number):
    with pytest.raises(SpecplanError, match=f"Write {number} for one"):
        as_list(text, split=True)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("torch.bfloat16", "bf16"),
        ("Half", "fp16"),
        ("FP8-E4M3", "fp8"),
        ("float8_e5m2", "fp8"),
        ("NV_FP4", "nvfp4"),
    ],
)
def test_a_setting_takes_any_spelling_of_a_dtype(text, dtype):
    assert Scenario.parse({"model": "m", "kv_dtype": text}).kv_dtype == dtype


def test_a_bare_fp4_means_what_the_caller_says():
    assert parse_dtype("fp4", fp4=Dtype.NVFP4) is Dtype.NVFP4
    with pytest.raises(SpecplanError, match="one of fp32"):
        Scenario.parse({"model": "m", "weight_dtype": "fp4"})
