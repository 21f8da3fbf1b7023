"""Any sequence of events, checked against books that the test keeps for itself."""

import itertools
import math
import sys
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from policies import Reading
from policies.registry import FairnessRef, OrderingRef, PickerRef
from router.engine_protocol import EngineProgress, EngineReport, Standing
from router.flow.config import FlowControl, PoolSettings, TenantLimits
from router.flow.core import FlowCore
from router.flow.events import (
    Arrival,
    AttemptFailed,
    Configured,
    Dispatch,
    EngineReported,
    Finished,
    LimitsChanged,
    LoadKnown,
    LoadUnknown,
    MetricsSeen,
    Outcome,
    Paused,
    PauseDeclined,
    Prefilled,
    Progressed,
    RecoveredRequest,
    Reject,
    ReplicaLost,
    ReplicasChanged,
    Reservation,
    Revoke,
    TimerDue,
)
from router.flow.newcomers import NEWCOMERS
from router.flow.state_machine import StateMachine
from tests.router.flow.harness import MODEL, endpoint, ref

LORA = frozenset({"lora", "other"})
ENDPOINTS = {
    each.id: each
    for each in (
        endpoint("a"),
        endpoint("b", adapters=LORA, weights_id="new", max_sequences=2),
        endpoint("c", adapters=LORA, max_adapters=1),
        endpoint("p1", stage="prefill", group="1", adapters=LORA),
        endpoint("d1", stage="decode", group="1", adapters=LORA, max_adapters=1),
        endpoint("p2", stage="prefill", group="2"),
        endpoint("d2", stage="decode", group="2"),
        endpoint("d3", stage="decode", group="2"),
    )
}
DEFAULT_TTL, MAX_PAUSE = 4, 7
UNBOUNDED = 10**6

pytestmark = pytest.mark.slow

one_of = st.sampled_from
picks = st.integers(0, 30)
fleets = one_of(
    ["p2 d2 d3", "a", "a b", "a c", "c", "", "p1 d1", "p1 d2", "p1 d1 p2 d2 d3", "b p2 d2 d3"]
)
counts, sizes = one_of([UNBOUNDED, 2, 5]), one_of([UNBOUNDED, 150, 400])
configs = st.fixed_dictionaries(
    {
        "slots": one_of([1, 2, 1, None]),  # None is token-budget
        "preemption": one_of([True, True, False]),
        "lowest": one_of([{}, {}, {"ceiling": 0.5}, {"minShare": 0.5}]),
        "fairness": one_of(list(FairnessRef.family.built_in)),
        "ordering": one_of(list(OrderingRef.family.built_in)),
        "picker": one_of(list(PickerRef.family.built_in)),
        "priorities": st.frozensets(st.integers(-1, 1)),
        "weight": one_of([1, 3]),
        "places": one_of([{}, {}, {None: 1}, {None: 2, "o": 1}, {"o": 1}]),  # of tenant x
        **dict.fromkeys(["all", "band", "flow"], st.tuples(counts, sizes)),
    }
)
requests = st.fixed_dictionaries(
    {
        "tenant": one_of("xxyz?"),  # "?" is a new name each time
        "key": one_of([None, None, "k", "l"]),
        "objective": one_of([None, "o"]),
        "priority": st.integers(-1, 1),
        "ttft": one_of([None, 1, 9]),
        "ttl": one_of([None, 1, math.inf]),
        "waits_for_room": one_of([False, False, False, True]),
        "adapter": one_of([None, None, None, "lora", "other"]),
        "input_tokens": one_of([0, 10, 70]),
        "body_bytes": one_of([10, 60, 200]),
        "max_output_tokens": one_of([None, 500]),
        "streamed": one_of([True, True, False]),
        "resumable": st.booleans(),
        "sheds_on_miss": one_of([False, False, True]),
    }
)


@dataclass
class Hold:
    """What the test expects one attempt to hold on one replica."""

    endpoint: str
    input_tokens: int
    output_tokens: int = 0
    answering: bool = False
    slot: bool = True
    delivering: bool = False  # the client has had output, which a plugin's report does not show


@dataclass(eq=False)
class Entry:
    """The test's own record of one open request."""

    arrival: Arrival
    expires: float
    bounded: bool
    deadline: float
    arrived: float
    input_tokens: int | None = None  # once the engine has counted
    output_tokens: int = 0
    carried: int = 0  # the output of earlier attempts
    weights: str | None = None
    paused: bool = False
    pausing: bool = False
    pinned: bool = False
    holds: list = field(default_factory=list)  # the answer's, then any prefill's
    dispatch: Dispatch | None = None
    sent_at: float = 0
    failed_on: str | None = None


