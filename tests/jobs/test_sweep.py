import csv
import json
import shutil

import numpy as np
import pytest

from bsf_jax import downloads
from bsf_jax.analysis import load_dictionary
from bsf_jax.cli.arguments import overrides_in
from bsf_jax.config import flatten
from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.jobs import sweep
from bsf_jax.jobs.overview import has_ended
from bsf_jax.jobs.sweep_results import sweep_results
from bsf_jax.training import train, train_together
from tests.commands import ANY_MESH, bsf, logged, on, start, train_flags, wait_until
from tests.helpers import small_config

DATA = {"data.path": "x.npy"}


@pytest.fixture
def streaming(tiny_gpt2, text_file):
    return {"data__text": text_file, "data__model": tiny_gpt2[0], "data__layer": 1, "data__context_length": 32}


def test_grids_and_lists_expand_into_named_runs(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from bsf_jax.config import default_config as get_config\n"
        "get_sweep = lambda: [{'model.k': range(1, 3), 'train.tokens': 1e6}, {'model.k': 4, 'data.path': '../A b/*'}]"
    )
    members = sweep.expand(str(path), {"eval.path": "y"}, {"data.path": ["x"], "seed": ["0", 0, 1]})
    assert list(members)[:2] == [
        "data.path=x-k=1-seed=0-train.tokens=1000000",
        "data.path=x-k=1-seed=1-train.tokens=1000000",
    ]
    assert len(members) == 6
    assert {member.config.eval.path for member in members.values()} == {"y"}
    names = list(sweep.expand("base", {}, {"data.path": ["../A b/*", "../a b/*"]}))
    assert len(names) == 2 and not any(set(name) & set("/ *") for name in names)


@pytest.mark.parametrize(
    ("overrides", "over", "message"),
    [
        ({}, {}, "nothing to sweep"),
        ({}, {"model.kk": [1]}, "Did you mean model.k"),
        ({}, {"model.k": []}, "no values"),
        ({"model.k": 2}, {"model.k": [1]}, "is swept"),
        ({"model.num_blocks": 8}, {"model.k": [8, 9]}, "model.k=9 is more than"),
        ({}, {"seed": range(10**4), "model.k": range(10**4)}, "the limit is 10,000"),
    ],
)
def test_a_bad_sweep_is_refused_whole(overrides, over, message):
    with pytest.raises(BsfError, match=message):
        sweep.expand("base", DATA | overrides, over)


def test_only_runs_on_the_same_stream_share_a_task(tmp_path):
    over = {"seed": [0, 1], "model.k": [1, 2, 3]}
    streamed, stored = (sweep.expand("gpt2", data, over) for data in ({"data.text": "a.txt"}, DATA))
    assert [len(group) for group in sweep.unfinished_groups(tmp_path, streamed, 4)] == [4, 2, 4, 2]
    assert [len(group) for group in sweep.unfinished_groups(tmp_path, stored, 4)] == [1] * 12


def finish(run, **metrics):
    """Leaves what marks a run as finished, with the target as `active_blocks`, as the first release wrote it."""
    (run / "export").mkdir()
    (run / "export/dictionary.json").touch()
    target = {"step": 1, "active_blocks": 8, "active_latents": 32}
    files.write_json(run / "summary.json", {"metrics": target | metrics})


def test_a_field_that_is_given_twice_takes_both_lists(run, tmp_path):
    flags = "--config.data.path=x", "--over=model.k=1,2", "--over=model.k=2,3"
    assert run("sweep", f"--workdir={tmp_path}", *flags, "--dry-run")[1].split() == ["k=1", "k=2", "k=3"]


def test_a_sweep_keeps_its_earlier_rows_and_shows_how_they_differ(tmp_path):
    sweep.write_sweep(tmp_path, sweep.expand("base", DATA, {"model.k": [8, 9]}))
    finish(tmp_path / "k=8", eval_fvu=0.5)
    sweep.write_sweep(tmp_path, sweep.expand("base", DATA | {"model.k": 2, "seed": 1}, {"model.block_size": [3]}))
    assert not has_ended(tmp_path)
    finish(tmp_path / "block_size=3", eval_fvu=0.7)
    assert has_ended(tmp_path)  # nothing will start k=9 now
    assert [(row["settings"], row["eval_fvu"]) for row in sweep_results(tmp_path)] == [
        ({"model.block_size": 4, "model.k": 8, "seed": 0}, 0.5),
        ({"model.block_size": 4, "model.k": 9, "seed": 0}, None),
        ({"model.block_size": 3, "model.k": 2, "seed": 1}, 0.7),
    ]


