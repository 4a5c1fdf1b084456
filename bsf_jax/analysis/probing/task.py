"""Fits every probe on the training split, and scores it on the test split. Each kind of label adds a small subclass.

Labels become c columns of targets: one for two classes or for a number, and one for each of many classes.
A sparse probe is a `LinearProbe` for each column, and its score is the mean over the columns.
"""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from tqdm import tqdm

from bsf_jax.analysis.probing import logistic, regression
from bsf_jax.analysis.probing.features import FEWEST_ACTIVE_TOKENS, Choices, LinearProbe, Units, predict
from bsf_jax.analysis.probing.lasso import choose_by_lasso
from bsf_jax.analysis.probing.scores import Bootstrap, auroc, interval, r_squared
from bsf_jax.analysis.probing.splits import LabelledSplit
from bsf_jax.errors import BsfError

Predictions = Float[np.ndarray, "n c"]  # for the test split; for a class, a larger one means likelier
Choose = Callable[[Units, np.ndarray, Sequence[int]], Choices]
Tried = tuple[str, int | None, Predictions]  # a probe's name, its budget of units if it has one, and its predictions


class Method(NamedTuple):
    """How one column of targets is fitted and scored."""

    name: str  # of the main probe, which applies the method to the blocks
    metric: str
    choose: Choose
    fit: Callable[[Units, np.ndarray, Int[np.ndarray, " n"]], LinearProbe]
    score: Callable[[np.ndarray, np.ndarray], float]
    score_draws: Callable[[Bootstrap, np.ndarray, np.ndarray], Float[np.ndarray, " draws"]]


CLASSIFICATION = Method("group_lasso", "auroc", choose_by_lasso, logistic.fit, auroc, Bootstrap.aurocs)
REGRESSION = Method("greedy_blocks", "r2", regression.choose_greedily, regression.fit, r_squared, Bootstrap.r_squareds)


