"""The Lipschitz constant that a row's bound uses."""

from collections.abc import Callable

from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.lipschitz.stretches import empirical_constant
from lightning_gendim.lipschitz.suffix import Tail
from lightning_gendim.results.notes import Attempts, Code, Note

REFUTED = "pairs of samples are stretched by more than the product of norms, so it was withdrawn"
# About no layer, so that a run warns once, however many rows share the faulty tail.
WITHDRAWAL = Note(
    Code.NO_VALUE,
    "a spectral constant was under the stretch seen between samples, and was withdrawn: the "
    "output depends on more than the layer, or on operations that the monitor cannot follow",
    warns=True,
    subject="withdrawn",
)


def layer_constant(
    tail: Tail,
    method: str,
    cloud: Cloud,
    output_distances: Callable[[], Tensor],
    attempts: Attempts,
) -> tuple[float | None, str | None]:
    """A hidden row's constant, and the method that really gave it."""
    if tail.spectral.value is None and method != "spectral":
        attempts.note(Code.NO_VALUE, f"no spectral constant: {tail.spectral.reason}")
    if method == "jacobian" and not isinstance(tail.jacobian, float):
        text = f"the constant is empirical, with no Jacobian: {tail.jacobian}"
        attempts.note(Code.APPROXIMATE, text)
        method = "empirical"

    def compute() -> float:
        if method == "empirical":
            return empirical_constant(cloud, output_distances())
        if method == "jacobian" and isinstance(tail.jacobian, float):
            return tail.jacobian
        if tail.spectral.value is None:
            raise Failure(f"{tail.spectral.reason}; try lipschitz='empirical'")
        return tail.spectral.value

    value = attempts.number("lipschitz", compute)
    if value is None:
        return None, None
    if tail.caveat:
        attempts.note(Code.APPROXIMATE, f"{tail.caveat}, so its Lipschitz constant is a heuristic")
    return value, method
