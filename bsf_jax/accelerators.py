"""Starts JAX on the devices that a job asked for, or says why it cannot. It never falls back to the CPU."""

import importlib.metadata
import logging
import os

import jax

from bsf_jax.errors import BsfError, cause_of

_PASSING_STATUSES = ("DEADLINE_EXCEEDED", "UNAVAILABLE")  # as when another host is late, or has gone


def start() -> None:
    """Starts JAX's back end. Raises if an accelerator was asked for, or is installed and present, and fails."""
    plugin_errors = _PluginErrors()
    jax_log = logging.getLogger("jax._src.xla_bridge")
    jax_log.addFilter(plugin_errors)
    try:
        platform = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it skipped every platform that was named
        if any(status in str(error) for status in _PASSING_STATUSES):
            raise OSError(f"The devices did not start. {cause_of(error)}") from error
        raise _not_started(plugin_errors.first or str(error)) from error
    finally:
        jax_log.removeFilter(plugin_errors)
    if platform == "cpu" and _expects_accelerator():
        raise _not_started(plugin_errors.first)
    if platform == "gpu" and jax.process_count() > 1:
        # The hosts divide XLA's autotuning among them, and each waits up to 24 hours for the others' results. A host
        # that finds a program in its cache sends none. Only process 0 writes the cache, so the others may well miss.
        jax.config.update("jax_enable_compilation_cache", False)


def keep_to_this_tpu_worker() -> None:
    """Makes libtpu treat this worker's chips as the whole slice. Otherwise it waits for the pod's other workers."""
    from jax._src import hardware_utils  # no public function counts chips without starting them

    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    # Each worker of a pod has four chips. A machine with another number is a whole slice already.
    if chips == 4 and "TPU_PROCESS_BOUNDS" not in os.environ:
        os.environ.update(TPU_PROCESS_BOUNDS="1,1,1", TPU_CHIPS_PER_PROCESS_BOUNDS="2,2,1", CLOUD_TPU_TASK_ID="0")
        # GKE describes the whole pod under these names.
        os.environ.update(TPU_HOST_BOUNDS="1,1,1", TPU_WORKER_ID="0", TPU_WORKER_HOSTNAMES="localhost")


class _PluginErrors(logging.Filter):
    """Remembers why a plugin failed to load, and hides the traceback that JAX logs before it goes on."""

    first = ""

    def filter(self, record: logging.LogRecord) -> bool:
        """Returns whether to show the record."""
        if record.exc_info and record.exc_info[1]:
            self.first = self.first or cause_of(record.exc_info[1])
        # After such a failure, JAX also warns that the plugin is not installed, which is false.
        return not self.first


def _platforms_asked_for() -> str:
    return jax.config.jax_platforms or ""  # type: ignore[attr-defined]


def _expects_accelerator() -> bool:
    """Returns whether an accelerator was asked for, or whether a GPU and JAX's plugin for it are both here."""
    if platforms := _platforms_asked_for():  # JAX itself sets it where it finds libtpu and a TPU
        return not platforms.startswith("cpu")
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_plugin = any("cuda" in plugin.value for plugin in importlib.metadata.entry_points(group="jax_plugins"))
    if are_gpus_hidden or not has_plugin:
        return False

    from jax._src import hardware_utils  # no public function finds a GPU that failed to start

    return hardware_utils.has_visible_nvidia_gpu()


def _not_started(cause: str) -> BsfError:
    """Returns the error for accelerators that did not start, with our advice in place of JAX's."""
    cause = cause.partition(" (set JAX_PLATFORMS")[0]
    cause = " ".join(cause.split()).rstrip(".") or "JAX found no such device"
    if "tpu" in _platforms_asked_for():
        advice = "Install the `tpu` extra, and check that no other process holds the TPU."
    else:
        advice = "Check `nvidia-smi`, and install the `cuda` extra, or `cuda12` for a driver older than 580."
    return BsfError(f"The accelerators did not start: {cause}. {advice} To use the CPU, set JAX_PLATFORMS=cpu.")
