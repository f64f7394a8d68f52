"""Who gets which slots: a pure function from claims and nodes to grants.

Slots are handed out one at a time, each to the job that is first by priority, then by its owner's
share, then by its own. If there is no room, that job takes slots from jobs that come after it:

- from those of a lower priority;
- from those that are left with more than it had;
- in turns, from those that are left with as much as it had.

The room that a job waits for is kept from those after it, so small jobs cannot starve a wide one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from orchestrator.cluster.resources import WHOLE_CARD, Node, Shape
from orchestrator.control.queueing.claims import EVERYTHING, MOST_PENDING, Claim, Grant, HeldSlot
from orchestrator.control.queueing.room import Room, Spot

SHORTEST_TURN, LONGEST_TURN = 10.0, 300.0
_TURN_OF_SERVED = 0.25
"""A job waits for its turn this part of the time that it has run. So short jobs come through at
once, and long ones seldom pay for changing places."""
_MOST_TAKEOVERS = 32
"""The limit for one decision. Jobs start few slots at a time, so more would stand empty."""

_RANK, _SHARE = attrgetter("rank"), attrgetter("share")


def decide(claims: Mapping[str, Claim], nodes: Mapping[str, Node]) -> dict[str, Grant]:
    """Return each job's grant. Claims are keyed by job, and nodes by Ray's id."""
    if len(claims) == 1:
        return dict.fromkeys(claims, EVERYTHING)
    decision = _Decision(claims, nodes)
    decision.hand_out()
    return decision.grants()


@dataclass(eq=False)
class _Slot:
    held: HeldSlot
    share: int
    spots: list[Spot] = field(default_factory=list)


@dataclass(eq=False)
class _Owner:
    """One owner's jobs of one priority."""

    priority: int
    share: int = 0
    wanting: list["_Job"] = field(default_factory=list)
    rank: tuple[float, ...] = ()


class _Job:
    def __init__(self, claim: Claim, owner: _Owner, slot_share: int) -> None:
        self.claim, self.demand, self.owner = claim, claim.demand, owner
        self.slot_share = slot_share
        self.patience = min(self.demand.served * _TURN_OF_SERVED, LONGEST_TURN)
        self._due_in = self.patience - self.demand.unchanged_for
        self.is_due = self._due_in <= 0
        """Whether it may take a turn."""
        self.count = self.share = 0
        """Both include the slots that it is promised, and leave out those that it is to lose."""
        self.rank = (0, self._due_in)
        self.slots: list[_Slot] = []
        """The slots that it holds and keeps so far, in the order in which it would give them up."""
        self.leave: set[int] = set()
        self.new_slots: list[tuple[str, ...]] = []
        """The nodes of each new slot for which the room is free already."""
        self.has_lost = False
        """It then takes no slot until the lost one has gone, or moves could go in a circle."""
        self.waits_for_trials_to_end = False

    def add(self, count: int, share: int) -> None:
        self.count += count
        self.share += share
        self.owner.share += share
        self.rank = (self.share, self._due_in)

    def frees_soon(self) -> bool:
        return self.demand.can_pause or self.slots[0].held.is_idle


_Taken = list[tuple[_Job, _Slot]]