def routes(names):
    """The ways to serve a request with these endpoints: (whole,) or (decode, prefill)."""
    ends = [ENDPOINTS[name] for name in names]
    return [(e.id,) for e in ends if e.stage == "whole"] + [
        (d.id, p.id)
        for d, p in itertools.product(ends, ends)
        if (d.stage, p.stage, d.group) == ("decode", "prefill", p.group)
    ]


class Books(RuleBasedStateMachine):
    """Keeps its own record of each request, and checks each of the core's commands against it."""

    def __init__(self):
        super().__init__()
        self.start_core()
        self.now = 0
        self.ids = (number * 37 % 1009 for number in itertools.count())  # in no order
        self.live, self.ready, self.places = {}, [], {}

    def start_core(self):
        self.machine = StateMachine()
        self.core = FlowCore(machine=self.machine)

    @property
    def running(self):
        return [entry for entry in self.live.values() if entry.holds]

    @property
    def waiting(self):
        return [entry for entry in self.live.values() if not entry.holds]

    def holds_on(self, name):
        return [hold for entry in self.running for hold in entry.holds if hold.endpoint == name]

    def has_room(self, route, entry):
        """Return whether a route has room. Under token-budget, only an idle one is sure to."""
        ceiling = self.config["lowest"].get("ceiling", 1) if entry.arrival.priority < 0 else 1
        if not (slots := self.config["slots"]):
            return not any(self.holds_on(name) for name in route)
        return all(sum(h.slot for h in self.holds_on(n)) < ceiling * slots for n in route)

    def adapters_on(self, name):
        on_it = [e for e in self.running if any(hold.endpoint == name for hold in e.holds)]
        return Counter(entry.arrival.adapter for entry in on_it if entry.arrival.adapter)

    def has_slot(self, route, entry):
        own = {entry.arrival.adapter} - {None}
        return all(
            len(self.adapters_on(name).keys() | own) <= (ENDPOINTS[name].max_adapters or math.inf)
            for name in route
        )

    def in_turn(self, entry):
        # Whether a limited one was held at that moment is not known here.
        # One that only some replicas suit may have been parked.
        rivals = [o for o in self.waiting if self.routes_for(o) and not self.limits_on(o)]
        rivals = [o for o in rivals if not o.arrival.adapter and o.weights is None]
        top = max(other.arrival.priority for other in (entry, *rivals))
        guaranteed = "minShare" in self.config["lowest"] and entry.arrival.priority < 0
        return entry.arrival.priority == top or guaranteed

    def limits_on(self, entry):
        """Each concurrency limit that applies, with the requests that are running under it."""
        own = [e.arrival.objective for e in self.running if e.arrival.tenant == "x"]
        return [
            (limit, own.count(objective) if objective else len(own))
            for objective, limit in self.places.items()
            if entry.arrival.tenant == "x" and objective in (None, entry.arrival.objective)
        ]

    def has_place(self, entry):
        return all(running < limit for limit, running in self.limits_on(entry))

    def routes_for(self, entry):
        adapter = entry.arrival.adapter
        same = [n for n in self.ready if entry.weights in (None, ENDPOINTS[n].weights_id)]
        able = routes([n for n in same if not adapter or adapter in ENDPOINTS[n].adapters])
        return [route for route in able if entry.failed_on not in route] or able

    def queue_sizes(self):
        totals = Counter()
        for arrival in (entry.arrival for entry in self.waiting if entry.bounded):
            where = arrival.priority, arrival.tenant
            for depth, scope in enumerate(["all", "band", "flow"]):
                totals[scope, 0, where[:depth]] += 1
                totals[scope, 1, where[:depth]] += arrival.body_bytes
        return totals

    def event(self, event):
        return self.obey(self.core.handle(event, self.now), type(event))

    def recovered(self, entry):
        """Return the event by which a gateway would report this request to a new Router."""
        allowed = MAX_PAUSE if entry.paused else entry.arrival.ttl or DEFAULT_TTL
        if entry.expires < math.inf:
            entry.expires = self.now + allowed
        if entry.holds:
            answer = entry.holds[0]  # what only a plugin had reported is forgotten
            answer.output_tokens = entry.output_tokens - entry.carried
            answer.answering = answer.delivering = answer.output_tokens > 0
        counted = entry.input_tokens
        if entry.holds and counted is None:
            counted = entry.input_tokens = entry.holds[0].input_tokens
        answer, prefill = [*(ENDPOINTS[hold.endpoint] for hold in entry.holds), None, None][:2]
        return RecoveredRequest(
            entry.arrival,
            age=self.now - entry.arrived,
            was_paused=entry.paused,
            input_tokens=counted,
            output_tokens=entry.output_tokens,
            weights_id=entry.weights,
            answer=answer,
            prefill=prefill,
            prefilled=bool(prefill) and not entry.holds[1].slot,
            earlier_output=entry.carried,
        )

    def obey(self, commands, name):
        for command in commands:
            assert command.request in self.live, "a command for a request that has ended"
            handle = {Dispatch: self.dispatched, Reject: self.rejected, Revoke: self.revoked}
            handle[type(command)](self.live[command.request], command, name)
        return commands

    def dispatched(self, entry, dispatch, event):
        route = tuple(each.endpoint for each in (dispatch.answer, dispatch.prefill) if each)
        assert not entry.holds, "dispatched twice"
        assert self.now < entry.expires, "dispatched after it expired"
        assert route in self.routes_for(entry), "sent to a replica that it may not use"
        assert not self.config["slots"] or self.has_room(route, entry), "a limit was passed"
        assert self.has_slot(route, entry), "an engine was sent too many adapters"
        assert self.config["preemption"] or dispatch.rank.standing is Standing.PLAIN
        assert self.in_turn(entry), "it passed a higher band"
        assert self.has_place(entry), "its tenant's limit was passed"
        size = self.machine.models[MODEL].tickets[entry.arrival.id].request.input_tokens
        if entry.input_tokens is None:
            assert entry.arrival.input_tokens / 4 <= size <= entry.arrival.input_tokens * 4
        else:
            assert size == entry.input_tokens + entry.output_tokens
        entry.holds, entry.carried = [Hold(name, size) for name in route], entry.output_tokens
        entry.dispatch, entry.sent_at, entry.bounded = dispatch, self.now, False

    def rejected(self, entry, reject, event):
        assert not entry.holds, "refused while running"
        assert 1 <= reject.retry_after <= 60
        sheds = entry.arrival.sheds_on_miss and not entry.paused
        stranded = self.now >= entry.arrived + MAX_PAUSE
        if reject.outcome is Outcome.SHED:
            assert sheds
            idle = [n for route in self.routes_for(entry) for n in route if not self.holds_on(n)]
            assert self.now >= entry.deadline or not idle, "shed on a guess beside an idle replica"
        elif reject.outcome is Outcome.PAUSE_EXPIRED:
            assert entry.paused and self.now >= entry.expires
        elif (reject.outcome is Outcome.NO_ENDPOINTS and sheds and self.now >= entry.deadline) or (
            reject.outcome is Outcome.NO_ENDPOINTS and entry.expires == math.inf and stranded
        ):
            assert not self.routes_for(entry)
        elif reject.outcome is Outcome.TTL_EXPIRED:
            assert not entry.paused and self.now >= entry.expires
        elif reject.outcome is Outcome.ENGINE_ERROR:
            assert all(entry.failed_on in route for route in self.routes_for(entry))
        elif self.now < entry.expires:
            assert event is Arrival and entry.bounded, "lost for no reason"
        del self.live[reject.request]

    def revoked(self, entry, revoke, event):
        assert revoke.attempt == entry.dispatch.answer.attempt
        if not revoke.pause:
            assert event is ReplicaLost
            return
        assert self.config["preemption"] and not entry.pinned and not entry.pausing
        own, delivering = entry.arrival, entry.holds[0].delivering
        others = [each.arrival for each in self.waiting]
        outranked = own.priority < min(0, max(other.priority for other in others))
        senders = {(other.tenant, other.key) for other in others if other.priority == own.priority}
        rivalled = senders - {(own.tenant, own.key)}
        assert outranked or (rivalled and delivering)
        assert own.resumable or not (entry.output_tokens or delivering)
        entry.pausing = True

    def put_back(self, entry, paused):
        if entry.output_tokens:
            entry.weights = ENDPOINTS[entry.holds[0].endpoint].weights_id
        entry.holds, entry.pausing, entry.paused = [], False, entry.paused or paused
        entry.expires += self.now - entry.sent_at
        if entry.paused and entry.expires < math.inf:
            entry.expires = self.now + MAX_PAUSE

    def retry(self, entry, failed_on):
        self.put_back(entry, paused=entry.output_tokens > 0)
        entry.failed_on = failed_on
        self.event(AttemptFailed(entry.arrival.id, failed_on))

    def end(self, request):
        self.live.pop(request, None)
        self.event(Finished(request))


