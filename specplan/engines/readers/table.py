"""The formats of every engine, and of the servers that specplan reads but does not plan for."""

from importlib import import_module

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.names import EngineName
from specplan.engines.readers import desktop_apps
from specplan.engines.readers.formats import Formats
from specplan.engines.readers.prometheus import Scrape
from specplan.engines.table import all_engines, get_engine

ENGINE_FORMATS: dict[EngineName, Formats] = {
    name: import_module(engine.readers_module).FORMATS
    for name, engine in all_engines().items()
    if engine.readers_module
}
ALL_FORMATS = [*ENGINE_FORMATS.values(), desktop_apps.FORMATS]
OBJECT_READERS = [formats.read_object for formats in ALL_FORMATS]


def metrics_acceptance(whole: Scrape, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
    scrape, warnings = whole.of_busiest_model()
    for name, formats in ENGINE_FORMATS.items():
        if name not in scrape.engines or formats.read_metrics is None:
            continue
        if found := formats.read_metrics(
            scrape, f"{get_engine(name).title} metrics in {place}", draft_length
        ):
            changes = {"warnings": [*warnings, *found.warnings], "kv_tokens": scrape.kv_tokens}
            return found.model_copy(update=changes)
    return None
