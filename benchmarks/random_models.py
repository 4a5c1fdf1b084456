"""Models with random weights and made-up text, so that a machine with no network can run whole jobs."""

import json

import numpy as np
import tokenizers
import torch
import transformers

WORDS = 4096
# The shapes of published models. Only the layers that a capture runs are built.
SHAPES = {
    "Llama 3.1 8B": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_hidden_layers": 16,
    },
    "Qwen3.5 27B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "num_hidden_layers": 12,
    },
    "small": {
        "model_type": "llama",
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "num_hidden_layers": 2,
    },
    "wide and thin": {
        "model_type": "llama",
        "hidden_size": 5120,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "head_dim": 8,
        "num_hidden_layers": 1,
    },
    "toy": {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    },
}


def save_model(name, folder):
    """Writes the model and its tokenizer, and returns the PyTorch model, on the GPU if there is one."""
    config = transformers.AutoConfig.for_model(**SHAPES[name], vocab_size=WORDS, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w0").save_pretrained(folder)
    return model


def save_text(path, tokens):
    """Documents of about 600 words, whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    words = 2 + rng.zipf(1.2, tokens) % (WORDS - 2)
    cuts = np.cumsum(1 + rng.lognormal(np.log(500), 0.6, tokens // 100).astype(int))
    documents = (" ".join(f"w{word}" for word in document) for document in np.split(words, cuts[cuts < tokens]))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path
