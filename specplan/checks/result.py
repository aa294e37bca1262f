"""What `check` returns."""

from specplan.core.records import Record, Result

Value = bool | int | float | str


class Edit(Record):
    file: str
    line: int | None
    """None where the key is not written in the file."""
    key: str
    """Dotted, with the position of a scenario as a number: scenarios.0.batch."""
    old: Value | list[str] | None
    new: Value | list[str]
    """A list for a key such as layer_types."""


class Fix(Record):
    """A set of edits that makes the rule pass. The rule was judged again with them applied."""

    description: str
    edits: list[Edit]


class Finding(Record):
    rule: str
    scenario: str
    passed: bool
    message: str
    """The value against the limit and, for a failure, the nearest change that passes."""
    value: Value | None
    """In the limit's unit. None where there is no figure."""
    limit: Value
    file: str
    line: int | None
    """The line of the key at fault, or of the rule itself if it passed."""
    fixes: list[Fix] = []


class Outcome(Record):
    """A scenario's plan. A later check compares with it when this result is the baseline."""

    name: str
    model: str
    gpu: str
    tp: int
    draft_length: int
    speedup: float | None
    decode_speedup: float | None = None
    time_per_token_s: float | None
    """This and the other speeds are None for a setup that cannot run or does not fit."""
    tokens_per_s_per_gpu: float | None = None
    with_prefill: bool = False
    """Whether the speeds are those of a loaded server, which prefills other requests between tokens."""
    gpus: int | None = None
    layer_split: int = 1
    kv_tokens: int | None = None


class CheckReport(Result):
    passed: bool
    findings: list[Finding]
    scenarios: list[Outcome]
    """The plan of each scenario that could be planned."""
    file: str
    assumptions: list[str]
    warnings: list[str]

    main_table = ("findings",)

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]
