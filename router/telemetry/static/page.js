// The page's entry point. It holds an admin's token or a team's key, polls the app, and shows the
// chosen model.

import { Charts } from "./charts.js";
import { showFleet } from "./fleet.js";
import { showRequests } from "./requests.js";
import { showBatches, showLimits } from "./tenants.js";
import { byId, clock, count, el, fill } from "./text.js";
import { showTraffic } from "./traffic.js";

const INTERVAL = 2000; // milliseconds between two polls
const TIMEOUT = 8000;
const REFUSED = "That token or key was refused.";
const TOKEN = `sluice-token:${location.pathname}`; // a storage key; one host may serve several apps

const main = document.querySelector("main");
const points = new Map(); // the charts' points, by model
let overview = null;
let status = null;
let view = "admin"; // the prefix of the routes that take the token; a team's is "v1"
let away = false; // whether the last poll of the overview failed
let chosen = new URLSearchParams(location.search).get("model");

const causeName = (cause) => (Object.hasOwn(overview.labels, cause) ? overview.labels[cause] : cause);
const charts = new Charts(byId("charts"), causeName);

/** Returns the JSON of a route, or null if the token is missing or neither an admin's nor a team's. */
async function ask(path) {
  const token = sessionStorage.getItem(TOKEN);
  if (!token) return null;
  const asked = view;
  const response = await fetch(`${asked}/${path}`, {
    headers: { authorization: `Bearer ${token}` },
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT),
  });
  const body = await response.json();
  if (token !== sessionStorage.getItem(TOKEN)) return null;
  if (response.ok) return body;
  if (response.status !== 401) throw new Error(body.error.message);
  if (asked !== "admin") return signOut(REFUSED);
  view = "v1";
  return ask(path);
}

/** Shows the request with this id, or else the latest slow and failed ones. It costs too much to poll. */
async function lookUp(id) {
  try {
    showRequests((await ask(id ? `requests/${encodeURIComponent(id)}` : "requests"))?.requests ?? []);
  } catch (error) {
    fill(byId("requests"), el("p.muted", error.message));
  }
}

/** Reads the overview, asking only for the chart points that the page does not have yet. */
async function readOverview() {
  const latest = Math.min(...[...points.values()].map((kept) => kept.at(-1)?.at ?? 0));
  const fresh = await ask(`overview?since=${points.size ? latest : 0}`);
  if (!fresh) return;
  for (const name of points.keys()) if (!Object.hasOwn(fresh.models, name)) points.delete(name);
  for (const [name, { history }] of Object.entries(fresh.models)) {
    const kept = (points.get(name) ?? []).filter(({ at }) => at > fresh.now - fresh.span && at <= fresh.now);
    points.set(name, [...kept, ...history.filter(({ at }) => at > (kept.at(-1)?.at ?? 0))]);
  }
  if (!overview) lookUp();
  overview = fresh;
}

// The two routes are polled apart, so that a slow Fleet does not hold up the queues' figures.
const readers = [
  () => readOverview().then(() => (away = false), () => (away = true)),
  () => ask("status").then((fresh) => (status = fresh), () => {}),
];

const refresh = (read) => read().then(show);

async function keepReading(read) {
  try {
    if (!document.hidden) await refresh(read);
  } finally {
    setTimeout(keepReading, INTERVAL, read);
  }
}

function show() {
  if (!sessionStorage.getItem(TOKEN)) return;
  setLink(away ? "away" : "live", away ? "No answer" : "Live");
  document.body.dataset.view = view;
  byId("viewer").hidden = !overview?.tenant;
  fill(byId("viewer"), overview?.tenant);
  const names = Object.keys(overview?.models ?? {});
  fill(byId("notices"), notices(names).map((notice) => el("p.card", notice)));
  if ((main.hidden = !names.length)) return;
  if (!names.includes(chosen)) {
    chosen = names.reduce((a, b) => (overview.models[b].queued > overview.models[a].queued ? b : a));
  }
  const model = overview.models[chosen];
  const tenants = model.bands.flatMap((band) => band.tenants.map((tenant) => tenant.name));
  document.title = `${model.queued ? `${count(model.queued)} waiting · ` : ""}${chosen} · Sluice`;
  showTabs(names);
  charts.draw(points.get(chosen), overview.now, tenants);
  showTraffic(model, overview.window, causeName, charts.tenants);
  showFleet(status?.models?.[chosen]);
  showLimits(status?.limits ?? {});
  showBatches(status?.batches ?? []);
}

function notices(names) {
  if (away) {
    const age = overview ? ` What is shown is from ${clock(overview.now)}.` : "";
    return [`The app is not answering. Trying again.${age}`];
  }
  return [
    overview && !names.length && "No model has been sampled yet.",
    status?.fleet === "unreachable" && "The Fleet is not answering. Requests are still served.",
    ...(status?.warnings ?? []),
  ].filter(Boolean);
}

function showTabs(names) {
  const tabs = names.map((name) => {
    const { queued } = overview.models[name];
    const tab = el("button", el("bdi", name), queued > 0 && el("span.chip.warn", count(queued)));
    return Object.assign(tab, { value: name, ariaPressed: name === chosen });
  });
  const focused = document.activeElement.closest("nav button")?.value;
  fill(byId("models"), tabs);
  [...byId("models").children].find((tab) => tab.value === focused)?.focus();
}

function setLink(state, words) {
  document.body.dataset.link = state;
  fill(byId("link"), words);
}

function signIn(token) {
  // `fetch` throws on characters that a header cannot hold, which would look as if the app were down.
  if (/[^\x20-\xff]/.test(token)) return signOut(REFUSED);
  forget();
  sessionStorage.setItem(TOKEN, token);
  byId("sign-in").hidden = true;
}

function signOut(why) {
  sessionStorage.removeItem(TOKEN);
  setLink("locked", "Locked");
  fill(byId("sign-in-why"), why);
  byId("sign-in").hidden = false;
  forget();
  return null;
}

/** Drops what the last token was shown, since the next may be another team's. */
function forget() {
  for (const id of ["models", "notices", "requests"]) fill(byId(id));
  main.hidden = byId("viewer").hidden = true;
  points.clear();
  overview = status = null;
  view = "admin";
}

/** Signs in with the token that `sluice ui` puts in the link, and removes it from the address bar. */
function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", location.pathname + location.search);
  if (token) signIn(token);
  else if (!sessionStorage.getItem(TOKEN)) signOut("This page needs a token or a key.");
}

byId("models").addEventListener("click", ({ target }) => {
  chosen = target.closest("button")?.value ?? chosen;
  history.replaceState(null, "", `?${new URLSearchParams({ model: chosen })}`);
  show();
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("token").value.trim());
  event.target.reset();
  readers.forEach(refresh);
});
byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  lookUp(byId("request-id").value.trim());
});
addEventListener("hashchange", () => {
  takeTokenFromAddress();
  readers.forEach(refresh);
});
document.addEventListener("visibilitychange", () => document.hidden || readers.forEach(refresh));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);

takeTokenFromAddress();
readers.forEach(keepReading);
