"""One model's requests, from a log that may have those of several."""

import re
from collections import Counter

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.tables import Floats
from specplan.engines.readers.requests.columns import BURSTGPT, Chunk, Mask
from specplan.engines.readers.requests.names import Kind, named

_MOST_MODELS = 100


def _key(name: str) -> str:
    """Without a provider, a folder, a revision or a release's date."""
    name = re.sub(r"@.*|[/\\]config\.json$|\.(json|yaml|gguf)$|-20\d\d-?\d\d-?\d\d$", "", name.strip(" /"))
    return re.sub(r"[\W_]", "", re.split(r"[/\\]", name)[-1].lower())


class ModelFilter:
    """Looks for the model that the user `asked` for, which may be "all", or else for the `planned` one."""

    def __init__(self, asked: str | None = None, planned: str = "") -> None:
        self._asked, self._key = asked, _key(asked or planned)
        self._requests: Counter[str] = Counter()
        self.is_found = False

    def keep(self, chunk: Chunk, rows: Mask, requests: Floats) -> Mask:
        """All `rows` until the model is found, and then only its own. BurstGPT's trace is one workload."""
        if self._asked == "all" or (BURSTGPT in chunk.columns and not self._asked):
            return rows
        cells = chunk.first_of(named(Kind.MODEL, chunk.columns))
        names = np.array(
            cells if set(map(type, cells)) <= {str, type(None)} else list(map(str, cells)), object
        )
        mine = np.zeros(len(rows), bool)
        for name in filter(None, dict.fromkeys(names[rows])):
            if _key(name) == self._key:
                mine |= rows & (names == name)
            elif len(self._requests) < _MOST_MODELS or name[:80] in self._requests:
                self._requests[name[:80]] += round(requests[rows & (names == name)].sum())
        self.is_found |= bool(mine.any())
        return mine if self.is_found else rows

    def warnings(self, place: str) -> list[str]:
        """It is an error if the rows that were kept are not known to be one model's."""
        others = ", ".join(f"{name} ({count:,})" for name, count in self._requests.most_common(6))
        if self.is_found:
            return [f"Left out other models' requests: {others}. --traffic-model all pools them."] * bool(
                others
            )
        if self._asked not in (None, "all"):
            problem = f"no request for {self._asked}. It names {others or 'no model'}"
        elif len(set(map(_key, self._requests))) > 1:
            problem = f"the requests of several models: {others}"
        else:
            return []
        raise SpecplanError(
            f"{place} has {problem}. Give --traffic-model with one, or with all to pool them."
        )
