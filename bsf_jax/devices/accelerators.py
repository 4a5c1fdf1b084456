"""Starts JAX on the devices that a job asked for, or says why it cannot. It never falls back to the CPU."""

import importlib.metadata
import logging
import os
import re
import socket

import jax

from bsf_jax.errors import BsfError, cause_of

# How JAX, CUDA and libtpu say that software is missing or does not fit, or that the machine is of another kind.
_MISTAKES = re.compile(
    r"not in the list of known backends|No module named|cannot open shared object|Failed to open \S*libtpu"
    r"|Is it installed|issues with CUDA components|Mismatched PJRT|too old|INSUFFICIENT_?DRIVER|version is insufficient"
    r"|COMPAT_NOT_SUPPORTED|No jellyfish device",
    re.IGNORECASE,
)


def start() -> None:
    """Starts JAX's back end. Raises if an accelerator was asked for, or is installed and present, and fails.

    A mistake in the setup raises `BsfError`. Any other failure raises `OSError`, so that a launcher tries again: a
    busy device may come free, and a scheduler may find a healthy machine.
    """
    plugin_errors = _PluginErrors()
    jax_log = logging.getLogger("jax._src.xla_bridge")
    jax_log.addFilter(plugin_errors)
    try:
        platform = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it skipped every platform that was named
        raise _not_started(plugin_errors.first or str(error)) from error
    finally:
        jax_log.removeFilter(plugin_errors)
    if platform == "cpu" and _expects_accelerator():
        raise _not_started(plugin_errors.first)
    if jax.process_count() > 1 and _can_cached_programs_hang(platform):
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


def _can_cached_programs_hang(platform: str) -> bool:
    """Returns whether several hosts may wait for each other for ever, if one loads a program from the cache.

    GPU hosts divide XLA's autotuning among them, and a host that loads the program sends no results. On CPUs, hosts
    under jax 0.12 enter a loaded program's collectives and never leave them. Under jax 0.10 they do not hang.
    """
    return platform == "gpu" or (platform == "cpu" and jax.__version_info__ >= (0, 11))


def _platforms_asked_for() -> str:
    return jax.config.jax_platforms or ""  # type: ignore[attr-defined]


def _expects_accelerator() -> bool:
    """Returns whether an accelerator was asked for, or whether a GPU and JAX's plugin for it are both here."""
    if platforms := _platforms_asked_for():  # JAX itself sets it where it finds libtpu and a TPU
        return not platforms.startswith("cpu")
    if not _is_set_up_for_gpus():
        return False

    from jax._src import hardware_utils  # no public function finds a GPU that failed to start

    return hardware_utils.has_visible_nvidia_gpu()


def _is_set_up_for_gpus() -> bool:
    """Returns whether JAX's plugin for CUDA is installed, and the user has not hidden the GPUs."""
    has_plugin = any("cuda" in plugin.value for plugin in importlib.metadata.entry_points(group="jax_plugins"))
    return has_plugin and not _are_gpus_hidden()


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _not_started(cause: str) -> BsfError | OSError:
    """Returns the error for accelerators that did not start, with our advice in place of JAX's."""
    cause = re.split(r" \((set JAX_PLATFORMS|you may need to uninstall)", cause)[0]
    cause = " ".join(cause.split()).rstrip(".")
    is_tpu = "tpu" in _platforms_asked_for()
    if cause:
        is_mistake = bool(_MISTAKES.search(cause)) or (_are_gpus_hidden() and not is_tpu)
    else:  # JAX gives no cause if it sees no GPU, as on a machine whose driver has failed
        is_mistake = not _is_set_up_for_gpus()

    if is_tpu and is_mistake:
        advice = "Run on a TPU VM, with the `tpu` extra installed."
    elif is_tpu:
        advice = "Check that no other process holds the TPU."
    elif is_mistake:
        advice = "Check CUDA_VISIBLE_DEVICES, and install the `cuda` extra, or `cuda12` for a driver older than 580."
    else:
        advice = f"Check `nvidia-smi` on {socket.gethostname()}."
    failure = f"The accelerators did not start: {cause or 'JAX found no such device'}."
    message = f"{failure} {advice} To use the CPU, set JAX_PLATFORMS=cpu."
    return BsfError(message) if is_mistake else OSError(message)
