"""Every engine has a complete record, and a plan loads only the engine that it names."""

import subprocess
import sys

import pytest

from specplan.core.names import EngineName
from specplan.engines.export import export
from specplan.engines.plan import DraftRange, EnginePlan
from specplan.engines.table import get_engine


@pytest.mark.parametrize("name", EngineName)
def test_an_engine_writes_settings_for_all_that_it_claims(name):
    engine = get_engine(name)
    limits = engine.limits
    assert {*limits.schedule_methods, *limits.tree_methods} <= set(limits.methods)
    for method in limits.methods:
        for kv_dtype in (None, *limits.kv_dtypes):
            plan = EnginePlan(
                target="my/model", method=method, ranges=(DraftRange(1, 1, 1),), kv_dtype=kv_dtype
            )
            settings = export(name, plan)
            assert "my/model" in (settings.text if settings.engine is EngineName.OLLAMA else settings.command)
            assert settings.text
    assert bool(engine.api.metrics_prefix) <= bool(engine.readers_module)


def test_one_engine_loads_no_other_and_no_reader():
    code = "import sys, specplan.engines.export as e; e.get_engine('vllm'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "engines.vllm.export" in loaded
    assert [word for word in ("sglang", "trtllm", "llama_cpp", "readers", "httpx") if word in loaded] == []
