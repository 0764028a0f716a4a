"""Tells a run what Hugging Face's Trainer is doing."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import update_wrapper
from typing import Any, Literal

from transformers import Trainer, TrainerCallback

from lightning_gendim._support.faults import Failure, Warner, attempt
from lightning_gendim.display.key_parsing import check_key, is_better_when_higher
from lightning_gendim.huggingface.runner import (
    HuggingFaceRunner,
    our_part,
    sets_of,
    watched_key,
    watched_set,
)
from lightning_gendim.options import LayerPattern, Options
from lightning_gendim.run.history import History
from lightning_gendim.run.results import RunResults
from lightning_gendim.run.run import Run
from lightning_gendim.run.training import Training
from lightning_gendim.standalone import known_options
from lightning_gendim.validation.subsets import loader_like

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


class GeneralizationCallback(RunResults, TrainerCallback):  # type: ignore[misc]
    """`GeneralizationMonitor` for Hugging Face's Trainer.

    It reads the Trainer's own evaluations, and adds its keys to their metrics, as in
    `eval_gendim/certified_error`. The history goes to `output_dir`, and the state into each
    checkpoint. If `metric_for_best_model` is one of its keys, it sets `greater_is_better`.

    Args:
        trainer: The Trainer that you then give it to, with `add_callback`.
        layers: Module names, globs or classes. By default they are chosen from the model.
        **options: Any other option of `GeneralizationMonitor`. By default `select_by` is the
            Trainer's `metric_for_best_model`, so that both keep the same checkpoint, if every
            evaluation is measured.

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
        self._fit: tuple[Run, HuggingFaceRunner] | None = None
        self._evaluating: tuple[Run, HuggingFaceRunner, int] | None = None
        self._sets: dict[str, int] = {}
        self._evaluated: Literal["own", "training", "other"] = "other"
        # A callback is told of no batch, but these methods are there to be overridden.
        self._wrap(trainer, "train", self._train)
        self._wrap(trainer, "evaluate", self._evaluate)
        self._wrap(trainer, "evaluation_loop", self._evaluation_loop)
        self._wrap(trainer, "prediction_step", self._prediction_step)
        self._wrap(trainer, "training_step", self._training_step)
        for callback in trainer.callback_handler.callbacks:
            if hook := _DISPLAYS.get(type(callback).__name__):
                self._wrap(callback, hook, self._display)

    def _following_the_trainer(self, options: Options) -> Options:
        arguments, key = self._trainer.args, watched_key(self._trainer)
        if ours := our_part(key, options.prefix):
            check_key(ours, options.prefix)
            if (is_better := is_better_when_higher(ours, options.prefix)) is not None:
                arguments.greater_is_better = is_better
            if options.every_n_validations > 1:
                raise ValueError(f"{key!r} is needed every time: leave out `every_n_validations`")
        if watched_set(self._trainer) and options.select_by == "auto":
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
        prefix, watched = self._options.prefix, watched_key(self._trainer)
        shown = {"", *(f"{prefix}/{name}" for name in _HEADLINES)}
        for name in kwargs.keys() & {"logs", "metrics"}:
            items = kwargs[name].items()
            kwargs[name] = {k: v for k, v in items if k == watched or our_part(k, prefix) in shown}
        return original(*args, **kwargs)

    @property
    def _state_key(self) -> str:
        return f"lightning_gendim:{self._options.prefix}"

    def _new_run(self, stage: str) -> tuple[Run, HuggingFaceRunner]:
        runner, model = HuggingFaceRunner(self._trainer, self._options, stage), self._trainer.model
        return Run(model, self._options, runner, self._history, self._training), runner

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._history.start_call()
        if stored := state.stateful_callbacks.get(self._state_key):
            self._history.load_state_dict(json.loads(stored), resuming=True)
        # The first loader picks the epoch to keep, so that is the set that the Trainer watches.
        prefixes = sorted(sets_of(self._trainer), key=watched_set(self._trainer).__ne__)
        self._training, self._sets = Training(), {name: i for i, name in enumerate(prefixes)}
        self._fit = run, runner = self._new_run("fit")
        # A plain loader, since reading accelerate's own would move its state and the other ranks'.
        source, size = kwargs["train_dataloader"], args.per_device_eval_batch_size
        plain = attempt(lambda: loader_like(source, source.dataset, batch_size=size))
        runner.train_loader = None if isinstance(plain, Failure) else plain
        run.start_training()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._fit is not None:  # the Trainer's logs call the first epoch 1 when it has ended
            self._fit[1].epoch = math.floor((state.epoch or 0) + 1e-6) + 1

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit[0].close()

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:  # no callback is told of an exception
            fit, self._fit = self._fit, None
            if fit is not None:
                fit[0].abandon()

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("eval_dataset")
        self._evaluated = "own" if given is None or isinstance(given, str) else "other"
        if given is not None and given is self._trainer.train_dataset:
            self._evaluated = "training"
        try:
            return original(*args, **kwargs)
        finally:
            self._evaluated = "other"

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
        # Another callback's evaluation is no part of a fit's history.
        is_foreign = fit is not None and not (self._evaluated == "own" and prefix in self._sets)
        if is_foreign or self._evaluated == "training":
            return original(dataloader, *args, **kwargs)
        stage = "validate" if prefix.startswith("eval") else "test"
        run, runner = fit or self._new_run(stage)
        index = self._index_of(prefix, stage)
        runner.dataloader, runner.key_prefix = dataloader, prefix
        self._evaluating = run, runner, index
        run.start_validation(index, is_new=fit is None or prefix == sets_of(self._trainer)[0])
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
            with self._warner.guard("store its state for a resume"):
                state = json.dumps(self._history.state_dict())
                self._trainer.state.stateful_callbacks[self._state_key] = state
        return output

    def _index_of(self, prefix: str, stage: str) -> int:
        """Data sets are numbered as they first come, and each has its own prefix."""
        known = [each for each in self._sets if each.startswith("eval") == (stage == "validate")]
        return self._sets.setdefault(prefix, len(known))

    def _stand_in_for_a_missing_key(self, metrics: dict[str, float], prefix: str) -> None:
        """The Trainer would end the run for lack of it."""
        key = watched_key(self._trainer)
        ours = our_part(key, self._options.prefix)
        if ours and key == f"{prefix}_{ours}" and key not in metrics:
            metrics[key] = -math.inf if self._trainer.args.greater_is_better else math.inf
            text = f"`metric_for_best_model` is {key!r}, which this evaluation has no value for"
            self._warner.warn(key, f"{text}, so it counts as the worst. See `callback.report`.")

    def _prediction_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._evaluating is None:
            return original(model, inputs, *args, **kwargs)
        run, runner, index = self._evaluating
        batch = dict(inputs) if isinstance(inputs, Mapping) else inputs  # the step pops the labels
        if isinstance(batch, dict) and runner.is_inference(batch):
            run.abandon()
        run.start_batch(batch, index, runner.real_examples())
        result = original(model, inputs, *args, **kwargs)
        run.end_batch(result, index)
        return result
