"""Brings what earlier releases stored up to today's form, in memory. The files themselves are never changed.

Every release so far wrote format 1, and later ones added keys to it, which the functions here fill in. Older rows also
lack a `source`, and their fingerprints were made in other ways. Those need no migration, since fingerprints that
differ prove a change only within one build, and otherwise the stored trials are repeated.
"""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from c2st_jax import problems
from c2st_jax.core.archives import check_version
from c2st_jax.studies.storage.encoding import Json, encode_array

FORMAT_VERSION = 1
# Today's name for a null, by the method's default null and the old name.
_NULL_SYNONYMS = {
    ("exact", "auto"): "exact",
    ("exact", "asymptotic"): "gaussian",
    ("permutation", "auto"): "permutation",
}


def upgraded_header(header: Json, path: Path) -> Json:
    """A study that 0.2 or 0.1 saved does not mark its null problems. A label or a sweep shows some of them."""
    check_version(header["version"], FORMAT_VERSION, path)
    if "nulls" in header:
        return header
    nulls = np.zeros(len(header["details"]), bool)
    for column in header["settings"]:
        if column["name"] == "problem":
            nulls |= [label in ("GaussianNull", "AwkwardNull") for label in column["values"]]
        elif str(column["name"]).rpartition(".")[2] == "pooled":
            nulls |= [pooled is True for pooled in column["values"]]
    return header | {"nulls": nulls.tolist()}


def absent_arrays(members: Collection[str], rows: int) -> dict[str, np.ndarray]:
    """A study that 0.1 saved has no times among the members of its archive, so they are NaN."""
    times = "seconds_per_trial", "compile_seconds"
    return {name: np.full(rows, np.nan) for name in times if f"{name}.npy" not in members}


def upgraded_plan(plan: Json, folder: Path) -> Json:
    """A checkpoint of 0.2 or 0.1 does not mark its null problems, but it describes them."""
    check_version(plan["version"], FORMAT_VERSION, folder)
    if "nulls" in plan["study"]:
        return plan
    nulls = [_describes_a_null(plan["descriptions"][row["problem"]]) for row in plan["rows"]]
    return plan | {"study": plan["study"] | {"nulls": nulls}}


def _describes_a_null(description: Json) -> bool:
    """A built-in problem is rebuilt and asked. Any other is null only if it is pooled."""
    name, fields = description.get("type"), description.get("fields", {})
    # Rebuilding fails for a user's class of the same name, and for a sampler, whose params are spread out.
    with contextlib.suppress(TypeError, ValueError):
        if name in problems.__all__:
            return getattr(problems, name)(**fields).is_null
    return fields.get("pooled") is True


def upgraded_chunk(record: Json) -> Json:
    """A chunk of 0.1 has no times and no error."""
    if "seconds" not in record:
        unknown = encode_array(np.full(record["trial"]["shape"], np.nan, np.float32))
        record = record | {"seconds": unknown, "compile_seconds": 0.0}
    return {"error": None} | record


def with_todays_fields(description: Json, defaults: Mapping[str, Json]) -> Json:
    """Give a stored description the fields that its class has today. `defaults` are those fields, by class name."""
    if isinstance(description, list):
        return [with_todays_fields(item, defaults) for item in description]
    if not isinstance(description, dict) or "type" not in description:
        return description
    fields = {name: with_todays_fields(value, defaults) for name, value in description["fields"].items()}
    today = defaults.get(description["type"])
    if today is not None and "null" in fields:
        # Up to 0.2, some nulls had two names, and tests with only one null had the field too.
        null = fields.pop("null")
        if "null" in today:
            fields["null"] = _NULL_SYNONYMS.get((today["null"], null), null)
    return description | {"fields": (today or {}) | fields}
