from .curves import Curve
from .descriptions import describe_blocks
from .dictionary import Codes, Dictionary, load_dictionary
from .discovery import discover_manifolds, judge_families
from .domains import cluster, document_domains, domain_enrichment
from .encoded import EncodedCorpus, load_codes
from .families import FAMILIES, Family, load_family
from .geometry import nearest_blocks
from .judge import Judge
from .layout import map_blocks
from .manifolds import find_manifold
from .probing.comparison import compare_probes
from .probing.latching import measure_tilt
from .probing.probe import Probe, load_probe
from .probing.splits import LabelledTokens
from .tokens import BlockTokens, top_tokens
from .toy import toy_codes

__all__ = [
    "FAMILIES",
    "BlockTokens",
    "Codes",
    "Curve",
    "Dictionary",
    "EncodedCorpus",
    "Family",
    "Judge",
    "LabelledTokens",
    "Probe",
    "cluster",
    "compare_probes",
    "describe_blocks",
    "discover_manifolds",
    "document_domains",
    "domain_enrichment",
    "find_manifold",
    "judge_families",
    "load_codes",
    "load_dictionary",
    "load_family",
    "load_probe",
    "map_blocks",
    "measure_tilt",
    "nearest_blocks",
    "top_tokens",
    "toy_codes",
]
