"""The figures of `bsf manifolds`."""

import dataclasses

import numpy as np

from bsf_jax.analysis import FAMILIES, find_manifold, toy_codes
from bsf_jax.report.figures import manifolds_figure


def test_panels_name_their_codes_and_an_order_that_fails_its_control_is_no_finding():
    months = FAMILIES["months"]
    jumbled = dataclasses.replace(months, members=[months.members[5 * place % 12] for place in range(12)])
    manifolds = [find_manifold(toy_codes(), family, permutations=999) for family in (months, jumbled)]
    figure = manifolds_figure(manifolds, ["runs/$first$", "runs/second"])
    assert len(figure.axes) == 6
    for panel in figure.axes[:3]:
        assert panel.get_title().startswith("runs/$first$\nmonths: found, p = 0.001\n")
        assert panel.lines and len(np.unique(panel.collections[0].get_facecolor(), axis=0)) == 12
    for panel in figure.axes[3:]:
        assert panel.get_title().startswith(f"runs/second\nmonths: not found, p = {manifolds[1].p_value:.2g}\n")
        assert not panel.lines and len(panel.collections[0].get_facecolor()) == 1
