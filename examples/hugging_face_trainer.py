"""Fine-tune a text classifier in Hugging Face's Trainer. Needs the `examples` extra."""

import argparse
from pathlib import Path

import transformers as hf
from paper.data import load_sst2
from torch.utils.data import random_split

from lightning_gendim.huggingface import GeneralizationCallback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    arguments = parser.parse_args()
    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(arguments.model)
    pairs = zip(*load_sst2(arguments.data), strict=True)
    samples = [{**tokenizer(sentence), "label": label} for sentence, label in pairs]
    train, held_out = random_split(samples, [0.5, 0.5])

    trainer = hf.Trainer(
        hf.AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=2),
        hf.TrainingArguments(
            "runs/sst2",
            num_train_epochs=2,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            metric_for_best_model="gendim/certified_error",
            report_to="tensorboard",
        ),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    trainer.add_callback(GeneralizationCallback(trainer))
    trainer.train()


if __name__ == "__main__":
    main()
