"""One step of training, and the other functions of a run that are compiled for the mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from bsf_jax.data.batch import Batch
from bsf_jax.devices.mesh import BY_BLOCK, BY_TOKEN, REPLICATED, batch_sharding, from_first_device, on_each_shard
from bsf_jax.formats.normalization import Normalization
from bsf_jax.kernels.choice import Sizes
from bsf_jax.model import class_of, geometry
from bsf_jax.model.dictionary import ShardedDictionary
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Selection
from bsf_jax.training import loss, optimizer, schedules
from bsf_jax.training.callback import Callback, Observation
from bsf_jax.training.state import StepSums, TrainState, state_shardings

# A GPU's scatters add in any order, and a resumed run would then drift from one that was never stopped.
_REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True}


class TokenScores(NamedTuple):
    """How well the targets of a batch are predicted. A masked token has zeros."""

    mask: Bool[Any, " B"]
    squared_errors: Float[Any, " B"]
    squared_targets: Float[Any, " B"]
    target_sum: Float[Any, "1 d"]
    blocks: Int[Any, "B k"]  # -1 in an empty slot
    norms: Float[Any, "B k"]


class Trainer:
    """Holds a run's compiled functions, and no state. Their batches are raw activations.

    Args:
        config: The run's config, with its derived settings filled in.
        sizes: The dictionary's sizes and kind.
        operations: The mesh and the kernels.
        callbacks: The classes of the methods that change blocks between steps.
    """

    def __init__(
        self,
        config: ConfigDict,
        sizes: Sizes,
        operations: Operations,
        callbacks: Sequence[Callable[..., Callback]],
    ):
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
        self._param_specs = specs = shapes.partition_specs
        self._moment_specs = {name: specs[name] for name in specs if name not in shapes.untrained_parameters}
        self.state_shardings = state_shardings(self.mesh, self._param_specs, self._moment_specs)
        self.callbacks = [callback(self) for callback in callbacks]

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

    def _step(self, state: TrainState, batch: Batch, observes: bool = False) -> tuple[TrainState, StepSums]:
        """Takes one step of gradient descent on the loss."""
        config = self.config
        dictionary = self.dictionary(state.params)
        x, target, mask = self.normalize(state, batch)
        if config.train.noise:
            x += config.train.noise * jax.random.normal(jax.random.fold_in(self.key(state.step), 1), x.shape)
        growth = schedules.growth(state.step, config.train.growth_share * self.steps, dictionary.slots)

        def total_loss(params: dict[str, Array]) -> tuple[Array, tuple[Array, Selection]]:
            dictionary = self.dictionary(params)
            prediction, selection = dictionary(x, mask, growth, config.loss.emphasis_power)
            errors = (target - prediction) * mask[:, None]
            forward = loss.Forward(dictionary, x, mask, growth.limit(selection), errors)
            return jnp.stack([term(config.loss, forward) for term in loss.TERMS]).sum(), (errors, selection)

        gradients, (errors, selection) = jax.grad(total_loss, has_aux=True)(state.params)
        rate = config.train.learning_rate * schedules.rate_share(state.step, self.steps, config.optimizer.warm_up_share)
        rates = optimizer.learning_rates(config.optimizer, rate, self.sizes.width)
        for callback in self.callbacks:
            rates["frames"] = callback.frame_rates(state, rates["frames"])
            if observes:
                observation = Observation(dictionary.encoder_input(x), growth.limit(selection).active_blocks, errors)
                state = callback.observe(state, observation)
        gradients = dictionary.before_update(gradients, selection, mask)
        params, moments = self._update(dictionary.parameters, gradients, state.moments, rates)

        uses = jnp.zeros_like(state.idle_steps).at[selection.blocks].add(selection.is_active.astype(jnp.int32))
        idle_steps = jnp.where(uses > 0, 0, state.idle_steps + 1)
        state = state._replace(step=state.step + 1, params=params, moments=moments, idle_steps=idle_steps)
        return state, StepSums(
            error=(errors**2).sum(),
            variance=(target**2).sum(),
            tokens=mask.sum(),
            active=selection.is_active.sum(),
            dead_share=self.is_dead(state).mean(),
            learning_rate=rate,
        )

    def observes(self, step: int) -> bool:
        """Returns whether a callback wants to observe this step. Such a step is compiled apart."""
        return any(callback.observes(step) for callback in self.callbacks)

    def dictionary(self, params: dict[str, Array]) -> ShardedDictionary:
        """Returns the dictionary that has these parameters."""
        return nnx.merge(self._structure, params)

    def normalize(
        self, state: TrainState, batch: Batch
    ) -> tuple[Float[Array, "B d"], Float[Array, "B d"], Bool[Array, " B"]]:
        """Returns the centred and scaled input and target, and the mask, which is true for the tokens that count."""
        x, mask = self._normalized(state.normalization, batch.input)
        if batch.target is None:
            return x, x, mask
        target, mask_of_target = self._normalized(state.target_normalization or state.normalization, batch.target)
        return x * mask_of_target[:, None], target * mask[:, None], mask & mask_of_target

    def is_dead(self, state: TrainState) -> Bool[Array, " G"]:
        """Returns which blocks are dead. A restart alone does not make a block live: it has to be selected."""
        is_dead = state.idle_steps >= self.dead_after_steps
        for callback in self.callbacks:
            is_dead &= callback.is_in_use(state)
        return is_dead

    def key(self, step: Array | int) -> PRNGKeyArray:
        """Returns the random key of a step. It depends on nothing else, so a resumed run draws the same numbers."""
        return jax.random.fold_in(jax.random.key(self.config.seed), step)

    def abstract_state(self) -> TrainState:
        """Returns the state's shapes and shardings, with nothing allocated."""
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        mean = jax.ShapeDtypeStruct((self.sizes.width,), jnp.float32)
        return self.initial_state.eval_shape(Normalization(mean, scalar, scalar))

    def _normalized(
        self, normalization: Normalization, raw: Float[Array, "B d"]
    ) -> tuple[Float[Array, "B d"], Bool[Array, " B"]]:
        """A masked token becomes zeros, so that nothing computed from it can overflow."""
        raw = jax.lax.with_sharding_constraint(raw, NamedSharding(self.mesh, BY_TOKEN)).astype(jnp.float32)
        mask = normalization.keeps(raw)
        return jnp.where(mask[:, None], normalization.apply(raw), 0), mask

    def _new_dictionary(self) -> ShardedDictionary:
        return class_of(self.config.model.kind)(self.sizes, self.operations, self.config, rngs=nnx.Rngs(self.key(0)))

    def _initial_state(
        self, normalization: Normalization, target_normalization: Normalization | None = None
    ) -> TrainState:
        """Returns a new run's state."""
        # Each host and device fits these for itself, and two may round differently.
        agreed = functools.partial(jax.tree.map, lambda value: from_first_device(value, self.mesh))
        normalization, target_normalization = agreed((normalization, target_normalization))
        params = self._new_dictionary().parameters
        state = TrainState(
            step=jnp.int32(0),
            normalization=normalization,
            target_normalization=target_normalization,
            params=params,
            moments={
                name: optimizer.adam_for(name, self.config.optimizer).init(params[name]) for name in self._moment_specs
            },
            idle_steps=jnp.zeros(self.sizes.num_blocks, jnp.int32),
            revived_at=jnp.zeros(self.sizes.num_blocks, jnp.int32),
        )
        for callback in self.callbacks:
            state = callback.initial_state(state)
        return state

    def _update(self, params: Any, gradients: Any, moments: Any, rates: dict[str, Array]) -> tuple[Any, Any]:
        """Runs the optimiser on each shard."""
        rate_specs = {name: BY_BLOCK if rate.ndim else REPLICATED for name, rate in rates.items()}
        in_specs = self._param_specs, self._param_specs, self._moment_specs, rate_specs
        out_specs = self._param_specs, self._moment_specs
        update = functools.partial(optimizer.step_parameters, self.kernels, self.config.optimizer)
        return on_each_shard(update, self.mesh, in_specs, out_specs)(params, gradients, moments, rates)

    def _score(self, state: TrainState, batch: Batch) -> TokenScores:
        """Encodes and decodes a batch, as the exported dictionary would."""
        dictionary = self.dictionary(state.params)
        x, target, mask = self.normalize(state, batch)
        codes = dictionary.encode(x)
        errors = (target - dictionary.decode(codes)) * mask[:, None]
        blocks = jnp.where(mask[:, None], codes.blocks, -1)
        return TokenScores(mask, (errors**2).sum(-1), (target**2).sum(-1), target.sum(0)[None], blocks, codes.norms)

    def _inspect(self, state: TrainState) -> tuple[Bool[Array, ""], Float[Array, ""]]:
        """Returns whether every number is finite, and how far the frames are from orthonormal."""
        arrays = jax.tree.leaves((state, self.dictionary(state.params).exported_terms()))
        is_finite = jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
        return is_finite, geometry.orthonormality_error(state.params["frames"])
