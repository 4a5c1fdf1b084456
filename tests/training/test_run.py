import gc
import json
import shutil
import types

import numpy as np
import pytest

from bsf_jax.analysis import load_dictionary
from bsf_jax.errors import BsfError, Damaged, exit_code_of
from bsf_jax.formats import paths
from bsf_jax.jobs.lease import claim
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training import checkpoint_export, checkpoints, loop, train
from bsf_jax.training.metrics import MetricsLog
from tests.commands import logged, saved_steps
from tests.helpers import planted_data, small_config

# When one of Orbax's reads fails, it abandons the others.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module", autouse=True)
def collect_abandoned_reads():
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def no_pause_between_reads(monkeypatch):
    monkeypatch.setattr(checkpoints, "_RETRY_SECONDS", (0, 0))


@pytest.fixture(scope="module")
def finished(planted_file, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    return workdir, train(small_config(planted_file), workdir)


@pytest.fixture
def interrupted(finished, tmp_path):
    """That run, as if stopped after its checkpoint at step 30 of 40."""
    workdir = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(workdir / "export")
    shutil.rmtree(workdir / "checkpoints/40")
    return workdir


@pytest.mark.parametrize(("factors", "size", "width", "active", "blocks"), [(16, 2, 48, 2, 32), (32, 3, 128, 4, 64)])
@pytest.mark.usefixtures("optimised")
def test_training_with_growth_recovers_planted_subspaces(tmp_path, factors, size, width, active, blocks):
    x, planted = planted_data(40000, factors, size, width, active)
    np.save(tmp_path / "x.npy", x)
    automatic = {"train__batch_size": 0, "checkpoint__every_steps": 1000}
    sizes = {"model__num_blocks": blocks, "model__block_size": size, "model__k": active}
    config = small_config(tmp_path / "x.npy", train__tokens=5e5, train__growth_share=0.4, **sizes, **automatic)
    result = train(config, tmp_path / "run")
    frames = load_dictionary(result.export).frames
    overlaps = (np.einsum("gbd,hcd->ghbc", planted, frames) ** 2).sum((2, 3)) / planted.shape[1]
    assert overlaps.max(axis=1).min() > 0.9


def test_the_export_gives_the_reported_fvu_on_raw_activations(planted_file, tmp_path):
    x = planted_data(512)[0].astype(np.float64)
    np.save(tmp_path / "x.npy", x)
    result = train(small_config(planted_file, eval__path=tmp_path / "x.npy"), tmp_path / "run")
    dictionary = load_dictionary(result.export)
    fvu = ((x - dictionary.decode(dictionary.encode(x))) ** 2).sum() / ((x - x.mean(0)) ** 2).sum()
    assert result.metrics["eval_fvu"] == pytest.approx(fvu, rel=1e-4)
    assert np.abs(dictionary.frames @ dictionary.frames.mT - np.eye(2)).max() < 1e-5


@pytest.mark.parametrize("mesh", [(4, 1), (1, 4), (2, 2)])
def test_meshes_give_the_same_training(finished, planted_file, tmp_path, mesh):
    train(small_config(planted_file, mesh__data=mesh[0], mesh__model=mesh[1]), tmp_path)
    np.testing.assert_allclose(load_dictionary(tmp_path).frames, load_dictionary(finished[0]).frames, atol=1e-4)
    np.testing.assert_allclose(
        *([line["fvu"] for line in logged(run)[:-1]] for run in (tmp_path, finished[0])), rtol=1e-4
    )


def test_a_run_resumes_exactly_and_logs_each_step_once(finished, interrupted, planted_file):
    train(small_config(planted_file), interrupted)
    for name in ("dictionary.safetensors", "dictionary.json"):
        assert (interrupted / "export" / name).read_bytes() == (finished[0] / "export" / name).read_bytes()
    assert [(line["step"], line.get("fvu")) for line in logged(interrupted)] == [
        (line["step"], line.get("fvu")) for line in logged(finished[0])
    ]
    assert saved_steps(interrupted) == [30, 40]


def test_a_run_stopped_just_before_its_export_still_exports(finished, planted_file, tmp_path):
    workdir = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("dictionary.json"))
    assert train(small_config(planted_file), workdir).metrics == finished[1].metrics


