"""The peers' train steps, in PyTorch. Each function returns a step that takes a batch on the device."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True
torch.set_flush_denormal(True)  # as XLA does: on CPU, denormal numbers would slow the peers down


def _autocast(dtype):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16")


def _waiting(step):
    def run(x):
        step(x)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run


def saelens_trainer(shape, dtype, steps=10_000, learning_rate=1e-2, is_sae=False, seed=0):
    """SAELens's own trainer and `topk_bsf` or `topk`, with 5% warm-up, cosine decay, and its loss for dead blocks."""
    from sae_lens.config import SAETrainerConfig
    from sae_lens.saes.topk_bsf import TopKTrainingBSF, TopKTrainingBSFConfig
    from sae_lens.saes.topk_sae import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.training.sae_trainer import SAETrainer

    torch.manual_seed(seed)
    sizes = {"d_in": shape.d, "d_sae": shape.G * shape.b, "block_size": shape.b, "k": shape.k}
    config = SAETrainerConfig(
        total_training_samples=steps * shape.B,
        train_batch_size_samples=shape.B,
        lr=learning_rate,
        lr_end=0.0,
        lr_scheduler_name="cosineannealing",
        lr_warm_up_steps=steps // 20,
        dead_feature_window=steps // 20,
        autocast=dtype == "bfloat16",
        device=DEVICE,
    )
    if is_sae:
        sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=shape.d, d_sae=shape.G, k=shape.k, device=DEVICE))
        return SAETrainer(config, sae, iter(()))
    return SAETrainer(config, TopKTrainingBSF(TopKTrainingBSFConfig(**sizes, device=DEVICE)), iter(()))


def saelens(shape, dtype):
    return _waiting(saelens_trainer(shape, dtype).step)


def sparsify_trainer(shape, dtype, steps=10_000, learning_rate=1e-3):
    """A TopK SAE with as many latents, and as many active, and its step. It has none of the trainer's bookkeeping.

    The optimiser is fused Adam, with 5% warm-up and sparsify's linear decay.
    """
    from sparsify import SparseCoder, SparseCoderConfig
    from transformers import get_linear_schedule_with_warmup

    torch.manual_seed(0)
    sae = SparseCoder(shape.d, SparseCoderConfig(num_latents=shape.G * shape.b, k=shape.k * shape.b), DEVICE)
    adam = torch.optim.Adam(sae.parameters(), learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(adam, steps // 20, steps)

    def step(x):
        sae.set_decoder_norm_to_unit_norm()
        with _autocast(dtype):
            loss = sae(x).fvu
        loss.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        adam.step()
        adam.zero_grad()
        schedule.step()

    return sae, _waiting(step)


def sparsify(shape, dtype):
    return sparsify_trainer(shape, dtype)[1]


def dense(shape, dtype):
    """The paper's method: QR in each forward pass, every block's code, a mask, and autograd."""
    raw = torch.randn(shape.G, shape.d, shape.b, device=DEVICE, requires_grad=True)
    gain = torch.ones(shape.G, 1, device=DEVICE, requires_grad=True)
    adam = torch.optim.Adam([raw, gain], 1e-2, fused=True)

    def step(x):
        frames = _orthonormal_rows(raw).reshape(-1, shape.d)
        with _autocast(dtype):
            codes = (x @ frames.T).unflatten(1, (shape.G, shape.b)) * gain
            norms = codes.detach().norm(dim=-1)
            mask = torch.zeros_like(norms).scatter_(1, norms.topk(shape.k, sorted=False).indices, 1)
            loss = ((codes * mask[..., None]).flatten(1) @ frames - x).square().mean()
        loss.backward()
        adam.step()
        adam.zero_grad()

    return _waiting(step)


def _orthonormal_rows(columns):
    """On a GPU, PyTorch's QR takes the blocks one at a time. Cholesky QR gives the same frames far sooner."""
    if DEVICE == "cpu":
        return torch.linalg.qr(columns).Q.mT
    factor = torch.linalg.cholesky_ex(columns.mT @ columns).L
    return torch.linalg.inv_ex(factor).inverse @ columns.mT


def floor(shape, dtype):
    """The encoder matmul alone."""
    weights = torch.randn(shape.G * shape.b, shape.d, device=DEVICE, dtype=getattr(torch, dtype))
    return _waiting(lambda x: x.to(weights.dtype) @ weights.T)


def on_device(x):
    return torch.from_numpy(x).to(DEVICE)
