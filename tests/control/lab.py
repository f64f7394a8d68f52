"""Several simulated jobs on one cluster, with the real controllers and the real policy.

The cluster keeps its own books, as Ray does, and knows nothing of the policy's.
"""

from functools import partial

from orchestrator.cluster.resources import Capacity, Place
from orchestrator.control import commands, events
from orchestrator.control.queueing.claims import Claim, Demand, Grant
from orchestrator.control.queueing.policy import decide
from orchestrator.control.simulated_backend import Workload, _Slot
from orchestrator.control.sizing import Sizing
from orchestrator.search.replay import Replay
from orchestrator.worker.protocol import WorkerMessage
from tests.control.simulation import CheckedController, Turn, bowl, sweep_of

STEP_SECONDS = 0.5
STARTING_SECONDS = 2


class Job:
    def __init__(self, lab, experiment, workload, owner, priority, can_pause):
        self.lab, self.owner, self.priority, self.workload = lab, owner, priority, workload
        if not can_pause:
            experiment = experiment._with({"train.keep_checkpoints": 0})
        turn = Turn(experiment._with({"scaling.cpus_per_worker": 1}), [], workload)
        self.state, self.backend, self.journal = turn.state, turn.backend, []
        self.backend._grant_slots = self.start_slots
        sizing = Sizing.plan(experiment, self.state, Capacity(list(lab.nodes.values())))
        sizing.first_grant = Grant(0)
        self.controller = CheckedController(experiment, self.state, Replay(self.state, []), sizing)
        self.request = commands.RequestSlots(0, sizing.shape)
        self.claim, self.places = None, {}
        self.came_at, self.first_slot_at, self.ended_at = lab.now, None, None
        self.cpu_seconds = 0.0

    def start_slots(self):
        count, shape, among = self.request.count, self.request.shape, self.request.placements
        while count and (nodes := self.lab.place(shape, among[-count:][0] if among else None)):
            number, count = len(self.places), count - 1
            self.places[number] = [Place(node) for node in nodes]
            self.backend.slots[number] = _Slot(shape)
            self.backend.post(events.SlotGranted(number, shape))
            ready = partial(self.backend._post_from_all_ranks, number, WorkerMessage(state="ready"))
            self.backend.after(STARTING_SECONDS, ready)
            self.first_slot_at = self.first_slot_at or self.lab.now
        self.request = commands.RequestSlots(count, shape, among)

    def step(self):
        until = self.backend.now() + STEP_SECONDS
        self.handle([events.Tick()])
        while self.backend.now() < until and not self.controller.is_done:
            self.handle(self.backend.receive(until - self.backend.now()))
        for slot in self.backend.slots.values():
            self.cpu_seconds += slot.shape.workers * slot.shape.cpus * STEP_SECONDS
        if self.controller.is_done:
            self.backend.close()
            self.ended_at = self.lab.now

    def handle(self, happened):
        for event in happened:
            for command in self.controller.handle(event, self.backend.now()):
                if isinstance(command, Demand):
                    self.claim = Claim(self.owner, self.priority, command, self.places)
                elif isinstance(command, commands.RequestSlots):
                    self.request = command
                elif isinstance(command, commands.Record):
                    self.journal.append(command.entry)
                else:
                    self.backend.execute([command])

    def count(self, kind):
        return sum(entry["event"] == kind for entry in self.journal)


class Lab:
    def __init__(self, *cpus):
        self.nodes = {f"node{index}": {"CPU": count} for index, count in enumerate(cpus)}
        self.jobs, self.now = [], 0.0

    def add(self, trials=1000, epochs=20, workers=1, cpus=1, owner="a", priority=0, **more):
        """Each epoch takes a second."""
        can_pause = more.pop("can_pause", True)
        scaling = {"workers": workers, "cpus_per_worker": cpus}
        experiment = sweep_of(
            scaling, **({"trials": trials, "asha": False, "search": "random"} | more)
        )
        workload = Workload(partial(bowl, epochs=epochs), lambda trial: 1)
        self.jobs.append(Job(self, experiment, workload, owner, priority, can_pause))
        return self.jobs[-1]

    def live(self):
        return [job for job in self.jobs if job.ended_at is None]

    def run(self, seconds):
        for _ in range(round(seconds / STEP_SECONDS)):
            self.now += STEP_SECONDS
            for job in self.live():
                job.step()
            claims = {job: job.claim for job in self.live() if job.claim}
            for job, grant in decide(claims, self.nodes).items():
                job.backend.post(grant)

    def place(self, shape, named):
        """Unless nodes are named, a worker goes to the emptiest, which suits a wide job least."""
        free = {name: node["CPU"] for name, node in self.nodes.items()}
        for job in self.live():
            for number, slot in job.backend.slots.items():
                for place in job.places[number]:
                    free[place.node] -= slot.shape.cpus
        nodes = []
        for rank in range(shape.workers):
            node = named[rank] if named else max(free, key=free.get)
            if free[node] < shape.cpus:
                return None
            free[node] -= shape.cpus
            nodes.append(node)
        return nodes
