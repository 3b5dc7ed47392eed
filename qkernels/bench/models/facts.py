"""What is stored of a whole model, beside its times."""

from dataclasses import dataclass, field

DENSE, PLAN = "dense", "plan"


@dataclass(frozen=True)
class Variant:
    """The model in one format, in a plan's, or dense."""

    name: str
    bytes: int
    """Of all its weights."""
    predicted_token: float | None = None
    """Seconds for a generated token."""
    predicted_prompt: float | None = None
    """Seconds for the whole prompt."""
    within_budget: bool = False
    kl: list[float] = field(default_factory=list)
    """From the dense model, in nats a token, for each window of text that no choice has seen."""
    perplexity: float | None = None
    estimated_kl: float | None = None
    """The sum of its layers' sensitivities."""
    split: dict[str, list[float]] = field(default_factory=dict)
    """Seconds of a generated token that went to each part, in each round."""
    note: str = ""


@dataclass(frozen=True)
class Layer:
    name: str
    shape: str
    planned: str = ""
    sensitivity: dict[str, float] = field(default_factory=dict)
    """For each format, the KL divergence that it would cause in this layer alone."""


@dataclass(frozen=True)
class ModelFacts:
    name: str
    prompt: int
    tokens: int
    variants: list[Variant]
    layers: list[Layer] = field(default_factory=list)
    fitted_on: str = ""
    budget: str = ""
    text: str = ""
    notes: list[str] = field(default_factory=list)
    """What could not be done, and why."""
