import pytest


@pytest.fixture
def card(monkeypatch):
    """The pretend card, on which a graph serves only 16 lengths of context."""
    pytest.importorskip("triton")
    from tests.pretend_card import PretendCard

    monkeypatch.setattr("specplan.runner.graphs._CONTEXT_STEP", 16)
    with PretendCard().plugged_in() as plugged:
        yield plugged