def test_a_half_deleted_old_checkpoint_does_no_harm(finished, interrupted, planted_file):
    shutil.copytree(interrupted / "checkpoints/30/state", interrupted / "checkpoints/20/state")
    (interrupted / "checkpoints/10").mkdir()
    assert train(small_config(planted_file), interrupted).metrics == finished[1].metrics


def test_a_run_resumes_on_another_mesh_and_with_moved_data(finished, interrupted, planted_file, tmp_path):
    moved = shutil.copy(planted_file, tmp_path / "moved.npy")
    train(small_config(moved, mesh__data=2, mesh__model=2), interrupted)
    np.testing.assert_allclose(load_dictionary(interrupted).frames, load_dictionary(finished[0]).frames, atol=1e-4)


def test_a_finished_run_is_left_as_it_is(finished, planted_file):
    before = (finished[0] / "export/dictionary.safetensors").stat()
    assert train(small_config(planted_file), finished[0]) == finished[1]
    assert (finished[0] / "export/dictionary.safetensors").stat().st_mtime_ns == before.st_mtime_ns


def test_changes_in_a_used_workdir_are_shown_and_refused(interrupted, planted_file, tmp_path):
    with pytest.raises(BsfError, match=r"model\.k: was 2, now 3"):
        train(small_config(planted_file, model__k=3), interrupted)
    np.save(tmp_path / "other.npy", planted_data(8192, seed=1)[0])
    with pytest.raises(BsfError, match="data checksum: was"):
        train(small_config(tmp_path / "other.npy"), interrupted)
    with claim(interrupted, "run.json", ()), pytest.raises(BsfError, match="Another job"):
        train(small_config(planted_file), interrupted)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def empty_manifests(checkpoint):
    for path in checkpoint.rglob("manifest.ocdbt"):
        path.write_bytes(b"")


