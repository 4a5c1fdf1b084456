import numpy as np
import pytest

from bsf_jax.analysis.manifolds.shapes import SHAPES, shape_p_values


def p_values(points):
    return dict(zip(SHAPES, shape_p_values(points), strict=True))


@pytest.mark.parametrize("spreads", [(1, 1, 1), (1, 1, 0.01), (1, 0.34, 0.01), (1, 0.5, 0.2)])
@pytest.mark.parametrize("count", [12, 40])
def test_a_stretched_cloud_passes_no_more_often_than_its_p_value_says(spreads, count):
    clouds = np.random.default_rng(1).standard_normal((400, count, 3)) * spreads
    found = np.array([shape_p_values(cloud) for cloud in clouds])
    assert ((found < 0.02).mean(0) < 0.04).all() and found.min() > 1e-5


def test_two_clumps_or_a_clump_and_a_stray_are_no_line():
    noise = 0.03 * np.random.default_rng(0).standard_normal((24, 3))
    for along in (np.arange(24) % 2, np.arange(24) == 0):
        assert p_values(noise + np.outer(along, [1, 0, 0]))["line"] == 1


def test_three_loose_clumps_are_no_ring():
    turns = np.arange(39) * 2 * np.pi / 3
    points = np.c_[np.cos(turns), np.sin(turns)] + 0.12 * np.random.default_rng(0).standard_normal((39, 2))
    assert p_values(points)["ring"] == p_values(points)["line"] == 1 and p_values(points)["clusters"] < 1e-4


def test_a_straight_line_counts_only_if_the_block_itself_is_wider():
    line = np.outer(np.linspace(-1, 1, 24), [1, 0, 0]) + 0.02 * np.random.default_rng(0).standard_normal((24, 3))
    assert shape_p_values(line)[1] < 1e-9 and shape_p_values(line, thinnest=0.03)[1] > 0.1


def test_an_arc_is_a_line_and_an_oval_is_a_ring():
    noise = 0.04 * np.random.default_rng(0).standard_normal((24, 3))
    turns = np.arange(24) * np.pi / 12
    arc = p_values(np.c_[np.cos(turns / 2), np.sin(turns / 2), 0 * turns] + noise)
    oval = p_values(np.c_[np.cos(turns), 0.6 * np.sin(turns), 0 * turns] + noise)
    assert arc["line"] < 1e-6 and arc["ring"] > 0.01
    assert oval["ring"] < 1e-6 and oval["line"] > 0.01