class _Decision:
    def __init__(self, claims: Mapping[str, Claim], nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._cpus = sum(int(node.get("CPU", 0)) for node in nodes.values())
        self._gpus = sum(int(node.get("GPU", 0)) for node in nodes.values())
        self._free_now = Room(nodes)
        self._free_later = Room(nodes)
        """The room that is free once the slots that are taken from their jobs have gone."""
        self._jobs: dict[str, _Job] = {}
        self._wanting: list[_Owner] = []
        self._first_served: _Job | None = None
        self._takeovers = 0
        self._failed_takeovers: set[tuple[Shape, _Owner, bool]] = set()
        """Takeovers that have failed, and so would for a job that comes later."""
        owners: dict[tuple[str, int], _Owner] = {}
        for name, claim in claims.items():
            owner = owners.setdefault((claim.owner, claim.priority), _Owner(claim.priority))
            self._jobs[name] = _Job(claim, owner, self._share_of(claim.demand.shape))
        self._enter_held_slots()
        for job in self._jobs.values():
            self._line_up(job)

    def hand_out(self) -> None:
        while self._wanting:
            owner = min(self._wanting, key=_RANK)
            job = min(owner.wanting, key=_RANK)
            if self._add_slot(job):
                self._line_up(job)
            else:
                owner.wanting.remove(job)
                self._rank(owner)

    def grants(self) -> dict[str, Grant]:
        demands = [job.demand for job in self._jobs.values()]
        kinds = {(d.shape.cpus, d.shape.gpus, d.shape.accelerator) for d in demands}
        # Where all workers are alike any node will do, and Ray also knows what else runs there.
        names_nodes = len(kinds) > 1 and len(self._nodes) > 1
        served = [job.owner.priority for job in self._jobs.values() if job.count]
        grants = {}
        for name, job in self._jobs.items():
            slots = len(job.demand.held) - len(job.leave) + len(job.new_slots)
            placements = tuple(job.new_slots) if names_nodes else ()
            reason = None
            if job.demand.wanted and not slots:
                reason = _reason(job, max(served, default=job.owner.priority))
            if not placements and self._may_ask_autoscaler(job):
                slots += max(0, min(job.demand.wanted - slots, MOST_PENDING))
            grants[name] = Grant(slots, frozenset(job.leave), placements, reason)
        return grants

    def _may_ask_autoscaler(self, job: _Job) -> bool:
        """Its request would also seize any room that comes free, so no other job must be next."""
        return job.demand.can_grow and not job.leave and self._first_served in (None, job)

    def _share_of(self, shape: Shape) -> int:
        """Return the larger of a slot's parts of all CPUs and of all GPUs, as a whole number."""
        of_cpus = shape.cpus * WHOLE_CARD * max(self._gpus, 1)
        of_gpus = round(shape.gpus * WHOLE_CARD) * self._cpus
        return shape.workers * max(of_cpus, of_gpus)

    def _enter_held_slots(self) -> None:
        starting: _Taken = []
        for job in self._jobs.values():
            for held in job.demand.held:
                slot = _Slot(held, self._share_of(held.shape))
                job.slots.append(slot)
                job.add(1, slot.share)
                places = job.claim.places[held.number]
                if held.shape.gpus and any(place.card is None for place in places):
                    starting.append((job, slot))
                else:
                    self._occupy(job, slot)
        for job, slot in starting:  # Their cards are guessed from what the others leave.
            self._occupy(job, slot)
        for job in self._jobs.values():
            job.slots.sort(key=self._order_of_leaving)

    def _occupy(self, job: _Job, slot: _Slot) -> None:
        slot.spots = self._free_now.occupy(slot.held.shape, job.claim.places[slot.held.number])
        self._free_later.take(slot.spots)

    def _order_of_leaving(self, slot: _Slot) -> tuple[object, ...]:
        """Return a key that sorts slots node after node, so that what comes free lies together."""
        held = slot.held
        node = slot.spots[0].node if slot.spots else ""
        free = self._free_now.cpus.get(node, 0)
        return not held.is_leaving, not held.is_idle, -free, node, held.number

    def _line_up(self, job: _Job) -> None:
        """Update the job's position among those that want slots, after its share has changed."""
        owner = job.owner
        is_wanting = job.count < job.demand.wanted
        if is_wanting and job not in owner.wanting:
            owner.wanting.append(job)
        elif not is_wanting and job in owner.wanting:
            owner.wanting.remove(job)
        self._rank(owner)

    def _rank(self, owner: _Owner) -> None:
        if owner.wanting:
            if not owner.rank:
                self._wanting.append(owner)
            first = min(owner.wanting, key=_RANK)
            # A job that is wider than all that its owner holds will take the place of that.
            is_wider = first.is_due and not first.count and first.slot_share > owner.share
            owner.rank = (-owner.priority, 0 if is_wider else owner.share, *first.rank)
        elif owner.rank:
            self._wanting.remove(owner)
            owner.rank = ()

    def _add_slot(self, job: _Job) -> bool:
        shape = job.demand.shape
        if spots := self._free_now.find(shape):
            job.new_slots.append(tuple(spot.node for spot in spots))
        else:
            spots = self._free_later.find(shape) or self._take_over(job)
            if not spots:
                return False
        self._free_now.take(spots)
        self._free_later.take(spots)
        job.add(1, job.slot_share)
        job.is_due = False
        if self._first_served is None:
            self._first_served = job
        return True

    def _take_over(self, job: _Job) -> list[Spot] | None:
        """Make room for one slot at the cost of other jobs, if it may."""
        attempt = (job.demand.shape, job.owner, job.is_due)
        if job.has_lost or self._takeovers == _MOST_TAKEOVERS or attempt in self._failed_takeovers:
            return None
        taken: _Taken = []
        spots = self._take_until_it_fits(job, taken)
        if not spots:
            self._failed_takeovers.add(attempt)
            for holder, slot in reversed(taken):
                self._free_later.take(slot.spots)
                _put_back(holder, slot)
            return None
        self._takeovers += 1
        self._confirm_takeover(job, self._put_back_needless(taken, spots))
        return spots

    def _take_until_it_fits(self, job: _Job, taken: _Taken) -> list[Spot] | None:
        """Take slots until one of the job's fits.

        Once its owner's other jobs have lost slots, it may be able to take more of others.
        """
        while holders := self._holders_for(job):
            for holder in holders:
                while _may_take(job, holder):
                    slot = holder.slots.pop(0)
                    holder.add(-1, -slot.share)
                    self._free_later.give_back(slot.spots)
                    taken.append((holder, slot))
                    if spots := self._free_later.find(job.demand.shape):
                        return spots
        return None

    def _holders_for(self, job: _Job) -> list[_Job]:
        """Return the jobs that it may take a slot from, in order.

        Of a peer's jobs only the largest gives, or the loser would take from that one in turn.
        """
        holding = [holder for holder in self._jobs.values() if holder.slots]
        largest = {holder.owner: holder.share for holder in sorted(holding, key=_SHARE)}
        found = []
        for holder in holding:
            is_peer = holder.owner is not job.owner and holder.owner.priority == job.owner.priority
            if (not is_peer or holder.share == largest[holder.owner]) and _may_take(job, holder):
                found.append(holder)
        return sorted(found, key=_order_of_giving_way)

    def _put_back_needless(self, taken: _Taken, spots: list[Spot]) -> _Taken:
        """Put back the slots that are not in the way of `spots`, and return the others."""
        needed = []
        self._free_later.take(spots)
        for holder, slot in reversed(taken):
            if self._free_later.take_if_free(slot.spots):
                _put_back(holder, slot)
            else:
                needed.append((holder, slot))
        self._free_later.give_back(spots)
        return needed

    def _confirm_takeover(self, job: _Job, taken: _Taken) -> None:
        """No slot is told to leave until all have had their turn, so that none stands empty."""
        all_may_leave = all(_may_leave(job, holder, slot) for holder, slot in taken)
        for holder, slot in taken:
            if all_may_leave:
                holder.leave.add(slot.held.number)
            if not (holder.demand.can_pause or slot.held.is_idle):
                job.waits_for_trials_to_end = True
            holder.has_lost, holder.is_due = True, False
            self._line_up(holder)


def _put_back(holder: _Job, slot: _Slot) -> None:
    holder.slots.insert(0, slot)
    holder.add(1, slot.share)


def _lead_of(holder: _Job, job: _Job) -> int:
    """Return the lead of a job of equal priority: as an owner, or within the same owner."""
    if holder.owner is job.owner:
        return holder.share - job.share
    return holder.owner.share - job.owner.share


def _may_take(job: _Job, holder: _Job) -> bool:
    """Whether `job` may have the next slot of `holder`."""
    if not holder.slots:
        return False
    if holder.owner.priority != job.owner.priority:
        return holder.owner.priority < job.owner.priority
    lead = _lead_of(holder, job) - holder.slots[0].share
    return lead > 0 or (lead == 0 and job.is_due)


def _may_leave(job: _Job, holder: _Job, slot: _Slot) -> bool:
    """Whether a slot that has been taken is to leave now.

    One that is only taken in turn has its own turn first.
    """
    if slot.held.is_leaving or holder.owner.priority < job.owner.priority:
        return True
    return _lead_of(holder, job) > 0 or slot.held.seconds >= max(job.patience, SHORTEST_TURN)


def _order_of_giving_way(holder: _Job) -> tuple[float, ...]:
    first, owner = holder.slots[0].held, holder.owner
    is_slow = not holder.frees_soon()
    return (
        not first.is_leaving,
        is_slow,
        owner.priority,
        -owner.share,
        -holder.share,
        -first.seconds,
    )


def _reason(job: _Job, highest_served: int) -> str:
    if job.waits_for_trials_to_end:
        why = "trials of other jobs cannot pause, and run to their end first"
    elif job.count:
        why = "other jobs are about to give way"
    elif highest_served > job.owner.priority:
        why = "jobs of a higher priority come first"
    else:
        why = "other jobs have their turn"
    return f"Waiting for {job.demand.shape}: {why}."
