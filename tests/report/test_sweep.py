import csv

from bsf_jax.report.sweep import write_plot, write_table


def test_users_text_stays_text(tmp_path):
    rows = [
        {"run": "a", "settings": {"data.path": "=1+$\\frac$", "data.layer": -1}, "active_latents": 8, "eval_fvu": 0.3},
        {"run": "b", "settings": {"model.k": 2}, "active_latents": 4, "eval_fvu": 0.5},
    ]
    write_table(tmp_path / "table.csv", rows)
    write_plot(tmp_path / "plot.png", rows)
    with (tmp_path / "table.csv").open() as file:
        first, second = csv.DictReader(file)
    assert (first["data.path"], first["data.layer"], second["model.k"]) == ("'=1+$\\frac$", "-1", "2")
