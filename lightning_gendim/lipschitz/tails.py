"""What is known about each row's way to the output, and the method that `"auto"` takes from it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Spectral:
    """A layer's constant, or the reason why it has none."""

    value: float | None
    reason: str = ""
    normalizer: str | None = None
    """An operation in the tail, such as `layer_norm`, that makes the constant say nothing."""
    link_rounding: float = 0.0
    """Of the probabilities that the output's logits may have been read back from; 0 if none."""


@dataclass(frozen=True)
class Tail:
    """What is known about the map from one row to the output, before any sample is compared."""

    spectral: Spectral
    caveat: str = ""
    """Why any constant of this row is a heuristic."""
    aliases_output: bool = False
    jacobian: float | str = "the monitor's own forward pass did not run"
    """The estimate, or the reason why there is none."""

    def merged(self, other: "Tail") -> "Tail":
        """Ranks can differ in their BatchNorm statistics, and do in their Jacobians' samples."""
        spectral = max(self.spectral, other.spectral, key=lambda s: (s.value is None, s.value))
        jacobians = [x for x in (self.jacobian, other.jacobian) if isinstance(x, float)]
        jacobian = max(jacobians, default=self.jacobian)
        return Tail(spectral, self.caveat, self.aliases_output, jacobian)


def automatic_method(tails: dict[str, Tail], measured: Sequence[str]) -> tuple[str, str]:
    """One method for all rows, so that they can be compared, and the reason for it."""
    for name in measured:
        spectral = tails[name].spectral
        if spectral.value is None:
            return "empirical", f"{name} has no spectral constant: {spectral.reason}"
        if spectral.normalizer:
            return "empirical", (
                f"the tail of {name} holds `{spectral.normalizer}`, whose constant is huge"
            )
    return "spectral", "every tail has a finite product of norms"
