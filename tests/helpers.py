"""Data with a known answer, and independent references."""

import numpy as np


def random_frames(rng, num_blocks, size, width):
    return np.linalg.qr(rng.standard_normal((num_blocks, width, size)))[0].swapaxes(1, 2).astype(np.float32)


def random_dictionary(kind="grassmannian", num_blocks=20, size=3, width=12, k=4):
    from bsf_jax.analysis import Dictionary
    from bsf_jax.formats.normalization import Normalization
    from bsf_jax.formats.site import Site
    from bsf_jax.kinds import KINDS

    rng, rule = np.random.default_rng(0), KINDS[kind].rule
    frames = random_frames(rng, num_blocks, 1 if rule.is_sae else size, width)
    terms = {"frames": frames, "gain": rng.uniform(0.5, 2, num_blocks).astype("f"), "k": k}
    if not KINDS[kind].is_tied:
        terms["encoder"] = frames + 0.1 * rng.standard_normal(frames.shape, "f")
        terms |= {"bias": 0.2 * rng.standard_normal(frames.shape[:2], "f"), "gain": np.ones(num_blocks, "f")}
    if rule.cut == "threshold":
        terms |= {"threshold": (frames.shape[1] * rng.uniform(0, 1, num_blocks)).astype("f"), "k": None}
    normalization = Normalization(rng.standard_normal(width, np.float32), np.float32(0.3), np.float32(50))
    site = Site("some/model", "abc", 6, 128)
    return Dictionary(normalization=normalization, site=site, config={"seed": 0}, metrics={}, kind=kind, **terms)


def new_dictionary(kind, sizes, mesh=(1, 1), kernels=None, **settings):
    """A dictionary on the devices, as training starts it."""
    from flax import nnx

    from bsf_jax.config import from_settings
    from bsf_jax.devices.mesh import make_mesh
    from bsf_jax.kernels.choice import Kernels
    from bsf_jax.kinds import KINDS
    from bsf_jax.model import class_of
    from bsf_jax.model.operations import Operations

    operations = Operations(make_mesh(sizes.num_blocks, *mesh), kernels or Kernels())
    config = from_settings({key.replace("__", "."): value for key, value in settings.items()})
    return class_of(kind)(sizes._replace(kind=KINDS[kind]), operations, config, rngs=nnx.Rngs(0))


def as_dense(codes, num_blocks):
    dense = np.zeros((len(codes.blocks), num_blocks + 1, codes.coordinates.shape[2]))
    dense[np.arange(len(dense))[:, None], codes.blocks] = codes.coordinates
    return dense[:, :-1]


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


def small_config(path, config="base", **overrides):
    from bsf_jax.config import load_config

    return load_config(config, small_settings(path, **overrides))
