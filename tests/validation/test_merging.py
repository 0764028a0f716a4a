import numpy as np
import pytest
import torch

from lightning_gendim.capture.samples import LayerInfo, Samples
from lightning_gendim.capture.sampling import Numbering, position_keys
from lightning_gendim.capture.totals import Totals
from lightning_gendim.validation.merging import SampleMerge, Share


@pytest.mark.parametrize("places", [(0, 0, 1, 1), (0, 1, 0, 1), (0, 1, 1)])
def test_data_and_tensor_parallelism_together_count_each_sample_once(places):
    held, shares = [], {}
    for rank, place in enumerate(places):
        positions = np.arange(place, 101, 2)
        whole = torch.from_numpy(positions).float()[:, None]
        columns = {"whole": whole, "part": whole + rank}
        rows, totals = dict.fromkeys(columns, LayerInfo(1)), Totals(pairs=len(positions))
        keys = position_keys(positions, 0)
        held.append(Samples(len(positions), keys, columns, rows, totals=totals))
        shares[rank] = Share.of(held[rank], Numbering(place, 2, 101), rows_may_be_split=True)
    merge = SampleMerge(shares, capacity=30)
    merged = merge.assemble([merge.parcel(own, r, 0) for r, own in enumerate(held)], held[0])
    assert (merged.n, merged.totals.pairs, merged.captured_layers) == (101, 101, ["whole"])
    expected = np.argsort(position_keys(np.arange(101), 0))[:30]
    assert merged["whole"].flatten().tolist() == expected.tolist()
