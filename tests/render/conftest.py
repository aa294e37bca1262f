import pytest

import specplan
from specplan.core.settings import Scenario
from specplan.render.html import page_for
from tests.render import reports


@pytest.fixture(scope="session")
def awkward():
    """A name with markup, mathtext, template syntax, a control character and another script."""
    return "<img src=x onerror=\"alert('x')\"> $\\frac{ {{ 7*7 }} &amp; \x1b 模型" + "_long" * 12


@pytest.fixture(scope="session")
def results(examples, awkward):
    """One result of each kind, for a model or device with that name."""
    plan = {"model": examples / "qwen3-32b.json", "method": "eagle3", "gpu": "h200", "engine": "vllm"}
    named = {"model": awkward, "warnings": [awkward]}
    return {
        "recommend": specplan.recommend(**plan, batch=4, context="32k", alpha=0.7).model_copy(update=named),
        "schedule": specplan.schedule(**plan, max_time_per_token_ms=25).model_copy(update=named),
        "design": specplan.design(**plan, batch=32, max_variants=60).model_copy(update=named),
        "profile-gpu": reports.profile(name=awkward, kernel=awkward),
        "validate": reports.validation(scenario=Scenario(model=awkward), conditions={awkward: awkward}),
    }


@pytest.fixture(scope="session")
def pages(results):
    return {command: page_for(result) for command, result in results.items()}