def test_the_table_marks_the_best_run_and_shows_derived_settings(run, tmp_path):
    flags = f"--workdir={tmp_path}", "--config.data.path=x.npy", "--over=train.learning_rate=0,0.5"
    sweep.write_sweep(tmp_path, sweep.expand("base", DATA, {"train.learning_rate": [0, 0.5]}))
    finish(tmp_path / "learning_rate=0.0", eval_fvu=0.25)
    finish(tmp_path / "learning_rate=0.5", eval_fvu=0.75)
    record = {"format_version": 1, "derived": {"train.learning_rate": 0.0123}}
    record["config"] = flatten(sweep.config_of(tmp_path / "learning_rate=0.0"))
    files.write_json(tmp_path / "learning_rate=0.0/run.json", record)
    derived, given = run("sweep", *flags)[1].splitlines()[1:3]
    assert derived.split()[1:] == ["0.0123", "finished", "16", "32", "0.2500", "*"]
    assert given.split()[1:] == ["0.5", "finished", "16", "32", "0.7500"]


@pytest.mark.parametrize(
    ("shared", "field", "values", "best"),
    [
        ({"data.text": "a.txt"}, "data.layer", "1,5", [True, False, True, False]),
        ({"data.text": "a.txt"}, "data.site", "mlp,residual", [True, False, True, False]),
        ({}, "data.path", "layer-1,layer-5", [True, False, True, False]),
        ({"eval.path": "held-out"}, "data.path", "small,large", [True, False, False, False]),
    ],
)
def test_only_runs_of_one_site_are_rivals(run, tmp_path, shared, field, values, best):
    (tmp_path / "mine.py").write_text("from bsf_jax.configs.gpt2 import get_config")  # without that config's grid
    config, folder = str(tmp_path / "mine.py"), tmp_path / "sweep"
    members = sweep.expand(config, shared, {field: values.split(","), "seed": [0, 1]})
    sweep.write_sweep(folder, members)
    for name, fvu in zip(members, (0.1, 0.2, 0.3, 0.4), strict=True):
        finish(folder / name, eval_fvu=fvu)
    flags = [f"--config.{key}={value}" for key, value in shared.items()]
    out = run(
        "sweep", f"--config={config}", f"--workdir={folder}", *flags, f"--over={field}={values}", "--over=seed=0,1"
    )[1]
    assert [line.endswith("*") for line in out.splitlines() if " finished " in line] == best
    with (folder / "results.csv").open() as file:
        assert [row["best"] == "True" for row in csv.DictReader(file)] == best


def test_a_sweep_of_warm_starts_shows_and_keeps_what_its_runs_inherited(run, trained, store, tmp_path):
    flags = train_flags(store.folder, tmp_path, train__start_from=trained, train__tokens=128 * 4)
    flags = [flag for flag in flags if "config.model." not in flag]
    sweep.write_sweep(tmp_path, sweep.expand("base", overrides_in(flags[2:]), {"seed": [0, 1]}))
    assert run("sweep", flags[0], "--task", "seed=0")[0] == 0
    assert [(row["active_blocks"], row["active_latents"]) for row in sweep_results(tmp_path)] == [(4, 8), (None, None)]
    assert [row["settings"] for row in sweep_results(tmp_path)] == [{"seed": 0}, {"seed": 1}]
    assert run("sweep", *flags, "--over=seed=0,1", "--dry-run")[1] == "seed=1\n"


def test_a_group_lassos_sparsity_is_the_measured_one(tmp_path):
    sweep.write_sweep(tmp_path, sweep.expand("base", DATA | {"model.kind": "group_lasso"}, {"seed": [0, 1, 2]}))
    finish(tmp_path / "seed=0", eval_active_blocks=6.5)
    finish(tmp_path / "seed=1")
    (tmp_path / "seed=1/metrics.jsonl").write_text('{"active_blocks": 9.5}\n{"active_blocks": 7.25}\n')
    rows = sweep_results(tmp_path)
    assert [(row["active_blocks"], row["active_latents"]) for row in rows] == [(6.5, 26), (7.25, 29), (None, None)]