def flip_a_bit(checkpoint):
    largest = max(checkpoint.rglob("d/*"), key=lambda path: path.stat().st_size)
    np.memmap(largest, np.uint8)[largest.stat().st_size // 3] ^= 1


@pytest.mark.parametrize("damage", [empty_manifests, flip_a_bit])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished, planted_file, tmp_path, caplog, damage):
    workdir = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    damage(workdir / "checkpoints/40")
    damaged = contents(workdir / "checkpoints/40")
    assert train(small_config(planted_file), workdir).metrics == finished[1].metrics
    assert "checkpoints/40 is damaged" in caplog.text and "Going back to step 30" in caplog.text
    assert [contents(folder) for folder in workdir.glob("damaged/40-*")] == [damaged]
    assert saved_steps(workdir) == [30, 40]


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/*"])
def test_a_checkpoint_that_cannot_be_read_stays_where_it_is(finished, planted_file, tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(Workdir, "check_space", lambda *_: None)  # it would meet the fault first
    workdir = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    for path in list((workdir / "checkpoints/40/state").glob(pattern)):
        path.unlink()
        path.symlink_to(path.name)  # not even root can read a link to itself
    with pytest.raises(OSError, match=r"Cannot read the checkpoint .*40") as caught:
        train(small_config(planted_file), workdir)
    assert exit_code_of(caught.value) == 74
    assert saved_steps(workdir) == [30, 40] and not (workdir / "damaged").exists()


@pytest.fixture
def in_bucket(finished, bucket):
    """That run before its export, in a bucket."""
    for name, content in contents(finished[0]).items():
        if not name.startswith("export"):
            bucket.objects[f"run/{name}"] = content, 1
    yield Workdir(paths.to_path("gs://bucket/run"))
    bucket.refusal = None
    bucket.objects.clear()


def test_a_read_that_a_bucket_refuses_is_tried_again(in_bucket, bucket):
    def refuse_once(method, url):
        if "40/state/manifest.ocdbt" in url:
            bucket.refusal = None
            return 403

    bucket.refusal = refuse_once
    assert checkpoint_export.read_checkpoint(in_bucket).metrics["step"] == 40
    assert bucket.refusal is None


def test_in_a_bucket_damage_is_set_aside_too(in_bucket, bucket, finished, planted_file, monkeypatch):
    monkeypatch.setattr("bsf_jax.jobs.lease._SETTLING_SECONDS", 0)
    bucket.objects["run/checkpoints/40/state/manifest.ocdbt"] = b"", 1
    assert train(small_config(planted_file), in_bucket.folder).metrics == finished[1].metrics
    aside = {name.split("/", 3)[3] for name in bucket.objects if name.startswith("run/damaged/40-")}
    assert aside == set(contents(finished[0] / "checkpoints/40"))


def test_an_export_passes_over_a_checkpoint_that_is_still_being_written(in_bucket, bucket):
    del bucket.objects["run/checkpoints/40/commit_success.txt"]
    assert checkpoint_export.read_checkpoint(in_bucket).metrics["step"] == 30
    with pytest.raises(BsfError, match=r"no checkpoint of step 40. It has \[30\]"):
        checkpoint_export.read_checkpoint(in_bucket, 40)


def test_an_export_follows_a_run_that_replaces_its_checkpoint(finished, interrupted, monkeypatch):
    def load_too_late(folder, like):
        if folder.name == "30":
            shutil.copytree(finished[0] / "checkpoints/40", folder.with_name("40"))
            shutil.rmtree(folder / "state")
            shutil.rmtree(folder)
        return checkpoints.load_state(folder, like)

    monkeypatch.setattr(checkpoint_export, "load_state", load_too_late)
    record = checkpoint_export.read_checkpoint(Workdir(interrupted))
    np.testing.assert_array_equal(record.frames, load_dictionary(finished[0]).frames)


def test_metrics_that_fail_to_upload_go_with_the_next(in_bucket, bucket, caplog):
    with MetricsLog(in_bucket.folder, 0, None) as log:
        log.write({"step": 1, "time": 0})
        bucket.refusal = lambda method, url: 403
        log.publish()
        bucket.refusal = None
        log.write({"step": 2, "time": 0})
    assert [json.loads(line)["step"] for line in bucket.objects["run/metrics.jsonl"][0].splitlines()] == [1, 2]
    assert "metrics in the bucket are behind" in caplog.text


def test_garbled_metrics_do_not_keep_a_run_from_resuming(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1, "time": 0}\n\0\0 0}\n{"step": 3, "time": 0}\n{"st')
    with MetricsLog(tmp_path, 3, None):
        assert [line["step"] for line in logged(tmp_path)] == [1, 3]


@pytest.mark.parametrize(("minutes", "steps"), [(3.5, [30, 34, 38, 40]), (0, [30, 40])])
def test_checkpoints_come_by_time_too(finished, interrupted, planted_file, monkeypatch, minutes, steps):
    """On this clock, a step takes a minute."""
    clock = types.SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    advance = loop._advance

    def advance_slowly(*arguments):
        clock.seconds += 60
        advance(*arguments)

    monkeypatch.setattr("bsf_jax.training.stopping.time", clock)
    monkeypatch.setattr(loop, "_advance", advance_slowly)
    result = train(small_config(planted_file, checkpoint__every_minutes=minutes, checkpoint__keep=9), interrupted)
    assert (saved_steps(interrupted), result.metrics) == (steps, finished[1].metrics)


def test_a_checkpoint_of_another_run_is_not_taken_for_damage(interrupted):
    for change in ({"model.num_blocks": 16}, {"model.kind": "vanilla"}):
        workdir = Workdir(interrupted)
        workdir.record["config"] |= change
        with pytest.raises(BsfError, match="does not fit this run"):
            checkpoint_export.read_checkpoint(workdir)


def test_with_no_sound_checkpoint_nothing_is_deleted(interrupted, planted_file):
    empty_manifests(interrupted / "checkpoints/30")
    with pytest.raises(Damaged, match="checkpoints/30 is damaged"):
        train(small_config(planted_file), interrupted)
    assert saved_steps(interrupted) == [30]


def test_weights_and_biases_gets_the_metrics_only_when_asked(finished, planted_file, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    result = train(small_config(planted_file, log__wandb_project="me/mine"), tmp_path)
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert str(result.metrics["eval_fvu"]).encode() in record.read_bytes()
    assert not (finished[0] / "wandb").exists()


def test_the_checkpoint_format_is_as_documented(finished):
    from orbax.checkpoint import v1 as ocp

    names = ocp.load_checkpointables(finished[0] / "checkpoints/40")["state"]
    assert set(names) == {
        *("checksum", "step", "idle_steps", "revived_at", "params-frames", "params-log_gain"),
        *(f"normalization-{name}" for name in ("mean", "scale", "max_norm")),
        *(f"moments-{name}-{moment}" for name in ("frames", "log_gain") for moment in ("momentum", "power")),
    }


def test_tensorboard_holds_the_same_metrics(finished):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    found = EventAccumulator(str(finished[0] / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    assert "fvu" in found.PluginTagToContent("scalars")
    events = found.Tensors("fvu")
    expected = {line["step"]: pytest.approx(line["fvu"]) for line in logged(finished[0]) if "fvu" in line}
    assert {event.step: float(make_ndarray(event.tensor_proto)) for event in events} == expected


def test_what_is_masked_has_no_effect_anywhere(tmp_path):
    x, results = planted_data(8192)[0], []
    for factor in (5, 1e25):
        np.save(tmp_path / "x.npy", x * np.where(np.arange(len(x)) % 64, 1, factor).astype(np.float32)[:, None])
        results.append(train(small_config(tmp_path / "x.npy"), tmp_path / str(factor)))
    assert results[0].metrics == results[1].metrics
    assert results[0].metrics["eval_masked"] == 1 / 64
    np.testing.assert_array_equal(*(load_dictionary(result.export).frames for result in results))


def test_a_diverged_run_saves_nothing_and_frees_its_workdir(planted_file, tmp_path):
    for saving in ({"checkpoint__every_steps": 1}, {"checkpoint__snapshots": 5}):
        with pytest.raises(BsfError, match="diverged"):
            train(small_config(planted_file, train__learning_rate=1e12, **saving), tmp_path)
        assert [path.name for path in tmp_path.rglob("*.safetensors")] == ["dictionary.trained_on.safetensors"]
        assert not list(tmp_path.glob("checkpoints/*"))
    assert train(small_config(planted_file, eval__tokens=0), tmp_path).metrics["step"] == 40


@pytest.mark.parametrize(("gain", "distinct"), [("none", {1.0}), ("shared", None)])
def test_gain_options(planted_file, tmp_path, gain, distinct):
    gains = set(load_dictionary(train(small_config(planted_file, model__gain=gain), tmp_path).export).gain.tolist())
    assert gains == distinct if distinct else len(gains) == 1 and gains != {1.0}


def test_streaming_trains_as_a_store_does(tiny_gpt2, text_file, store, tmp_path):
    streaming = {"data__text": text_file, "data__model": tiny_gpt2[0], "data__layer": 1, "data__context_length": 32}
    streamed = train(small_config("", **streaming, data__reuse=1, mesh__data=2, mesh__model=2), tmp_path / "streamed")
    stored = train(small_config(store.folder), tmp_path / "stored")
    assert streamed.metrics == pytest.approx(stored.metrics, rel=1e-3)
    assert load_dictionary(streamed.export).site == store.contents.site
    assert all(example.tokens for example in stored.examples) and stored.examples
    with pytest.raises(BsfError, match="the store is of layer 1"):
        train(small_config(store.folder, data__layer=2), tmp_path / "wrong")


def test_evaluation_on_other_files(planted_file, tmp_path):
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(2, 2, (300, 48)))
    metrics = train(small_config(planted_file, eval__path=tmp_path / "noise.npy"), tmp_path / "run").metrics
    assert metrics["eval_tokens"] == 300
    assert metrics["eval_fvu"] > 0.6
