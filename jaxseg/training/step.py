"""The training step and the validation pass, as pure functions to be mapped over the devices."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxseg import losses
from jaxseg.config import Config
from jaxseg.data.task import Task
from jaxseg.devices import parallel
from jaxseg.models import Mode
from jaxseg.models.heads import Head, Regions
from jaxseg.models.layers import SIDE_LOGITS, initialise
from jaxseg.ops import Form, likeliest
from jaxseg.sampling import Clock
from jaxseg.sampling.resident import Resident
from jaxseg.sampling.sampler import Batch
from jaxseg.training import averaging, loss_scale
from jaxseg.training.joined import apart, for_layers, join, join_variables


class Tally(NamedTuple):
    """Sums over steps."""

    steps: Float[Array, ""]
    loss: Float[Array, ""]
    penalty: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    confusion: Float[Array, "true predicted"]
    centres: Float[Array, " class"]

    @classmethod
    def empty(cls, classes: int) -> "Tally":
        shapes = ((), (), (), (), (classes, classes), (classes,))
        return cls(*(np.zeros(shape, np.float32) for shape in shapes))  # type: ignore[arg-type]


class State(NamedTuple):
    step: Int[Array, ""]
    variables: Any
    optimizer: Any
    tally: Tally
    """Of the epoch so far."""
    average: Any = None
    """Of the variables, if the config asks for one."""
    loss_scale: Float[Array, ""] | None = None
    """As a power of 2, in float16."""

    @property
    def product(self) -> Any:
        """The variables that are validated and delivered."""
        return self.variables if self.average is None else self.average

    def joined(self) -> "State":
        """As the devices hold it. `apart` undoes this."""
        return self._replace(variables=join_variables(self.variables), average=join_variables(self.average))


def norm_momentum(step: Array, limit: float) -> Array:
    """Running statistics average about the last tenth of the steps taken, until `limit` makes that shorter.

    A constant 0.99 would leave them 55% their initial values after 60 steps.
    """
    return jnp.minimum(step / (step + 10), limit)


def _costly(primitive: Any, *_: Any, **__: Any) -> bool:
    """Whether to keep an operation's result for the gradients, when the rest is computed again."""
    return primitive.name.startswith(("conv_general", "dot_general", "reduce_sum", "psum"))


