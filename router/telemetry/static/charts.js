// Draws the charts of the last few minutes with uPlot. Each point of a model's history has a list
// of [name, value] pairs for each chart.

import { Palette } from "./colours.js";
import {
  NOTHING, clock, compact, duration, el, fill, percent, reasonName, styled, tenantName,
} from "./text.js";

const HEIGHT = 128;
const SHORTEST_SPAN = 60; // seconds on the time axis
const LINES = 12; // the most that one chart draws
const LONGEST_STEP = 10; // seconds; a longer step means that the Router was down, so lines break

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const whole = (value) => compact(Math.round(value));
const bandName = (priority) => `priority ${priority}`;

/** One chart and its legend. `key` names its pairs in a point, and `absent` fills in for a missing one. */
class Chart {
  #plot = null;
  #drawn = "";
  #range = [0, 1];
  #lines = [];
  #area = el("div.plot");
  #legend = el("div.legend");

  constructor(options) {
    Object.assign(this, { absent: 0, top: 1, empty: "Nothing yet" }, options);
    this.card = el("figure.card", el("h2", this.title, el("small", this.unit)), this.#area, this.#legend);
    this.card.id = `chart-${this.key}`;
    new ResizeObserver(() => this.#plot?.setSize(this.#size)).observe(this.#area);
  }

  get #size() {
    return { width: this.#area.clientWidth, height: HEIGHT };
  }

  /** Returns the names with the largest totals, in an order that does not change with them. */
  names(points) {
    const totals = new Map();
    for (const [name, value] of points.flatMap((point) => point[this.key])) {
      totals.set(name, (totals.get(name) ?? 0) + value);
    }
    const most = [...totals].sort((a, b) => b[1] - a[1]).slice(0, LINES);
    return most.map(([name]) => name).sort((a, b) => b - a || String(a).localeCompare(b));
  }

  draw(points, range) {
    this.#range = range;
    this.#lines = this.names(points).map((name) => ({ name, colour: this.palette.of(name) }));
    const look = JSON.stringify([this.#lines, css("--line")]);
    if (look !== this.#drawn) {
      this.#drawn = look;
      this.#plot?.destroy();
      this.#plot = new uPlot(this.#options(), null, this.#area);
    }
    const rows = points.flatMap((point, index) => {
      const values = new Map(point[this.key]);
      const row = [point.at, ...this.#lines.map(({ name }) => values.get(name) ?? this.absent)];
      const away = index > 0 && point.at - points[index - 1].at > LONGEST_STEP;
      return away ? [[point.at - 1, ...this.#lines.map(() => null)], row] : [row];
    });
    this.#plot.setData(this.#plot.series.map((_, column) => rows.map((row) => row[column])));
    this.#showValues();
  }

  /** Fills the legend with the values under the pointer, or else with the latest ones. */
  #showValues() {
    const { data, cursor } = this.#plot;
    const entries = this.#lines.map(({ name, colour }, index) => {
      const value = data[index + 1]?.at(cursor.idx ?? -1);
      const swatch = styled(el("i.swatch"), { background: `var(${colour})` });
      const shown = value == null ? NOTHING : this.format(value);
      return el("span", swatch, el("bdi", this.label(name)), el("b", shown));
    });
    fill(this.#legend, entries.length ? entries : el("span", this.empty));
  }

  #options() {
    const axis = {
      stroke: css("--muted"),
      font: `11px ${css("--font")}`,
      ticks: { show: false },
      grid: { stroke: css("--line"), width: 1 },
    };
    const ticks = (format) => (_, values) => values.map((v) => (v == null ? "" : format(v)));
    const linear = { range: (_, __, most) => [0, Math.max(most ?? 0, this.top) * 1.08] };
    const logarithmic = {
      distr: 3,
      range: (_, least, most) => uPlot.rangeLog(Math.min(least ?? 1, 0.1), Math.max(most ?? 1, 1), 10, true),
    };
    const powers = (_, values) => values.map((v) => (Math.abs(Math.log10(v) % 1) < 1e-9 ? v : null));
    return {
      ...this.#size,
      padding: [8, 8, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, sync: { key: "time" } },
      hooks: { setCursor: [() => this.#plot && this.#showValues()] },
      scales: { x: { range: () => this.#range }, y: this.log ? logarithmic : linear },
      axes: [
        { ...axis, size: 22, space: 80, grid: { show: false }, values: ticks(clock) },
        {
          ...axis,
          size: 50,
          space: 26,
          values: ticks((value) => (value ? this.format(value) : "0")),
          ...(this.log && { filter: powers, grid: { ...axis.grid, filter: powers } }),
        },
      ],
      series: [
        {},
        ...this.#lines.map(({ colour }) => ({
          stroke: css(colour),
          width: 1.75,
          fill: this.filled ? `${css(colour)}1c` : undefined,
          points: { show: Boolean(this.log), size: 3.5, fill: css(colour) },
        })),
      ],
    };
  }
}

/** All the page's charts, which share one time axis. */
export class Charts {
  tenants = new Palette(0);
  #bands = new Palette(8);
  #charts;

  constructor(parent, causeName) {
    const tenants = { palette: this.tenants, label: tenantName };
    const bands = { palette: this.#bands, label: bandName, filled: true };
    this.#charts = [
      { key: "tokens", title: "Service", unit: "tokens a second", format: whole, ...tenants },
      { key: "queued", title: "Queue depth", unit: "requests", format: compact, top: 4, ...bands },
      { key: "wait", title: "Longest wait", unit: "in the queue", format: duration, ...bands },
      {
        key: "ttft", title: "Time to first token", unit: "p95, log scale", format: duration,
        log: true, absent: null, empty: "No stream has ended", ...tenants,
      },
      {
        key: "pressures", title: "Saturation", unit: "by cause", format: percent,
        palette: new Palette(5), label: causeName, absent: null,
      },
      {
        key: "refusals", title: "Refusals", unit: "a second", format: compact, filled: true,
        palette: new Palette(4), label: reasonName, empty: "None",
      },
    ].map((options) => new Chart(options));
    parent.append(...this.#charts.map((chart) => chart.card));
  }

  /** Redraws every chart. `tenants` are the names in the table, which need a colour too. */
  draw(points, now, tenants) {
    const names = new Map([[this.tenants, tenants]]);
    for (const chart of this.#charts) {
      names.set(chart.palette, [...(names.get(chart.palette) ?? []), ...chart.names(points)]);
    }
    for (const [palette, used] of names) palette.keep([...new Set(used)]);
    const range = [Math.min(points[0]?.at ?? now, now - SHORTEST_SPAN), now];
    for (const chart of this.#charts) chart.draw(points, range);
  }
}
