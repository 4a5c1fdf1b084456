import csv

from matplotlib.figure import Figure

from bsf_jax.report.sweep import write_plot, write_table


def row(settings, site_keys, latents, fvu):
    site = {key: settings[key] for key in site_keys}
    return {"run": "a", "settings": settings, "site": site, "active_latents": latents, "eval_fvu": fvu}


def drawn(rows, path, monkeypatch):
    """Returns the points of each line, by the title of its panel."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: (figures.append(figure), path.touch()))
    write_plot(path, rows)
    return {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in figures[0].axes}


def test_users_text_stays_text(tmp_path):
    text = "=1+$\\frac$"
    rows = [
        row({"data.path": text, "train.start_from": text, "data.layer": -1}, ["data.path"], 8, 0.3),
        row({"data.path": "b", "model.k": 2}, ["data.path"], 4, 0.5),
    ]
    write_table(tmp_path / "table.csv", rows)
    write_plot(tmp_path / "plot.png", rows)
    with (tmp_path / "table.csv").open() as file:
        first, second = csv.DictReader(file)
    assert (first["data.path"], first["data.layer"], second["model.k"]) == (f"'{text}", "-1", "2")


def test_each_site_has_its_own_panel(tmp_path, monkeypatch):
    rows = [
        row({"data.layer": layer, "model.k": k}, ["data.layer"], 4 * k, layer / k) for k in (4, 8) for layer in (1, 2)
    ]
    assert drawn(rows, tmp_path / "plot.png", monkeypatch) == {
        "data.layer=1": [[[16, 0.25], [32, 0.125]]],
        "data.layer=2": [[[16, 0.5], [32, 0.25]]],
    }


def test_with_one_k_the_layers_are_joined(tmp_path, monkeypatch):
    rows = [row({"data.layer": layer}, ["data.layer"], 64, layer / 4) for layer in (2, 1)]
    assert drawn(rows, tmp_path / "plot.png", monkeypatch) == {"": [[[1, 0.25], [2, 0.5]]]}