def test_runs_trained_together_equal_runs_trained_alone(streaming, tmp_path):
    """One is fresh, one resumes part-way, and one diverges."""
    configs = {
        tmp_path / "fresh": small_config("", **streaming, model__k=3),
        tmp_path / "diverging": small_config("", **streaming, train__learning_rate=1e38),
        tmp_path / "resumed": small_config("", **streaming, model__block_size=3),
    }
    alone = {name: train(configs[tmp_path / name], tmp_path / f"{name}-alone") for name in ("fresh", "resumed")}
    shutil.copytree(tmp_path / "resumed-alone", tmp_path / "resumed", ignore=shutil.ignore_patterns("export", "40"))
    assert "diverged" in str(train_together(configs)[1])
    for name, result in alone.items():
        np.testing.assert_array_equal(load_dictionary(tmp_path / name).frames, load_dictionary(result.export).frames)
    with pytest.raises(BsfError, match="seed: was 0, now 1"):
        train_together({tmp_path / str(seed): small_config("", **streaming, seed=seed) for seed in (0, 1)})


@pytest.mark.usefixtures("without_torch")
def test_a_sweep_on_two_hosts_goes_on_past_a_failure_and_skips_what_is_finished(streaming, tmp_path):
    flags = [*train_flags("", tmp_path, **streaming, **ANY_MESH), "--over=train.learning_rate=1e38,0.02,0.04"]
    result = json.loads(bsf(*on(2), "sweep", *flags, "--json", code=2).stdout)
    assert [row["state"] for row in result["runs"]] == ["failed", "finished", "finished"]
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert "diverged" in rows[0]["cause"]
    assert float(rows[1]["eval_fvu"]) == load_dictionary(tmp_path / "learning_rate=0.02").metrics["eval_fvu"]
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert bsf("sweep", *flags, "--dry-run").stdout == "learning_rate=1e+38\n"
    assert "model.k: was 2, now 3" in bsf("sweep", *flags, "--config.model.k=3", code=2).stderr


def test_a_cancelled_sweep_starts_no_more_runs(planted_file, tmp_path):
    flags = [*train_flags(planted_file, tmp_path, train__tokens=1e9, checkpoint__every_steps=1e6), "--over=seed=0,1"]
    job = start("sweep", *flags)
    wait_until(lambda: logged(tmp_path / "seed=0"))
    bsf("cancel", tmp_path)
    assert job.communicate(timeout=60)[0].count(" cancelled ") == 2
    assert job.returncode == 3 and not logged(tmp_path / "seed=1")


def test_a_later_run_is_refused_if_the_data_has_changed(run, planted_file, tmp_path):
    data = shutil.copy(planted_file, tmp_path / "x.npy")
    flags = [flag for flag in train_flags(data, tmp_path / "sweep") if "model.k=" not in flag]
    members = sweep.expand("base", overrides_in(flags[2:]), {"model.k": [1, 2]})
    sweep.write_sweep(tmp_path / "sweep", members)
    assert run("sweep", flags[0], "--task", "k=1")[0] == 0
    np.save(data, np.load(data)[::-1])
    with pytest.raises(BsfError, match="data has changed since the sweep's run k=1"):
        train(members["k=2"].config, tmp_path / "sweep/k=2")


def test_a_later_run_takes_the_models_commit_from_an_earlier_one(run, streaming, tiny_gpt2, tmp_path, monkeypatch):
    first, later = 40 * "a", 40 * "b"
    for commit in (first, later):
        shutil.copytree(tiny_gpt2[0], tmp_path / "snapshots" / commit)
    main_branch = [first]
    monkeypatch.setattr(
        downloads,
        "download",
        lambda name, patterns, revision, _: tmp_path / "snapshots" / (revision or main_branch[-1]),
    )
    flags = train_flags("", tmp_path / "sweep", **streaming | {"data__model": "some/model"}, train__tokens=512)
    sweep.write_sweep(tmp_path / "sweep", sweep.expand("base", overrides_in(flags[2:]), {"seed": [0, 1]}))
    assert run("sweep", flags[0], "--task", "seed=0")[0] == 0
    main_branch.append(later)
    assert run("sweep", flags[0], "--task", "seed=1")[0] == 0
    assert load_dictionary(tmp_path / "sweep/seed=1").site.revision == first
