"""The compiled functions of a run."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import Normalization
from bsf_jax.kernels.allocator import keep_freed_memory
from bsf_jax.kernels.choice import Hardware, Kernels, Sizes, choose
from bsf_jax.kinds import KINDS
from bsf_jax.mesh import BY_DEVICE, BY_TOKEN, DATA, MODEL, REPLICATED, check_memory, on_each_shard
from bsf_jax.model import grassmann
from bsf_jax.model.dictionary import GrassmannianDictionary, Output
from bsf_jax.model.selection import least_energy
from bsf_jax.model.untied import UntiedDictionary
from bsf_jax.training import optimizer, revival, schedules, thresholds
from bsf_jax.training.adaptive.evidence import no_evidence, observe
from bsf_jax.training.state import TrainState, param_specs, state_shardings
from bsf_jax.training.verify import verified

_REVIVAL_ENDS_AT = 0.8  # of the run: a later restart would have no time to settle
# A GPU's scatters add in any order, and a resumed run would then drift from one that was never stopped.
_REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True}


class StepSums(NamedTuple):
    """Over the tokens of a batch that pass the mask."""

    error: Any
    variance: Any  # about the training mean
    kept: Any
    active: Any
    dead_share: Any
    learning_rate: Any


class Scores(NamedTuple):
    kept: Bool[Array, " B"]
    errors: Float[Array, " B"]
    squares: Float[Array, " B"]
    total: Float[Array, "1 d"]
    blocks: Int[Array, "B k"]  # -1 in a slot that is not active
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
        self.kind = KINDS[config.model.kind]
        self._structure, params = nnx.split(nnx.eval_shape(self._new_dictionary))

        state, replicated = state_shardings(mesh, list(params)), NamedSharding(mesh, REPLICATED)
        self.state_shardings = state
        self.initial_state = jax.jit(self._initial_state, out_shardings=state)
        self.step = jax.jit(
            self._step,
            out_shardings=(state, replicated),
            donate_argnums=0,
            static_argnums=2,
            compiler_options=_REPEATABLE if kernels.platform == "gpu" else None,
        )
        self.revive = jax.jit(self._revive, out_shardings=state, donate_argnums=0)
        self.score = jax.jit(self._score, out_shardings=replicated)
        self.health = jax.jit(self._health, out_shardings=replicated)

    def dictionary(self, params: dict[str, Array]) -> GrassmannianDictionary | UntiedDictionary:
        return nnx.merge(self._structure, params)

    def abstract_state(self) -> TrainState:
        """Shapes and shardings, with nothing allocated."""
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        return self.initial_state.eval_shape(Normalization(scalar.update(shape=(self.sizes.width,)), scalar, scalar))

    def is_dead(self, state: TrainState) -> Bool[Array, " G"]:
        """Revival alone does not make a block live: it has to be selected."""
        is_idle = state.idle_steps >= self._dead_after_steps
        return is_idle & state.params["frames"][:, 0].any(-1) if state.evidence else is_idle

    def may_revive(self, step: int) -> bool:
        is_due = step % -(-self._dead_after_steps // 2) == 0
        is_wanted = self.config.train.revive and not self.config.model.adaptive  # whose reviews free and restart blocks
        return is_wanted and is_due and step <= _REVIVAL_ENDS_AT * self.steps

    def key(self, step: Array | int) -> Array:
        return jax.random.fold_in(jax.random.key(self.config.seed), step)

    def _new_dictionary(self) -> GrassmannianDictionary | UntiedDictionary:
        rngs = nnx.Rngs(self.key(0))
        if self.kind.is_tied:
            return GrassmannianDictionary(self.sizes, self.config.model.gain, self.mesh, self.kernels, rngs=rngs)
        return UntiedDictionary(self.sizes, self.kind, self.mesh, self.kernels, rngs=rngs)

    def _initial_state(self, normalization: Normalization) -> TrainState:
        params = nnx.to_pure_dict(nnx.state(self._new_dictionary()))
        moments = jax.tree.map(optimizer.scale_by_block_adam().init, params)
        counts = jnp.zeros(self.sizes.num_blocks, jnp.int32)
        state = TrainState(jnp.int32(0), normalization, params, moments, counts, counts)
        if not self.config.model.adaptive:
            return state
        frames = params["frames"]
        dealing_order = jnp.arange(len(frames) * self.sizes.block_size).reshape(-1, len(frames)).T
        is_used = dealing_order < self.config.model.total_dimensions
        return state._replace(params=params | {"frames": frames * is_used[..., None]}, evidence=no_evidence(frames))

    def _prepare(
        self, normalization: Normalization, batch: Float[Array, "B d"]
    ) -> tuple[Float[Array, "B d"], Bool[Array, " B"]]:
        """A masked token becomes zeros, so that nothing computed from it can overflow."""
        raw = jax.lax.with_sharding_constraint(batch, NamedSharding(self.mesh, BY_TOKEN)).astype(jnp.float32)
        kept = normalization.keeps(raw)
        return jnp.where(kept[:, None], normalization.apply(raw), 0), kept

    def _step(
        self, state: TrainState, batch: Float[Array, "B d"], watches: bool = False
    ) -> tuple[TrainState, StepSums]:
        x, kept = self._prepare(state.normalization, batch)
        grows = not (self.kind.is_rectified or self.kind.is_thresholded)  # those two only lose by it
        growth = schedules.growth(state.step, grows * self.config.train.growth_share * self.steps, self.sizes.k)
        seen = x
        if noise := self.config.train.noise:
            seen += noise * jax.random.normal(jax.random.fold_in(self.key(state.step), 1), x.shape)

        def loss(params: dict[str, Array]) -> tuple[Array, Output]:
            output = self.dictionary(params)(seen, growth)
            return (_residuals(x, kept, output) ** 2).sum(), output

        (error, output), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        is_active, params = self._is_active(output, kept), dict(state.params)
        if watches and state.evidence:
            terms = self.dictionary(params).terms()
            is_added = is_active & (jnp.arange(self.sizes.k) < growth.active)
            seen_now = terms["frames"], terms["gain"], output.blocks, is_added, seen, _residuals(x, kept, output)
            state = state._replace(evidence=observe(self.mesh, state.evidence, *seen_now))
        if self.kind.is_thresholded:
            gradients["log_threshold"] = thresholds.at_equal_sparsity(gradients["log_threshold"], output, kept)
            params["log_threshold"] += thresholds.level_change(is_active.sum(), self.sizes.k * kept.sum())
        rate = self.config.train.learning_rate * schedules.rate_share(state.step, self.steps)
        step_all = functools.partial(optimizer.step_all, self.kernels, self.config.model.adaptive)
        specs = param_specs(params)
        update = on_each_shard(step_all, self.mesh, (specs, specs, specs, REPLICATED), (specs, specs))
        params, moments = update(params, gradients, state.moments, rate)
        uses = jnp.zeros_like(state.idle_steps).at[output.blocks].add(is_active.astype(jnp.int32))
        idle_steps = jnp.where(uses > 0, 0, state.idle_steps + 1)
        state = state._replace(step=state.step + 1, params=params, moments=moments, idle_steps=idle_steps)
        return state, StepSums(error, (x**2).sum(), kept.sum(), is_active.sum(), self.is_dead(state).mean(), rate)

    def _revive(self, state: TrainState, batch: Float[Array, "B d"]) -> TrainState:
        had_its_chance = state.step - state.revived_at >= self._dead_after_steps
        return self.restarted(state, batch, self.is_dead(state) & had_its_chance)

    def restarted(self, state: TrainState, batch: Float[Array, "B d"], chosen: Bool[Array, " G"]) -> TrainState:
        x, kept = self._prepare(state.normalization, batch)
        residuals = _residuals(x, kept, self.dictionary(state.params)(x))
        return revival.revive(state, chosen, residuals, self.key(state.step), self.mesh)

    def _score(self, state: TrainState, batch: Float[Array, "B d"]) -> Scores:
        x, kept = self._prepare(state.normalization, batch)
        output = self.dictionary(state.params)(x)
        errors = _residuals(x, kept, output) ** 2
        blocks = jnp.where(self._is_active(output, kept), output.blocks, -1)
        return Scores(kept, errors.sum(-1), (x**2).sum(-1), x.sum(0)[None], blocks, output.energies**0.5)

    def _is_active(self, output: Output, kept: Bool[Array, " B"]) -> Bool[Array, "B k"]:
        return (output.energies > least_energy(self.kind)) & kept[:, None]

    def _health(self, state: TrainState) -> tuple[Bool[Array, ""], Float[Array, ""]]:
        """Whether every number is finite, and how far the frames are from orthonormal."""
        arrays = jax.tree.leaves((state, self.dictionary(state.params).terms()))
        is_finite = jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
        return is_finite, grassmann.orthonormality_error(state.params["frames"])


def _residuals(x: Float[Array, "B d"], kept: Bool[Array, " B"], output: Output) -> Float[Array, "B d"]:
    return (x - output.reconstruction) * kept[:, None]


def sizes_of(config: ConfigDict, width: int) -> Sizes:
    model = config.model
    return Sizes(model.num_blocks, model.block_size, width, model.k, KINDS[model.kind].is_tied)


def make_trainer(config: ConfigDict, width: int, mesh: Mesh, absent: Hardware | None = None) -> Trainer:
    """Chooses the kernels and checks them on the mesh's devices, or takes them on trust for `absent` hardware."""
    sizes = sizes_of(config, width)
    kernels = choose(config.kernels, absent or Hardware.of(mesh.local_devices[0]), sizes)
    if not absent:
        check_memory(mesh, sizes.floats)
        if kernels.platform == "cpu":
            keep_freed_memory()
        share = sizes.num_blocks // mesh.shape[MODEL]
        on_device = sizes._replace(num_blocks=share, k=min(sizes.k, share))
        kernels = verified(kernels, config.kernels, on_device, max(1, config.train.batch_size // mesh.shape[DATA]))
    return Trainer(config, sizes, mesh, kernels)
