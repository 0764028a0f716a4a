"""Fine-tune a Hugging Face text classifier on dict batches. Needs `transformers`."""

import argparse
from pathlib import Path

import lightning as L
import torch
from paper.data import load_sst2
from torch import Tensor
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_gendim import GeneralizationMonitor


class TextClassifier(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    pairs = zip(*load_sst2(arguments.data), strict=True)
    samples = [{**tokenizer(sentence), "label": label} for sentence, label in pairs]
    # Half of SST-2's 872 validation sentences are enough to train on for a demonstration.
    train, validation = random_split(samples, [0.5, 0.5])
    pad = DataCollatorWithPadding(tokenizer)

    monitor = GeneralizationMonitor()
    trainer = L.Trainer(
        max_epochs=arguments.epochs,
        callbacks=[monitor, monitor.checkpoint()],
    )
    trainer.fit(
        TextClassifier(arguments.model),
        DataLoader(train, 16, shuffle=True, collate_fn=pad),
        DataLoader(validation, 32, collate_fn=pad),
    )
    trainer.print(monitor.report)


if __name__ == "__main__":
    main()
