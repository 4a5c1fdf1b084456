"""One step of training, and the other functions of a run that are compiled for the mesh."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from bsf_jax.devices.mesh import BY_BLOCK, BY_TOKEN, REPLICATED, batch_sharding, from_first_device, on_each_shard
from bsf_jax.formats.normalization import Normalization
from bsf_jax.kernels.choice import Sizes
from bsf_jax.model import CLASSES, geometry
from bsf_jax.model.dictionary import ShardedDictionary
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Selection
from bsf_jax.training import optimizer, schedules
from bsf_jax.training.averaging import Averaging
from bsf_jax.training.state import TrainState, state_shardings
from bsf_jax.training.upkeep import Observation, Upkeep

# A GPU's scatters add in any order, and a resumed run would then drift from one that was never stopped.
_REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True}


class StepSums(NamedTuple):
    """What a step reports. The first four are sums over the tokens that pass the mask."""

    error: Any
    variance: Any  # about the training mean
    kept: Any
    active: Any
    dead_share: Any
    learning_rate: Any


class TokenScores(NamedTuple):
    """How well the tokens of a batch are reconstructed. A masked token has zeros."""

    kept: Bool[Array, " B"]
    errors: Float[Array, " B"]
    squares: Float[Array, " B"]
    total: Float[Array, "1 d"]  # the sum of the tokens
    blocks: Int[Array, "B k"]  # -1 in an empty slot
    norms: Float[Array, "B k"]


class Trainer:
    """Holds a run's compiled functions, and no state. Their batches are raw activations.

    Args:
        config: The run's config, with its derived settings filled in.
        sizes: The dictionary's sizes and kind.
        operations: The mesh and the kernels.
        upkeep: The method that keeps blocks useful.
    """

    def __init__(self, config: ConfigDict, sizes: Sizes, operations: Operations, upkeep: type[Upkeep]):
        self.config = config
        self.sizes = sizes
        self.operations = operations
        self.mesh = operations.mesh
        self.kernels = operations.kernels
        self.steps = config.train.tokens // config.train.batch_size
        self.dead_after_steps = -(-config.train.dead_after_tokens // config.train.batch_size)
        self.batch_sharding = batch_sharding(self.mesh, config.train.batch_size)

        shapes = nnx.eval_shape(self._new_dictionary)
        self._structure = nnx.graphdef(shapes)
        self._frame_updates = shapes.frame_updates
        self._param_specs = shapes.partition_specs
        self._moment_specs = {name: self._param_specs[name] for name in jax.eval_shape(shapes.learning_rates, 1.0)}
        self.state_shardings = state_shardings(self.mesh, self._param_specs, self._moment_specs)
        self.upkeep = upkeep(self)
        self.averaging = Averaging(self) if shapes.frame_updates.is_averaged else None

        replicated = NamedSharding(self.mesh, REPLICATED)
        self.initial_state = jax.jit(self._initial_state, out_shardings=self.state_shardings)
        self.score = jax.jit(self._score, out_shardings=replicated)
        self.inspect = jax.jit(self._inspect, out_shardings=replicated)
        self.step = jax.jit(
            self._step,
            out_shardings=(self.state_shardings, replicated),
            donate_argnums=0,
            static_argnums=2,
            compiler_options=_REPEATABLE if self.kernels.platform == "gpu" else None,
        )

    def _step(
        self, state: TrainState, batch: Float[Array, "B d"], observes: bool = False
    ) -> tuple[TrainState, StepSums]:
        """Takes one step of gradient descent on the dictionary's loss."""
        settings = self.config.train
        dictionary = self.dictionary(state.params)
        x, kept = self.normalize(state.normalization, batch)
        seen = x
        if settings.noise:
            seen = x + settings.noise * jax.random.normal(jax.random.fold_in(self.key(state.step), 1), x.shape)
        growing_steps = settings.growth_share * self.steps if dictionary.grows and not settings.start_from else 0
        growth = schedules.growth(state.step, growing_steps, dictionary.slots)
        growth = growth._replace(run_left=0.0 if settings.start_from else 1 - (state.step + 1) / self.steps)

        def loss(params: dict[str, Array]) -> tuple[Array, tuple[Array, Selection]]:
            reconstruction, selection = self.dictionary(params)(seen, kept, growth)
            residuals = (x - reconstruction) * kept[:, None]
            return dictionary.loss(residuals, growth), (residuals, selection)

        gradients, (residuals, selection) = jax.grad(loss, has_aux=True)(state.params)
        if observes:
            observation = Observation(seen, growth.limit(selection).active_blocks, residuals)
            state = state._replace(evidence=self.upkeep.observe(state, observation))

        gradients = dictionary.before_update(gradients, selection, kept)
        rate = settings.learning_rate * schedules.rate_share(state.step, self.steps)
        rates = dictionary.learning_rates(rate)
        rates["frames"] = self.upkeep.frame_rates(state, rates["frames"])
        params, moments = self._update(dictionary.parameters, gradients, state.moments, rates)

        uses = jnp.zeros_like(state.idle_steps).at[selection.blocks].add(selection.is_active.astype(jnp.int32))
        idle_steps = jnp.where(uses > 0, 0, state.idle_steps + 1)
        state = state._replace(step=state.step + 1, params=params, moments=moments, idle_steps=idle_steps)
        dead_share = self.is_dead(state).mean()
        error = (residuals**2).sum()
        return state, StepSums(error, (x**2).sum(), kept.sum(), selection.is_active.sum(), dead_share, rate)

    def dictionary(self, params: dict[str, Array]) -> ShardedDictionary:
        """Returns the dictionary that has these parameters."""
        return nnx.merge(self._structure, params)

    def normalize(
        self, normalization: Normalization, batch: Float[Array, "B d"]
    ) -> tuple[Float[Array, "B d"], Bool[Array, " B"]]:
        """Returns the centred and scaled tokens, and which ones pass the mask.

        A masked token becomes zeros, so that nothing computed from it can overflow.
        """
        raw = jax.lax.with_sharding_constraint(batch, NamedSharding(self.mesh, BY_TOKEN)).astype(jnp.float32)
        kept = normalization.keeps(raw)
        return jnp.where(kept[:, None], normalization.apply(raw), 0), kept

    def is_dead(self, state: TrainState) -> Bool[Array, " G"]:
        """Returns which blocks are dead. A restart alone does not make a block live: it has to be selected."""
        return (state.idle_steps >= self.dead_after_steps) & self.upkeep.is_in_use(state)

    def key(self, step: Array | int) -> PRNGKeyArray:
        """Returns the random key of a step. It depends on nothing else, so a resumed run draws the same numbers."""
        return jax.random.fold_in(jax.random.key(self.config.seed), step)

    def abstract_state(self) -> TrainState:
        """Returns the state's shapes and shardings, with nothing allocated."""
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        mean = jax.ShapeDtypeStruct((self.sizes.width,), jnp.float32)
        batch = jax.ShapeDtypeStruct((self.config.train.batch_size, self.sizes.width), jnp.float32)
        return self.initial_state.eval_shape(Normalization(mean, scalar, scalar), batch)

    def _new_dictionary(self) -> ShardedDictionary:
        model = self.config.model
        return CLASSES[model.kind](self.sizes, self.operations, model.to_dict(), rngs=nnx.Rngs(self.key(0)))

    def _initial_state(self, normalization: Normalization, sample: Float[Array, "N d"]) -> TrainState:
        """Returns a new run's state. `sample` holds the raw activations that `normalization` was fitted to."""
        # Each host and device fits these for itself, and two may round differently.
        normalization = jax.tree.map(lambda value: from_first_device(value, self.mesh), normalization)
        dictionary = self._new_dictionary()
        dictionary.fit_to_sample(self.normalize(normalization, sample)[0])
        params = dictionary.parameters
        params |= {name: from_first_device(params[name], self.mesh) for name in dictionary.shared_parameters}
        moments = {name: optimizer.no_moments(name, params[name], self._frame_updates) for name in self._moment_specs}
        zeros = jnp.zeros(self.sizes.num_blocks, jnp.int32)
        state = TrainState(jnp.int32(0), normalization, params, moments, idle_steps=zeros, revived_at=zeros)
        if self.averaging:
            state = state._replace(average_frames=jnp.zeros_like(params["frames"]))
        return self.upkeep.initial_state(state)

    def _update(self, params: Any, gradients: Any, moments: Any, rates: dict[str, Array]) -> tuple[Any, Any]:
        """Runs the optimiser on each shard."""
        rate_specs = {name: BY_BLOCK if rate.ndim else REPLICATED for name, rate in rates.items()}
        in_specs = self._param_specs, self._param_specs, self._moment_specs, rate_specs
        out_specs = self._param_specs, self._moment_specs
        update = functools.partial(optimizer.step_parameters, self.kernels, self._frame_updates)
        return on_each_shard(update, self.mesh, in_specs, out_specs)(params, gradients, moments, rates)

    def _score(self, state: TrainState, batch: Float[Array, "B d"]) -> TokenScores:
        """Encodes and decodes a batch, as the exported dictionary would."""
        dictionary = self.dictionary(state.params)
        x, kept = self.normalize(state.normalization, batch)
        codes = dictionary.encode(x)
        errors = ((x - dictionary.decode(codes)) ** 2).sum(-1) * kept
        blocks = jnp.where(kept[:, None], codes.blocks, -1)
        norms = jnp.linalg.norm(codes.coordinates, axis=-1)
        return TokenScores(kept, errors, (x**2).sum(-1), x.sum(0)[None], blocks, norms)

    def _inspect(self, state: TrainState) -> tuple[Bool[Array, ""], Float[Array, ""]]:
        """Returns whether every number is finite, and how far the frames are from orthonormal."""
        arrays = jax.tree.leaves((state, self.dictionary(state.params).exported_terms()))
        is_finite = jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
        return is_finite, geometry.orthonormality_error(state.params["frames"])
