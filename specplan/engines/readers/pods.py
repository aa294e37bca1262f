"""A log in which kubectl or Compose mixes several containers. Each is followed apart, and they are summed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from specplan.core.activity import Activity, Flow
from specplan.core.names import EngineName
from specplan.engines.readers.meter import Watcher

_PREFIX = re.compile(r"(?:\x1b\[[\d;]*m)?(\[pod/[^\]]+\]|[\w.-]+(?= +\|))")
_MOST_PODS = 1024


@dataclass(slots=True)
class Pod:
    watchers: Mapping[EngineName, Watcher]
    replies: int = 0


class Pods:
    def __init__(self, watchers: Mapping[EngineName, Callable[[], Watcher]]) -> None:
        self._watchers, self._pods = watchers, dict[str, Pod]()
        self.keywords = {word for one in self.of("").watchers.values() for word in one.keywords}

    def of(self, line: str) -> Pod:
        name = match[1] if (match := _PREFIX.match(line)) and len(self._pods) < _MOST_PODS else ""
        if name not in self._pods:
            self._pods[name] = Pod({engine: watcher() for engine, watcher in self._watchers.items()})
        return self._pods[name]

    def activity(self, source: str) -> Activity | None:
        """That of the container with most lines, under the load of all that serve its model."""
        read = [(one, name) for pod in self._pods.values() for name, one in pod.watchers.items() if one.lines]
        if not read:
            return None
        read.sort(key=lambda pair: -pair[0].lines)
        engine = read[0][1]
        first, *others = (one.activity(source) for one, name in read if name is engine)
        model = first.options.get("model")
        alike = [one for one in others if one.running and one.options.get("model") in (None, model)]
        warnings = list(first.warnings)
        if len(alike) < sum(bool(one.running) for one in others):
            warnings.append(f"{source} mixes servers of several models. Give the log of {model} alone.")
        first = replace(first, engine=engine, warnings=warnings)
        return _side_by_side(first, alike) if alike else first


def _side_by_side(first: Activity, others: list[Activity]) -> Activity:
    loads = [one.running for one in (first, *others) if one.running]
    workers = sum(one.workers for one in loads)
    requests = sum(one.requests * one.workers for one in loads) / workers
    running = loads[0]._replace(requests=requests, workers=workers)
    if running.kv_usage:
        running = running._replace(kv_usage=min(running.kv_usage * requests / loads[0].requests, 1))
    flow = first.flow
    if flow and flow.duration_s:
        rates = [
            (one.flow.prompt_tokens / one.flow.duration_s, one.flow.output_tokens / one.flow.duration_s)
            for one in (first, *others)
            if one.flow and one.flow.duration_s
        ]
        prompt, output = (flow.duration_s * sum(column) for column in zip(*rates, strict=True))
        flow = Flow(flow.source, prompt, output, flow.duration_s)
    note = f"{first.source} mixes {1 + len(others)} containers. They are taken to have run side by side."
    return replace(first, running=running, flow=flow, warnings=[*first.warnings, note])
