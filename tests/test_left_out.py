from bsf_jax import left_out


def test_each_cause_is_counted_and_said_once():
    with left_out.collecting() as omissions:
        for _ in range(2):  # as when a command reads its input twice
            with left_out.Counts() as counts:
                counts.add("record", "no text", "a.jsonl:3")
                counts.add("turn", "skipped by the template", "a.jsonl:4", count=0)
                counts.add("record", "no text", "a.jsonl:9", count=1200)
                counts.add("file", "an unknown suffix", "LICENSE")
        left_out.report(0, "token", "masked")
    assert list(map(str, omissions)) == [
        "Left out 1,201 records: no text. The first is a.jsonl:3.",
        "Left out 1 file: an unknown suffix. It is LICENSE.",
    ]
