import dataclasses
import json

import numpy as np
import pytest

from bsf_jax import left_out
from bsf_jax.analysis import FAMILIES, Curve, Family, discover_manifolds, find_manifold, load_family
from bsf_jax.analysis.manifolds.families import find_family
from bsf_jax.cli import manifolds as command
from bsf_jax.codes import Codes
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from tests.helpers import random_dictionary
from tests.planted_text import CLUSTERS, LINE, RING, planted_text

MONTHS = FAMILIES["months"]


@pytest.fixture(scope="module")
def planted():
    return planted_text()


def with_codes(encoded, dictionary, codes):
    ids = encoded.codes.token_ids, encoded.codes.document_ids, encoded.codes.positions
    return dataclasses.replace(encoded, dictionary=dictionary, codes=PackedCodes.pack(codes, encoded.codes.kept, *ids))


def as_sae(encoded):
    """Each of a block's rows becomes a latent."""
    frames, (blocks, coordinates) = encoded.dictionary.frames, (encoded.codes.blocks, encoded.codes.coordinates)
    sae = dataclasses.replace(encoded.dictionary, frames=frames.reshape(-1, 1, frames.shape[2]))
    return with_codes(encoded, sae, Codes(4 * blocks[:, None] + np.arange(4), coordinates[..., None]))


def test_a_planted_ring_and_line_are_found(planted):
    ring = find_manifold(planted, MONTHS)
    assert (ring.blocks, ring.firing) == ([RING], 1)
    assert ring.order > 0.98 and ring.p_value < 0.001 and abs(ring.chance_order) < 0.05
    assert ring.summary()["plane_ratio"] == pytest.approx(256 / 4, rel=1e-3)
    line = find_manifold(planted, Family("line", [[f"w{LINE}x{i}"] for i in range(24)]))
    assert line.blocks == [LINE] and line.order > 0.95 and line.p_value < 0.001
    assert find_manifold(planted, MONTHS, block=7).plane_share < 0.05


def test_a_faint_copy_in_better_order_is_only_a_runner_up(planted):
    """Two blocks fire on every month. The one that holds the plane has its months unevenly spaced."""
    turns = np.pi / 6 * planted.codes.token_ids
    uneven = turns + 0.5 * np.sin(3 * turns)
    strong = np.c_[2 + 0 * turns, np.cos(uneven), np.sin(uneven), 0 * turns]
    faint = np.c_[2 + 0 * turns, 0.1 * np.cos(turns), 0.1 * np.sin(turns), 0 * turns]
    codes = Codes(np.tile([RING, 7], (len(turns), 1)), np.stack([strong, faint], axis=1).astype("f"))
    found = find_manifold(with_codes(planted, planted.dictionary, codes), MONTHS, permutations=99)
    (other,) = found.runners_up
    assert (found.blocks, other.block) == ([RING], 7)
    assert other.order > found.order and other.plane_share < 0.05 < 0.95 < found.plane_share
    table = command.format_result({"manifolds": [{"codes": "here"} | found.summary()], "skipped": []})
    assert table.splitlines()[2].split()[:2] == ["runner-up", "7"]


def test_rare_members_are_counted(planted):
    family = Family("some", [*MONTHS.members[:5], ["Smarch"], ["Brumaire"]])
    with left_out.collecting() as omissions:
        found = find_manifold(planted, family, permutations=9)
    assert [(each.count, each.unit, each.first) for each in omissions] == [(2, "member", "'Smarch'")]
    assert "5 of 7" in command.format_result({"manifolds": [{"codes": "here"} | found.summary()], "skipped": []})


def test_an_saes_best_latents_are_taken_together(planted):
    found = find_manifold(as_sae(planted), MONTHS, latents=2)
    assert sorted(found.blocks) == [1, 2] and found.order > 0.98 and found.plane_share > 0.99


