"""What the engine needs to know about a source's rows before it reads any.

The facts are one record so that a wrapper cannot forget one: it passes the record on whole, with
`dataclasses.replace` for what it changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydl.core.columns import Row


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Describes the rows of a source, or of the files of one format."""

    # The fields and their types.
    conflict: str | None = None  # How the stored types disagree. A transform may reconcile them.
    untyped_values: bool = False  # No schema fixes the types: each value has its own, as in JSON.
    fields_may_differ: bool = False  # Nothing makes all rows have the same fields.
    missing_is_null: bool = False  # A field that a row lacks is a null, as in JSON Lines.
    varied_rows: tuple[Row, ...] = ()  # Untyped rows that show the known ways in which rows differ.
    integer_fields: tuple[str, ...] = ()  # Untyped fields that have held only integers so far.
    has_domains: bool = False  # The last field is `domain`, which a `Mix` or `Concat` added.
    listed_fields: tuple[str, ...] = ()  # A batch lists each row's value of these as it is.
    can_be_as_returned: bool = False  # The source heeds `ReadContext.as_returned`.
    video_fields: tuple[str, ...] = ()  # The source decodes these from videos, in some rows.
    clip_fields: tuple[str, ...] = ()  # In all rows, a window of these can stay a lazy clip.

    # How the rows are stored.
    row_noun: str = "sample"  # What the number in an error message counts, such as "line".
    is_chunked: bool = False  # One row costs as much to read as its whole chunk.
    decoded_bytes: int = 0  # The size of all those chunks once they are decoded, if it is known.
    chunks_in_a_run: int = 1  # Neighbouring chunks share rows, so a shuffle keeps so many together.
    is_sequential: bool = False  # A row is cheap only for the reader that read the one before.
    has_random_gaps: bool = False  # A `split` has taken single rows out from between the others.
    is_fixed_by_files: bool = False  # A row stays the same for as long as its files do.

    @classmethod
    def joined(cls, parts: Sequence[Traits]) -> Traits:
        """Describes a source that has the rows of all the parts."""
        conflicts = [part.conflict for part in parts if part.conflict]
        nouns = {part.row_noun for part in parts}
        return cls(
            conflict=next(iter(conflicts), None),
            untyped_values=any(part.untyped_values for part in parts),
            # It makes a row with fewer fields a bad one, which would be wrong for any other part.
            fields_may_differ=all(part.fields_may_differ for part in parts),
            missing_is_null=any(part.missing_is_null for part in parts),
            varied_rows=tuple(row for part in parts for row in part.varied_rows),
            integer_fields=tuple(
                name
                for name in parts[0].integer_fields
                if all(name in part.integer_fields for part in parts)
            ),
            has_domains=all(part.has_domains for part in parts),
            listed_fields=tuple({name: None for part in parts for name in part.listed_fields}),
            can_be_as_returned=all(part.can_be_as_returned for part in parts),
            video_fields=tuple({name: None for part in parts for name in part.video_fields}),
            clip_fields=tuple(
                name
                for name in parts[0].clip_fields
                if all(name in part.clip_fields for part in parts)
            ),
            row_noun=nouns.pop() if len(nouns) == 1 else cls.row_noun,
            is_chunked=any(part.is_chunked for part in parts),
            decoded_bytes=sum(part.decoded_bytes for part in parts),
            chunks_in_a_run=max(part.chunks_in_a_run for part in parts),
            is_sequential=any(part.is_sequential for part in parts),
            has_random_gaps=any(part.has_random_gaps for part in parts),
            is_fixed_by_files=all(part.is_fixed_by_files for part in parts),
        )
