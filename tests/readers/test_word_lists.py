import pytest

from bsf_jax.errors import BsfError
from bsf_jax.readers.word_lists import read_members


@pytest.mark.parametrize(
    "content", ["name,count\na,10\nb,11\nTotal,21\n", "a\nb\nTotal,21\nc\n", "member;size\nAverage:;10,5\na;10\nb;11\n"]
)
def test_a_row_that_sums_up_the_others_is_no_member(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(BsfError, match="seems to sum up the others"):
        read_members(tmp_path / "a.csv")


def test_the_word_average_can_be_a_member(tmp_path):
    (tmp_path / "a.txt").write_text("poor\naverage, fair\ngood\n")
    assert read_members(tmp_path / "a.txt") == [["poor"], ["average", "fair"], ["good"]]
