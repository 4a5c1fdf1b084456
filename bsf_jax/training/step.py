"""The compiled functions of a run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import Normalization
from bsf_jax.kernels.choice import Hardware, Kernels, Sizes, choose
from bsf_jax.mesh import BY_BLOCK, BY_DEVICE, BY_TOKEN, DATA, MODEL, REPLICATED, check_memory, on_each_shard
from bsf_jax.model import grassmann
from bsf_jax.model.dictionary import GrassmannianDictionary
from bsf_jax.training import optimizer, revival, schedules
from bsf_jax.training.allocator import keep_freed_memory
from bsf_jax.training.state import TrainState, state_shardings
from bsf_jax.training.verify import verified

_GAIN_RATE_SHARE = 0.05  # of the angle through which a step turns a frame
_REVIVAL_ENDS_AT = 0.8  # of the run: a later restart would have no time to settle


class StepSums(NamedTuple):
    """Over the tokens of a batch that pass the mask."""

    error: Any
    variance: Any  # about the training mean
    kept: Any
    dead_share: Any
    learning_rate: Any


class Scores(NamedTuple):
    kept: Bool[Array, " B"]
    errors: Float[Array, " B"]
    squares: Float[Array, " B"]
    total: Float[Array, "1 d"]
    blocks: Int[Array, "B k"]
    norms: Float[Array, "B k"]


class Trainer:
    """`config` has its derived settings filled in. Batches are raw activations."""

    def __init__(self, config: ConfigDict, sizes: Sizes, mesh: Mesh, kernels: Kernels):
        batch_size = config.train.batch_size
        if batch_size % mesh.shape[DATA]:
            raise BsfError(f"train.batch_size={batch_size} does not divide among mesh.data={mesh.shape[DATA]} devices.")
        self.config, self.mesh, self.sizes, self.kernels = config, mesh, sizes, kernels
        self.steps = config.train.tokens // batch_size
        # Each device is sent its own rows, so each host reads only those. The step then spreads them along `model`.
        self.batch_sharding = NamedSharding(mesh, BY_TOKEN if batch_size % mesh.size else BY_DEVICE)
        self._dead_after_steps = -(-config.train.dead_after_tokens // batch_size)
        self._structure = nnx.graphdef(nnx.eval_shape(self._new_dictionary))

        state, replicated = state_shardings(mesh), NamedSharding(mesh, REPLICATED)
        self.initial_state = jax.jit(self._initial_state, out_shardings=state)
        self.step = jax.jit(self._step, out_shardings=(state, replicated), donate_argnums=0)
        self.revive = jax.jit(self._revive, out_shardings=state, donate_argnums=0)
        self.score = jax.jit(self._score, out_shardings=replicated)
        self.health = jax.jit(self._health, out_shardings=replicated)

    def dictionary(self, params: dict[str, Array]) -> GrassmannianDictionary:
        return nnx.merge(self._structure, params)

    def abstract_state(self) -> TrainState:
        """Shapes and shardings, with nothing allocated."""
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        return self.initial_state.eval_shape(Normalization(scalar.update(shape=(self.sizes.width,)), scalar, scalar))

    def is_dead(self, state: TrainState) -> Bool[Array, " G"]:
        """Revival alone does not make a block live: it has to be selected."""
        return state.idle_steps >= self._dead_after_steps

    def may_revive(self, step: int) -> bool:
        is_due = step % -(-self._dead_after_steps // 2) == 0
        return self.config.train.revive and is_due and step <= _REVIVAL_ENDS_AT * self.steps

    def _key(self, step: Array | int) -> Array:
        return jax.random.fold_in(jax.random.key(self.config.seed), step)

    def _new_dictionary(self) -> GrassmannianDictionary:
        return GrassmannianDictionary(
            self.sizes, self.config.model.gain, self.mesh, self.kernels, rngs=nnx.Rngs(self._key(0))
        )

    def _initial_state(self, normalization: Normalization) -> TrainState:
        params = nnx.to_pure_dict(nnx.state(self._new_dictionary()))
        moments = jax.tree.map(optimizer.scale_by_block_adam().init, params)
        counts = jnp.zeros(self.sizes.num_blocks, jnp.int32)
        return TrainState(jnp.int32(0), normalization, params, moments, counts, counts)

    def _prepare(
        self, normalization: Normalization, batch: Float[Array, "B d"]
    ) -> tuple[Float[Array, "B d"], Bool[Array, " B"]]:
        """A masked token becomes zeros, which have no code, no error and no gradient."""
        raw = jax.lax.with_sharding_constraint(batch, NamedSharding(self.mesh, BY_TOKEN)).astype(jnp.float32)
        kept = normalization.keeps(raw)
        return jnp.where(kept[:, None], normalization.apply(raw), 0), kept

    def _step(self, state: TrainState, batch: Float[Array, "B d"]) -> tuple[TrainState, StepSums]:
        x, kept = self._prepare(state.normalization, batch)
        growth = schedules.growth(state.step, self.config.train.growth_share * self.steps, self.sizes.k)

        def loss(params: dict[str, Array]) -> tuple[Array, Array]:
            output = self.dictionary(params)(x, growth)
            return ((output.reconstruction - x) ** 2).sum(), output.blocks

        (error, blocks), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        rate = self.config.train.learning_rate * schedules.rate_share(state.step, self.steps)
        update = on_each_shard(self._update, self.mesh, (BY_BLOCK, BY_BLOCK, BY_BLOCK, REPLICATED), BY_BLOCK)
        params, moments = update(state.params, gradients, state.moments, rate)
        uses = jnp.zeros_like(state.idle_steps).at[blocks].add(kept[:, None].astype(jnp.int32))
        idle_steps = jnp.where(uses > 0, 0, state.idle_steps + 1)
        state = state._replace(step=state.step + 1, params=params, moments=moments, idle_steps=idle_steps)
        return state, StepSums(error, (x**2).sum(), kept.sum(), self.is_dead(state).mean(), rate)

    def _update(self, params: Any, gradients: Any, moments: Any, rate: Array) -> tuple[Any, Any]:
        gain_rate = rate * self.sizes.width**0.5 * _GAIN_RATE_SHARE
        frames, frame_moments = optimizer.step_frames(
            self.kernels, params["frames"], gradients["frames"], moments["frames"], rate
        )
        log_gain, gain_moments = optimizer.step_gains(
            params["log_gain"], gradients["log_gain"], moments["log_gain"], gain_rate
        )
        return {"frames": frames, "log_gain": log_gain}, {"frames": frame_moments, "log_gain": gain_moments}

    def _revive(self, state: TrainState, batch: Float[Array, "B d"]) -> TrainState:
        x, _ = self._prepare(state.normalization, batch)
        residuals = x - self.dictionary(state.params)(x).reconstruction
        had_its_chance = state.step - state.revived_at >= self._dead_after_steps
        by_block = NamedSharding(self.mesh, BY_BLOCK)
        return revival.revive(state, self.is_dead(state) & had_its_chance, residuals, self._key(state.step), by_block)

    def _score(self, state: TrainState, batch: Float[Array, "B d"]) -> Scores:
        x, kept = self._prepare(state.normalization, batch)
        reconstruction, blocks, energies = self.dictionary(state.params)(x)
        return Scores(kept, ((reconstruction - x) ** 2).sum(-1), (x**2).sum(-1), x.sum(0)[None], blocks, energies**0.5)

    def _health(self, state: TrainState) -> tuple[Bool[Array, ""], Float[Array, ""]]:
        """Whether every number is finite, and how far the frames are from orthonormal."""
        arrays = jax.tree.leaves((state, self.dictionary(state.params).gain))
        is_finite = jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
        return is_finite, grassmann.orthonormality_error(state.params["frames"])


def make_trainer(config: ConfigDict, width: int, mesh: Mesh, absent: Hardware | None = None) -> Trainer:
    """Chooses the kernels and checks them on the mesh's devices, or takes them on trust for `absent` hardware."""
    sizes = Sizes(config.model.num_blocks, config.model.block_size, width, config.model.k)
    kernels = choose(config.kernels, absent or Hardware.of(mesh.local_devices[0]), sizes)
    if not absent:
        check_memory(mesh, sizes.floats)
        if kernels.platform == "cpu":
            keep_freed_memory()
        share = sizes.num_blocks // mesh.shape[MODEL]
        kernels = verified(kernels, config.kernels, sizes._replace(num_blocks=share, k=min(sizes.k, share)))
    return Trainer(config, sizes, mesh, kernels)
