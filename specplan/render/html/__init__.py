"""Results as self-contained HTML pages. Each kind of result has a module here, with a function `draw`."""

from importlib import import_module

from specplan.core.records import Result

# Keyed by class name, so that drawing one page does not import every other command.
_MODULES = {
    "Recommendation": "recommend",
    "Schedule": "schedule",
    "Capacity": "capacity",
    "Design": "design",
    "Profile": "profile",
    "Validation": "validate",
}


def page_for(result: Result) -> str:
    """The whole HTML document. It is ASCII, which reads the same through any pipe or console encoding."""
    module = import_module(f"{__package__}.{_MODULES[type(result).__name__]}")
    document: str = module.draw(result).html()
    return document
