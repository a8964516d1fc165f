"""Values as people read them."""

from collections.abc import Mapping

from evenhand.model.amounts import display_order, format_amount

_SIZES = (("Ti", 2**20), ("Gi", 2**10))
_DURATIONS = (("d", 86400), ("h", 3600), ("m", 60))
_SINGULAR = {"cpus": "cpu", "gpus": "gpu", "ports": "port"}


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def many(count: int, noun: str) -> str:
    """`counted`, with thousands separators."""
    return counted(count, noun) if count == 1 else f"{count:,} {noun}s"


def short_amount(name: str, thousandths: int) -> str:
    """Sizes are rounded to a tenth of their unit; other amounts are exact."""
    if name not in ("mem", "disk") or not thousandths:
        return format_amount(thousandths)
    for unit, mebibytes in _SIZES:
        if thousandths >= mebibytes * 1000:
            return f"{thousandths / mebibytes / 1000:.1f}".removesuffix(".0") + unit
    return f"{format_amount(round(thousandths, -2) or thousandths)}Mi"


def percent(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def duration(seconds: float) -> str:
    for unit, length in _DURATIONS:
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0.0, seconds):.0f}s"


def span(seconds: float) -> str:
    """Finer than `duration`, for comparing two."""
    for unit, length in _DURATIONS:
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f}".removesuffix(".0") + unit
    return f"{seconds:.0f}s"


def amount_of(name: str, thousandths: int) -> str:
    return f"{short_amount(name, thousandths)} {_SINGULAR.get(name, name) if thousandths == 1000 else name}"


def amounts_in_words(amounts: Mapping[str, int]) -> str:
    """Such as "2 cpus, 1Gi mem and 1 gpu"."""
    *others, last = [amount_of(name, amounts[name]) for name in sorted(amounts, key=display_order)] or ["nothing"]
    return f"{', '.join(others)} and {last}" if others else last
