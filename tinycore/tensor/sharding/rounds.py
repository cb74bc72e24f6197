"""Takes a SINK on several devices; leaves rounds: transfers, then every device's steps.

A device's whole graph is scheduled at once, with what it receives as inputs and what it sends as
results, so fusion works as on one device. Each step then goes in the first round that it can.
Where devices copy in the background, a large transfer leaves as soon as its source is computed.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tinycore.backend.contract import CopiesInBackground
from tinycore.ir.graph import toposort
from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp
from tinycore.runtime.command_list import CommandList
from tinycore.runtime.group_commands import Action, GroupCommands, PartSlot
from tinycore.runtime.placement import Layout
from tinycore.runtime.selection import open_device
from tinycore.schedule.commands import Move, Step, renumbered
from tinycore.schedule.fusion import stored_as
from tinycore.schedule.pipeline import make_schedule
from tinycore.schedule.tasks import nbytes
from tinycore.tensor.sharding.collectives import Exchange, Transfer
from tinycore.tensor.sharding.partition import Partition

_Work = tuple[Sequence[Step] | None, list[PartSlot]]
"""Steps on one device, or else a transfer; and the slots that are used."""

EARLY_BYTES = 32 * 1024  # a smaller transfer is not worth cutting a command list in two


def _arrivals(results: Iterable[UOp], transfers: Mapping[UOp, Transfer]) -> dict[UOp, int]:
    """The round of each transfer that `results` need."""

    def sources(node: UOp) -> Sequence[UOp]:
        return (transfers[node].node,) if node in transfers else node.src

    rounds: dict[UOp, int] = {}
    for node in toposort(results, sources):
        rounds[node] = max([rounds[x] for x in sources(node)], default=0) + (node in transfers)
    return {node: number for node, number in rounds.items() if node in transfers}


def _by_round(
    steps: Sequence[Step], arrivals: Mapping[int, int], sizes: dict[int, int], first_free: int
) -> dict[int, list[Step]]:
    """`arrivals` has the round of each slot that is received. Slots may be added to `sizes`."""
    written, readers = dict(arrivals), defaultdict[int, list[int]](list)
    placed: list[tuple[int, Step]] = []
    unused = itertools.count(first_free)
    for step in steps:
        target, number = step.buffers[0], max(written.get(slot, 0) for slot in step.buffers)
        # A write cannot wait for readers in later rounds, which may need it. They get a copy.
        if late := [i for i in readers.pop(target, ()) if placed[i][0] > number]:
            sizes[copy := next(unused)] = sizes[target]
            placed.append((number, Move((copy, target), sizes[copy])))
            for i in late:
                slots = [copy if slot == target else slot for slot in placed[i][1].buffers]
                placed[i] = placed[i][0], placed[i][1]._replace(buffers=tuple(slots))
        for slot in step.buffers[1:]:
            readers[slot].append(len(placed))
        written[target] = number
        placed.append((number, step))
    rounds = defaultdict[int, list[Step]](list)
    for number, step in placed:
        rounds[number].append(step)
    return rounds


class _Member:
    """One device's share of the work."""

    def __init__(self, name: str, results: Mapping[int, UOp]) -> None:
        self.name, self.results = name, dict(results)
        self.sizes = {slot: nbytes(node) for slot, node in results.items()}
        self.arrivals: dict[int, int] = {}
        self._sent: dict[UOp, int] = {}

    def slot_to_send(self, node: UOp, unused: int) -> int:
        node = stored_as(node)
        if node.op is Ops.PARAM and node.arg[0] not in self.results:
            return node.arg[0]
        if node not in self._sent:
            self._sent[node], self.results[unused], self.sizes[unused] = unused, node, nbytes(node)
        return self._sent[node]

    def schedule(self, wanted: Sequence[UOp], slot_count: int, variables: Sequence[UOp]) -> None:
        sink = UOp(Ops.SINK, src=(*self.results.values(), *wanted), arg=tuple(self.results))
        target = open_device(self.name).compiler.target
        steps, temporaries, self.byproducts = make_schedule(sink, target, slot_count, variables)
        self.sizes |= temporaries
        first_free = max([slot_count, *self.sizes]) + 1
        self.rounds = _by_round(steps, self.arrivals, self.sizes, first_free)


