"""The bijector in a checkpoint. The stored names are part of the format."""

from typing import Any

from jaxsample.chains.checkpoint import Arrays
from jaxsample.chains.checkpoint.formats import read_fields, write_fields
from jaxsample.posterior.reparameterization.bijector import Bijector
from jaxsample.posterior.reparameterization.hierarchy import Hierarchy, HierarchyMap, Sites
from jaxsample.posterior.reparameterization.tails import TailMap

_STORED_NAMES: dict[Any, dict[str, str]] = {
    Hierarchy: {
        "rounds": "hierarchy_rounds",
        "ancestors": "hierarchy_ancestors",
        "locations": "hierarchy_locations",
        "groups": "hierarchy_groups",
        "colors": "hierarchy_colors",
        "global_indices": "hierarchy_global_indices",
        "local_indices": "hierarchy_local_indices",
        "is_multiplier": "hierarchy_is_multiplier",
        "selected_leaves": "hierarchy_selected_leaves",
        "num_probes": "hierarchy_num_probes",
    },
    Sites: {
        "precisions": "sites_precisions",
        "shifts": "sites_shifts",
        "couplings": "sites_couplings",
        "slopes": "sites_slopes",
        "anchor": "sites_anchor",
        "local_rates": "sites_local_rates",
        "local_anchor": "sites_local_anchor",
        "is_enabled": "sites_is_enabled",
    },
    TailMap: {
        "centers": "tails_centers",
        "scales": "tails_scales",
        "is_heavy": "tails_is_heavy",
        "update_count": "tails_update_count",
    },
}


def serialize_bijector(bijector: Bijector | None) -> Arrays:
    effects, tails = bijector or Bijector()
    arrays: Arrays = {}
    for record in filter(None, (*(effects or ()), tails)):
        arrays |= write_fields(record, _STORED_NAMES[type(record)])
    return arrays


def deserialize_bijector(saved: Arrays) -> Bijector | None:
    hierarchy, sites, tails = (read_fields(saved, names) for names in _STORED_NAMES.values())
    effects = None
    if hierarchy:
        hierarchy["selected_leaves"] = tuple(hierarchy["selected_leaves"].tolist())
        hierarchy.setdefault("locations", None)
        hierarchy["num_probes"] = int(hierarchy["num_probes"])
        effects = HierarchyMap(Hierarchy(**hierarchy), Sites(**sites))
    return Bijector(effects, TailMap(**tails) if tails else None) if effects or tails else None
