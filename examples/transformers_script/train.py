"""A script for Transformers' Trainer, with a tiny BERT that tells whether a token is there."""

import argparse

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import orchestrator


def sentences(count: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.randint(1, 12, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": (row == 7).any().long()} for row in tokens]


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.003)
parser.add_argument("--output-dir", required=True)
args = parser.parse_args()

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
trainer = Trainer(
    BertForSequenceClassification(BertConfig(vocab_size=12, num_attention_heads=2, **sizes)),
    TrainingArguments(
        args.output_dir,
        learning_rate=args.lr,
        per_device_train_batch_size=32,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        report_to="none",
    ),
    train_dataset=sentences(512),
    eval_dataset=sentences(128),
)
trainer.add_callback(orchestrator.transformers_callback())
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
