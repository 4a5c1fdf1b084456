import numpy as np
import pytest
import scipy

from bsf_jax.analysis.measures import layout


def nearest(points, count):
    return scipy.spatial.KDTree(points).query(points, count + 1)[1][:, 1:]


def test_the_grid_gives_the_repulsion_of_all_pairs():
    x, y = 3 * np.random.default_rng(0).standard_normal((2, 2000))
    gaps = (x + 1j * y)[:, None] - (x + 1j * y)
    similarities = 1 / (1 + np.abs(gaps) ** 2)
    expected = (gaps * similarities**2).sum(1) / similarities.sum()
    assert np.linalg.norm(layout._repulsion(x + 1j * y) - expected) < 0.15 * np.linalg.norm(expected)


def test_clusters_stay_apart_and_neighbours_stay_near():
    rng = np.random.default_rng(0)
    clusters = np.arange(600) % 6
    points = np.c_[rng.standard_normal((600, 2)), 20 * np.eye(6)[clusters]]
    on_map = nearest(layout.lay_out(nearest(points, 10)), 10)
    assert (clusters[on_map] == clusters[:, None]).mean() > 0.99
    assert (on_map[:, :, None] == nearest(points, 10)[:, None]).any(2).mean() > 0.7


@pytest.mark.parametrize("count", [1, 2, 3, 11])
def test_a_few_points_get_places_of_their_own(count):
    others = (np.arange(count)[:, None] + np.arange(1, count)) % count
    places = layout.lay_out(others)
    assert np.isfinite(places).all() and len(np.unique(places, axis=0)) == count
