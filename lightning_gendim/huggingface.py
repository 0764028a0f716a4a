"""The adapter for Hugging Face's Trainer. It needs `transformers` and `accelerate`."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from transformers import Trainer, TrainerCallback

from lightning_gendim._support.faults import Warner
from lightning_gendim._support.structures import map_tensors
from lightning_gendim.display.scalars import scalars
from lightning_gendim.options import LayerPattern, Options
from lightning_gendim.outcomes.numbering import Numbering
from lightning_gendim.report import Report
from lightning_gendim.results.quantities import selectable
from lightning_gendim.run.history import History
from lightning_gendim.run.results import RunResults
from lightning_gendim.run.run import Run
from lightning_gendim.run.runner import Runner
from lightning_gendim.run.training import Training
from lightning_gendim.standalone import known_options
from lightning_gendim.storage.hyperparameters import flattened
from lightning_gendim.trainer.watched import needs_layers
from lightning_gendim.validation.connecting import connected_ranks
from lightning_gendim.validation.host import Host, LoaderFacts
from lightning_gendim.validation.ranks import Ranks

__all__ = ["GeneralizationCallback"]

_NO_SETTING = re.compile(r"(_dir|_name|_token|_id|_checkpoint)$")
_DISPLAYS = {
    "PrinterCallback": "on_log",
    "ProgressCallback": "on_log",
    "NotebookProgressCallback": "on_evaluate",
}
"""By name, since importing the last one needs IPython."""
_HEADLINES = ("error", "certified_error", "r2")
_SEVERAL_GPUS = (
    "the Trainer would copy the model to several GPUs with nn.DataParallel, where it cannot be "
    "watched; start the script with `accelerate launch`, or set CUDA_VISIBLE_DEVICES to one GPU"
)


def _watched_key(trainer: Any) -> str:
    """The metric that picks the Trainer's best model, as it stands among an evaluation's."""
    key: str = trainer.args.metric_for_best_model or ""
    return key if not key or key.startswith("eval_") else f"eval_{key}"


def _our_part(key: str, prefix: str) -> str:
    """
    >>> _our_part("eval_news_gendim/error", "gendim"), _our_part("eval_loss", "gendim")
    ('gendim/error', '')
    """
    found = re.search(rf"_({re.escape(prefix)}(_\w+)?/.+)", key)
    return found[1] if found else ""


class _Runner(Runner):
    """One call of `train`, or one evaluation outside it. Every rank must make one."""

    def __init__(self, trainer: Any, options: Options, stage: str) -> None:
        self.stage, self.is_main = stage, trainer.is_world_process_zero()
        self.epoch = math.ceil(trainer.state.epoch or 0)
        self.train_loader: DataLoader[Any] | None = None
        self.dataloader: Any = None
        self.metrics: dict[str, float] = {}
        self.key_prefix = ""
        self._trainer, self._options, self._ranks = trainer, options, Ranks()
        if trainer.args.world_size > 1 and dist.is_available() and dist.is_initialized():
            self._ranks = connected_ranks(None)

    def host(self) -> Host:
        arguments = self._trainer.args
        prepare = partial(map_tensors, function=lambda _, tensor: tensor.to(arguments.device))
        host = Host(arguments.device, prepare, train_loader=self.train_loader, has_a_step=True)
        return replace(host, world_size=arguments.world_size)

    def loader(self, index: int, ranks: Ranks) -> LoaderFacts:
        """With several processes, accelerate deals whole batches, and fills up the last ones."""
        loader, numbering = self.dataloader, Numbering(ranks.rank, ranks.size)
        shard = getattr(loader, "batch_sampler", None)
        whole = getattr(shard, "batch_sampler", None)
        if not isinstance(whole, BatchSampler) or getattr(shard, "split_batches", False):
            return LoaderFacts.of(loader, numbering)
        sampler: Any = whole.sampler
        numbering = replace(numbering, total=len(sampler), batch_size=whole.batch_size)
        order = range(len(sampler)) if type(sampler) is SequentialSampler else None
        return LoaderFacts(numbering, whole.batch_size, order)

    def ranks(self) -> Ranks:
        return self._ranks

    def epoch_and_step(self) -> tuple[int, int]:
        return self.epoch, self._trainer.state.global_step

    def will_validate(self) -> bool:
        return bool(self._trainer.args.eval_strategy != "no")

    def is_last_validation(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps)

    def why_layers_are_needed(self) -> str:
        key, prefix = _watched_key(self._trainer), self._options.prefix
        if needs_layers(_our_part(key, prefix), prefix):
            return f"`metric_for_best_model` is {key!r}, which needs the layers every time"
        return ""

    def log(self, reports: Sequence[Report], warner: Warner) -> None:
        # The Trainer's own prefix tells the stage and the data set.
        plain = replace(reports[0], stage="validate", dataloader_idx=0)
        for key, value in scalars(plain, self._options.prefix).items():
            accepted = re.sub(r"[^\w./ -]", "_", key)  # MLflow raises on any other character
            self.metrics[f"{self.key_prefix}_{accepted}"] = value

    def logged_value(self, key: str) -> float | None:
        return float(self.metrics[key]) if key in self.metrics else None

    def log_folders(self) -> list[str]:
        return [self._trainer.args.output_dir]

    def tensorboard_folder(self) -> str | None:
        arguments = self._trainer.args
        return arguments.output_dir if "tensorboard" in arguments.report_to else None

    def hyperparameters(self) -> dict[str, str]:
        settings = {
            k: v for k, v in self._trainer.args.to_dict().items() if not _NO_SETTING.search(k)
        }
        return flattened({"model": getattr(self._trainer.model, "name_or_path", ""), **settings})


class GeneralizationCallback(RunResults, TrainerCallback):  # type: ignore[misc]
    """`GeneralizationMonitor` for Hugging Face's Trainer.

    It reads the Trainer's own evaluations, and adds its keys to their metrics, as in
    `eval_gendim/certified_error`. The history goes to `output_dir`, and the state into each
    checkpoint. If `metric_for_best_model` is one of its keys, it sets `greater_is_better`.

    Args:
        trainer: The Trainer that you then give it to, with `add_callback`.
        layers: Module names, globs or classes. By default they are chosen from the model.
        **options: Any other option of `GeneralizationMonitor`. By default `select_by` is the
            Trainer's `metric_for_best_model`, so that both keep the same checkpoint.

    Raises:
        TypeError: If `trainer` is no Trainer, or an option is unknown.
        ValueError: If an option has a wrong value, or the Trainer would use nn.DataParallel.
    """

    def __init__(
        self, trainer: Trainer, layers: Sequence[LayerPattern] | None = None, **options: Any
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError("use `trainer.add_callback(GeneralizationCallback(trainer))`")
        if trainer.args.n_gpu > 1:
            raise ValueError(_SEVERAL_GPUS)
        self._trainer: Any = trainer
        self._options = self._following_the_trainer(known_options(layers, options))
        self._history, self._training = History(), Training()
        self._warner = Warner(silent=not trainer.is_world_process_zero())
        self._fit: tuple[Run, _Runner] | None = None
        self._evaluating: tuple[Run, int] | None = None
        self._sets: dict[str, int] = {}
        # A callback is told of no batch, but these methods are there to be overridden.
        self._wrap(trainer, "evaluation_loop", self._evaluation_loop)
        self._wrap(trainer, "prediction_step", self._prediction_step)
        self._wrap(trainer, "training_step", self._training_step)
        for callback in trainer.callback_handler.callbacks:
            if hook := _DISPLAYS.get(type(callback).__name__):
                self._wrap(callback, hook, self._display)

    def _following_the_trainer(self, options: Options) -> Options:
        arguments, key = self._trainer.args, _watched_key(self._trainer)
        if ours := _our_part(key, options.prefix):
            mode = selectable().get(ours.partition("/")[2])
            arguments.greater_is_better = mode == "max" or "_recall/" in ours
            if options.every_n_validations > 1:
                raise ValueError(f"{key!r} is needed every time: leave out `every_n_validations`")
        sets = self._trainer.eval_dataset
        is_of_the_first = not isinstance(sets, dict) or key.startswith(f"eval_{next(iter(sets))}_")
        if key and is_of_the_first and options.select_by == "auto":
            return replace(
                options, select_by=(key, "max" if arguments.greater_is_better else "min")
            )
        return options

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if self in self._trainer.callback_handler.callbacks:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, update_wrapper(call, original))

    def _display(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The reporters get all of our keys. On the screen, a hundred would bury the user's."""
        prefix, watched = self._options.prefix, _watched_key(self._trainer)
        shown = {"", *(f"{prefix}/{name}" for name in _HEADLINES)}
        for name in kwargs.keys() & {"logs", "metrics"}:
            items = kwargs[name].items()
            kwargs[name] = {k: v for k, v in items if k == watched or _our_part(k, prefix) in shown}
        return original(*args, **kwargs)

    @property
    def _state_key(self) -> str:
        return f"lightning_gendim:{self._options.prefix}"

    def _new_run(self, stage: str) -> tuple[Run, _Runner]:
        runner, model = _Runner(self._trainer, self._options, stage), self._trainer.model
        return Run(model, self._options, runner, self._history, self._training), runner

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._history.start_call()
        if stored := state.stateful_callbacks.get(self._state_key):
            self._history.load_state_dict(json.loads(stored), resuming=True)
        self._training, self._sets = Training(), {}
        self._fit = run, runner = self._new_run("fit")
        # A plain loader, since reading accelerate's own would move its state and the other ranks'.
        source, size = kwargs["train_dataloader"], args.per_device_eval_batch_size
        runner.train_loader = DataLoader(source.dataset, size, collate_fn=source.collate_fn)
        run.start_training()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._fit is not None:  # the Trainer's logs call the first epoch 1 when it has ended
            self._fit[1].epoch = math.floor((state.epoch or 0) + 1e-6) + 1

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit[0].close()

    def _training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._fit is not None:
            self._fit[0].see_training_batch(inputs)
        return original(model, inputs, *args, **kwargs)

    def _evaluation_loop(
        self, original: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        prefix, fit = kwargs.get("metric_key_prefix", "eval"), self._fit
        fit = fit if self._trainer.is_in_train else None
        if fit is not None and not prefix.startswith("eval"):  # another callback's own evaluation
            return original(dataloader, *args, **kwargs)
        stage = "validate" if prefix.startswith("eval") else "test"
        run, runner = fit or self._new_run(stage)
        index = self._index_of(prefix, stage)
        runner.dataloader, runner.key_prefix, self._evaluating = dataloader, prefix, (run, index)
        run.start_validation(index)
        try:
            output = original(dataloader, *args, **kwargs)
        except BaseException:
            run.abandon()
            raise
        finally:
            self._evaluating = None
        runner.metrics = output.metrics
        run.end_validation()
        run.write_reports()
        if fit is None:
            run.close()
        else:
            self._stand_in_for_a_missing_key(output.metrics, prefix)
            # The Trainer saves this with each checkpoint, and loads it on a resume.
            state = json.dumps(self._history.state_dict())
            self._trainer.state.stateful_callbacks[self._state_key] = state
        return output

    def _index_of(self, prefix: str, stage: str) -> int:
        """Data sets are numbered as they first come, and each has its own prefix."""
        known = [each for each in self._sets if each.startswith("eval") == (stage == "validate")]
        return self._sets.setdefault(prefix, len(known))

    def _stand_in_for_a_missing_key(self, metrics: dict[str, float], prefix: str) -> None:
        """The Trainer would end the run for lack of it."""
        key = _watched_key(self._trainer)
        ours = _our_part(key, self._options.prefix)
        if ours and key == f"{prefix}_{ours}" and key not in metrics:
            metrics[key] = -math.inf if self._trainer.args.greater_is_better else math.inf
            text = f"`metric_for_best_model` is {key!r}, which this evaluation has no value for"
            self._warner.warn(key, f"{text}, so it counts as the worst. See `callback.report`.")

    def _prediction_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._evaluating is None:
            return original(model, inputs, *args, **kwargs)
        run, index = self._evaluating
        run.start_batch(dict(inputs), index)
        result = original(model, inputs, *args, **kwargs)
        run.end_batch(result, index)
        return result
