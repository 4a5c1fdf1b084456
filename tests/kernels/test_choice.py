import jax
import pytest

from bsf_jax.config import load_config
from bsf_jax.errors import BsfError
from bsf_jax.kernels.choice import OPERATIONS, Hardware, Sizes, choose
from bsf_jax.kernels.top_k import tpu
from bsf_jax.training.verify import verified_on_all_hosts
from tests.kernels.back_ends import GPU, TPU, pallas

AUTO = dict.fromkeys((*OPERATIONS, "dtype"), "auto")
LARGE, SMALL = Sizes(32768, 4, 5120, 32), Sizes(6, 2, 128, 2)
AMX, AVX2 = Hardware("cpu", fastest_products="bfloat16"), Hardware("cpu", fastest_products="int16")
H100 = Hardware("gpu", "9.0")


@pytest.mark.parametrize(
    ("hardware", "version", "sizes", "expected"),
    [
        (Hardware("cpu"), (0, 12, 1), LARGE, "numba xla numba numba float32"),
        (Hardware("cpu"), (0, 12, 1), SMALL, "xla xla dense xla float32"),
        (Hardware("cpu"), (0, 12, 1), Sizes(64, 2, 128, 2), "xla xla sparse xla float32"),
        (AMX, (0, 12, 1), LARGE, "numba bfloat16 numba numba float32"),
        (AVX2, (0, 12, 1), LARGE, "numba numba numba numba float32"),
        (AVX2, (0, 12, 1), Sizes(512, 4, 768, 16), "numba xla numba numba float32"),
        (Hardware("tpu"), (0, 10, 2), LARGE, "pallas xla dense xla bfloat16"),
        (H100, (0, 11, 2), LARGE, "pallas pallas pallas pallas bfloat16"),
        (H100, (0, 11, 2), LARGE._replace(block_size=16), "pallas xla pallas xla bfloat16"),
        (H100, (0, 11, 2), Sizes(1024, 4, 768, 16), "pallas xla dense pallas bfloat16"),
        (H100, (0, 10, 2), LARGE, "xla xla dense xla bfloat16"),
        (Hardware("gpu", "10.0"), (0, 12, 1), LARGE, "pallas xla pallas pallas bfloat16"),
        (Hardware("gpu", "8.0"), (0, 12, 1), LARGE, "xla xla dense xla bfloat16"),
    ],
)
def test_auto_follows_the_hardware_and_the_shape(monkeypatch, hardware, version, sizes, expected):
    monkeypatch.setattr(jax, "__version_info__", version)
    kernels = choose(AUTO, hardware, sizes)
    assert " ".join(getattr(kernels, name) for name in AUTO) == expected


@pytest.mark.parametrize("hardware", [AMX, AVX2])
def test_float32_when_asked_for_is_float32_throughout(hardware):
    assert choose(AUTO | {"dtype": "float32"}, hardware, LARGE).energy == "xla"


def test_a_named_back_end_fails_loudly():
    with pytest.raises(BsfError, match=r"kernels\.select=pallas cannot run here: it needs a Hopper"):
        choose(AUTO | {"select": "pallas"}, Hardware("cpu"), LARGE)
    with pytest.raises(BsfError, match=r"kernels\.update=numba cannot run here: it needs a CPU"):
        choose(AUTO | {"update": "numba"}, H100, LARGE)


@pytest.mark.parametrize("platform", [TPU, GPU])
def test_sound_kernels_pass_the_check(platform):
    kernels = pallas(platform, *(OPERATIONS if platform == "gpu" else ["select"]), dtype="bfloat16")
    assert verified_on_all_hosts(kernels, load_config(), SMALL, tokens=4) == kernels


@pytest.mark.parametrize("fault", [lambda energies, k: jax.lax.top_k(-energies, k)[1], lambda energies, k: 1 / 0])
def test_a_faulty_kernel_is_not_trusted(monkeypatch, fault):
    monkeypatch.setattr(tpu, "top_k", lambda energies, k, interpret=None: fault(energies, k))
    kernels = pallas("tpu", "select")
    assert verified_on_all_hosts(kernels, load_config(), SMALL, tokens=256).select == "xla"
    with pytest.raises(BsfError, match="failed its check"):
        verified_on_all_hosts(kernels, load_config("base", {"kernels.select": "pallas"}), SMALL, tokens=256)
