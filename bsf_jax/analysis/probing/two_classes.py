"""What is special to probes that tell one class from the rest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.probing import logistic
from bsf_jax.analysis.probing.anatomy import dissect
from bsf_jax.analysis.probing.features import Choices, LinearProbe, Units, predict
from bsf_jax.analysis.probing.picture import picture_of
from bsf_jax.analysis.probing.scores import auroc
from bsf_jax.analysis.probing.splits import LabelledTokens, split_in_two
from bsf_jax.analysis.probing.task import Predictions, Task, Tried
from bsf_jax.errors import BsfError
from bsf_jax.readers.label_words import FILLER, NEGATIVE, POSITIVE

Subsets = Mapping[str, Bool[np.ndarray, " N"]]


def compare_both_tasks(data: LabelledTokens, units: int, seed: int, subsets: Subsets) -> dict[str, Any]:
    """Tells the positive tokens from all others, and from the negative ones. `auroc` repeats the first task's."""
    tasks = {"all_tokens": TwoClasses(data, seed, with_filler=True, subsets=subsets).compare(units)}
    skipped = []
    if NEGATIVE not in data.labels:
        skipped.append("The task claims_only is left out: no span has another label.")
    elif FILLER not in data.labels:
        skipped.append("The task claims_only is left out: every token has a label, so it is the same as all_tokens.")
    else:
        try:
            tasks["claims_only"] = TwoClasses(data, seed, subsets=subsets).compare(units)
        except BsfError as error:
            skipped.append(f"The task claims_only is left out. {error}")
    result = {"auroc": tasks["all_tokens"]["auroc"], "tasks": tasks, "skipped": skipped}
    for task in tasks.values():
        result["picture"] = task.pop("picture")  # the last task's is kept, since it has the fewest unlabelled tokens
    return result | dict(zip(("negative", "positive"), data.classes or ("negative", "positive"), strict=False))


def check_two_classes(labels: Int[np.ndarray, " N"]) -> None:
    """Raises a `BsfError` unless some tokens are positive and some are not."""
    if POSITIVE not in labels:
        raise BsfError("The labels have one class only: nothing is labelled as the class to detect.")
    if FILLER not in labels and NEGATIVE not in labels:
        raise BsfError("The labels have one class only: everything is labelled as the class to detect.")


class TwoClasses(Task):
    """Positive tokens against negative ones. Unlabelled ones are negative too `with_filler`, or if no other is."""

    def __init__(self, data: LabelledTokens, seed: int, with_filler: bool = False, subsets: Subsets | None = None):
        check_two_classes(data.labels)
        lowest = FILLER if with_filler or NEGATIVE not in data.labels else NEGATIVE
        super().__init__(*split_in_two(data, data.labels >= lowest, seed), seed)
        self._subsets = subsets or {}

    def targets(self, labels: Int[np.ndarray, " N"]) -> Bool[np.ndarray, "N 1"]:
        return labels[:, None] == POSITIVE

    def own_probes(self, main: Mapping[int, list[LinearProbe]]) -> Iterator[Tried]:
        train, test = self.train, self.test
        for budget, (probe,) in main.items():
            one_number_each = logistic.fit(train.blocks, self.y_train[:, 0], probe.units, probe.weights[..., None])
            yield "group_lasso_one_number", budget, predict([one_number_each], test.blocks)

        # These two choose blocks by how strongly they fire, as is usual for an SAE's latents.
        def by_norm(_: Units, y: Bool[np.ndarray, " N"], budgets: Sequence[int]) -> Choices:
            return logistic.choose_by_class_difference(train.norms, y, budgets)

        def by_activity(norms: Units, y: Bool[np.ndarray, " N"], budgets: Sequence[int]) -> Choices:
            most_active_first = np.argsort(-norms.weighted_sums(y.astype(float))[:, 0])
            return {budget: most_active_first[:budget] for budget in budgets}

        for name, choose in (
            ("direction_aware", logistic.choose_by_class_difference),
            ("iterative_pruning", logistic.choose_by_pruning),
            ("activation_strength", by_norm),
        ):
            yield from self.try_sparse(name, train.blocks, test.blocks, list(main), choose)
        yield from self.try_sparse("block_norms", train.norms, test.norms, list(main), by_activity)

    def predict_densely(self, x_train: Float[np.ndarray, "N d"], x_test: Float[np.ndarray, "n d"]) -> Predictions:
        model = logistic.fit_dense(x_train, self.y_train[:, 0].astype(int), self.train.in_validation)
        return model.decision_function(x_test)[:, None]

    def details(self, main: list[LinearProbe], predictions: Mapping[str, Predictions]) -> dict[str, Any]:
        (probe,) = main
        y = self.y_test[:, 0]
        subsets: dict[str, dict[str, float]] = {subset: {} for subset in self._subsets}
        for subset, mask in self._subsets.items():
            inside = mask[self.test.rows]
            for name, scores in predictions.items():
                if name != "shuffled_labels" and len(np.unique(y[inside])) == 2:
                    subsets[subset][name] = auroc(scores[inside, 0], y[inside])
        return {
            "subsets": subsets,
            "tokens": {"training": len(self.y_train), "test": len(y), "positive_share": float(y.mean())},
            "probe": probe.to_json(),
            "latching": dissect(probe, self.train, self.test),
            "picture": picture_of(int(probe.units[0]), self.train, self.train.labels, self.test),
        }
