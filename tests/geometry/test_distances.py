import numpy as np
import torch
from scipy.spatial.distance import cdist

from lightning_gendim.geometry.distances import self_distances


def test_distances_keep_full_precision_under_autocast():
    x = torch.randn(600, 20) + 1000
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(self_distances(x), cdist(x.double(), x.double()), rtol=1e-10)


def test_one_far_point_costs_the_others_no_digits():
    x = torch.randn(300, 5)
    x[7] = 1e20
    np.testing.assert_allclose(self_distances(x), cdist(x.double(), x.double()), rtol=1e-10)
