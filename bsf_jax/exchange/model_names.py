"""What a model's name tells: its full name on the Hub, and how its layers are built."""

import re
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Site

# A short name in lower case, and the name on the Hub. `\1` is the first group in brackets.
# TransformerLens has aliases, and SAELens drops the owner from the names of some releases.
_HUB_NAMES = {
    r"gpt2(-small)?": "openai-community/gpt2",
    r"(gpt2-(medium|large|xl))": r"openai-community/\1",
    r"distill?-?gpt2|gpt2-xs": "distilbert/distilgpt2",
    r"(pythia-((14|31|70|160|410)m|(1|1\.4|2\.8|6\.9|12)b)(-deduped)?(-v0|-seed\d)?)": r"EleutherAI/\1",
    r"gpt-neo-125m|(gpt-)?neo-small": "EleutherAI/gpt-neo-125m",
    r"gpt-neo-(1\.3|2\.7)b": r"EleutherAI/gpt-neo-\1B",
    r"gpt-?j(-6b)?": "EleutherAI/gpt-j-6b",
    r"(gpt-)?neox(-20b)?": "EleutherAI/gpt-neox-20b",
    r"((med)?gemma-([\d.]+n?-)?e?\d+[bm](-a\d+b)?(-text)?(-it|-pt)?)": r"google/\1",
    r"(bert-(base|large)-(un)?cased)": r"google-bert/\1",
    r"(distilbert-base-(un)?cased)": r"distilbert/\1",
    r"(opt-[\d.]+[mb])": r"facebook/\1",
    r"(bloom-\d+[bm]\d?)": r"bigscience/\1",
    r"(phi-(1|1_5|2|4))": r"microsoft/\1",
    r"phi-3(-mini-4k-instruct)?": "microsoft/Phi-3-mini-4k-instruct",
    r"llama-2-(\d+b(-chat)?)(-hf)?": r"meta-llama/Llama-2-\1-hf",
    r"(meta-)?llama-3-(8|70)b": r"meta-llama/Meta-Llama-3-\2B",
    r"(meta-)?llama-3-(8|70)b-instruct": r"meta-llama/Meta-Llama-3-\2B-Instruct",
    r"(meta-)?llama-(3\.\d-\d+)b": r"meta-llama/Llama-\2B",
    r"(meta-)?llama-(3\.\d-\d+)b-instruct": r"meta-llama/Llama-\2B-Instruct",
    r"deepseek-r1-distill-llama-(\d+)b": r"deepseek-ai/DeepSeek-R1-Distill-Llama-\1B",
    r"deepseek-r1-distill-qwen-([\d.]+)b": r"deepseek-ai/DeepSeek-R1-Distill-Qwen-\1B",
    r"mistral-7b-(v0\.\d)": r"mistralai/Mistral-7B-\1",
    r"mistral-7b-instruct-(v0\.\d)": r"mistralai/Mistral-7B-Instruct-\1",
    r"mistral-7b": "mistralai/Mistral-7B-v0.1",
    r"mistral-7b-instruct": "mistralai/Mistral-7B-Instruct-v0.1",
    r"mistral-nemo-base-2407": "mistralai/Mistral-Nemo-Base-2407",
    r"mixtral(-8x7b)?": "mistralai/Mixtral-8x7B-v0.1",
    r"mixtral(-8x7b)?-instruct": "mistralai/Mixtral-8x7B-Instruct-v0.1",
    r"qwen([\d.]+-[\d.]+|-7|-14)b": r"Qwen/Qwen\1B",
    r"qwen([\d.]+-[\d.]+|-7|-14)b-chat": r"Qwen/Qwen\1B-Chat",
    r"qwen([\d.]+-[\d.]+)b-instruct": r"Qwen/Qwen\1B-Instruct",
    r"qwen([\d.]+-[\d.]+)b-base": r"Qwen/Qwen\1B-Base",
    r"qwen([\d.]+-\d+)b-a(\d+)b": r"Qwen/Qwen\1B-A\2B",
    r"qwen([\d.]+-\d+)b-a(\d+)b-base": r"Qwen/Qwen\1B-A\2B-Base",
    r"gpt-oss(-20b)?": "openai/gpt-oss-20b",
    r"gpt-oss-120b": "openai/gpt-oss-120b",
    r"olmo-([17])b": r"allenai/OLMo-\1B-hf",
    r"olmo-2-1b": "allenai/OLMo-2-0425-1B",
    r"olmo-2-7b": "allenai/OLMo-2-1124-7B",
    r"yi-(\d+)b": r"01-ai/Yi-\1B",
    r"yi-(\d+)b-chat": r"01-ai/Yi-\1B-Chat",
    r"tiny-stories-(\d+)m": r"roneneldan/TinyStories-\1M",
    r"tiny-stories-instruct-(\d+)m": r"roneneldan/TinyStories-Instruct-\1M",
    r"tiny-stories-1l-21m": "roneneldan/TinyStories-1Layer-21M",
    r"tiny-stories-2l-33m": "roneneldan/TinyStories-2Layers-33M",
}
# How the names of some families of models begin. TransformerLens never centres a model with RMSNorm.
WITH_RMS_NORM = r"(meta-|code)?llama|(med)?gemma|qwen|qwq|mi[sx]tral|gpt-oss|phi-[34]|yi-|deepseek|olmo(e|-[23]-)"
# The MLP's and attention's outputs go through a norm before they are added to the stream, or are added as they are.
WITH_NORMS_AFTER_SUBLAYERS = r"gemma-[234]n?-|medgemma|olmo-[23]-"
WITH_PLAIN_SUBLAYERS = (
    r"(distil)?gpt2|gpt-(neo|j|oss)|pythia|tinystories|(meta-|code|tiny)?llama|mi[sx]tral|qwen|smollm|phi-|gemma-[27]b"
)


def hub_name(name: str) -> str:
    """Returns the model's name on the Hub. A name that is not a known short one comes back as it is."""
    for short, full in _HUB_NAMES.items():
        if found := re.fullmatch(short, name.lower()):
            return found.expand(full)
    return name


def check_owner(site: Site) -> None:
    """Refuses a model that another tool's files name by a short name which is neither known nor a folder here."""
    if site.model and "/" not in hub_name(site.model) and not site.revision and not Path(site.model).is_dir():
        raise BsfError(f"The dictionary names its model only as {site.model!r}. Give --model: OWNER/NAME, or a folder.")


def is_in_family(families: str, name: str) -> bool:
    """Returns whether a model's name, without its owner, begins as the pattern says."""
    return bool(re.match(families, name.rstrip("/").rpartition("/")[2].lower()))
