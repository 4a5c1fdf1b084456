"""gs:// paths, through the real clients, against a stand-in server."""

import json

import pytest

from bsf_jax.training import train
from tests.commands import ANY_MESH, bsf, logged, on, start, train_flags, wait_until
from tests.helpers import small_config


@pytest.fixture(autouse=True)
def only_known_requests(bucket):
    yield
    assert bucket.unknown == []
    bucket.objects.clear()


@pytest.mark.long
@pytest.mark.usefixtures("without_torch")
def test_two_hosts_harvest_train_stop_and_resume_in_a_bucket(bucket, tiny_gpt2, text_file, store, tmp_path):
    bucket.objects["text/documents.jsonl"] = text_file.read_bytes(), 1
    flags = "--model", tiny_gpt2[0], "--layer=1", "--context-length=32", "--tokens=1e6", "--text=gs://bucket/text"
    bsf(*on(2), "harvest", *flags, "--out=gs://bucket/store")

    settings = {"train__tokens": 128 * 600, "checkpoint__every_steps": 200, "data__read_tokens": 1024}
    flags = train_flags("gs://bucket/store", "gs://bucket/run", **settings, **ANY_MESH)
    job = start(*on(2), *flags)
    wait_until(lambda: job.poll() is not None or "run/metrics.jsonl" in bucket.objects)
    job.terminate()
    assert "was stopped at step" in job.communicate(timeout=60)[1]
    bucket.downloads.clear()
    resumed = bsf("train", *flags, "--json")
    assert "Resuming" in resumed.stderr

    local = train(small_config(store.folder, **settings), tmp_path / "local")
    lines = list(map(json.loads, bucket.objects["run/metrics.jsonl"][0].splitlines()))
    assert [line["step"] for line in lines] == [*range(5, 601, 5), 600]
    # Two hosts round otherwise than one. That is invisible at first, and then grows into the spread between seeds.
    assert lines[0]["fvu"] == pytest.approx(logged(tmp_path / "local")[0]["fvu"], rel=1e-3)
    assert json.loads(resumed.stdout)["metrics"]["eval_fvu"] == pytest.approx(local.metrics["eval_fvu"], rel=0.1)
    assert len({name.split("/")[2] for name in bucket.objects if name.startswith("run/checkpoints/")} - {""}) == 2
    reads = [length for name, length in bucket.downloads if "shard" in name]
    assert sum(reads) / len(reads) > 512 * 32 * 2  # a window is 31 rows
    assert "finished" in bsf("status", "gs://bucket/run").stdout


def test_a_second_job_is_refused_and_a_missing_bucket_is_named(bucket, planted_file):
    flags = train_flags(planted_file, "gs://bucket/run", train__tokens=1e9, checkpoint__every_steps=10**6)
    jobs = [start("train", *flags) for _ in range(2)]
    (refused,) = wait_until(lambda: [job for job in jobs if job.poll() is not None])
    assert "Another job is writing to gs://bucket/run" in refused.communicate()[1]
    assert "cancelled" in bsf("cancel", "gs://bucket/run").stdout
    assert sorted(job.wait(60) for job in jobs) == [2, 3]
    assert "gs://other" in bsf("train", *train_flags(planted_file, "gs://other/run"), code=2).stderr
