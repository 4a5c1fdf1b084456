"""What is special to probes that tell three or more classes apart.

The main probe gives each class its own blocks, and tells it from the other classes. Two others ask whether the same
few blocks, or a single one, hold all the classes.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax import left_out
from bsf_jax.analysis.probing import logistic
from bsf_jax.analysis.probing.features import LinearProbe, Units
from bsf_jax.analysis.probing.picture import picture_of
from bsf_jax.analysis.probing.regression import choose_greedily
from bsf_jax.analysis.probing.scores import auroc
from bsf_jax.analysis.probing.splits import LabelledTokens, split_in_two
from bsf_jax.analysis.probing.task import Predictions, Task, Tried
from bsf_jax.errors import BsfError


class ManyClasses(Task):
    """The classes that occur in both splits, numbered again from 0."""

    metric_name = "mean AUROC"
    curve_budgets = ()
    _shared_blocks: Int[np.ndarray, " n"]  # `own_probes` chooses them, and `details` reports them

    def __init__(self, data: LabelledTokens, seed: int):
        train, test = split_in_two(data, data.labels >= 0, seed)
        in_both = np.intersect1d(train.labels, test.labels)
        if len(in_both) < 2:
            raise BsfError("Fewer than two classes occur in both the training and the test split. Label more groups.")
        names = data.classes or [str(i) for i in range(data.labels.max() + 1)]
        used = np.concatenate([train.labels, test.labels])
        lacking = used[~np.isin(used, in_both)]
        if len(lacking):
            cause = "its class is only in the training split, or only in the test split"
            left_out.report(len(lacking), "example", cause, f"of the class {names[lacking.min()]!r}")
        self._classes = [names[i] for i in in_both]
        labels = np.where(np.isin(data.labels, in_both), np.searchsorted(in_both, data.labels), -1)
        super().__init__(*split_in_two(dataclasses.replace(data, labels=labels), labels >= 0, seed), seed)

    def targets(self, labels: Int[np.ndarray, " N"]) -> Bool[np.ndarray, "N classes"]:
        return labels[:, None] == np.arange(len(self._classes))

    def own_probes(self, main: Mapping[int, list[LinearProbe]]) -> Iterator[Tried]:
        train, test = self.train, self.test
        (units,) = main
        self._shared_blocks = choose_greedily(train.blocks, self.y_train, [units])[units]
        yield "shared_blocks", None, self.predict_from(train.blocks, test.blocks, self._shared_blocks)
        yield "best_block", None, self.predict_from(train.blocks, test.blocks, self._shared_blocks[:1])
        yield from self.try_sparse("lasso_on_norms", train.norms, test.norms, [units])

    def predict_from(self, train: Units, test: Units, chosen: Int[np.ndarray, " n"]) -> Predictions:
        """Fits one multinomial regression for all classes."""
        maps = train.whitening[chosen]
        model = logistic.fit_multinomial(train.columns(chosen, maps), self.train.labels)
        return logistic.log_chances(model, test.columns(chosen, maps))

    def predict_densely(self, x_train: Float[np.ndarray, "N d"], x_test: Float[np.ndarray, "n d"]) -> Predictions:
        return logistic.log_chances(logistic.fit_dense(x_train, self.train.labels, self.train.in_validation), x_test)

    def details(self, main: list[LinearProbe], predictions: Mapping[str, Predictions]) -> dict[str, Any]:
        labels = self.test.labels
        by_class = []
        for i, (label, y, probe) in enumerate(zip(self._classes, self.y_test.T, main, strict=True)):
            aurocs = {name: auroc(scores[:, i], y) for name, scores in predictions.items()}
            by_class.append({"class": label, "test_tokens": int(y.sum()), "auroc": aurocs, "probe": probe.to_json()})
        confusion = np.zeros((len(main), len(main)), int)  # a row for each true class
        np.add.at(confusion, (labels, predictions[self.method.name].argmax(1)), 1)
        best_block = int(self._shared_blocks[0])
        return {
            "classes": self._classes,
            "accuracy": {name: float(np.mean(scores.argmax(1) == labels)) for name, scores in predictions.items()},
            "by_class": by_class,
            "confusion": confusion.tolist(),
            "block": best_block,
            "shared_blocks": self._shared_blocks.tolist(),
            "picture": picture_of(best_block, self.train, self.train.labels, self.test),
        }