class Events(Books):
    """The events that Hypothesis draws from, and what must hold after each of them."""

    @initialize(config=configs, fleet=fleets)
    def start(self, config, fleet):
        self.reconfigure(config)
        self.change_replicas(fleet)

    def policies(self, config):
        limit = ref("concurrency-limit", maxConcurrency=config["slots"])
        return {
            "saturationController": limit if config["slots"] else ref("token-budget"),
            "fairnessPolicy": ref(config["fairness"]),
            "orderingPolicy": ref(config["ordering"]),
            "replicaPicker": ref(config["picker"]),
        }

    @rule(config=configs)
    def reconfigure(self, config):
        self.config = config
        band = dict(zip(["maxRequests", "maxBytes"], config["band"], strict=True))
        written = {
            **self.policies(config),
            "preemption": config["preemption"],
            "maxPause": MAX_PAUSE,
            "defaultRequestTTL": DEFAULT_TTL,
            "unlistedBands": "floor",
            "priorityBands": [
                {"priority": -9, **band, **config["lowest"]},
                {"priority": 0, **band},
            ],
            **dict(zip(["maxRequests", "maxBytes"], config["all"], strict=True)),
            **dict(zip(["maxRequestsPerFlow", "maxBytesPerFlow"], config["flow"], strict=True)),
        }
        pool = PoolSettings(FlowControl.model_validate(written), config["priorities"])
        self.event(Configured({MODEL: pool}, {"x": config["weight"]}))
        self.places = config["places"]
        limits = {
            "concurrency": self.places.get(None),
            "objectives": [{"name": "o", "concurrency": self.places.get("o")}],
            "tokensPerDay": "1G" if self.places else None,
        }
        self.event(LimitsChanged({"x": TenantLimits.model_validate(limits)}))

    @rule(fleet=fleets)
    def change_replicas(self, fleet):
        self.ready = fleet.split()
        self.event(ReplicasChanged(MODEL, [ENDPOINTS[name] for name in self.ready]))

    @rule(burst=st.lists(requests, min_size=1, max_size=6))
    def arrive(self, burst):
        for fields in burst:
            number = next(self.ids)
            named = fields | {"tenant": fields["tenant"].replace("?", f"new-{number}")}
            arrival, before = Arrival(number, MODEL, **named), self.queue_sizes()
            expires = self.now + (arrival.ttl or DEFAULT_TTL)
            deadline = self.now + arrival.ttft if arrival.ttft else expires
            bounded = not arrival.waits_for_room
            self.live[arrival.id] = Entry(arrival, expires, bounded, deadline, self.now)
            self.event(arrival)
            # A queue that is over a limit lowered since may stay so, but may not grow.
            for key, size in self.queue_sizes().items():
                assert size <= max(self.config[key[0]][key[1]], before[key]), f"{key} is over"

    @rule(fields=requests)
    def outrank(self, fields):
        """Too rare by chance: sheddable work takes every place, and then a higher band comes."""
        self.arrive([fields | {"priority": priority} for priority in (-1, -1, -1, 1)])

    @rule(fields=requests)
    def make_up_names(self, fields):
        """Too rare by chance: enough new names to use up the passes."""
        self.arrive([fields | {"tenant": "?"}] * 6)

    @rule(replicas_first=st.booleans(), backwards=st.booleans())
    def restart(self, replicas_first, backwards):
        """A new core hears of every open request, before or after it hears of the replicas."""
        self.start_core()
        fleet = " ".join(self.ready)
        self.event(LoadUnknown())
        self.reconfigure(self.config)
        self.change_replicas(fleet if replicas_first else "")
        for entry in list(self.live.values())[:: -1 if backwards else 1]:
            entry.bounded = entry.pausing = entry.pinned = False
            entry.failed_on = None
            commands = self.core.handle(self.recovered(entry), self.now)
            ticket = self.machine.tickets.get(entry.arrival.id)
            assert bool(ticket and ticket.attempts) == bool(entry.holds)
            assert all(isinstance(command, Reject) for command in commands)
            self.obey(commands, RecoveredRequest)
            if entry.holds:
                answer = Reservation(ticket.attempts[0].id, entry.holds[0].endpoint)
                entry.dispatch, entry.sent_at = Dispatch(entry.arrival.id, answer), self.now
        self.change_replicas(fleet)
        self.event(LoadKnown())

    @rule(request=picks)
    def cancel(self, request):
        """Waiting, running, ended or unknown."""
        self.end(request * 37 % 1009)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def complete(self, pick):
        self.end(nth(self.running, pick).arrival.id)

    @precondition(lambda self: self.running)
    @rule(pick=picks, input_tokens=one_of([5, 50]), more=st.lists(st.integers(0, 40), max_size=3))
    def stream(self, pick, input_tokens, more):
        entry = nth(self.running, pick)
        for tokens in more:
            entry.input_tokens, entry.output_tokens = input_tokens, entry.output_tokens + tokens
            held = input_tokens + entry.carried, entry.output_tokens - entry.carried
            entry.holds = [Hold(entry.holds[0].endpoint, *held, answering=True, delivering=True)]
            self.event(Progressed(entry.arrival.id, input_tokens, entry.output_tokens))

    @precondition(lambda self: any(entry.pausing for entry in self.running))
    @rule(pick=picks, can=one_of([True, True, False]))
    def answer_a_pause(self, pick, can):
        entry = nth([entry for entry in self.running if entry.pausing], pick)
        if can:
            self.put_back(entry, paused=True)
        else:
            entry.pausing, entry.pinned = False, True
        self.event((Paused if can else PauseDeclined)(entry.arrival.id))

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def prefilled(self, pick):
        entry = nth(self.running, pick)
        for hold in entry.holds[1:]:
            hold.slot, hold.answering = False, True
        self.event(Prefilled(entry.arrival.id))

    @precondition(lambda self: self.running)
    @rule(pick=picks, side=picks)
    def fail(self, pick, side):
        entry = nth(self.running, pick)
        self.retry(entry, nth(entry.holds, side).endpoint)

    @precondition(lambda self: self.ready)
    @rule(pick=picks)
    def lose_replica(self, pick):
        lost = nth(self.ready, pick)
        self.change_replicas(" ".join(name for name in self.ready if name != lost))
        hit = {e for e in self.running if any(h.slot and h.endpoint == lost for h in e.holds)}
        commands = self.event(ReplicaLost(MODEL, lost))
        revoked = [self.live[c.request] for c in commands if isinstance(c, Revoke) and not c.pause]
        assert Counter(revoked) == Counter(hit)
        for entry in revoked:
            self.retry(entry, lost)

    @precondition(lambda self: self.ready)
    @rule(pick=picks, waiting=st.none() | picks, late_by=st.integers(0, 2))
    def read_metrics(self, pick, waiting, late_by):
        """Time may have passed with no timer, as on a busy event loop."""
        self.now += late_by
        reading = None if waiting is None else Reading(self.now, waiting, 0.5, 1000)
        self.event(MetricsSeen(MODEL, nth(self.ready, pick), reading))

    @precondition(lambda self: self.ready)
    @rule(pick=picks, more=st.none() | st.integers(0, 40))
    def report(self, pick, more):
        """A plugin stops, or reports that each unstreamed answer has `more` tokens."""
        name = nth(self.ready, pick)
        report = None if more is None else EngineReport(0.5, 1000, 2)
        for entry in self.running if report else ():
            hold = entry.holds[0]
            output = hold.output_tokens + more
            # It also names streams and other replicas' requests, which must change nothing.
            report.requests.append(
                EngineProgress(entry.arrival.id, hold.input_tokens, output, True, 0, False)
            )
            if hold.endpoint == name and not (entry.arrival.streamed or hold.delivering):
                hold.output_tokens, hold.answering = output, True
        self.event(EngineReported(MODEL, name, report))

    @rule(seconds=st.integers(1, 3))
    def pass_time(self, seconds):
        self.now += seconds
        if self.core.next_timer <= self.now:
            self.event(TimerDue())

    @invariant()
    def the_core_has_the_same_requests_and_the_timer_is_set_for_the_first_to_expire(self):
        assert {each.id for each in self.core.snapshots.requests(MODEL)} == self.live.keys()
        first = min((entry.expires for entry in self.waiting), default=math.inf)
        assert self.now < self.core.next_timer <= first

    @invariant()
    def each_replicas_load_is_the_sum_over_its_attempts(self):
        for name in ENDPOINTS:
            holds, replica = self.holds_on(name), self.machine.models[MODEL].pool.replicas.get(name)
            unanswered = [hold for hold in holds if not hold.answering]
            expected = {
                "in_flight": sum(hold.slot for hold in holds),
                "tokens": sum(hold.input_tokens + hold.output_tokens for hold in holds),
                "unanswered": len(unanswered),
                "busy": bool(holds),
            }
            assert {key: getattr(replica, key, 0) for key in expected} == expected
            if replica:
                to_prefill = sum(attempt.prefill_tokens for attempt in replica.attempts)
                assert replica.prefill_tokens + replica.unseen_tokens == to_prefill
                assert to_prefill <= sum(max(hold.input_tokens, 1) for hold in unanswered)
                assert min(replica.prefill_tokens, replica.unseen_tokens) >= 0

    @invariant()
    def each_replicas_holdings_and_adapters_are_the_sums_over_its_attempts(self):
        for replica in self.machine.models[MODEL].pool.replicas.values():
            expected = {}
            for each in replica.attempts:
                flow = each.request.priority, each.request.tenant
                for name in (flow, (*flow, each.request.key)):
                    sums = expected.setdefault(name, [0] * 3)
                    sums[0] += each.input_tokens + each.output_tokens
                    sums[1] += each.request.sequences * each.holds_slot
                    sums[2] += each.prefill_tokens
            by_key = {
                (*flow, key): held
                for flow, tenants in replica.holdings.items()
                for key, held in tenants.keys.items()
            }
            assert expected == {
                name: [held.tokens, held.sequences, held.prefill_tokens]
                for name, held in (replica.holdings | by_key).items()
            }
            assert replica.adapters == self.adapters_on(replica.id)

    @invariant()
    def the_waiting_newcomers_are_known(self):
        model = self.machine.models[MODEL]
        pooled = {ticket for ticket in model.waiting() if ticket.request.tenant == NEWCOMERS}
        assert set(model.newcomers.waiting.values()) == pooled

    @invariant()
    def what_is_next_does_not_fit(self):
        """Whose turn it is within a band is the policies' to say."""
        model = self.machine.models[MODEL]
        servable = [e for e in self.waiting if self.routes_for(e) and self.has_place(e)]
        front, claims = model.queues.next(), model.claims.in_order
        assert front or claims or not servable, "a request was left parked for nothing"
        if front and servable:
            head = self.live[front.request.id]
            assert self.in_turn(head) and head in servable
            claimed = {replica.id for claim in claims for replica in claim.room_on}
            claimed |= {claim.drains[0].id for claim in claims if claim.drains}
            assert not self.fits(head, avoiding=claimed)
        elif claims:
            assert not self.fits(self.live[claims[0].ticket.request.id], avoiding=set())

    def fits(self, entry, avoiding):
        open_routes = [route for route in self.routes_for(entry) if avoiding.isdisjoint(route)]
        return any(self.has_room(r, entry) and self.has_slot(r, entry) for r in open_routes)

    @invariant()
    def a_tenant_has_only_the_places_of_its_running_requests(self):
        own = [e.arrival.objective for e in self.running if e.arrival.tenant == "x"]
        for account in self.machine.accounts:
            assert account.running == (own.count("o") if account.scope.objective else len(own))

    def teardown(self):
        if sys.exception() or not self.machine.models:
            return
        while self.live:
            self.end(next(iter(self.live)))
        self.each_replicas_load_is_the_sum_over_its_attempts()
        for account in self.machine.accounts:
            assert not account.running and not self.machine.concurrency_throttle.count(account)
            assert all(b.used(self.now) == b.spent(self.now) for b in account.quotas.values())
        self.now += 60
        assert self.event(TimerDue()) == [] and self.core.next_timer == math.inf
        assert not any(vars(self.machine.models[MODEL].claims).values())
        bands = self.machine.models[MODEL].queues.bands
        assert bands.keys() == {-9, 0, *self.config["priorities"]}
        assert not any(band.flows or any(band.size.values()) for band in bands.values())


def nth(items, number):
    return items[number % len(items)]


TestEvents = Events.TestCase
TestEvents.settings = settings(
    derandomize=True,
    phases=[Phase.generate],  # shrinking a failure takes minutes
    max_examples=120,
    stateful_step_count=40,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
