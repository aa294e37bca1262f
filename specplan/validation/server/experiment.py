"""What is predicted, and what the servers are asked, whether specplan starts them or they are up."""

from dataclasses import dataclass

from specplan.core.notes import Notes
from specplan.setup.setup import Setup
from specplan.validation.report import AcceptanceOrigin
from specplan.validation.server.load import Load
from specplan.validation.server.timing import Waves
from specplan.validation.settings import ValidationSettings


@dataclass(frozen=True, slots=True)
class Experiment:
    settings: ValidationSettings
    setup: Setup
    """At the heaviest load. It makes the prediction that is judged, and no timing changes it."""
    batches: list[int]
    requests: Waves | Load
    lengths: list[int]
    """The draft lengths from which one is recommended."""

    @property
    def compares_texts(self) -> bool:
        settings = self.settings
        return isinstance(self.requests, Waves) and not (settings.temperature or settings.random_weights)

    @property
    def acceptance_origin(self) -> AcceptanceOrigin:
        if self.settings.random_weights:
            return "forced"
        if self.setup.scenario.acceptance_keys:
            return "given"
        return "measured" if self.setup.inputs.acceptance else "typical"

    def recommended(self, setup: Setup) -> int:
        return setup.predict(self.lengths).best_length

    def notes(self) -> Notes:
        """What is known before any timing."""
        setup, requests = self.setup, self.requests
        loaded = isinstance(requests, Load)
        notes = setup.notes.copy() if loaded else setup.notes.without("context")
        notes.extend(requests.requests.notes)
        if not self.settings.random_weights:
            notes.warn("few-prompts", *requests.requests.warnings(max(self.batches)))
            if self.settings.prompts is None:
                notes.assume(
                    "prompts", "The prompts are built in. Acceptance depends on them: give --prompts."
                )
            if isinstance(requests, Load) or requests.context:
                ending = ", and replies run on past their natural end" if loaded else ""
                notes.assume(
                    "synthetic-lengths",
                    f"Short prompts are padded with random words{ending}. That can change the acceptance: "
                    "prompts that already have the right length are best.",
                )
        elif setup.target.active_parameters < setup.target.parameters:
            notes.warn(
                "random-routing",
                "A router with random weights chooses other experts than a trained one, so a trained model's "
                "verify pass may read more or fewer of them.",
            )
        return notes
