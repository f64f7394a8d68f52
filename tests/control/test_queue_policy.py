"""The queue's policy, from claims to grants."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from orchestrator.cluster.resources import Place, Shape
from orchestrator.control.queueing.claims import EVERYTHING, Claim, Demand, HeldSlot
from orchestrator.control.queueing.policy import decide

ONE_CPU = Shape(1, 1, 0)


def claim(wanted, on=(), shape=ONE_CPU, owner="a", priority=0, seconds=0, **demand):
    """`on` has, for each held slot, the place of all its workers: a node, or `node/card`."""
    held = [HeldSlot(number, shape, seconds) for number in range(len(on))]
    places = {n: [Place(*where.split("/"))] * shape.workers for n, where in enumerate(on)}
    return Claim(owner, priority, Demand(shape, wanted, held, **demand), places)


def cpus(**nodes):
    return {name: {"CPU": count} for name, count in nodes.items()}


def slots(claims, nodes):
    return {job: grant.slots for job, grant in decide(claims, nodes).items()}


def test_a_lone_job_gets_everything():
    assert decide({"x": claim(3)}, cpus(n=8)) == {"x": EVERYTHING}


def test_a_job_that_wants_no_slot_is_not_told_to_wait():
    grants = decide({"x": claim(2, "nn"), "y": claim(0)}, cpus(n=2))
    assert (grants["x"].slots, grants["y"].slots, grants["y"].reason) == (2, 0, None)


def test_shares_are_equal_by_owner_and_then_by_job():
    claims = {"x": claim(99), "y": claim(99), "z": claim(99), "w": claim(99, owner="b")}
    assert slots(claims, cpus(n=12)) == {"x": 2, "y": 2, "z": 2, "w": 6}


def test_what_a_job_does_not_want_goes_to_its_owner_first():
    claims = {"x": claim(1), "y": claim(99), "w": claim(99, owner="b")}
    assert slots(claims, cpus(n=12)) == {"x": 1, "y": 5, "w": 6}


def test_shares_are_of_resources_and_not_of_slots():
    claims = {"x": claim(99), "y": claim(99, shape=Shape(2, 2, 0))}
    assert slots(claims, cpus(n=16)) == {"x": 8, "y": 2}


def test_a_higher_priority_goes_first_and_the_lowest_gives_way():
    claims = {"x": claim(9, "nn", priority=1), "y": claim(9, "nn", priority=-1)}
    grants = decide(
        claims | {"x": claim(2, "nn", priority=1), "z": claim(1, priority=2)}, cpus(n=4)
    )
    assert [len(grants[job].leave) for job in "xyz"] == [0, 1, 0]
    assert grants["z"].slots == 0 and "about to give way" in grants["z"].reason


def test_trials_that_can_pause_give_way_before_those_that_cannot():
    claims = {"x": claim(3, "nnn", can_pause=False), "y": claim(1, "n"), "z": claim(1, priority=1)}
    assert decide(claims, cpus(n=4))["y"].leave == {0}


def test_the_room_that_a_wide_job_waits_for_is_kept_from_later_ones():
    claims = {"old": claim(1, "n", can_pause=False, seconds=60), "small": claim(1)}
    claims["wide"] = claim(1, shape=Shape(4, 1, 0), unchanged_for=5)
    grants = decide(claims, cpus(n=4))
    assert (grants["small"].slots, grants["old"].leave) == (0, {0})


def test_a_job_that_fits_on_no_node_holds_up_nobody():
    claims = {"x": claim(9, "nn"), "huge": claim(1, shape=Shape(1, 8, 0), priority=1)}
    assert slots(claims, cpus(n=4, m=4)) == {"x": 8, "huge": 0}


@pytest.mark.parametrize(
    ("served", "waited", "turn", "leaves"),
    [
        (0, 0, 9, False),
        (0, 0, 11, True),
        (200, 49, 99, False),
        (200, 51, 49, False),
        (200, 51, 51, True),
        (1e6, 301, 301, True),
    ],
)
def test_a_turn_is_the_longer_the_longer_the_waiting_job_has_run(served, waited, turn, leaves):
    claims = {"x": claim(1, "n", seconds=turn), "y": claim(1, served=served, unchanged_for=waited)}
    assert bool(decide(claims, cpus(n=1))["x"].leave) == leaves


def test_a_gpu_job_takes_only_slots_that_are_in_its_way():
    nodes = {"c": {"CPU": 4}, "g": {"CPU": 4, "GPU": 1}}
    claims = {"x": claim(8, "ccccgggg"), "y": claim(1, shape=Shape(1, 2, 1), priority=1)}
    leave = decide(claims, nodes)["x"].leave
    assert len(leave) == 2 and leave <= {4, 5, 6, 7}


def test_both_halves_of_one_card_leave_for_a_worker_that_needs_it_whole():
    nodes, half, whole = {"g": {"CPU": 8, "GPU": 2}}, Shape(1, 1, 0.5), Shape(1, 1, 1)
    claims = {"x": claim(4, ["g/6", "g/7", "g/6", "g/7"], half), "y": claim(1, shape=whole)}
    assert decide(claims, nodes)["x"].leave in ({0, 2}, {1, 3})
    claims["x"] = claim(2, ["g/6", "g/7"], half)
    assert decide(claims, nodes)["y"].slots == 0


def test_a_job_is_sent_to_the_nodes_with_its_kind_of_card():
    nodes = {"t4": {"CPU": 4, "GPU": 1, "accelerator_type:T4": 1}, "other": {"CPU": 4, "GPU": 4}}
    grants = decide({"x": claim(9, shape=Shape(1, 1, 1, "T4")), "y": claim(1)}, nodes)
    assert (grants["x"].slots, grants["x"].placements) == (1, (("t4",),))


def test_an_autoscaler_sees_the_demand_but_no_request_jumps_the_queue():
    claims = {"x": claim(5, "n", can_grow=True), "y": claim(3, "n", can_grow=True)}
    assert slots(claims, cpus(n=2)) == {"x": 5, "y": 3}
    claims["z"] = claim(1, priority=1, can_grow=True)
    assert sorted(slots(claims, cpus(n=2)).values()) == [0, 1, 1]
    waiting = {job: claim(2, can_grow=True) for job in "xy"}
    assert slots(waiting, cpus(head=0)) == {"x": 2, "y": 2}


def test_a_slot_on_a_lost_node_takes_no_room():
    assert slots({"x": claim(1, ["gone"]), "y": claim(9)}, cpus(n=2)) == {"x": 1, "y": 2}


def free_cpus(claims, nodes):
    free = Counter({name: node["CPU"] for name, node in nodes.items()})
    for each in claims.values():
        for slot in each.demand.held:
            for place in each.places[slot.number]:
                free[place.node] -= slot.shape.cpus
    return free


def follow(claims, nodes):
    """Each job does as its grant says. Returns whether anything has changed."""
    changed = False
    for job, grant in decide(claims, nodes).items():
        own, shape = claims[job], claims[job].demand.shape
        held = [slot for slot in own.demand.held if slot.number not in grant.leave]
        places = dict(own.places)
        while len(held) < grant.slots:
            free = free_cpus(claims | {job: Claim("", 0, Demand(shape, 0, held), places)}, nodes)
            fitting = [node for node in nodes for _ in range(free[node] // shape.cpus)]
            if grant.placements:
                fitting = grant.placements[len(held) - grant.slots]
                assert all(free[n] >= shape.cpus * fitting.count(n) for n in fitting)
            if len(fitting) < shape.workers:
                break
            held.append(HeldSlot(len(places), shape))
            places[len(places)] = [Place(node) for node in fitting[: shape.workers]]
        assert len(held) <= own.demand.wanted
        is_same = held == list(own.demand.held)
        changed |= not is_same
        unchanged_for = own.demand.unchanged_for + 0.01 if is_same else 0
        demand = replace(own.demand, held=held, unchanged_for=unchanged_for)
        claims[job] = replace(own, demand=demand, places=places)
    return changed


@pytest.mark.parametrize("hundred", range(3))
def test_any_jobs_come_to_rest_with_no_room_unused_and_priorities_kept(hundred):
    for seed in range(100 * hundred, 100 * hundred + 100):
        print("The seed is", seed)
        chance = random.Random(seed)
        nodes = {f"n{n}": {"CPU": chance.choice([2, 4, 8])} for n in range(chance.randint(1, 4))}
        claims = {"idle": claim(0)}
        for job in range(chance.randint(2, 6)):
            shape = Shape(chance.choice([1, 1, 2, 3]), chance.choice([1, 1, 2, 4]), 0)
            who = {"owner": chance.choice("abc"), "priority": chance.choice([0, 0, 0, 1])}
            claims[job] = claim(chance.choice([1, 3, 50]), shape=shape, served=40, **who)
            assert any(not follow(claims, nodes) for _ in range(30)), "Slots go round in circles."
            for own in claims.values():
                if len(own.demand.held) < own.demand.wanted:
                    peers = {j: c for j, c in claims.items() if c.priority >= own.priority}
                    left = [{"CPU": count} for count in free_cpus(peers, nodes).values()]
                    assert own.demand.shape.slots_on(left) == 0
