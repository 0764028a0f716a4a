"""The largest stretch seen between pairs of samples: an estimate, from below."""

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.geometry.distances import row_blocks

# Of the median K-th neighbour distance. In closer pairs the ratio is mostly rounding.
_TOO_CLOSE = 0.1


def empirical_constant(cloud: Cloud, output_distances: Tensor) -> float:
    """max ‖u_i − u_j‖ / ‖z_i − z_j‖ over the pairs that are not too close."""
    if cloud.collapsed:
        raise UnmeasurableError("a collapsed layer has no pair to compare")
    n = len(cloud.distances)
    largest = cloud.distances.new_zeros(())
    for part in row_blocks(n, 4 * n):
        gaps = cloud.distances[part, part.start :]
        gaps = torch.threshold(gaps, _TOO_CLOSE * cloud.scale, torch.inf)
        largest = torch.maximum(largest, (output_distances[part, part.start :] / gaps).amax())
    return float(largest)
