"""Studies dictionaries and their codes, with no JAX. Arrays go in, and plain results come out."""

from bsf_jax.analysis.curves import Curve
from bsf_jax.analysis.descriptions import describe_blocks
from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.discovery import discover_manifolds, judge_families
from bsf_jax.analysis.domains import cluster, document_domains, domain_enrichment, map_blocks
from bsf_jax.analysis.encoded import Encoded, load_codes
from bsf_jax.analysis.families import FAMILIES, Family, load_family
from bsf_jax.analysis.geometry import nearest_blocks
from bsf_jax.analysis.judge import Judge
from bsf_jax.analysis.manifolds import find_manifold
from bsf_jax.analysis.probing.comparison import compare_probes
from bsf_jax.analysis.probing.latching import measure_tilt
from bsf_jax.analysis.probing.probe import Probe, load_probe
from bsf_jax.analysis.probing.sides import LabelledTokens
from bsf_jax.analysis.tokens import BlockTokens, top_tokens
from bsf_jax.formats.codes import Codes

__all__ = [
    "FAMILIES",
    "BlockTokens",
    "Codes",
    "Curve",
    "Dictionary",
    "Encoded",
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
]
