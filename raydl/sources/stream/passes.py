"""Plans what one lane of a stream of files reads in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.randomness import key
from raydl.sources.stream.layout import Layout
from raydl.streams.base import LaneSpec, thinning_of
from raydl.streams.history import Era, Fork
from raydl.streams.stages.files import FilePass, Pick, Portion


class _Hand(NamedTuple):
    """A lane's portions. The last of them are these `numbers` of a layout, from their start."""

    portions: list[Portion]
    layout: Layout
    numbers: Sequence[int]


def plan_pass(all_files: Layout, lane: LaneSpec, number: int) -> FilePass:
    """All the lanes of a reader need the same deal, so its context remembers that."""
    overlaps = all_files.dealer.overlap
    root = lane if overlaps else lane.root
    layout, groups = layout_for(all_files, root, lane.past.era_of(number))
    share = root.share(groups)
    seed = key("deal", lane.seed, lane.epoch, number)

    def deal() -> list[list[int]]:
        group_widths = np.reshape(root.widths, (groups, -1)).sum(axis=1).tolist()
        return layout.dealer.deal(group_widths, seed)

    numbers = [0]  # A small file has many passes, and they need no dealing.
    if groups > 1 or len(layout.files) > 1:
        numbers = lane.context.remembered((layout, groups, root.widths, seed), deal)[share.group]
    picks = (Pick(share.part, share.parts),) if lane.is_nested else ()
    hand = _hand_of(layout, numbers, root.thinning, number, picks)
    for fork in () if overlaps else lane.past.forks:
        hand = _forked(hand, fork, lane.past.passes_before + number, seed)
    # Lanes that overlap read the same rows, which should not get the same random values.
    own = lane.number if overlaps else ""
    return FilePass(hand.portions, key("rows", lane.seed, lane.epoch, number, own))


def layout_for(all_files: Layout, lane: LaneSpec, era: Era | None) -> tuple[Layout, int]:
    """Returns what is dealt, and to how many groups of lanes."""
    lanes = len(lane.widths)

    def find() -> tuple[Layout, int]:
        layout = all_files.alone(era.files) if era else all_files
        if lane.order_version > 1:
            layout = layout.for_lanes(lanes)
        return layout, layout.dealer.groups(lanes) if lane.is_nested else lanes

    name = (all_files, era, lanes, lane.order_version, lane.is_nested)
    return lane.context.remembered(name, find)


def _hand_of(
    layout: Layout, numbers: Sequence[int], thinning: int, turn: int, picks: tuple[Pick, ...]
) -> _Hand:
    portions = [
        Portion(layout.stretch(number), thinning, turn + place, picks)
        for place, number in enumerate(numbers)
    ]
    return _Hand(portions, layout, numbers)


def _forked(hand: _Hand, fork: Fork, pass_number: int, seed: int) -> _Hand:
    """Returns one child's part. The stretch that the lane was in has its rows divided."""
    mark = fork.mark
    if pass_number < mark.pass_number:
        return _Hand([], hand.layout, numbers=()) if fork.child else hand
    begun = 0
    kept: list[Portion] = []
    if pass_number == mark.pass_number:
        begun = mark.place + 1
        kept = [] if fork.child else hand.portions[: mark.place]
        kept += [_divided(each, fork, mark.block) for each in hand.portions[mark.place : begun]]

    # These are read alike by other lanes, or were begun before an earlier fork.
    fixed = len(hand.portions) - len(hand.numbers)
    if any(portion.is_shared for portion in hand.portions[fixed:]):
        fixed = len(hand.portions)
    kept += [_divided(each, fork, from_block=0) for each in hand.portions[begun:fixed]]
    free = hand.portions[max(begun, fixed) :]
    if not free:
        return _Hand(kept, hand.layout, numbers=())

    layout = hand.layout.take(np.array(hand.numbers[-len(free) :])).cut_for(fork.children)
    groups = layout.dealer.groups(fork.children)
    parts = fork.children // groups
    group, part = divmod(fork.child, parts)
    numbers = layout.dealer.deal([1] * groups, key(seed, fork.lanes))[group]
    picks = (*free[0].picks, Pick(part, parts))
    own = _hand_of(layout, numbers, thinning_of(fork.lanes), pass_number, picks)
    return own._replace(portions=kept + own.portions)


def _divided(portion: Portion, fork: Fork, from_block: int) -> Portion:
    return portion._replace(
        picks=(*portion.picks, Pick(fork.child, fork.children, from_block)),
        first_block=max(portion.first_block, from_block if fork.child else 0),
    )
