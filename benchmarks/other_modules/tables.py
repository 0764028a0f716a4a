"""pytorch-tabular, through its `TabularModel`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig, FTTransformerConfig

from benchmarks.other_modules.fitting import EPOCHS, Case, Own
from lightning_gendim import GeneralizationMonitor

COLUMNS = ["a", "b", "c", "d"]


def table(task: str) -> pd.DataFrame:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(400, len(COLUMNS))), columns=COLUMNS)
    frame["colour"] = random.choice(["red", "green", "blue"], len(frame))
    frame["target"] = frame.a - frame.b + (frame.colour == "red") + random.normal(size=len(frame))
    if task == "classification":
        frame["target"] = np.digitize(frame.target, [-0.5, 1.0])
    return frame


@contextmanager
def in_a_temporary_folder() -> Iterator[None]:
    """The library writes its logs into the working directory."""
    before = os.getcwd()
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def tabular(monitor: GeneralizationMonitor, config: Any, task: str, **settings: Any) -> Own:
    frame = table(task)
    train, held_out = frame[:200], frame[200:]
    trainer = TrainerConfig(
        batch_size=64,
        max_epochs=EPOCHS,
        accelerator="cpu",
        checkpoints=None,
        early_stopping=None,
        load_best=False,
        progress_bar="none",
        trainer_kwargs={"enable_model_summary": False},
    )
    with in_a_temporary_folder():
        model = TabularModel(
            data_config=DataConfig(["target"], COLUMNS, ["colour"]),
            model_config=config(task=task, learning_rate=0.01, **settings),
            optimizer_config=OptimizerConfig(),
            trainer_config=trainer,
            verbose=False,
            suppress_lightning_logger=True,
        )
        model.fit(train, held_out, callbacks=[monitor])
    logged, error = model.trainer.callback_metrics, None
    if task == "classification":
        error = 1 - float(logged["valid_accuracy"])
    return Own(len(held_out), error, float(logged["valid_loss"]))


_MLP = partial(tabular, config=CategoryEmbeddingModelConfig, layers="32-16")
CASES: dict[str, Case] = {
    "classification": partial(_MLP, task="classification"),
    "regression": partial(_MLP, task="regression"),
    "ft-transformer": partial(
        tabular,
        config=FTTransformerConfig,
        task="classification",
        input_embed_dim=8,
        num_heads=2,
        num_attn_blocks=2,
    ),
}
