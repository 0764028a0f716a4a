"""Fine-tune a language model on a few sentences until it overfits. Needs `transformers`."""

import argparse
from pathlib import Path

import lightning as L
import torch
from paper.data import load_sst2
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from lightning_gendim import GeneralizationMonitor


class LanguageModel(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        # Weighted by the predicted tokens, this is the monitor's `held_out_loss`.
        tokens = int((batch["labels"][:, 1:] != -100).sum())
        self.log("val_loss", self.model(**batch).loss, batch_size=tokens)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--train", type=int, default=64, help="sentences to train on")
    parser.add_argument("--held-out", type=int, default=256, help="sentences to validate on")
    arguments = parser.parse_args()
    L.seed_everything(0)
    sentences, _ = load_sst2(arguments.data)
    if arguments.train + arguments.held_out > len(sentences):
        parser.error(f"--train and --held-out add up to more than the {len(sentences)} sentences")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    samples = [tokenizer(sentences[i]) for i in torch.randperm(len(sentences))]
    train, validation = samples[: arguments.train], samples[-arguments.held_out :]
    validation.sort(key=lambda sample: len(sample["input_ids"]))  # less padding
    pad = DataCollatorForLanguageModeling(tokenizer, mlm=False)

    monitor = GeneralizationMonitor(train_data="trainer")
    trainer = L.Trainer(
        max_epochs=arguments.epochs,
        devices=1,
        log_every_n_steps=1,
        enable_checkpointing=False,
        callbacks=[monitor],
    )
    trainer.fit(
        LanguageModel(arguments.model),
        DataLoader(train, 8, shuffle=True, collate_fn=pad),
        DataLoader(validation, 16, collate_fn=pad),
    )

    print("\nepoch  training loss  held-out loss     gap  certified loss")
    for report in monitor.history:
        print(
            f"{report.epoch:5}  {report.train_loss:13.3f}  {report.held_out_loss:13.3f}  "
            f"{report.gap:6.3f}  {report.certified_loss:14.3f}"
        )
    print(f"\n{monitor.report}")


if __name__ == "__main__":
    main()
