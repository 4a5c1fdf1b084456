import numpy as np
from PIL import Image

from bsf_jax import left_out
from bsf_jax.data.images import read_image


def test_sixteen_bits_keep_their_shades_and_later_frames_are_counted(tmp_path):
    frames = [Image.fromarray(np.array([[0, 0x4040, 0xFFFF]], np.uint16) // divisor) for divisor in (1, 2, 3)]
    frames[0].save(tmp_path / "a.tif", save_all=True, append_images=frames[1:])
    with left_out.collecting() as omissions, left_out.Counts() as counts:
        assert np.asarray(read_image(tmp_path / "a.tif", counts))[0, :, 1].tolist() == [0, 0x40, 0xFF]
    assert [(each.count, each.unit) for each in omissions] == [(2, "frame")]
