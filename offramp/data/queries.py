"""A reranker's data: from rows of one query and one document to whole requests."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from offramp.data.row import Row
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Query, parse_input, top_k_in

Members = list[tuple[int, Row]]  # pairs, with their places in the file


def queries(pairs: Iterable[Row]) -> Iterator[Row]:
    """A query's candidates are the rows with its text and group, wherever they stand."""
    for members in _gathered(pairs):
        row = _query(members, [pair.input.text_pair for _, pair in members])
        top_k = top_k_in(members[0][1].top_k, row.where)
        row = replace(row, input=row.input._replace(top_k=top_k), padding=members[0][1].padding)
        yield replace(row, members=tuple((place, pair.id) for place, pair in members))


def requests(pairs: Iterable[Row]) -> list[Row]:
    """The same as a sample of traffic, in which a query that was asked three times is three draws.

    Where the requests for a query cannot be told apart, it is one row that is marked `merged`.
    """
    gathered = _gathered(pairs)
    longer = [members for members in gathered if len(members) > 1]
    is_a_log = 2 * sum(map(_stand_together, longer)) > len(longer)
    return [row for members in gathered for row in _requests(members, is_a_log)]


def _gathered(pairs: Iterable[Row]) -> list[Members]:
    gathered: dict[tuple[str | None, ...], Members] = defaultdict(list)
    for place, row in enumerate(pairs):
        gathered[row.group, row.input.text, row.where if row.listed else None].append((place, row))
    return list(gathered.values())


def _requests(members: Members, is_a_log: bool) -> list[Row]:
    """In a log, a request's rows stand together, so a query in two places was asked twice."""
    first, documents = members[0][1], [pair.input.text_pair for _, pair in members]
    if first.listed:
        return [_query(members, documents)]
    counts, merged_key = Counter(documents), Query(first.input.text, tuple(documents)).key
    times = math.gcd(*counts.values())
    each_time = [document for document, count in counts.items() for _ in range(count // times)]
    repeated = sum(count > times for count in counts.values())  # one may be a stray duplicate
    scattered = is_a_log and times == 1 and first.group is None and not _stand_together(members)
    if repeated > 1 or scattered:
        return [replace(_query(members, list(counts)), merged=True, merged_key=merged_key)]
    return [replace(_query(members, each_time), merged_key=merged_key) for _ in range(times)]


def _stand_together(members: Members) -> bool:
    return members[-1][0] - members[0][0] < len(members)


def _query(members: Members, documents: Sequence[str]) -> Row:
    _, first = members[0]
    asked = parse_input((first.input.text, documents), Kind.QUERIES, first.where)
    labels = {pair.input.text_pair: pair.label for _, pair in reversed(members)}
    return Row(asked, first.where, tuple(labels[each] for each in documents), first.group)