class Task(abc.ABC):
    """Labels to predict, with their two splits."""

    method = CLASSIFICATION
    metric_name = "AUROC"
    curve_budgets: Sequence[int] = (1, 2, 4, 8, 16)  # numbers of units at which sparse probes are also measured

    def __init__(self, train: LabelledSplit, test: LabelledSplit, seed: int):
        self.train = train
        self.test = test
        self.seed = seed
        self.y_train = self.targets(train.labels)
        self.y_test = self.targets(test.labels)
        for name, y in (("training", self.y_train), ("test", self.y_test)):
            if len(np.unique(y)) < 2:
                raise BsfError(f"The labels do not vary in the {name} split. Label more groups, or try another --seed.")

    @abc.abstractmethod
    def targets(self, labels: Shaped[np.ndarray, " N"]) -> Shaped[np.ndarray, "N c"]:
        """Returns the columns to predict."""

    @abc.abstractmethod
    def own_probes(self, main: Mapping[int, list[LinearProbe]]) -> Iterator[Tried]:
        """Yields the other probes on blocks, which differ with the kind of label. `main` is by budget."""

    @abc.abstractmethod
    def predict_densely(self, x_train: Float[np.ndarray, "N d"], x_test: Float[np.ndarray, "n d"]) -> Predictions:
        """Fits a probe on all dimensions of the standardised activations."""

    @abc.abstractmethod
    def details(self, main: list[LinearProbe], predictions: Mapping[str, Predictions]) -> dict[str, Any]:
        """Returns the results that only this kind of label has, from the main probe and all probes' predictions."""

    def compare(self, units: int) -> dict[str, Any]:
        """Returns each probe's score and interval with this many units, its curve over budgets, and the details."""
        metric = self.method.metric
        main = self.fit_main(self.y_train, sorted({*self.curve_budgets, units}))
        bootstrap = Bootstrap(self.test.groups, self.seed)
        result: dict[str, Any] = {metric: {}, "intervals": {}, "curves": {}}
        at_units = {}

        def measure(name: str, budget: int | None, predictions: Predictions, y: np.ndarray) -> None:
            score = self.score(predictions, y)
            draws = [self.method.score_draws(bootstrap, *pair) for pair in zip(predictions.T, y.T, strict=True)]
            bounds = interval(np.ma.masked_invalid(draws).mean(0).filled(np.nan))
            if budget and self.curve_budgets:
                result["curves"].setdefault(name, []).append({"units": budget, metric: score, "interval": bounds})
            if budget in (units, None):
                result[metric][name] = score
                result["intervals"][name] = bounds
                at_units[name] = predictions

        for name, budget, predictions in tqdm(self._all_probes(main), "Probing", unit="probe", delay=5, leave=False):
            measure(name, budget, predictions, self.y_test)
        measure("shuffled_labels", None, *self.predict_shuffled(units))
        sizes = {"training": len(self.y_train), "test": len(self.y_test)}
        return result | {"tokens": sizes} | self.details(main[units], at_units)

    def score(self, predictions: Predictions, y: Shaped[np.ndarray, "n c"]) -> float:
        """Returns the mean of the columns' scores."""
        return float(np.mean([self.method.score(*pair) for pair in zip(predictions.T, y.T, strict=True)]))

    def fit_main(self, y: Shaped[np.ndarray, "N c"], budgets: Sequence[int]) -> dict[int, list[LinearProbe]]:
        """Returns the main probe at each budget."""
        if probes := self._fit_sparse(self.train.blocks, y, budgets, self.method.choose):
            return probes
        raise BsfError(
            f"No block fires on {FEWEST_ACTIVE_TOKENS} or more of the {len(y):,} training examples. Label more text."
        )

    def try_sparse(
        self, name: str, train: Units, test: Units, budgets: Sequence[int], choose: Choose | None = None
    ) -> Iterator[Tried]:
        """Yields a probe on these inputs at each budget. By default, it chooses units as the main probe does."""
        for budget, probes in self._fit_sparse(train, self.y_train, budgets, choose or self.method.choose).items():
            yield name, budget, predict(probes, test)

    def predict_from(self, train: Units, test: Units, chosen: Int[np.ndarray, " n"]) -> Predictions:
        """Fits a probe on exactly these units."""
        return predict([self.method.fit(train, self.y_train[:, 0], chosen)], test)

    def predict_shuffled(self, units: int) -> tuple[Predictions, Shaped[np.ndarray, "n c"]]:
        """Fits the main probe on shuffled labels. Returns its predictions, and the targets to score them against.

        Those are shuffled too. A block that is chosen by chance may hold the real labels, and any weight on it would
        then predict them, for better or for worse.
        """
        rng = np.random.default_rng(self.seed)
        probes = self.fit_main(rng.permutation(self.y_train), [units])[units]
        return predict(probes, self.test.blocks), rng.permutation(self.y_test)

    def _fit_sparse(
        self, inputs: Units, y: Shaped[np.ndarray, "N c"], budgets: Sequence[int], choose: Choose
    ) -> dict[int, list[LinearProbe]]:
        """Returns a probe for each column at each budget, or nothing if no unit is usable."""
        probes: dict[int, list[LinearProbe]] = {budget: [] for budget in budgets}
        for column in tqdm(y.T, "Choosing units", unit="class", delay=5, leave=False, disable=y.shape[1] == 1):
            for budget, chosen in choose(inputs, column, budgets).items():
                if not len(chosen):
                    return {}
                probes[budget].append(self.method.fit(inputs, column, chosen))
        return probes

    def _all_probes(self, main: Mapping[int, list[LinearProbe]]) -> Iterator[Tried]:
        train, test = self.train, self.test
        for budget, probes in main.items():
            yield self.method.name, budget, predict(probes, test.blocks)
        yield from self.own_probes(main)
        if train.latents and test.latents:
            yield from self.try_sparse("sae_latents", train.latents, test.latents, list(main))
        if train.dimensions and test.dimensions:
            if self.y_train.shape[1] == 1:  # a lasso on dense inputs is too slow to run for each of many classes
                yield from self.try_sparse("residual_dimensions", train.dimensions, test.dimensions, list(main))
            yield "dense", None, self.predict_densely(train.dimensions.values, test.dimensions.values)
        if np.isin(train.token_ids[train.token_ids >= 0], test.token_ids).any():
            yield "token_identity", None, regression.look_up(train.token_ids, self.y_train, test.token_ids)
        yield "position", None, self.predict_from(train.positions, test.positions, np.arange(2))