def _in_order(
    members: Sequence[_Member], transfers: Mapping[tuple[PartSlot, PartSlot], int]
) -> list[_Work]:
    """`transfers` has the round of each destination and source."""
    overlaps = [isinstance(open_device(x.name), CopiesInBackground) for x in members]
    early = {
        sent
        for (i, slot), sent in transfers
        if overlaps[i] and members[i].sizes[slot] >= EARLY_BYTES
    }
    # Sorted by round, by piece of a round, and then with a piece's transfers after all its steps.
    timed: list[tuple[tuple[int, int, int], _Work]] = []
    leaves_at: dict[PartSlot, tuple[int, int, int]] = {}
    for i, member in enumerate(members):
        rounds = sorted(member.rounds.items())
        last = {x.buffers[0]: (n, end) for n, steps in rounds for end, x in enumerate(steps, 1)}
        cuts = {place: slot for slot, place in last.items() if (i, slot) in early}
        for number, steps in rounds:
            ends = sorted({0, len(steps), *(end for n, end in cuts if n == number)})
            for piece, (start, end) in enumerate(itertools.pairwise(ends)):
                used = dict.fromkeys((i, x) for step in steps[start:end] for x in step.buffers)
                timed.append(((number, piece, 0), (steps[start:end], list(used))))
                if (number, end) in cuts:
                    leaves_at[i, cuts[number, end]] = number, piece, 1
    for slots, number in transfers.items():
        timed.append((leaves_at.get(slots[1], (number, -1, 0)), (None, list(slots))))
    return [work for _, work in sorted(timed, key=lambda item: item[0])]


def _actions(
    work: Sequence[_Work], members: Sequence[_Member], given: set[PartSlot]
) -> list[Action]:
    """A slot that only one command list uses is its temporary. Others live from use to last use."""
    users = Counter(slot for _, slots in work for slot in slots)
    left, actions = users.copy(), []
    for steps, used in work:
        slots, commands = [x for x in used if x in given or users[x] > 1], None
        member = members[used[0][0]]
        if steps is None:
            slots = used
        else:
            numbers = {slot: i for i, (_, slot) in enumerate(dict.fromkeys(slots + used))}
            own = {i: member.sizes[slot] for slot, i in numbers.items() if i >= len(slots)}
            steps = [renumbered(step, numbers.__getitem__) for step in steps]
            commands = CommandList(member.name, steps, len(slots), own)
        passing = [slot for slot in slots if slot not in given]
        new = [(i, slot) for i, slot in passing if left[i, slot] == users[i, slot]]
        left.subtract(passing)
        allocates = [((i, slot), members[i].name, members[i].sizes[slot]) for i, slot in new]
        actions.append(Action(commands, slots, allocates, [x for x in passing if not left[x]]))
    return actions


def schedule_on_group(
    sink: UOp,
    devices: Sequence[str],
    inputs: Sequence[Layout],
    slot_count: int,
    variables: Sequence[UOp],
) -> tuple[GroupCommands, list[int]]:
    """As `make_schedule`. The list says which of the SINK's further sources are kept as well."""
    exchange = Exchange(len(devices), slot_count)
    partition, layouts = Partition(sink, inputs, exchange), dict(enumerate(inputs))
    results = {}
    for node, slot in zip(sink.src, sink.arg):
        results[slot], layouts[slot] = partition.result(node, slot)
    members = [
        _Member(name, {slot: parts[i] for slot, parts in results.items()})
        for i, name in enumerate(devices)
    ]

    transfers: dict[tuple[PartSlot, PartSlot], int] = {}
    unused = itertools.count(exchange.next_slot)
    for arrived, number in _arrivals(
        itertools.chain(*results.values()), exchange.transfers
    ).items():
        (node, origin, destination), slot = exchange.transfers[arrived], arrived.arg[0]
        members[destination].arrivals[slot] = number
        members[destination].sizes[slot] = nbytes(arrived)
        sent = members[origin].slot_to_send(node, next(unused))
        transfers[(destination, slot), (origin, sent)] = number

    further = [(node, partition.layouts[node]) for node in sink.src[len(sink.arg) :]]
    wanted = {i: request for i, request in enumerate(further) if request in partition.parts}
    first_temporary = next(unused)
    for i, member in enumerate(members):
        member.schedule(
            [partition.parts[x][i] for x in wanted.values()], first_temporary, variables
        )

    given = [[(i, slot) for i in exchange.devices] for slot in range(slot_count)]
    kept = []
    for number, *slots in zip(wanted, *(member.byproducts for member in members)):
        if None not in slots:
            layouts[len(given)] = wanted[number][1]
            given.append(list(enumerate(slots)))
            kept.append(number)
    actions = _actions(_in_order(members, transfers), members, set(itertools.chain(*given)))
    return GroupCommands(actions, given, [layouts[slot] for slot in range(len(given))]), kept
