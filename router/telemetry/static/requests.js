// Shows requests that have been explained: how each ended, and where its time went.

import { byId, clock, duration, el, fill } from "./text.js";

const phaseName = (phase) => (phase === "engine" ? "prefill and decode" : phase);

export function showRequests(requests) {
  fill(byId("requests"), requests.length ? requests.map(entry) : el("p.muted", "None lately."));
}

function entry(request) {
  const { slow, refusal, tenant, key, model } = request;
  const verdict = refusal ? ["bad", refusal.code] : slow ? ["warn", "slow"] : ["", request.outcome];
  return el(
    "div.entry",
    el(
      "div.line",
      el("span.muted", clock(Date.parse(request.arrived) / 1000)),
      el("code", request.requestId),
      el(`span.chip.${verdict[0]}`, verdict[1]),
      el("bdi", [[tenant, key].filter(Boolean).join("/"), model].filter(Boolean).join(" · ")),
      request.duration != null && el("b", duration(request.duration)),
    ),
    refusal?.message && el("p", refusal.message),
    slow && el("p", `Slow in ${phaseName(slow.phase)}: ${slow.why}. ${neighbours(request.beside)}`),
    request.phases && !refusal && el("p.muted", phases(request)),
  );
}

function neighbours({ running, most }) {
  const whose = ({ tenant, key }) => (key ? `key ${key}` : tenant === null ? "other tenants" : `tenant ${tenant}`);
  const each = most.map((one) => `${one.running} of ${whose(one)}`);
  return each.length ? `Other requests meanwhile, on average: ${running} (${each.join(", ")}).` : "";
}

function phases({ phases, usual }) {
  const against = (phase) => (usual[phase] ? ` (usually ${duration(usual[phase])})` : "");
  const parts = Object.entries(phases).map(([phase, seconds]) => `${phaseName(phase)} ${duration(seconds)}${against(phase)}`);
  return parts.join(" · ");
}
