// Charts, as SVG. Each says in words what it shows, and patterns go with its colours.

import { h } from "./dom.js";
import { capital, clock, counted, duration, moment, number, sum } from "./format.js";

const ORDER = "succeeded failed lost cancelled running suspended assigned pending blocked".split(" ");
const ENDED = new Set(ORDER.slice(0, 4));
const share = (value) => `${(100 * value).toFixed(2)}%`;

// The runs of values that are known, each as [first, end].
function runs(values) {
  const inside = (x) => x >= 0 && x < values.length && values[x] !== null;
  const edges = [...values.keys(), values.length].filter((x) => inside(x) !== inside(x - 1));
  return edges.flatMap((x, at) => (at % 2 ? [] : [[x, edges[at + 1]]]));
}

// The outline of a step function, and the area below it. Both have gaps where it is unknown.
function steps(values, top) {
  const y = (value) => (100 - (100 * Math.min(value, top)) / top).toFixed(2);
  const drawn = { line: "", area: "" };
  for (const [first, end] of runs(values)) {
    let line = `M${first} ${y(values[first])}`;
    for (let x = first + 1; x < end; x += 1) {
      if (values[x] !== values[x - 1]) line += `H${x}V${y(values[x])}`;
    }
    drawn.line += `${line}H${end}`;
    drawn.area += `${line}H${end}V100H${first}Z`;
  }
  return drawn;
}

function plot({ start, end, cores, used: sampled }, top, tips) {
  // Use is sampled, and so lags behind a shrink.
  const used = sampled.map((value, x) => (value === null || cores[x] === null ? null : Math.min(value, cores[x])));
  const [has, uses] = [steps(cores, top), steps(used, top)];
  const unwatched = steps(cores.map((value, x) => (used[x] === null ? value : null)), top);
  const falls = cores.flatMap((value, x) => (value !== null && value < cores[x - 1] ? [x] : []));
  const known = cores.filter((value) => value !== null);
  const range = known.length ? `from ${number(Math.min(...known))} to ${number(Math.max(...known))}` : "unknown";
  const label = `Cores over the last ${duration(end - start)}: ${range}, with ${counted(falls.length, "fall")}` +
    `. In use: up to ${number(Math.max(0, ...used))}${unwatched.area ? ", and in part not recorded" : ""}`;
  const tip = (x) =>
    `${clock(start + ((end - start) * (x + 1)) / cores.length)}: ${counted(cores[x], "core")}` +
    (used[x] === null ? ", use not recorded" : `, ${number(used[x])} in use`);
  return h(
    "div.plot",
    { role: "img", "aria-label": label },
    h(
      "svg",
      { viewBox: `0 0 ${cores.length} 100`, preserveAspectRatio: "none" },
      h("path.grid", { d: `M0 0H${cores.length}M0 50H${cores.length}M0 100H${cores.length}` }),
      h("path.has-area", { d: has.area }),
      h("path.unwatched", { d: unwatched.area }),
      h("path.uses", { d: uses.area }),
      h("path.has", { d: has.line }),
      tips &&
        cores.map(
          (value, x) =>
            value !== null && x % 3 === 2 &&
            h("rect.tip", { x: x - 2, width: 3, height: 100 }, h("title", tip(x))),
        ),
    ),
    // Beyond a few, the marks would be one bar, and the line shows the falls.
    falls.length <= cores.length / 6 &&
      h("svg.falls", falls.map((x) => h("svg", { x: share(x / cores.length) }, h("path", { d: "M-4 0h8l-4 6z" })))),
  );
}

const peakOf = (chart) => Math.max(1, ...chart.cores);

export const sparkline = (chart, peak) => plot(chart, Math.max(peak, peakOf(chart)), false);

export function coresChart(chart) {
  const peak = peakOf(chart);
  const step = 2 * 10 ** Math.max(Math.floor(Math.log10(peak / 2)), 0);
  const top = Math.ceil(peak / step) * step;
  return h(
    "div.chart",
    h("div.scale", { "aria-hidden": true }, [top, top / 2, 0].map((value) => h("span", number(value)))),
    plot(chart, top, true),
    timeAxis(chart.start, chart.end),
  );
}

