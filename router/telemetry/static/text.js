// Builds elements and formats numbers. A string only ever becomes a text node, so a tenant's name
// cannot inject markup.

export const byId = (id) => document.getElementById(id);

/** Returns a new element. `kind` is a tag with its classes, as in "span.chip.bad". */
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

/** Replaces an element's children, unless they are the same or the user is selecting text in them. */
export function fill(parent, ...children) {
  const selection = getSelection();
  if (!selection.isCollapsed && parent.contains(selection.anchorNode)) return;
  const fresh = parent.cloneNode();
  fresh.append(...children.flat().filter(Boolean));
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

/** Returns a bar filled to `share`, with a mark at `due` if that is given. */
export function bar(share, due) {
  const along = (part) => `${(Math.min(part ?? 0, 1) * 100).toFixed(1)}%`;
  const mark = due != null && styled(el("i.due"), { left: along(due) });
  return el("span.bar", styled(el("i.level"), { width: along(share) }), mark);
}

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const NOTHING = "–";
export const count = (value) => value.toLocaleString("en");
export const compact = (value) => short.format(value);
export const percent = (share) => (share == null ? NOTHING : `${Math.round(share * 100)}%`);
export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
export const tenantName = (name) => name ?? "all others";
export const reasonName = (reason) => reason.replace(/^rejected-/, "");

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 7200) return `${Number((seconds / 60).toFixed(1))} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}
