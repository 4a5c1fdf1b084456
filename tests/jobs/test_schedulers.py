"""What each scheduler is handed. The scripts are run by bash, with programs that record their arguments."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from bsf_jax.cli import main as cli
from bsf_jax.errors import BAD_INPUT, CANCELLED
from bsf_jax.jobs import local
from tests.commands import wait_until

AWKWARD = 'it\'s a "b" $(touch x) `c` $$ \\ {{ d }} # é😀\nEND\n; *'
TRAIN = ["--workdir=gs://bucket/My Run", f"--config.data.path={AWKWARD}"]
STREAM = "--config=gpt2 --config.data.text=corpus --workdir=gs://bucket/run"
HARVEST = "harvest --model=m --layer=1 --text=corpus --tokens=1e6 --out=store"
RECORDER = """#!{python}
import json, os, sys
given = sys.stdin.read() if "{name}" in ("sbatch", "kubectl") else ""
with open({log!r}, "a") as log:
    log.write(json.dumps([sys.argv, given, dict(os.environ)]) + "\\n")
sys.exit(int(os.environ.get("EXIT_CODE", 0)))
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Returns the arguments, input and environment of each call to a recorded program."""
    log = tmp_path / "calls.jsonl"
    log.touch()
    for name in ("sbatch", "gcloud", "kubectl", "scontrol", "bsf", "sleep"):
        (tmp_path / name).write_text(RECORDER.format(python=sys.executable, log=str(log), name=name))
        (tmp_path / name).chmod(0o755)
    (tmp_path / "srun").write_text('#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nSLURM_PROCID=1 exec "$@"')
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def launch(capfd, monkeypatch):
    monkeypatch.setattr(cli, "_prepare_process", lambda: None)
    return lambda *arguments: (cli.main(["launch", *arguments]), *capfd.readouterr())


@pytest.mark.parametrize("launcher", ["slurm --nodes=2", "tpu --tpu=t", "jobset --image=i"])
def test_a_dry_run_prints_exactly_what_is_submitted(calls, launch, launcher):
    script = launch(*launcher.split(), "--dry-run", "--", *TRAIN)[1]
    assert calls() == []
    subprocess.run(["bash", "-c", script], check=True)
    assert launch(*launcher.split(), "--", *TRAIN)[0] == 0
    printed, submitted = calls()
    assert printed[:2] == submitted[:2]


@pytest.mark.parametrize(("code", "restarts", "requeues"), [(0, 0, 0), (2, 0, 0), (3, 0, 0), (75, 0, 1), (75, 500, 1)])
def test_slurm_keeps_values_and_requeues_after_a_stop(calls, launch, code, restarts, requeues):
    launch("slurm", "--bsf=bsf", "--gpus-per-node=8", "--time=1:00:00", "--", *TRAIN)
    arguments, script, _ = calls()[0]
    assert {"--gpus-per-node=8", "--cpus-per-task=32", "--signal=TERM@120", "--requeue"} <= set(arguments)
    slurm = {"JOB_NUM_NODES": 1, "JOB_ID": 7, "NTASKS": 2, "RESTART_COUNT": restarts}
    env = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"EXIT_CODE": str(code)}
    assert subprocess.run(["bash", "-c", script], env=env).returncode == code
    (started, _, variables), *rest = calls()[1:]
    assert started[1:] == ["train", *TRAIN]
    assert (variables["BSF_COORDINATOR"], variables["BSF_PROCESS_ID"]) == ("127.0.0.1:20007", "1")
    assert variables["JAX_PLATFORMS"] == "cuda,cpu"
    assert [call[0][1:] for call in rest] == [["requeue", "7"]] * requeues


def test_slurm_requeues_after_a_few_faults_in_a_row(calls, launch, tmp_path):
    launch("slurm", "--bsf=bsf", "--retries=2", "--", *TRAIN)
    requeued = []
    for code in (74, 134, 75, 74, 1, 74):
        env = os.environ | {"SLURM_JOB_ID": "7", "EXIT_CODE": str(code)}
        assert subprocess.run(["bash", "-c", calls()[0][1]], env=env).returncode == code
        requeued.append(calls()[-1][0][1] == "requeue")
    assert requeued == [True, True, True, True, True, False]
    assert not list(tmp_path.glob(".slurm*"))


@pytest.mark.parametrize("can_write", [True, False])
def test_slurm_bounds_the_requeues_that_the_job_asks_for(calls, launch, tmp_path, can_write):
    launch("slurm", "--bsf=bsf", "--restarts=2", "--", *TRAIN)
    if not can_write:
        (tmp_path / ".slurm-7.ends").mkdir()
    for count, code in enumerate((75, 74, 143)):
        env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(count), "EXIT_CODE": str(code)}
        subprocess.run(["bash", "-c", calls()[0][1]], env=env)
    assert [call[0][1] for call in calls()[1:]] == ["train", "requeue", "train", "requeue", "train"]


@pytest.mark.parametrize(("code", "starts"), [(0, 1), (2, 1), (3, 1), (75, 1), (74, 3), (1, 3)])
def test_this_machine_and_a_tpu_restart_only_after_a_fault(calls, launch, tmp_path, monkeypatch, code, starts):
    launch("tpu", "--tpu=pod", "--restarts=2", "--", *TRAIN)
    script = calls()[0][0][-1].removeprefix("--command=")
    monkeypatch.setenv("EXIT_CODE", str(code))
    subprocess.run(["bash", "-c", f"{script}wait"], check=True)
    assert sum("train" in call[0] for call in calls()) == starts

    monkeypatch.setattr(local, "THIS_BSF", [tmp_path / "bsf"])
    monkeypatch.setattr(local, "_FIRST_PAUSE_SECONDS", 0)
    assert launch("local", "--restarts=2", "--", *TRAIN)[0] == code
    assert sum("train" in call[0] for call in calls()) == 2 * starts


def test_a_jobset_on_gpus_asks_for_them_and_for_a_host_to_feed_them(calls, launch):
    launch("jobset", "--image=i", "--gpus-per-host=8", "--gib-per-host=500", "--", *TRAIN)
    job = yaml.safe_load(calls()[0][1])["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert (variables["JAX_PLATFORMS"], variables["LD_LIBRARY_PATH"]) == ("cuda,cpu", "/usr/local/nvidia/lib64")
    assert container["resources"] == {"requests": {"cpu": "32", "memory": "500Gi"}, "limits": {"nvidia.com/gpu": "8"}}
    assert job["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"] == [BAD_INPUT, CANCELLED]


def jobset_action(spec, exit_code, is_disrupted):
    """Follows a pod's failure through the Job's policy and then the JobSet's, with Kubernetes' own messages."""
    reason, message = "BackoffLimitExceeded", "Job has reached the specified backoff limit"
    for index, rule in enumerate(spec["replicatedJobs"][0]["template"]["spec"]["podFailurePolicy"]["rules"]):
        if exit_code in rule.get("onExitCodes", {}).get("values", ()):
            event = f"Container bsf for pod default/job-75 failed with exit code {exit_code}"
        elif is_disrupted and {"type": "DisruptionTarget", "status": "True"} in rule.get("onPodConditions", ()):
            event = "Pod default/job-75 has condition DisruptionTarget"
        else:
            continue
        assert rule["action"] == "FailJob"
        reason, message = "PodFailurePolicy", f"{event} matching FailJob rule at index {index}"
        break
    for rule in spec["failurePolicy"]["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if reason in rule["onJobFailureReasons"] and any(re.search(pattern, message) for pattern in patterns):
            return rule["action"]
    return "RestartJobSet"


def test_a_jobset_counts_faults_but_not_preemptions_and_keeps_its_logs(calls, launch):
    launch("jobset", "--image=i", "--", *TRAIN)
    spec = yaml.safe_load(calls()[0][1])["spec"]
    failures = {
        "FailJobSet": [(2, False), (3, False)],
        "RestartJobSet": [(1, False), (74, False), (137, False)],
        "RestartJobSetAndIgnoreMaxRestarts": [(75, False), (75, True), (143, False), (137, True), (None, True)],
    }
    for action, cases in failures.items():
        assert {jobset_action(spec, *case) for case in cases} == {action}
    assert "ttlSecondsAfterFinished" not in spec


def test_a_tpu_worker_gets_the_values(calls, launch):
    launch("tpu", "--tpu=pod", "--zone=us-east5-b", "--", *TRAIN)
    *arguments, command = calls()[0][0]
    assert arguments[1:] == ["compute", "tpus", "tpu-vm", "ssh", "pod", "--zone=us-east5-b", "--worker=all"]
    subprocess.run(["bash", "-c", command.removeprefix("--command=")], check=True)
    started, _, variables = wait_until(lambda: calls()[1:])[0]
    assert (started[1:], variables["BSF_DETECT_CLUSTER"]) == (["train", *TRAIN], "1")
    assert variables["JAX_PLATFORMS"] == "tpu,cpu"


def test_the_jobset_fits_its_schema_and_keeps_values(calls, launch):
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    options = "--image=a/b:1 --hosts=4 --tpus-per-host=4 --node-selector=a/b=1 --volume=data=/data --secret=no"
    launch("jobset", *options.split(), "--service-account=123", "--", *TRAIN)
    manifest = yaml.safe_load(calls()[0][1])
    assert JobsetV1alpha2JobSet.from_dict(manifest).to_dict() == manifest  # it would drop a field that it does not know
    pod = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    arguments = pod["containers"][0]["args"]
    assert not any("$" in argument.replace("$$", "") for argument in arguments)  # Kubernetes expands $(NAME)
    assert [argument.replace("$$", "$") for argument in arguments] == ["bsf", "train", *TRAIN]
    assert re.fullmatch("bsf-my-run-[0-9a-f]{6}", manifest["metadata"]["name"])


def test_a_sweep_is_an_array_on_every_scheduler(calls, launch, tmp_path):
    sweep = "--", "sweep", f"--workdir={tmp_path}/sweep", "--config.data.path=x.npy", "--over=model.k=1,2,3"
    launch("slurm", "--dry-run", *sweep)
    assert not (tmp_path / "sweep").exists()
    launch("slurm", "--bsf=bsf", *sweep)
    launch("tpu", "--tpu=a", "--tpu=b", *sweep)
    launch("jobset", "--image=i", f"--volume=v={tmp_path}", *sweep)
    slurm, first_tpu, second_tpu, jobsets = calls()
    assert "--array=0-2" in slurm[0]
    task = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2", "EXIT_CODE": "75"}
    subprocess.run(["bash", "-c", slurm[1]], env=os.environ | task)
    assert [call[0][-1] for call in calls()[4:]] == ["k=3", "7_2"]
    assert [re.findall(r"--task (k=\d)", call[0][-1]) for call in (first_tpu, second_tpu)] == [["k=1", "k=3"], ["k=2"]]
    assert len({manifest["metadata"]["name"] for manifest in yaml.safe_load_all(jobsets[1])}) == 3


def test_a_config_file_travels_as_flags(calls, launch, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from bsf_jax.config import load_config\nget_config = lambda: load_config('base', {'model.k': 3})"
    )
    script = launch("local", "--dry-run", "--", "--config=mine.py", "--workdir=w", "--config.data.path=x")[1]
    assert "train --workdir=w --config=base --config.data.path=x --config.model.k=3 &" in script
    flags = "--config=mine.py", "--workdir=w", "--config.data.path=x", "--config.train.start_from=y"
    assert "--config.model.k=16 " in launch("local", "--dry-run", "--", *flags, "--config.model.k=16")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("slurm -- --workdir=w --config.model.kk=1", "Did you mean model.k"),
        ("slurm --gpus-per-node=8 --processes-per-node=2 -- --workdir=w --config.data.path=x", "one for each"),
        ("tpu --tpu=t -- --workdir=w --config.data.path=x", "own disk"),
        ("jobset --image=i -- --workdir=/w --config.data.path=x", "lost with its pod"),
        ("jobset --image=i --volume=v=/a --volume=v=/b -- --workdir=/a/w --config.data.path=x", "two values"),
        (f"slurm -- {STREAM} --config.train.tokens=5e9", "tokens, not 5,000,000,000"),
        (f"slurm -- sweep {STREAM} --over=train.tokens=1e9,5e9", "tokens, not 5,000,000,000"),
        (f"slurm -- {HARVEST} --tokens=5e9", "4,294,967,296 tokens"),
        (f"slurm -- {HARVEST} --context-length=1", "context_length must be"),
        (f"slurm -- {HARVEST} --layer=-1", "no layer -1"),
        (f"slurm -- {HARVEST} --text=s3://bucket/text", "neither a local path nor"),
        (f"slurm -- {STREAM} --workdir=s3://bucket/run", "neither a local path nor"),
        (f"slurm -- {STREAM} --config.mesh.model=3", "does not divide among mesh.model=3"),
        (f"slurm --nodes=3 --gpus-per-node=8 -- {STREAM}", "multiple of 3"),
        (f"slurm --nodes=3 --gpus-per-node=8 -- sweep {STREAM} --over=train.batch_size=96,64", "64 does not divide"),
        (f"slurm --gpus-per-node=8 -- {STREAM} --config.kernels.select=numba", "needs a CPU"),
        (f"jobset --image=i --hosts=2 --tpus-per-host=4 -- {STREAM} --config.mesh.model=16", "there are 8"),
    ],
)
def test_bad_jobs_are_refused_before_they_are_submitted(calls, launch, arguments, message):
    code, _, errors = launch(*arguments.split())
    assert (code, calls()) == (2, [])
    assert message in errors


@pytest.mark.parametrize(
    "arguments",
    [
        f"slurm --nodes=3 --gpus-per-node=8 -- {STREAM} --config.train.batch_size=3072",
        f"slurm --gpus-per-node=8 --sbatch=--nodes=2 -- {STREAM} --config.mesh.model=16",
        f"tpu --tpu=t -- {STREAM} --config.mesh.model=16 --config.data.text=dataset:a/b",
        "slurm -- --workdir=w --config.data.path=store --config.train.tokens=5e9",
    ],
)
def test_jobs_that_may_work_are_submitted(calls, launch, arguments):
    assert (launch(*arguments.split())[0], len(calls())) == (0, 1)
