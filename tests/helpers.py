"""Data with a known answer, and independent references."""

import numpy as np


def random_frames(rng, num_blocks, size, width):
    return np.linalg.qr(rng.standard_normal((num_blocks, width, size)))[0].swapaxes(1, 2).astype(np.float32)


def planted_data(tokens, num_blocks=16, size=2, width=48, active=2, seed=0):
    """Sums of points from a few planted subspaces, off centre and at an odd scale. Returns them and the frames."""
    rng = np.random.default_rng(seed)
    frames = random_frames(rng, num_blocks, size, width)
    blocks = rng.random((tokens, num_blocks)).argsort(axis=1)[:, :active]
    x = np.einsum("nkb,nkbd->nd", rng.standard_normal((tokens, active, size)), frames[blocks])
    return (7 * (x + 0.01 * rng.standard_normal(x.shape)) + 2).astype(np.float32), frames


def stable_top_k(energies, k):
    """By sorting: NaN first, then the largest, with ties to the lower id."""
    keys = np.where(np.isnan(energies), np.inf, np.minimum(energies.astype(np.float64), 1e300))
    return np.argsort(-keys, axis=1, kind="stable")[:, :k]


def float64_forward(frames, gain, x, k):
    """The model's equations, written densely. Returns the blocks, their codes and the reconstruction."""
    frames, gain, x = (np.asarray(a, np.float64) for a in (frames, gain, x))
    codes = np.einsum("gbd,nd->ngb", frames, x) * gain[:, None]
    blocks = stable_top_k((codes**2).sum(-1), k)
    kept = np.take_along_axis(codes, blocks[..., None], axis=1)
    return blocks, kept, np.einsum("nkb,nkbd->nd", kept, frames[blocks])


def hf_residual(model, token_ids, layer):
    """What leaves a block of a transformers model. Its last `hidden_states` entry has the final norm applied."""
    import torch

    outputs = []
    blocks = next(child for child in model.base_model.children() if isinstance(child, torch.nn.ModuleList))
    hook = blocks[layer].register_forward_hook(lambda _m, _i, output: outputs.append(output))
    with torch.no_grad():
        model(torch.as_tensor(np.asarray(token_ids)).long())
    hook.remove()
    return (outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]).numpy()


def worst_token_error(found, expected):
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def relative_error(found, expected):
    return np.abs(np.asarray(found) - np.asarray(expected)).max() / np.abs(np.asarray(expected)).max()


def small_settings(path, **overrides):
    """Config overrides for a run of a second or two. Write `model__k` for `model.k`."""
    settings = {
        "data.path": str(path),
        "data.shuffle_tokens": 2048,
        "model.num_blocks": 32,
        "model.block_size": 2,
        "model.k": 2,
        "train.tokens": 128 * 40,
        "train.batch_size": 128,
        "eval.tokens": 512,
        "log.every_steps": 5,
        "checkpoint.every_steps": 10,
        "mesh.data": 1,
        "mesh.model": 1,
    }
    return settings | {key.replace("__", "."): value for key, value in overrides.items()}


def small_config(path, **overrides):
    from bsf_jax.config import load_config

    return load_config("base", small_settings(path, **overrides))
