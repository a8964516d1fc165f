"""Sets of whole numbers, such as ports, kept as intervals."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from evenhand.model.errors import invalid, quoted

MAX_BOUND = 2**64 - 1

_FIRST, _LAST = itemgetter(0), itemgetter(1)


class Ranges:
    """Sorted inclusive intervals; overlapping and touching ones are merged.

    Operations bisect, so that taking one port from thousands of spans does not walk through them all.
    """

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
        many, few = (self, other) if len(self._spans) >= len(other._spans) else (other, self)
        spans = list(many._spans)
        for first, last in few._spans:
            start, end = _meeting(spans, first - 1, last + 1)
            if start < end:
                first, last = min(first, spans[start][0]), max(last, spans[end - 1][1])
            spans[start:end] = [(first, last)]
        return _of_merged(spans)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - (self - other)

    def __sub__(self, other: "Ranges") -> "Ranges":
        if not self._spans or not other._spans:
            return self
        spans = list(self._spans)
        for first, last in other._spans[slice(*_meeting(other._spans, spans[0][0], spans[-1][1]))]:
            start, end = _meeting(spans, first, last)
            if start < end:
                ends = ((spans[start][0], first - 1), (last + 1, spans[end - 1][1]))
                spans[start:end] = [span for span in ends if span[0] <= span[1]]
        return _of_merged(spans)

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


def _meeting(spans: Sequence[tuple[int, int]], first: int, last: int) -> tuple[int, int]:
    """The slice of `spans` that has any number from `first` to `last`."""
    return bisect_left(spans, first, key=_LAST), bisect_right(spans, last, key=_FIRST)


def _of_merged(spans: list[tuple[int, int]]) -> Ranges:
    ranges = object.__new__(Ranges)
    ranges._spans = tuple(spans)
    return ranges
