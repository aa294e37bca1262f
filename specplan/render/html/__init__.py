"""Results as self-contained HTML pages. Each kind of result has a module here, with a function `draw`."""

from importlib import import_module

from specplan.core.records import Result

# By class name, so that one page does not pay for the other commands' imports.
_MODULES = {
    "Recommendation": "recommend",
    "Schedule": "schedule",
    "Design": "design",
    "Profile": "profile",
    "Validation": "validate",
}


def page_for(result: Result) -> str:
    """The whole document, in ASCII, which reads the same through any pipe or console encoding."""
    module = import_module(f"{__name__}.{_MODULES[type(result).__name__]}")
    document: str = module.draw(result).html()
    return document
