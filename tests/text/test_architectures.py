"""A text's output is the library's own for that text alone, whatever else its batch holds."""

import numpy as np
import pytest
import torch
import transformers

import orchestrator
from orchestrator import DataInfo, InputError
from orchestrator.models.pretrained import Transformers
from tests.text.helpers import VOCABULARY, reviews, save_tiny
from tests.text.test_transformers import TEXTS, settings, trained

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DENSE = SIZES | {"intermediate_size": 16}
DECODER = DENSE | {"num_key_value_heads": 1, "head_dim": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 26, "rope_theta": 1e4}
TWO_STACKS = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16}
CONFIGS = {
    "gemma3": {
        "text_config": DECODER | {"pad_token_id": 7},
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "qwen3_5": {
        "text_config": DECODER
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        "vision_config": VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 16},
    },
    "xlnet": {"d_model": 16, "n_layer": 2, "n_head": 2, "d_head": 8, "d_inner": 16},
    "fnet": {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16},
    "convbert": DENSE | {"embedding_size": 16},
    "funnel": {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16, "block_sizes": [1, 1]},
    "bart": TWO_STACKS | {"decoder_ffn_dim": 16},
    "t5": {"d_model": 16, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1, "d_kv": 4},
    "phi3": DENSE
    | {"num_key_value_heads": 2, "max_position_embeddings": 64, "eos_token_id": 3}
    | {"original_max_position_embeddings": 26}
    | {"rope_parameters": LONG_ROPE | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}},
    "roberta": DENSE,
    "gpt2": SIZES,
    "bert-generation": DENSE,
    "reformer": {},
}
PROBLEMS = {
    "classes": {"problem": "classification", "classes": ("a", "b", "c")},
    "values": {"problem": "regression", "label_shape": (1,)},
    "next token": {"problem": "classification"},
}


def built(family, problem="classes", **given):
    info = DataInfo(kind="text", input_shape=(30,), vocab_size=40, **PROBLEMS[problem])
    return Transformers(info, **given or {"config": {"model_type": family, **CONFIGS[family]}})


@pytest.mark.parametrize(
    "family, problem",
    [
        *((family, "classes") for family in list(CONFIGS)[:-2]),
        *((family, "values") for family in ("gemma3", "xlnet")),
        *((family, "next token") for family in ("gemma3", "qwen3_5", "phi3")),
    ],
)
def test_a_text_gets_the_output_that_the_library_gives_it_alone(family, problem):
    torch.manual_seed(0)
    task = built(family, problem).eval()
    for weight in task.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    lengths, tokens = torch.tensor([30, 6, 17, 17]), torch.randint(10, 40, (4, 30))
    if task.config.is_encoder_decoder:  # One text spells the end token out.
        tokens[[0, 1, 2, 3, 2], [29, 5, 16, 16, 4]] = task.config.eos_token_id
    again = built(family, problem, **task.saved_arguments()).eval()
    again.load_state_dict(task.state_dict())
    with torch.no_grad():
        together = again.predict({"inputs": tokens, "lengths": lengths})
        for row, length in enumerate(lengths):
            text = tokens[row : row + 1, :length]
            ours = together.outputs[row, :length] if task.next_token else together.outputs[row]
            torch.testing.assert_close(ours, task.model(text).logits[0], atol=1e-4, rtol=1e-4)
            alone = task.predict({"inputs": text, "lengths": length[None]}).embeddings
            if alone is not None:
                torch.testing.assert_close(together.embeddings[row], alone[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "family, problem, message",
    [
        ("reformer", "classes", "a reformer model hashes its tokens at random"),
        ("xlnet", "next token", "a xlnet model is no causal language model"),
        ("bert-generation", "next token", "a bert-generation model is no causal language model"),
    ],
)
def test_what_cannot_be_made_right_is_refused_by_name(family, problem, message):
    with pytest.raises(InputError, match=message):
        built(family, problem)


def test_a_model_that_reads_its_end_token_refuses_texts_without_one():
    with pytest.raises(InputError, match=r"data\.tokenizer: a bart model reads its output"):
        built("bart").predict({"inputs": torch.full((2, 5), 9), "lengths": torch.tensor([5, 3])})


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "xlnet"])
def test_a_pretrained_model_trains_and_its_export_agrees_in_a_padded_batch(family, tmp_path):
    base = save_tiny(tmp_path / "base", "bert")  # for its tokenizer, which ends each text
    source = orchestrator.hub.TextModel(changes={"model_type": family, **CONFIGS[family]})
    auto = transformers.AutoModelForSequenceClassification
    auto.from_config(source.config(len(VOCABULARY))).save_pretrained(base)
    trained(
        settings(
            base, reviews(30), data={"tokenizer": save_tiny(tmp_path / "t", "bert")}, epochs=1
        ),
        tmp_path,
    )
    predictor = orchestrator.load(tmp_path / "run")
    columns = [f"probability_{name}" for name in ("bad", "good", "mixed")]
    ours = predictor.predict(TEXTS)[columns]
    shortest = int(np.argmin([len(text.split()) for text in TEXTS]))
    alone = predictor.predict([TEXTS[shortest]])[columns]
    np.testing.assert_allclose(alone.iloc[0], ours.iloc[shortest], atol=1e-5)
    orchestrator.export(tmp_path / "run", "transformers", tmp_path / "out")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    with torch.no_grad():
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
        theirs = auto.from_pretrained(tmp_path / "out")(**batch).logits.softmax(1)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
