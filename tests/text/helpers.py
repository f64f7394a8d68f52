"""Generated reviews, and tiny random models saved as a hub would have them."""

import random

import pandas as pd
import torch

WORDS = {"good": ["fine", "great", "lovely"], "bad": ["awful", "dull", "poor"], "mixed": ["fair"]}
FILLERS = ["the", "film", "was", "and", "plot", "quite", "a", "cast", "NA"]
VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    *FILLERS,
    *(w for ws in WORDS.values() for w in ws),
]


def reviews(rows=120, seed=0):
    chance, labels = random.Random(seed), [list(WORDS)[row % 3] for row in range(rows)]

    def review(label):
        words = chance.choices(FILLERS, k=chance.randint(3, 8)) + chance.choices(WORDS[label], k=3)
        return " ".join(chance.sample(words, len(words)))

    return pd.DataFrame({"review": list(map(review, labels)), "label": labels})


def save_tiny(folder, family, **changes):
    import tokenizers
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    numbers = {word: number for number, word in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if family == "bert":
        backend.post_processor = TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
        )
        marks, sizes = {"pad_token": "[PAD]", "sep_token": "[SEP]"}, {"intermediate_size": 32}
    else:
        marks, sizes = {"eos_token": "[SEP]"}, {"eos_token_id": 3, "bos_token_id": 3}
    PreTrainedTokenizerFast(tokenizer_object=backend, **marks).save_pretrained(folder)
    sizes |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {
        "vocab_size": len(VOCABULARY),
        "max_position_embeddings": 24,
        "initializer_range": 0.1,
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModel.from_config(AutoConfig.for_model(family, **sizes | changes)).save_pretrained(
            folder
        )
    return str(folder)