export function timeAxis(start, end) {
  const marks = [0, 0.25, 0.5, 0.75, 1].map((part) => start + part * (end - start));
  return h("div.axis", { "aria-hidden": true }, marks.map((at) => h("span", moment(at, end - start))));
}

export const legend = (...entries) =>
  h("ul.legend", entries.map(([kind, text]) => h("li", swatch(kind), text)));

const swatch = (kind) =>
  h("svg.swatch", { "aria-hidden": true }, kind === "fall"
    ? h("path.fall", { d: "M2 3h10l-5 8z" })
    : h(`rect.${kind}`, { width: 14, height: 12, rx: 2 }));

export function coresLegend(...charts) {
  const gaps = charts.some(({ cores, used }) => cores.some((value, x) => value > 0 && used[x] === null));
  return legend(["has-area", "Cores"], ["uses", "In use"], ...(gaps ? [["unwatched", "Use not recorded"]] : []), ["fall", "Shrink"]);
}

export const timelineLegend = () =>
  legend(["pending", "Requeued"], ["running", "Running"], ["suspended", "Suspended"], ["tick", "New attempt"]);

export const statesIn = (counts) => ORDER.filter((state) => counts[state]);
export const total = (counts) => sum(Object.values(counts));
export const ended = (counts) => sum([...ENDED].map((state) => counts[state] ?? 0));

export const inWords = (counts) => statesIn(counts).map((state) => `${number(counts[state])} ${state}`).join(", ");

// It fills as tasks end.
export function progress(counts) {
  const label = inWords(counts);
  let before = 0;
  const parts = statesIn(counts).filter((state) => ENDED.has(state)).map((state) => {
    const [x, width] = [before, counts[state] / total(counts)];
    before += width;
    return h(`rect.${state}`, { x: share(x), width: share(width), height: "100%" });
  });
  return h("svg.bar", { role: "img", "aria-label": label || "no tasks" }, h("title", label), parts);
}

// What a queue uses of the cluster, against its guarantee and its maximum.
export function shareBar(queue, cores) {
  const of = (amount) => share(Math.min(amount.cores / (cores || 1), 1));
  const label = `${number(queue.used.cores)} cores used, ${number(queue.guarantee.cores)} guaranteed`;
  return h(
    "svg.bar.share",
    { role: "img", "aria-label": label },
    h("title", label),
    h("rect.pending", { width: of(queue.max), height: "100%", rx: 3 }),
    h("rect.running", { width: of(queue.used), height: "100%", rx: 3 }),
    h("line.mark", { x1: of(queue.guarantee), x2: of(queue.guarantee), y1: -3, y2: 11 }),
  );
}

// A task's states from `start` to `end`. A tick begins each attempt.
export function timeline(story, start, end, now) {
  const x = (at) => Math.min(Math.max((at - start) / (end - start), 0), 1);
  const spans = story
    .map(([at, state], step) => ({ at, state, until: story[step + 1]?.[0] ?? now }))
    .filter(({ state }) => !ENDED.has(state));
  const told = ({ at, state, until }) => `${state} for ${duration(Math.max(until - at, 0))} from ${clock(at)}`;
  const drawn = spans.filter(({ until }) => until >= start);
  return h(
    "svg.timeline",
    { role: "img", "aria-label": spans.map(told).join(", ") || "never placed" },
    drawn.map((span) =>
      h(
        `rect.${span.state}`,
        { x: share(x(span.at)), width: share(Math.max(x(span.until) - x(span.at), 0.002)), y: 2, height: 12 },
        h("title", capital(told(span))),
      ),
    ),
    drawn
      .filter(({ at, state }) => state === "assigned" && at >= start)
      .map(({ at }) => h("line.mark", { x1: share(x(at)), x2: share(x(at)), y2: 16 })),
  );
}
