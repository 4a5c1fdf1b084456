"""The report of an image dictionary."""

import dataclasses
import io

import numpy as np
import transformers
from PIL import Image
from playwright.sync_api import expect

from bsf_jax import left_out
from bsf_jax.analysis import Codes, toy_codes
from bsf_jax.encoding.extras import save_pictures
from bsf_jax.formats.codes import PICTURES, CodesFolder, PackedCodes
from bsf_jax.formats.documents import Document
from bsf_jax.formats.pictures import open_pictures
from bsf_jax.report.page import write_report
from tests.report.planted import unpacked


def test_top_patches_and_heat_maps_line_up_with_the_cropped_images(browse, tmp_path, monkeypatch):
    """Image i has a red square on patch i of the 4 by 4 that the crop keeps. Block 1 fires on that patch alone."""
    images = [Document("", str(tmp_path / f"{i}.png"), {"domain": "cats" if i % 2 else "dogs"}) for i in range(16)]
    for i, image in enumerate(images[:-1]):
        pixels = np.zeros((4, 8, 3), np.uint8)
        pixels[i // 4, 2 + i % 4, 0] = 255
        Image.fromarray(pixels.repeat(16, 0).repeat(16, 1)).save(image.origin)
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 64}, crop_size=64)
    monkeypatch.setattr(CodesFolder, "documents", lambda _: images)
    with left_out.collecting() as omissions:
        save_pictures(CodesFolder.create(tmp_path, {"shards": 0}), processor)
    assert [(each.count, each.first) for each in omissions] == [(1, images[-1].origin)]

    image_ids, patches = np.divmod(np.arange(256), 16)
    coordinates = np.random.default_rng(0).standard_normal((256, 1, 3), "f")
    codes = Codes(1 * (image_ids == patches)[:, None], coordinates * np.where(image_ids == 15, 0.01, 1)[:, None, None])
    encoded = dataclasses.replace(
        toy_codes(),
        codes=PackedCodes.pack(codes, patches >= 0, patches, image_ids, patches + 1),
        documents=images,
        vocabulary=[f"({row},{column})" for row, column in np.ndindex(4, 4)],
        pictures=open_pictures(tmp_path / PICTURES),
    )
    write_report(tmp_path / "report.html", encoded)
    parts, everything = unpacked(tmp_path / "report.html")
    assert sum(name.startswith("quotes-") for name in parts) == 4 and str(tmp_path) not in everything

    write_report(tmp_path / "report.html", encoded, quoted_share=1)
    with browse(tmp_path / "report.html", "search=cats&block=1") as page:
        expect(page.locator("[data-result-block]")).to_have_count(2)
        for patch in page.locator(".patch").all()[:3]:
            picture = Image.open(io.BytesIO(patch.screenshot())).convert("RGB")
            red, green, _ = picture.getpixel((picture.width // 2, picture.height // 2))
            assert red > 200 and green < 60
        cells = page.locator(".heat-maps rect[fill^=rgb]")
        assert cells.count() > 10 and len(set(cells.evaluate_all("all => all.map(c => c.getAttribute('fill'))"))) > 5
        for heat_map in page.locator(".heat-maps figure > svg").all()[:3]:
            row, column = divmod(int(heat_map.get_attribute("aria-label").split()[-1].removesuffix(".png")), 4)
            cell = heat_map.locator("rect[fill^=rgb]")
            assert (cell.get_attribute("x"), cell.get_attribute("y")) == (str(column), str(row))
