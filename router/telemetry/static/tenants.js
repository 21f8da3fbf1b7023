// Shows tenants' limits, budgets and batch jobs, from the status.

import { bar, byId, count, duration, el, fill } from "./text.js";

const LIMITS_SHOWN = 20; // the fullest
const SCOPES = { objectives: "objective", models: "model", keys: "key" };
const TONES = { completed: "good", failed: "bad", expired: "bad", paused: "warn" };

const amount = (value) => value.toLocaleString("en", { maximumFractionDigits: 9 });

function show(id, entries) {
  byId(id).parentElement.hidden = !entries.length;
  fill(byId(id), entries);
}

/** Returns the limits of one scope, and of those inside it. */
function limitsIn(scope, whose) {
  return Object.entries(scope).flatMap(([name, use]) => {
    if (name in SCOPES) {
      return Object.entries(use).flatMap(([inner, its]) => limitsIn(its, `${whose}, ${SCOPES[name]} ${inner}`));
    }
    return use?.limit == null ? [] : [{ whose, name, ...use, share: use.limit ? use.used / use.limit : 1 }];
  });
}

export function showLimits(tenants) {
  const all = Object.entries(tenants).flatMap(([tenant, scope]) => limitsIn(scope, tenant));
  const entries = all.sort((a, b) => b.share - a.share).slice(0, LIMITS_SHOWN).map((limit) =>
    el(
      `div.entry.${limit.share >= 1 ? "full" : ""}`,
      el("div.line", el("b", el("bdi", limit.whose)), el("span", limit.name)),
      bar(limit.share),
      el(
        "p.muted",
        `${amount(limit.used)} of ${amount(limit.limit)} used`,
        limit.renewsIn != null && `, renews in ${duration(limit.renewsIn)}`,
      ),
    ),
  );
  show("limits", entries);
}

export function showBatches(jobs) {
  const entries = jobs.toReversed().map((job) => {
    const state = job.paused ? "paused" : job.status;
    const done = job.completed + job.failed;
    const facts = [
      job.model,
      `${count(done)} of ${count(job.total)} lines`,
      job.failed && `${count(job.failed)} failed`,
      job.secondsLeft && `${duration(job.secondsLeft)} left`,
    ];
    return el(
      "div.entry",
      el("div.line", el("b", el("bdi", job.tenant)), el("code", job.id), el(`span.chip.${TONES[state] ?? ""}`, state)),
      bar(job.total && done / job.total),
      el("p.muted", facts.filter(Boolean).join(" · ")),
    );
  });
  show("batches", entries);
}
