"""What probes that earlier releases saved leave unsaid."""

from typing import Any


def completed(header: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns a `probe.json` of any format version, with all that the present version states."""
    header = {"kind": "two_classes"} | header  # versions 1 and 2 always have two classes
    if header["kind"] == "two_classes":  # a probe that was fitted from Python may name neither
        header = {"positive": "not supported", "negative": "supported"} | header
    if version == 1:
        header |= {"positive": "not supported (0, false or no)", "negative": "supported (1, true or yes)"}
    if version <= 3:  # it was fitted without the tokens that its dictionary masks
        header["uses_mask"] = True
    return header