def test_the_null_allows_for_the_search(planted):
    """Every block fires on every token, at a place that depends only on the word. Some block always seems in order."""
    results = []
    for seed in range(20):
        places = np.random.default_rng(seed).standard_normal((len(planted.vocabulary), 200, 4), "f")
        rows = find_family(planted, MONTHS).rows
        blocks, coordinates = np.tile(np.arange(200), (len(rows), 1)), places[planted.codes.token_ids[rows]]
        ids = (each[rows] for each in (planted.codes.token_ids, planted.codes.document_ids, planted.codes.positions))
        codes = PackedCodes.pack(Codes(blocks, coordinates), np.ones(len(rows), bool), *ids)
        noise = dataclasses.replace(
            planted, dictionary=random_dictionary(num_blocks=200, size=4), codes=codes, residuals=None
        )
        results.append(find_manifold(noise, MONTHS, permutations=199))
    assert min(each.order for each in results) > 0.25
    assert 0.3 < np.mean([each.p_value for each in results]) < 0.7


def test_only_whole_words_count(planted):
    vocabulary = [" 1", "2", ".", "5", " May", "or", " may", ",", " 19", "87"]
    ids = np.array([0, 1, 0, 2, 3, 4, 5, 6, 4, 7, 8, 9, 0, 2, 8, 9])  # 12 1.5 Mayor may May, 1987 1. 1987
    positions = np.append(1 + np.arange(15), 1)  # the last word is cut by a window's end
    codes = PackedCodes.pack(
        Codes(np.zeros((16, 1), int), np.ones((16, 1, 4))), np.ones(16, bool), ids, 0 * ids, positions
    )
    encoded = dataclasses.replace(planted, codes=codes, vocabulary=vocabulary)
    found = {name: np.array(find_family(encoded, FAMILIES[name])).T.tolist() for name in ("numbers", "months", "years")}
    assert found == {"numbers": [[1, 11], [12, 0]], "months": [[8, 4]], "years": [[11, 8]]}
    with pytest.raises(BsfError, match="Only 0 of the weekdays"):
        find_manifold(planted, FAMILIES["weekdays"])


@pytest.mark.parametrize("content", ["a\nb,B\nc\nd\ne", '\ufeff\r\n"a";\r\nb; B\r\n\r\nc;\r\nd;\r\n e ;\r\n'])
def test_a_family_from_a_file(tmp_path, content):
    (tmp_path / "letters.txt").write_bytes(content.encode())
    assert load_family(str(tmp_path / "letters.txt")).members == [["a"], ["b", "B"], ["c"], ["d"], ["e"]]


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.txt", "Month\n", "{word}"),
        ("a.txt", "# In calendar order\n", "{number}. {word}"),
        ("a.csv", "month_name\n", "{word},"),
        ("a.csv", "Our calendar\n,\nid,Name,notes\n", "{number},{word},the one at {number}"),
        ("a.csv", "sep=;\nmember;giorni\n", "{word};3{number}"),
        ("a.tsv", "\tword\n", "{number}\t{word}"),
        ("a.csv", "Values,\nname,status\n", "{word},seen {number} times"),
        ("a.csv", "Months\n\nName\n", "{word}"),
        ("January.txt", "", "{word}"),
    ],
)
def test_headers_and_numbering_are_not_members(tmp_path, name, header, line):
    lines = [line.format(number=number, word=word) for number, word in enumerate(MONTHS.labels)]
    (tmp_path / name).write_text(header + "\n".join(lines))
    assert load_family(str(tmp_path / name)).members == MONTHS.members


