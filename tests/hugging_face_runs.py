"""Tiny models and Trainers. As a script it is one of the two processes of a test."""

import json
import sys
from pathlib import Path

import torch
import transformers
from transformers import Trainer, TrainingArguments

from lightning_gendim.huggingface import GeneralizationCallback

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def texts(n, seed):
    """The class is whether the first word is among the lower ids."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, 40, (n, 12), generator=generator)
    real = torch.arange(12) < torch.randint(8, 13, (n, 1), generator=generator)
    return [
        {"input_ids": row * mask, "attention_mask": mask.long(), "labels": (row[0] < 20).long()}
        for row, mask in zip(ids, real, strict=True)
    ]


def classifier():
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=40, intermediate_size=32, **SMALL)
    return transformers.BertForSequenceClassification(config)


def make_trainer(model=None, train=None, held=None, callbacks=None, **settings):
    defaults = {
        "output_dir": "out",
        "num_train_epochs": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 16,
        "learning_rate": 0.01,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return Trainer(
        classifier() if model is None else model,
        TrainingArguments(**defaults | settings),
        train_dataset=train or texts(96, 0),
        eval_dataset=held or texts(75, 1),
        callbacks=callbacks,
    )


def monitored(trainer, **options):
    callback = GeneralizationCallback(trainer, **{"verbose": False} | options)
    trainer.add_callback(callback)
    return callback


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts(75, 1))


if __name__ == "__main__":
    trainer = make_trainer(ddp_backend="gloo")
    callback = monitored(trainer, train_data="trainer")
    trainer.train()
    torch.save(trainer.model.state_dict(), "weights.pt")
    reports = [callback.report]
    for held, config in ((Stream(), {}), (None, {"split_batches": True})):
        settings = {"ddp_backend": "gloo", "output_dir": "other", "accelerator_config": config}
        callback = monitored(trainer := make_trainer(trainer.model, held=held, **settings))
        trainer.evaluate()
        reports.append(callback.report)
    text = json.dumps([report.to_dict() for report in reports])
    Path(sys.argv[1], f"{trainer.args.process_index}.json").write_text(text)
