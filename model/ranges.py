"""Sets of whole numbers, such as ports, kept as intervals."""

from collections.abc import Iterable, Iterator

from evenhand.model.errors import invalid, quoted

MAX_BOUND = 2**64 - 1


class Ranges:
    """Sorted inclusive intervals; overlapping and touching ones are merged."""

    __slots__ = ("_spans",)

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        merged: list[tuple[int, int]] = []
        for first, last in sorted(spans):
            if first < 0 or last > MAX_BOUND:
                raise invalid(
                    "", f"{quoted(last if first >= 0 else first)} is not from 0 to the maximum of {MAX_BOUND}"
                )
            if first > last:
                raise invalid("", f"the range {first}-{last} ends before it starts")
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            else:
                merged.append((first, last))
        self._spans = tuple(merged)

    @property
    def spans(self) -> tuple[tuple[int, int], ...]:
        return self._spans

    @property
    def size(self) -> int:
        return sum(last - first + 1 for first, last in self._spans)

    def lowest(self, count: int) -> "Ranges":
        """The `count` smallest members, or all if there are fewer."""
        taken = []
        for first, last in self._spans:
            if count <= 0:
                break
            taken.append((first, min(last, first + count - 1)))
            count -= last - first + 1
        return Ranges(taken)

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges(self._spans + other._spans)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - (self - other)

    def __sub__(self, other: "Ranges") -> "Ranges":
        kept = []
        holes = iter(other._spans)
        hole = next(holes, None)
        for first, last in self._spans:
            while hole is not None and hole[0] <= last:
                if hole[0] > first:
                    kept.append((first, hole[0] - 1))
                first = max(first, hole[1] + 1)
                if hole[1] > last:
                    break
                hole = next(holes, None)
            if first <= last:
                kept.append((first, last))
        return Ranges(kept)

    def __le__(self, other: "Ranges") -> bool:
        return self._spans == other._spans or not self - other

    def __iter__(self) -> Iterator[int]:
        for first, last in self._spans:
            yield from range(first, last + 1)

    def __bool__(self) -> bool:
        return bool(self._spans)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self._spans == other._spans

    def __hash__(self) -> int:
        return hash(self._spans)

    def __str__(self) -> str:
        return "[" + ",".join(f"{first}-{last}" for first, last in self._spans) + "]"

    def __repr__(self) -> str:
        return f"Ranges({list(self._spans)})"