@pytest.mark.parametrize(
    ("name", "content", "members"),
    [
        ("a.txt", "900\n1,000\n2,000, 2k\n$3,500.50\n1,000,000", "900 1,000 2,000/2k $3,500.50 1,000,000"),
        ("a.csv", 'member\n"1,000"\n"1,5"\n1990,1991\n4\n5', "1,000 1,5 1990/1991 4 5"),
        ("a.txt", "100,200,300,400,500", "100 200 300 400 500"),
        ("a.txt", "1,000, 2,000, 3,000, 4,000, 5,000", "1,000 2,000 3,000 4,000 5,000"),
        ("a.txt", "day\nweek\nmonth\nyear\ndecade", "day week month year decade"),
        ("a.txt", "size\n\ncolour\n\nage\n\nlevel\n\nmood", "size colour age level mood"),
        ("a.txt", "member\nnone\n1\n2\n3\n4", "none 1 2 3 4"),
        ("a.csv", "name,abbreviation\nab,a\ncd,\nef,e\ng\nh", "ab/a cd ef/e g h"),
        ("a.json", '["a", ["b", "B"], 3, "d", "e"]', "a b/B 3 d e"),
    ],
)
def test_members_that_look_like_something_else(tmp_path, name, content, members):
    (tmp_path / name).write_text(content)
    assert load_family(str(tmp_path / name)).members == [member.split("/") for member in members.split()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Fruit\na\nb\nc\nd\ne", "'Fruit', may be a heading"),
        ("zero\n1\n2\n3\n4\n5", "'zero', may be a heading"),
        ("day\ndusk\nevening\nnight\ndawn", "'day', may be a heading"),
        ("month\nyear\ndecade\ncentury\nera", "'month', may be a heading"),
        ("Mese;giorni\nGennaio;31\nFebbraio;28\nAprile;30", "'giorni', may be a heading"),
        ("Tage\n\nMontag\nDienstag\nMittwoch", "'Tage', may be a heading"),
        ("name,label\na,b\nc,d", "Rename the one that has the members"),
        ("1,5\n2,6\n3,7\n4,8\n9", "one number or two"),
    ],
)
def test_an_ambiguous_family_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(BsfError, match=message):
        load_family(str(tmp_path / "a.txt"))


def test_words_are_found_in_scripts_with_no_spaces():
    family = Family("mixed", [["一月"], ["十一月"], ["1990"], ["월요일"], ["maj"], ["कम"]])
    text = "从十一月到1990年一月 월요일에 maja maj\N{COMBINING ACUTE ACCENT} कमी कम।"
    assert [match[0] for match in family.matches_in(text)] == ["十一月", "1990", "一月", "월요일", "कम"]


def test_the_command_lists_new_shapes(run, planted, monkeypatch, tmp_path):
    monkeypatch.setattr("bsf_jax.analysis.load_codes", lambda _: planted)
    result = json.loads(run("manifolds", "planted", "--new", "--top=2", "--json", "--figure", tmp_path / "a.png")[1])
    assert {row["blocks"][0]: row["shape"] for row in result["candidates"]} == {RING: "ring", LINE: "line"}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert command.format_result(result).endswith("planted: 3 blocks have a shape.")


def test_new_shapes_are_found_and_nothing_else(planted):
    found = {each.blocks[0]: each for each in discover_manifolds(planted)}
    assert {block: each.shape for block, each in found.items()} == {RING: "ring", LINE: "line", CLUSTERS: "clusters"}
    assert abs(np.corrcoef([int(label[3:]) for label in found[LINE].labels], range(24))[0, 1]) > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_found_in_noise(seed):
    noise = planted_text(seed=seed, has_shapes=False)
    assert not discover_manifolds(noise)
    stretched = np.random.default_rng(seed).standard_normal((24000, 1, 4), "f") * [1, 3, 0.1, 0.1] + [2, 0, 0, 0]
    assert not discover_manifolds(with_codes(noise, noise.dictionary, Codes(noise.codes.blocks[:, None], stretched)))


def test_a_shape_from_one_document_is_penalised(planted):
    ids = np.where(planted.codes.blocks == LINE, 0, planted.codes.document_ids)
    found = discover_manifolds(dataclasses.replace(planted, codes=dataclasses.replace(planted.codes, document_ids=ids)))
    assert {each.blocks[0]: each.score > 0 for each in found} == {RING: True, LINE: False, CLUSTERS: True}


def test_a_curve_follows_the_ring_and_stays_in_its_block(planted):
    curve, frame = Curve(find_manifold(planted, MONTHS)), planted.dictionary.frames[RING]
    start, stop = np.array([0, 3, 11]), np.array([1.5, -2.5, 12.5])
    expected = np.exp(1j * np.pi * stop / 6) - np.exp(1j * np.pi * start / 6)
    np.testing.assert_allclose(curve.move(start, stop), np.c_[expected.real, expected.imag] @ frame[1:3], atol=0.01)
