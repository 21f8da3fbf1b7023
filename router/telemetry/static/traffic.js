// Shows who is waiting for one model and why, from the overview.

import {
  NOTHING, bar, byId, count, duration, el, fill, percent, reasonName, styled, tenantName,
} from "./text.js";

export function showTraffic(model, window, causeName, palette) {
  byId("verdict").dataset.state = model.queued ? "waiting" : model.refused ? "refusing" : "clear";
  fill(byId("headline"), model.headline);
  fill(byId("detail"), model.detail);
  for (const id of ["window", "refusals-window"]) fill(byId(id), `last ${duration(window)}`);
  fill(
    byId("figures"),
    figure("Waiting", count(model.queued)),
    figure("Running", count(model.inFlight)),
    figure("Longest wait", model.queued ? duration(model.longestWait) : NOTHING),
    figure("TTFT p50", duration(model.ttftP50)),
    figure("TTFT p95", duration(model.ttftP95)),
    figure("Tokens a second", count(Math.round(model.tokensPerSecond))),
    figure("Cache hits", percent(model.cacheHits)),
    model.sessions && [ // a team is not given the figures of the whole model
      figure("Sessions held", count(model.sessions.held)),
      figure("Sessions waiting", count(model.sessions.waiting)),
      figure("Engine preemptions", count(model.enginePreemptions)),
      figure("Paced steps a second", count(Math.round(model.pacedStepsPerSecond))),
    ],
  );
  const gauges = Object.entries(model.pressures).map(([cause, value]) =>
    el(
      `div.gauge.${cause === model.scarce || value >= 1 ? "full" : ""}`,
      el("span", causeName(cause)),
      bar(value),
      el("b", percent(value)),
    ),
  );
  fill(byId("pressures"), gauges.length ? gauges : el("p.muted", "No replica is ready."));
  const rows = model.bands.flatMap((band) => [
    bandRow(band),
    ...band.tenants.map((tenant) => tenantRow(tenant, causeName, palette)),
  ]);
  fill(byId("flows"), rows.length ? rows : el("tr.band", wide(el("span.muted", "No requests."))));
  const refusals = model.refusals.map(({ reason, count: times, meaning }) =>
    el("div.entry", el("b", `${count(times)} × ${reasonName(reason)}`), el("p.muted", meaning)),
  );
  fill(byId("refusals"), refusals.length ? refusals : el("p.muted", "None."));
}

const figure = (name, value) => el("div", el("dt", name), el("dd", value));
const wide = (...children) => Object.assign(el("td", ...children), { colSpan: 9 });

function bandRow(band) {
  const facts = [
    band.objectives.join(", "),
    `${count(band.queued)} waiting`,
    band.waitP95 != null && `answered requests waited ${duration(band.waitP95)} (p95)`,
  ];
  const about = el("span.muted", facts.filter(Boolean).join(" · "));
  return el("tr.band", wide(el("b", `Priority ${band.priority}`), about));
}

function tenantRow(tenant, causeName, palette) {
  const cell = (label, content, kind = "") => {
    const element = el(`td.${content === NOTHING || content === "0" ? "muted" : kind}`, content);
    element.dataset.label = label;
    return element;
  };
  const share = el(
    "span.share",
    bar(tenant.share, tenant.due),
    el("b", percent(tenant.share)),
    el("span.muted", tenant.due == null ? "" : `due ${percent(tenant.due)}`),
  );
  const name = el(tenant.name === null ? "em" : "bdi", tenantName(tenant.name));
  const row = el(
    "tr.tenant",
    el("th", el("i.swatch"), name),
    cell("Weight", String(tenant.weight ?? NOTHING)),
    cell("Share", share),
    cell("Running", count(tenant.inFlight)),
    cell("Waiting", count(tenant.queued), "strong"),
    cell("Longest wait", tenant.queued ? duration(tenant.longestWait) : NOTHING),
    cell("Waits for", tenant.cause ? el("span.chip.warn", causeName(tenant.cause)) : NOTHING),
    cell("TTFT p95", duration(tenant.ttftP95)),
    cell("Refused", count(tenant.refused), "refused"),
  );
  return styled(row, { "--colour": `var(${palette.of(tenant.name)})` });
}
