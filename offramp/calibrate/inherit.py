"""What a command takes over from a bundle's newest certificate: every term of its promise."""

from collections.abc import Mapping
from typing import Any

from offramp.calibrate.settings import Settings
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.losses.table import certified_name

# Those that a certificate holds under their options' names.
TERMS = {
    *("tolerance", "confidence", "method", "conditional", "consistency"),
    *("margin", "thresholds", "labels", "hypothesis", "min_cosine"),
}
# Naming one of these losses gives up the terms beside it.
DROPPED_BY_LOSS = {
    "label": ("thresholds", "margin"),
    "label_set": ("thresholds", "margin"),
    "scores": ("thresholds",),
    "order": ("top_k",),
}
PROMISED_FIELDS = ("group", "label", "references")


def settings_for(
    bundle: AnyBundle, options: Mapping[str, Any], columns: Mapping[str, str]
) -> Settings:
    """The settings of a recalibration. A term that the user leaves out stays as last certified."""
    last, task = newest(bundle), bundle.info.task
    kept = inherited(last, task, options) if last else {}
    read = last_columns(bundle) | promised(columns)
    try:
        return Settings.of(options, kept | {"columns": read}).for_task(task)
    except OfframpError as error:
        flags = ("--" + x.replace("_", "-").removesuffix("s") for x in kept if kept[x])
        if flag := next((each for each in flags if str(error).startswith(each)), None):
            raise OfframpError(f"{error} ({flag} stays as last certified)") from None
        raise


def newest(bundle: AnyBundle) -> Certificate | None:
    """The certificate of the latest calibration, on any backend and machine."""
    target = bundle.newest_target
    return bundle.certificate(target.certificate) if target else None


def inherited(last: Certificate, task: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The terms of `last` that `options` neither replace nor give up."""
    terms = last.model_dump(include=TERMS, exclude_none=True)
    terms["per_class"] = bool(last.by_class)
    terms |= last.asked.model_dump(exclude={"columns"})
    if last.worst_in_group:
        terms["group_loss"] = "worst"
    if "distance" not in options:
        terms["distance"] = certified_name(task, last)
    loss = options.get("distance")
    dropped = DROPPED_BY_LOSS.get(loss, ()) if isinstance(loss, str) else ()
    return {name: x for name, x in terms.items() if name not in (*options, *dropped)}


def last_columns(bundle: AnyBundle) -> dict[str, str]:
    """The columns from which the newest calibration read groups, labels and references."""
    last = newest(bundle)
    return promised(last.asked.columns) if last else {}


def promised(columns: Mapping[str, str]) -> dict[str, str]:
    """Keeps the columns that a promise depends on."""
    return {field: columns[field] for field in PROMISED_FIELDS if field in columns}


def require_groups(bundle: AnyBundle, grouped: bool, columns: Mapping[str, str]) -> None:
    """Refuse rows with no groups after a promise about groups, unless the user waives them."""
    last = newest(bundle)
    if last and last.grouped and not grouped and columns.get("group") != "":
        name = last_columns(bundle).get("group")
        raise OfframpError(
            "this bundle was certified on groups of rows"
            + (f", by the column {name!r}" if name else "")
            + ", and the rows to calibrate on have none; name their column with --column "
            "group=NAME or, if every row is independent of the others, pass --column group="
        )
