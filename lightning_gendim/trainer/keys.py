"""Hands a report's values to Lightning, as `self.log` in the running hook does."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


def log_keys(
    module: "LightningModule", values: Mapping[str, float], withheld: Collection[str]
) -> None:
    """The `withheld` keys reach callbacks, but no logger.

    `log` walks and copies a key's whole accumulator at each call, which over a hundred keys is up
    to a fifth of the monitor's time. So an accumulator that exists is given its value directly.
    The first key still goes through `log`, which then resets what the last validation has left.
    """
    accumulators = module.trainer._results
    for number, (key, value) in enumerate(values.items()):
        name = f"{module._current_fx_name}.{key}"
        if number > 0 and accumulators and name in accumulators:
            accumulators.update_metrics(name, accumulators[name].value.new_tensor(value), 1)
            continue
        to_loggers = None  # Lightning's default; True warns where there is no logger
        if key in withheld:
            to_loggers = False
        # Every rank logs the same values. The last two flags together skip Lightning's reduction
        # over ranks, and its warning about skipping it.
        module.log(
            key,
            value,
            logger=to_loggers,
            add_dataloader_idx=False,
            sync_dist=True,
            rank_zero_only=True,
        )
