"""Dictionaries with an encoder of their own: the TopK SAE, and the vanilla and group-lasso BSFs."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.kinds import Kind
from bsf_jax.model.dictionary import Output, over_shards, random_frames
from bsf_jax.model.selection import Growth, least_energy, select

FIRST_ENCODER_GAIN = 0.25
CANDIDATES_PER_ACTIVE = 4  # shapes are static, so a thresholded dictionary considers this many times k blocks
_EDGE_WIDTH = 0.05  # of a threshold's soft edge, in the logarithm of a code's norm


class UntiedDictionary(nnx.Module):
    """The frames stay orthonormal. That costs nothing, since the encoder can undo any change of basis."""

    def __init__(self, sizes: Sizes, kind: Kind, mesh: Mesh, kernels: Kernels, *, rngs: nnx.Rngs):
        self.kind, self.mesh, self.kernels = kind, mesh, kernels
        self.slots = min(sizes.num_blocks, CANDIDATES_PER_ACTIVE * sizes.k) if kind.is_thresholded else sizes.k
        self.frames = nnx.Param(random_frames(rngs.params(), sizes, mesh))
        self.encoder = nnx.Param(FIRST_ENCODER_GAIN * self.frames[...])
        self.bias = nnx.Param(jnp.zeros(sizes[:2]))
        self.offset = nnx.Param(jnp.zeros(sizes.width))
        if kind.is_thresholded:
            self.log_threshold = nnx.Param(jnp.zeros(sizes.num_blocks))

    def __call__(self, x: Float[Array, "B d"], growth: Growth = Growth()) -> Output:  # noqa: B008
        log_threshold = self.log_threshold[...] if self.kind.is_thresholded else jnp.zeros(len(self.bias[...]))
        terms = self.frames[...], self.encoder[...], self.bias[...], log_threshold
        output = over_shards(self._on_shard, self.mesh, terms, x, growth)
        return output._replace(reconstruction=output.reconstruction + self.offset[...])

    def terms(self) -> dict[str, Array]:
        threshold = {"threshold": jnp.exp(self.log_threshold[...])} if self.kind.is_thresholded else {}
        return {name: getattr(self, name)[...] for name in ("frames", "encoder", "bias", "offset")} | threshold

    def _on_shard(self, terms: tuple[Array, ...], x: Float[Array, "B d"], growth: Growth) -> Output:
        frames, encoder, bias, log_threshold = terms
        gains = growth.row_gains(jnp.exp(-log_threshold), frames.shape[1])
        encode = self.kernels.encoder(*jax.lax.stop_gradient((encoder, gains, bias)), self.kind.is_rectified)
        blocks, energies, mine = select(self.kernels, self.mesh, encode, frames.shape, x, self.slots)
        gates = (energies > least_energy(self.kind)).astype(jnp.float32)
        if self.kind.is_thresholded:  # the step is exact, and its gradient is that of a soft edge
            mine_log = log_threshold.at[mine].get(mode="clip")
            gates -= edge_slope(energies) * (mine_log - jax.lax.stop_gradient(mine_log))
        else:
            mine = jnp.where(jnp.arange(self.slots) < growth.active, mine, len(frames))
        if self.kernels.decode == "pallas":  # it stops at a row's first empty slot
            order = jnp.argsort(mine)
            mine, gates = (jnp.take_along_axis(a, order, axis=1) for a in (mine, gates))
        return Output(self.kernels.reconstruct_untied(encoder, bias, frames, mine, gates, x)[None], blocks, energies)


def edge_slope(energies: Float[Array, "B k"]) -> Float[Array, "B k"]:
    """How fast a soft gate closes as the logarithm of its threshold rises."""
    gate = jax.nn.sigmoid(0.5 * jnp.log(energies) / _EDGE_WIDTH)
    return gate * (1 - gate) / _EDGE_WIDTH
