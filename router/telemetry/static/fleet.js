// Shows one model's groups, replicas, rollout and scaling decisions, from /admin/status.

import { byId, clock, el, fill } from "./text.js";

const DECISIONS = 5;
const TONES = {
  ready: "good", complete: "good",
  resting: "bad",
  failed: "bad", ejected: "bad", unreachable: "bad", restarting: "bad", stopped: "bad",
};
const WORKING = ["ready", "falling-asleep", "asleep", "waking"];
const PLUGIN_LOOKS = { on: "muted", off: "muted", failed: "chip.bad" };

const chip = (state) => el(state === "asleep" ? "span.chip" : `span.chip.${TONES[state] ?? "warn"}`, state);

export function showFleet(model) {
  const groups = Map.groupBy(model?.replicas ?? [], (replica) => replica.group);
  const listed = [...groups].map(([index, replicas]) =>
    el("div.entry", el("b", index == null ? "Endpoints" : `Group ${index}`), replicas.map(replicaLine)),
  );
  fill(
    byId("groups"),
    model?.rollout && rollout(model),
    listed.length ? listed : el("p.muted", model ? "No replicas." : "Not known yet."),
  );
  const fixed = el("p.muted", model?.rollout ? "This model does not autoscale." : "Nothing to show.");
  fill(byId("scaling"), model?.autoscaling ? [...scaling(model.autoscaling), ...handovers(model)] : fixed);
}

function rollout({ groups, rollout: { state, revision, stableRevision, message } }) {
  const from = stableRevision && stableRevision !== revision && ["from", el("code", stableRevision), "to"];
  const steps = (from || ["of"]).map((step) => (step.nodeType ? step : el("span", step)));
  return el(
    "div.entry",
    el("div.line", el("b", "Rollout"), steps, el("code", revision), chip(state)),
    el("p.muted", `${groups.ready} of ${groups.wanted} groups ready. ${message ?? ""}`),
  );
}

function replicaLine(replica) {
  const errors = Object.entries(replica.adapterErrors ?? {}).map(([name, why]) => `adapter ${name}: ${why}`);
  const note = errors[0] ?? replica.message ?? (!WORKING.includes(replica.state) && replica.lastFailure);
  const role = replica.workerIndex ? `${replica.role} worker` : replica.role;
  return el(
    "div.replica",
    el(
      "div.line",
      role && el("span", role),
      el("bdi.muted", replica.name),
      replica.revision && el("code", replica.revision),
      chip(replica.state),
      replica.outdated && chip("outdated"),
      replica.schedulerPlugin && el(`span.${PLUGIN_LOOKS[replica.schedulerPlugin]}`, `plugin ${replica.schedulerPlugin}`),
      replica.inFlight != null && el("span.muted", `${replica.inFlight} running`),
    ),
    note && el("p.muted", note.split("\n")[0]),
  );
}

function scaling({ roles, decisions, problem }) {
  const wanted = Object.entries(roles).map(([name, { desired, min, max }]) =>
    el("div.line", el("b", name), el("span", `wants ${desired}`), el("span.muted", `between ${min} and ${max}`)),
  );
  const made = decisions.slice(-DECISIONS).reverse().map(({ at, role, before, after, reason, figures }) =>
    el(
      "div.entry",
      el("div.line", el("span.muted", clock(at)), el("b", `${role} ${before} → ${after}`), el("span.chip", reason)),
      el("p.muted", Object.entries(figures).map((figure) => figure.join(" ")).join(", ")),
    ),
  );
  return [el("div.entry", wanted, problem && el("p.refused", problem)), ...made];
}

function handovers({ handovers = [] }) {
  return handovers.slice(-DECISIONS).reverse().map(({ at, to, why, text }) =>
    el(
      "div.entry",
      el("div.line", el("span.muted", clock(at)), el("b", "GPU to ", el("bdi", to)), el("span.chip", why)),
      el("p.muted", text),
    ),
  );
}
