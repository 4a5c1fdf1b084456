from .blocks.tokens import BlockTokens, top_tokens
from .descriptions.describing import describe_blocks
from .descriptions.interpretability import score_interpretability
from .descriptions.judge import Judge
from .descriptions.word_domains import label_domains
from .dictionary import Codes, Dictionary, load_dictionary
from .encoded import EncodedCorpus, load_codes
from .geometry import nearest_blocks
from .manifolds.curves import Curve
from .manifolds.discovery import discover_manifolds, judge_families
from .manifolds.families import FAMILIES, Family, load_family
from .manifolds.search import find_manifold
from .measures.agreement import Agreement, compare_dictionaries
from .measures.domains import cluster, document_domains, domain_enrichment
from .measures.layout import map_blocks
from .measures.members import MemberScores, measure_members
from .measures.splitting import Splitting, measure_splitting
from .probing.comparison import compare_probes
from .probing.latching import measure_tilt
from .probing.probe import Probe, load_probe
from .probing.splits import LabelledTokens
from .toy import toy_codes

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
