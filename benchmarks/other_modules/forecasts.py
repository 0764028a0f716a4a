"""pytorch-forecasting. The loss to match is the squared error of the module's own forecasts."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_forecasting import RMSE, NBeats, TemporalFusionTransformer, TimeSeriesDataSet

from benchmarks.other_modules.fitting import Case, Own, fit
from lightning_gendim import GeneralizationMonitor

SERIES, PAST, HORIZON = 100, 12, 4
LENGTH = PAST + 2 * HORIZON + 1


def windows() -> tuple[TimeSeriesDataSet, TimeSeriesDataSet]:
    """The last window of each series is held out."""
    random = np.random.default_rng(0)
    series, time = np.divmod(np.arange(SERIES * LENGTH), LENGTH)
    value = 10 + 3 * np.sin(time / 2 + series) + random.normal(size=len(time))
    frame = pd.DataFrame({"series": series, "time": time, "value": value})
    train = TimeSeriesDataSet(
        frame[frame.time < LENGTH - HORIZON],
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=PAST,
        max_prediction_length=HORIZON,
        time_varying_unknown_reals=["value"],
    )
    return train, TimeSeriesDataSet.from_dataset(train, frame, predict=True)


def forecast(monitor: GeneralizationMonitor, kind: Any, with_rmse: bool, **settings: Any) -> Own:
    train, held_out = windows()
    if with_rmse:
        settings["loss"] = RMSE()
    model = kind.from_dataset(train, learning_rate=0.01, log_interval=-1, **settings)
    loader = held_out.to_dataloader(train=False, batch_size=32)
    fit(monitor, model, train.to_dataloader(train=True, batch_size=64), loader)
    with torch.no_grad():
        misses = torch.cat([model.to_prediction(model(x)) - y for x, (y, _) in loader])
    return Own(len(held_out), None, float(misses.square().mean()), is_supported=with_rmse)


_NBEATS = partial(
    forecast, kind=NBeats, widths=[16, 16], num_blocks=[1, 1], num_block_layers=[2, 2]
)
_TFT = partial(forecast, kind=TemporalFusionTransformer, hidden_size=8, attention_head_size=1)
CASES: dict[str, Case] = {
    "nbeats-rmse": partial(_NBEATS, with_rmse=True),
    "nbeats-mase": partial(_NBEATS, with_rmse=False),
    "tft-rmse": partial(_TFT, with_rmse=True),
    "tft-quantiles": partial(_TFT, with_rmse=False),
}
