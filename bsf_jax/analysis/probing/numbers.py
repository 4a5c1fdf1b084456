"""What is special to probes that predict a number, such as a year."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from bsf_jax.analysis.probing import regression
from bsf_jax.analysis.probing.features import LinearProbe
from bsf_jax.analysis.probing.picture import picture_of
from bsf_jax.analysis.probing.scores import spearman
from bsf_jax.analysis.probing.splits import LabelledTokens, split_in_two
from bsf_jax.analysis.probing.task import REGRESSION, Predictions, Task, Tried

_LISTED_BLOCKS = 5
_NEIGHBOURS = 10
_MOST_POINTS_TO_SEARCH = 20_000
_DRAWN_BINS = 10


class Number(Task):
    """A number. The main probe's first block is the one that does best alone."""

    method = REGRESSION
    metric_name = "R2"

    def __init__(self, data: LabelledTokens, seed: int):
        super().__init__(*split_in_two(data, ~np.isnan(data.labels), seed), seed)

    def targets(self, labels: Float[np.ndarray, " N"]) -> Float[np.ndarray, "N 1"]:
        return labels[:, None]

    def own_probes(self, main: Mapping[int, list[LinearProbe]]) -> Iterator[Tried]:
        (best_block,) = main[1][0].units
        yield "best_block", None, self._predict_from_block(best_block)
        yield "best_block_nonlinear", None, self._predict_from_neighbours(best_block)
        yield from self.try_sparse("greedy_norms", self.train.norms, self.test.norms, list(main))

    def predict_densely(self, x_train: Float[np.ndarray, "N d"], x_test: Float[np.ndarray, "n d"]) -> Predictions:
        weights = regression.fit_dense(x_train, self.train.labels, self.train.in_validation)
        return self.train.labels.mean() + (x_test @ weights[:, None]).astype(np.float64)

    def details(self, main: list[LinearProbe], predictions: Mapping[str, Predictions]) -> dict[str, Any]:
        (probe,) = main
        train, test = self.train, self.test
        best_block = int(probe.units[0])
        explained = regression.explained_variance(train.blocks, self.y_train)
        best_alone = [block for block in np.argsort(-explained)[:_LISTED_BLOCKS] if explained[block] > 0]
        bins = np.searchsorted(np.quantile(train.labels, np.linspace(0, 1, _DRAWN_BINS + 1)[1:-1]), train.labels)
        return {
            "spearman": {name: spearman(values[:, 0], test.labels) for name, values in predictions.items()},
            "block": best_block,
            "blocks": [self._describe_block(int(block)) for block in dict.fromkeys([*best_alone, *probe.units])],
            "probe": probe.to_json(),
            "range": [float(np.nanmin(train.data.labels)), float(np.nanmax(train.data.labels))],
            "picture": picture_of(best_block, train, bins, test, predictions["best_block"][:, 0]),
        }

    def _predict_from_block(self, block: int) -> Predictions:
        return self.predict_from(self.train.blocks, self.test.blocks, np.array([block]))

    def _predict_from_neighbours(self, block: int) -> Predictions:
        """Predicts the mean label of the nearest training codes in one block, which follows a curve of any shape."""
        y = self.y_train
        train_tokens, train_codes = self.train.blocks.block(block)
        test_tokens, test_codes = self.test.blocks.block(block)
        where_silent = np.delete(y, train_tokens)
        predictions = np.full(self.y_test.shape, where_silent.mean() if len(where_silent) else y.mean())
        sample = slice(None, None, 1 + len(train_tokens) // _MOST_POINTS_TO_SEARCH)
        whitening = self.train.blocks.whitening[block]
        _, nearest = scipy.spatial.KDTree(train_codes[sample] @ whitening).query(test_codes @ whitening, _NEIGHBOURS)
        predictions[test_tokens] = y[train_tokens[sample]][nearest].mean(1)
        return predictions

    def _describe_block(self, block: int) -> dict[str, Any]:
        """Returns how well one block predicts the number alone, and how often it fires."""
        predictions = self._predict_from_block(block)
        active, _ = self.test.blocks.block(block)
        return {
            "block": block,
            "r2": self.score(predictions, self.y_test),
            "active_share": len(active) / len(predictions),
            "spearman_where_active": spearman(predictions[active, 0], self.test.labels[active]),
        }