@dataclass(frozen=True)
class Stepper:
    config: Config
    form: Form
    dtype: jnp.dtype
    task: Task
    class_shares: tuple[float, ...]
    stripped: bool

    @property
    def head(self) -> Head:
        return Head.of(self.config.outputs, self.task.coding)

    @property
    def classes(self) -> int:
        return self.head.classes

    @property
    def regions(self) -> Regions:
        return self.head.regions or tuple(classes for _, classes in self.task.coding.regions)

    def initial(self, seed: int) -> State:
        def build(seed: Array) -> State:
            config = self.config
            variables = initialise(config.network, jax.random.key(seed), len(self.task.channels), self.head.width)
            optimizer = config.optimizer.build().init(variables["params"])
            average = variables if config.averaging else None
            power = jnp.float32(loss_scale.FIRST) if self.dtype == jnp.float16 else None
            return State(jnp.int32(0), variables, optimizer, Tally.empty(self.classes), average, power)

        # Optimising a program that runs once would take ten times as long as all the rest of this.
        return jax.jit(build, compiler_options={"xla_backend_optimization_level": 0})(np.uint32(seed))

    def _loss(self, logits: Array, batch: Batch) -> Array:
        """Logits coarser than the labels are held against the label in the middle of each of their voxels."""
        middles = [
            slice(step // 2, None, step) for step in np.floor_divide(batch.label.shape, logits.shape[:4]).tolist()
        ]
        label, mask = batch.label[*middles], batch.mask[*middles]
        context = losses.Context(self.class_shares, self.regions, parallel.total, logits if self.head.regions else None)
        by_class = jnp.moveaxis(self.head.class_logits(jnp.moveaxis(logits, -1, 0)), 0, -1)
        return self.config.loss(by_class, label, mask, context)

    def _score(self, logits: Array, batch: Batch, sides: Any = ()) -> tuple[Array, Array]:
        """The data term of the loss, and this device's confusion matrix. Each coarser output counts half as much."""
        outputs = [logits, *sorted(jax.tree.leaves(sides), key=lambda side: -side.size)]
        weights = 0.5 ** np.arange(len(outputs))
        terms = [self._loss(output, batch) for output in outputs]
        loss = jnp.stack(terms) @ (weights / weights.sum()) if len(terms) > 1 else terms[0]
        predicted = likeliest(self.head.class_logits(jnp.moveaxis(lax.stop_gradient(logits), -1, 0))).ravel()
        classes = jnp.arange(self.classes)[:, None]
        true = (batch.label.ravel() == classes) & batch.mask.ravel()

        def count(kind: Any, total: Any) -> Array:
            one_hot = (rows.astype(kind) for rows in (true, predicted == classes))
            return jnp.einsum("tv,pv->tp", *one_hot, preferred_element_type=total).astype(jnp.float32)

        # Each in the type that it multiplies fastest.
        cpu, others = partial(count, jnp.int8, jnp.int32), partial(count, jnp.bfloat16, jnp.float32)
        return loss, lax.platform_dependent(cpu=cpu, default=others)

    def gradients(
        self, variables: Any, batch: Batch, step: Array, key: PRNGKeyArray, scale: Array | float = 1.0
    ) -> tuple[Any, Any, Tally]:
        """The whole batch's gradients before clipping, the new running statistics, and this step's tally.

        The gradients pass through the network `scale` times as large.
        """
        config = self.config
        momentum = norm_momentum(step, config.norm_momentum)
        mode = Mode(self.form, self.dtype, True, momentum, batch.real, parallel.total)
        rngs = {"dropout": jax.random.fold_in(key, parallel.rank())}

        def objective(params: Any) -> tuple[Array, Any]:
            logits, statistics = config.network.apply(
                apart(variables | {"params": params}),
                batch.image,
                self.head.width,
                mode,
                rngs=rngs,
                mutable=["batch_stats", SIDE_LOGITS],
            )
            statistics = dict(statistics)
            loss, confusion = self._score(logits, batch, statistics.pop(SIDE_LOGITS, ()))
            return scale * loss, (statistics, loss, confusion)

        if config.rematerialise:
            objective = jax.checkpoint(objective, policy=_costly)
        gradients, (statistics, loss, confusion) = jax.grad(objective, has_aux=True)(for_layers(variables["params"]))
        weights, unflatten = ravel_pytree(variables["params"])
        penalty, of_penalty = jax.value_and_grad(
            lambda weights: losses.kernel_penalty(apart(unflatten(weights)), l1=config.l1, l2=config.l2)
        )(weights)
        # Each device differentiated the whole batch's loss, so each holds its own part times the device count.
        flat = parallel.mean(ravel_pytree(gradients)[0]) / scale + of_penalty
        norm, centres = jnp.linalg.norm(flat), jnp.zeros(self.classes)
        return (
            unflatten(flat),
            statistics,
            Tally(jnp.float32(1), loss, penalty, norm, parallel.total(confusion), centres),
        )

    def sample(self, resident: Resident, slots: int, key: PRNGKeyArray, clock: Clock) -> tuple[Batch, Array]:
        """A training batch, and how many of its patches are centred on each class."""
        drawing, _ = jax.random.split(key)  # Stored runs go on with the batches that they would have had.
        sampler, augmentation = self.config.sampler, self.config.augmentation_with_mirror()
        if augmentation:
            batch, centres = augmentation.sample(
                sampler, resident, slots, drawing, clock, self.task.spacing, self.stripped
            )
        else:
            batch, centres = sampler.sample(resident, slots, drawing, clock)
        return batch, (centres[:, None] == jnp.arange(self.classes)).sum(0, dtype=jnp.float32)

    def advance(
        self, slots: int, state: State, resident: Resident, key: PRNGKeyArray, count: Array | None, total: Array
    ) -> State:
        """Take `count` steps of a run of `total`, or for None one step with no loop round it.

        Both are traced, so one compiled program serves the whole run.
        """
        optimizer = self.config.optimizer

        def step(_: Any, state: State) -> State:
            clock = Clock(key, state.step, state.step / total)
            sampling, network = jax.random.split(jax.random.fold_in(key, state.step))
            batch, centres = self.sample(resident, slots, sampling, clock)
            # Running statistics start over when the weights give way to their average.
            settled = averaging.settled_steps(state.step, total)
            age = jnp.where(settled < 0, state.step, 10 * settled) if self.config.averaging else state.step
            power = state.loss_scale
            scale = 1.0 if power is None else loss_scale.factor(power)
            gradients, statistics, tally = self.gradients(state.variables, batch, age, network, scale)
            params, rate = state.variables["params"], optimizer.rate_at(clock.progress)
            direction, moments = optimizer.build().update(apart(gradients), state.optimizer, apart(params))
            params = jax.tree.map(lambda value, change: value - rate * change, params, join(direction))
            if power is not None:
                taken, power = loss_scale.judge(power, tally.gradient_norm)
                params, moments, tally = jax.tree.map(
                    partial(jnp.where, taken),
                    (params, moments, tally),
                    (state.variables["params"], state.optimizer, tally._replace(gradient_norm=jnp.float32(0))),
                )
            tally = jax.tree.map(jnp.add, state.tally, tally._replace(centres=centres))
            variables, average = state.variables | join_variables(statistics) | {"params": params}, None
            if self.config.averaging:
                average, variables = averaging.update(
                    state.average, variables, self.config.averaging, state.step, total
                )
            return State(state.step + 1, variables, moments, tally, average, power)

        return step(0, state) if count is None else lax.fori_loop(0, count, step, state)

    def validate(self, slots: int, variables: Any, resident: Resident, count: Array) -> Tally:
        """Score `count` batches that are the same at every call."""
        sampler, key = self.config.sampler.for_validation(), jax.random.key(0)
        mode, variables = Mode(self.form, self.dtype), apart(variables)

        def add_batch(index: Array, tally: Tally) -> Tally:
            batch, _ = sampler.sample(
                resident, slots, jax.random.fold_in(key, index), Clock(key, index, jnp.float32(0))
            )
            logits: Any = self.config.network.apply(variables, batch.image, self.head.width, mode)
            loss, confusion = self._score(logits, batch)
            confusion = tally.confusion + parallel.total(confusion)
            return tally._replace(steps=tally.steps + 1, loss=tally.loss + loss, confusion=confusion)

        return lax.fori_loop(0, count, add_batch, Tally.empty(self.classes))
