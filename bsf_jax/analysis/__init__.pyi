from .agreement import Agreement, compare_dictionaries
from .curves import Curve
from .descriptions import describe_blocks
from .dictionary import Codes, Dictionary, load_dictionary
from .discovery import discover_manifolds, judge_families
from .domains import cluster, document_domains, domain_enrichment
from .encoded import EncodedCorpus, load_codes
from .families import FAMILIES, Family, load_family
from .geometry import nearest_blocks
from .interpretability import score_interpretability
from .judge import Judge
from .layout import map_blocks
from .manifolds import find_manifold
from .members import MemberScores, measure_members
from .probing.comparison import compare_probes
from .probing.latching import measure_tilt
from .probing.probe import Probe, load_probe
from .probing.splits import LabelledTokens
from .splitting import Splitting, measure_splitting
from .tokens import BlockTokens, top_tokens
from .toy import toy_codes
from .word_domains import label_domains

__all__ = [
    "FAMILIES",
    "Agreement",
    "BlockTokens",
    "Codes",
    "Curve",
    "Dictionary",
    "EncodedCorpus",
    "Family",
    "Judge",
    "LabelledTokens",
    "MemberScores",
    "Probe",
    "Splitting",
    "cluster",
    "compare_dictionaries",
    "compare_probes",
    "describe_blocks",
    "discover_manifolds",
    "document_domains",
    "domain_enrichment",
    "find_manifold",
    "judge_families",
    "label_domains",
    "load_codes",
    "load_dictionary",
    "load_family",
    "load_probe",
    "map_blocks",
    "measure_members",
    "measure_splitting",
    "measure_tilt",
    "nearest_blocks",
    "score_interpretability",
    "top_tokens",
    "toy_codes",
]
