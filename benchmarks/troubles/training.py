"""Plant a run's trouble in its data, its model or its step, and fit it."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate

from benchmarks import models, small_nets
from benchmarks.troubles.families import FAMILIES, WIDTH, Examples, examples
from benchmarks.troubles.runs import Run
from lightning_gendim import GeneralizationMonitor, Report


@dataclass
class Parts:
    training: Examples
    held_out: Examples
    unseen: Examples
    """For the ground truth: the held-out examples before any was tampered with, and others."""
    pretraining: Examples
    unlabeled: Tensor
    classes: int


def _with_wrong(y: Tensor, share: float, classes: int, in_pairs: bool = False) -> Tensor:
    if not share:
        return y
    step = 1 if in_pairs else torch.randint_like(y, 1, classes)
    return torch.where(torch.rand(y.shape) < share, (y + step) % classes, y)


def split(run: Run, folder: Path) -> Parts:
    family, recipe, (x, y) = FAMILIES[run.family], run.recipe, examples(run.family, folder)
    L.seed_everything(zlib.crc32(run.name.encode()), verbose=False)
    classes, rows = int(y.max()) + 1, torch.randperm(len(y))

    def thinned(rows: Tensor, share: float) -> Tensor:
        if share == 1:
            return rows
        return rows[(y[rows] != min(3, classes - 1)) | (torch.rand(len(rows)) < share)]

    rows = thinned(rows, recipe.kept_overall)
    held, rest = rows[: family.held_out], rows[family.held_out :]
    size = (recipe.size or family.size) * (family.epochs if run.uses("stream") else 1)
    train, rest = thinned(rest[:size], recipe.kept_in_training), rest[size:]
    unseen, earlier = torch.cat([held, rest[: 2 * family.held_out]]), rest[-family.size :]
    if run.uses("pretrained"):
        unseen = unseen[~torch.isin(unseen, earlier)]
    new, copies = x[rest[:600]], int(recipe.leaked * len(held))
    held = torch.cat([train[:copies], held[copies:]])[torch.randperm(len(held))]
    y_train = _with_wrong(y[train], recipe.wrong_training, classes, recipe.in_pairs)
    y_held, y_unseen = _with_wrong(y[held], recipe.wrong_held_out, classes), y[unseen]
    if recipe.wrong_training:
        y_unseen = _with_wrong(y_unseen, recipe.wrong_held_out, classes)
    if "training" in recipe.shuffled:
        y_train = y_train[torch.randperm(len(train))]
    if "held_out" in recipe.shuffled:
        y_held, y_unseen = y_held[torch.randperm(len(held))], y_unseen[torch.randperm(len(unseen))]
    pairs = (x[train], y_train), (x[held], y_held), (x[unseen], y_unseen), (x[earlier], y[earlier])
    return Parts(*pairs, shifted(new) if recipe.fault == "shift" else new, classes)


def shifted(x: Tensor) -> Tensor:
    """Images move by a sixth of their side, and the columns of a table gain noise."""
    return x.roll((x.shape[2] // 6 + 1,) * 2, (2, 3)) if x.ndim == 4 else x + torch.randn_like(x)


def _augmented(batch: list[Examples]) -> list[Tensor]:
    x, y = default_collate(batch)
    if x.ndim == 4 and y.ndim == 1:
        return [small_nets.jittered(x), y]
    return [x + 0.1 * torch.randn_like(x), y]


class Module(L.LightningModule):
    def __init__(self, run: Run, parts: Parts) -> None:
        super().__init__()
        self.run, self.fault, self.family = run, run.recipe.fault, FAMILIES[run.family]
        self.task, (x, y) = self.family.task, parts.training
        width = {"binary": 1, "regression": 1, "views": 32}.get(self.task, parts.classes)
        self.backbone = self.family.backbone(x)
        self.head = nn.Conv2d(8, width, 1) if self.task == "pixels" else nn.Linear(WIDTH, width)
        self.weights = y.numel() / y.flatten().bincount() if run.uses("class_weights") else None
        if run.uses("pretrained"):
            self._pretrain(*parts.pretraining)
        for name, parameter in self.named_parameters():
            if run.recipe.frozen and re.match(run.recipe.frozen, name):
                parameter.requires_grad_(False)

    def _pretrain(self, x: Tensor, y: Tensor) -> None:
        optimizer = torch.optim.Adam(self.parameters(), self.family.rate)
        for _ in range(self.family.epochs):
            for rows in torch.randperm(len(x)).split(self.family.batch):
                optimizer.zero_grad()
                self.loss(self(x[rows]), y[rows]).backward()
                optimizer.step()
        self.backbone.requires_grad_(False)
        self.head.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        features = self.backbone(x)
        if self.fault == "dropout":
            features = F.dropout(features, 0.4)
        elif self.run.uses("dropout"):
            features = F.dropout(features, 0.3, self.training)
        output = self.head(features)
        if self.fault == "softmax":
            return output.softmax(1)
        if self.fault == "sigmoid":
            return output.sigmoid().squeeze(1)
        return output if self.fault == "broadcast" else output.squeeze(1)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        if self.task == "regression":
            return F.mse_loss(output, y)
        if self.task == "binary":
            ratio = None if self.weights is None else self.weights[1] / self.weights[0]
            return F.binary_cross_entropy_with_logits(output, y.float(), pos_weight=ratio)
        smoothing = 0.1 if self.run.uses("smoothing") else 0.0
        return F.cross_entropy(output, y, self.weights, label_smoothing=smoothing)

    def batch_loss(self, x: Tensor, y: Tensor) -> Tensor:
        if self.fault == "no_negatives":
            return -F.cosine_similarity(*(self(small_nets.jittered(x)) for _ in range(2))).mean()
        if self.task == "views":
            return small_nets.contrastive_loss(self, x)
        if not (self.training and self.run.uses("mixup")):
            return self.loss(self(x), y)
        share = float(torch.distributions.Beta(0.4, 0.4).sample())
        output = self(share * x + (1 - share) * x.flip(0))
        return share * self.loss(output, y) + (1 - share) * self.loss(output, y.flip(0))

    def training_step(self, batch: Examples) -> Tensor:
        progress = self.global_step / self.trainer.estimated_stepping_batches
        rate = self.family.rate * self.run.recipe.rate
        if self.fault == "spike" and 0.4 < progress < 0.6:
            rate *= 2000
        elif self.run.recipe.epochs is None and self.run.by_chance("decay", 0.6):
            rate *= min(1, 2 - 2 * progress)
        self.trainer.optimizers[0].param_groups[0]["lr"] = rate
        return self.batch_loss(*batch)

    def validation_step(self, batch: Examples) -> None:
        self.log("val_loss", self.batch_loss(*batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        pattern, decay = self.run.recipe.forgotten, 0.1 if self.run.uses("weight_decay") else 0.0
        kept = [
            p for name, p in self.named_parameters() if not (pattern and re.match(pattern, name))
        ]
        return torch.optim.AdamW(kept, self.family.rate * self.run.recipe.rate, weight_decay=decay)


def fit(run: Run, parts: Parts, *callbacks: L.Callback) -> Module:
    family, (x, y), sampler = FAMILIES[run.family], parts.training, None
    epochs = run.recipe.epochs or family.epochs
    schedule = {"max_epochs": epochs, "check_val_every_n_epoch": max(1, epochs // 8)}
    if run.uses("stream"):
        schedule = {"max_epochs": 1, "val_check_interval": len(x) // family.batch // epochs}
    if run.uses("sampler"):
        sampler = WeightedRandomSampler(1 / y.bincount()[y], len(y))
    collate = _augmented if run.uses("augmentation") else None
    loader = DataLoader(TensorDataset(x, y), family.batch, not sampler, sampler, collate_fn=collate)
    module, trainer = Module(run, parts), models.quiet_trainer(*callbacks, **schedule)
    trainer.fit(module, loader, models.batches(*parts.held_out, size=500))
    return module.eval()


def history(run: Run, folder: Path) -> list[Report]:
    parts, options = split(run, folder), {}
    if run.has_train_data:
        options["train_data"] = "trainer"
    if FAMILIES[run.family].task == "views":  # the monitor cannot repeat a step's random views
        options["forward_fn"] = lambda module, batch: module(small_nets.jittered(batch[0]))
    if run.group == "shift" or (len(parts.unlabeled) == 600 and run.by_chance("unlabeled", 0.2)):
        options["unlabeled_data"] = models.batches(parts.unlabeled, size=600)
    samples = 1024 if run.trouble and run.trouble.expected == ("training_labels",) else 512
    monitor = GeneralizationMonitor(max_samples=samples, verbose=False, **options)
    fit(run, parts, monitor)
    return monitor.history
