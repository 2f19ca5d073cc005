// Pieces that several views share.

import { ended, inWords, progress, shareBar, sparkline, timeAxis, timeline, total } from "./charts.js";
import { h } from "./dom.js";
import { ago, counted, date, duration, number, words } from "./format.js";

const SIGNS = {
  running: "▶\ufe0e", suspended: "❚❚", succeeded: "✓", failed: "✕", lost: "✕", cancelled: "⊘",
  pending: "○", blocked: "◌", assigned: "◐", ready: "●", draining: "◐", drained: "○",
  silent: "?", quarantined: "!", held: "❚❚", stopped: "⊘", delayed: "◷",
};

export function address(view, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  return `#/${view}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

export const link = (view, query, ...children) => h("a", { href: address(view, query) }, children);
export const nodeLink = (name) => (name ? link("node", { name }, name) : "–");
// All the nodes of a task. A table names only the first few.
export function nodeLinks({ node, nodes }, most = 3) {
  if (nodes.length < 2) return nodeLink(node);
  const links = nodes.slice(0, most).map((name, at) => [at > 0 && ", ", nodeLink(name)]);
  return [links, nodes.length > most && quiet(` and ${number(nodes.length - most)} more`)];
}
export const jobLink = (job, name) => link("job", { job }, h("span.id", `#${job}`), " ", name);
export const taskLink = (job, { stage, index }) => link("task", { job, stage, index }, `${stage} ${index}`);
export const empty = (...children) => h("p.empty", children);
export const code = (text) => h("code", text);
export const quiet = (...children) => h("span.quiet", children);

// The server's sentences put commands between backticks.
export const prose = (text) =>
  text.split(/`(slacktide [^`]*)`/).map((part, at) => (at % 2 ? code(part) : part));

export const badge = (state) =>
  h(`span.badge.is-${state}`, h("span.sign", { "aria-hidden": true }, SIGNS[state]), state);

export const heading = (title, ...aside) => h("div.heading", h("h1", { tabindex: -1 }, title), aside);

export const card = (title, aside, ...children) =>
  h("section.card", { key: title, "aria-label": title }, h("div.card-head", h("h2", title), aside), children);

export const figure = (label, value, unit, note, tone = "plain") =>
  h(`div.figure.${tone}`, h("dt", label), h("dd", h("strong", value), " ", quiet(unit)), h("dd.note", note));

export const figures = (...children) => h("dl.figures", children);

export const facts = (...pairs) =>
  h("dl.facts", pairs.filter((pair) => pair?.[1]).map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))));

// What a query says of the page that it is on.
export const FIRST_PAGE = { from: "", page: "", trail: "" };

// Links that each set one parameter of the current view, and go back to its first page.
export function choices(label, { view, query }, name, options, current = query[name] ?? "") {
  const choice = ([value, text]) =>
    h("a", {
      key: `is ${value}`,
      href: address(view, { ...query, ...FIRST_PAGE, [name]: value }),
      "aria-current": value === current && "true",
    }, text);
  return h("nav.choices", { key: name, "aria-label": label }, options.map(choice));
}

export const windows = (place) =>
  choices("Time shown", place, "window", [["", "Auto"], ["300", "5m"], ["3600", "1h"], ["21600", "6h"], ["86400", "24h"]]);

export const search = (label, name, { query }) =>
  h("input", { type: "search", name, value: query[name], placeholder: label, "aria-label": label, maxlength: 200 });

export const select = (label, name, { query }, values) =>
  h("select", { name, "aria-label": label },
    h("option", { key: "all", label }),
    [...new Set([...values, query[name]])].filter(Boolean).map((value) =>
      h("option", { key: `is ${value}`, value, selected: value === query[name] }, value)));

// `previous` and `next` are what to change in the query, if there is such a page.
export function pages({ view, query }, { before, shown, total, previous, next }) {
  const turn = (key, changes, text) => changes && h("a", { key, href: address(view, { ...query, ...changes }) }, text);
  return h(
    "nav.pages",
    { "aria-label": "Pages" },
    shown > 0 && quiet(`${number(before + 1)} to ${number(before + shown)} of ${number(Math.max(total, before + shown))}`),
    turn("first", (before > shown || (before > 0 && !previous)) && FIRST_PAGE, "First page"),
    turn("previous", previous, "← Previous page"),
    turn("next", next, "Next page →"),
  );
}

// A column is [title, cell, class]. A title may be an element. A phone puts it in each cell.
export function table(label, columns, rows, keyOf) {
  const shown = columns.filter(Boolean);
  const cell = (tag, kind) => (kind ? `${tag}.${kind}` : tag);
  return h(
    "div.scroll",
    h(
      "table",
      { "aria-label": label },
      h("thead", h("tr", shown.map(([title, , kind]) => h(cell("th", kind), { scope: "col" }, title)))),
      h("tbody", rows.map((row, at) =>
        h("tr", { key: keyOf(row, at) }, shown.map(([title, value, kind]) =>
          h(cell("td", kind), { "data-title": typeof title === "string" && title }, value(row)))))),
    ),
  );
}

export const progressCell = (counts) =>
  h("div.progress", progress(counts), quiet(`${number(ended(counts))} / ${number(total(counts))}`),
    total(counts) > 1 && h("span.states.quiet", inWords({ ...counts, succeeded: 0 })));

export const jobTime = (job, now) => duration(Math.max((job.ended_at ?? now) - job.submitted_at, 0));

export const jobBadges = (job) => [badge(job.state), job.held && badge("held"), job.begin_at && !job.ended_at && badge("delayed")];

export const jobTable = (jobs, now, whole) =>
  table("Jobs", [
    ["Job", (job) => jobLink(job.id, job.name), "name"],
    ["State", (job) => jobBadges(job)],
    ["Tasks ended", (job) => progressCell(job.counts), whole ? "grow" : "grow.wide"],
    ["User", (job) => job.user, "extra"],
    whole && ["Queue", (job) => job.queue, "extra"],
    whole && ["Suspensions", (job) => number(job.suspensions), "right.extra"],
    whole && ["Submitted", (job) => ago(job.submitted_at, now), "right.extra"],
    ["Time", (job) => jobTime(job, now), "right.extra"],
  ], jobs, (job) => job.id);

const timeLimits = (queue) => [
  queue.default_time_limit_seconds && `${duration(queue.default_time_limit_seconds)} a task by default`,
  queue.max_time_limit_seconds && `${duration(queue.max_time_limit_seconds)} a task at most`,
  queue.max_job_seconds && `${duration(queue.max_job_seconds)} a job`,
].filter(Boolean).join(", ");

// All of them as a tree, or only those that are `picked`, by their whole names.
export function queueTable(queues, picked) {
  const whole = !picked;
  const cores = queues.filter((queue) => !queue.parent).reduce((all, queue) => all + queue.guarantee.cores, 0);
  const most = Math.max(cores, ...queues.map((queue) => queue.max.cores));
  const name = (queue) => {
    const path = whole ? queue.name.split(".") : [queue.name];
    const above = path.slice(0, -1).map((part) => h("span.branch", h("span.unseen", `${part}.`)));
    return [above, h("b", path.at(-1)), " ", queue.stopped && badge("stopped")];
  };
  const loan = (queue) =>
    queue.borrowed_cores ? `borrows ${number(queue.borrowed_cores)}` : queue.lent_cores ? `lends ${number(queue.lent_cores)}` : "–";
  return table("Queues", [
    ["Queue", name, "name"],
    [whole ? "Share of the cores" : "Share", (queue) => shareBar(queue, most), "grow"],
    ["Used", (queue) => number(queue.used.cores), "right"],
    whole && ["Guarantee", (queue) => number(queue.guarantee.cores), "right"],
    whole && ["Max", (queue) => number(queue.max.cores), "right.extra"],
    whole && ["Loan", loan, "right.extra"],
    whole && ["Active jobs", (queue) => number(queue.active_jobs), "right.extra"],
    ["Waiting", (queue) => number(queue.waiting_tasks), "right"],
    whole && queues.some(timeLimits) && ["Time limits", timeLimits, "reason"],
  ], picked ?? queues, (queue) => queue.name);
}

export const gpus = ({ resources, used }) =>
  resources.gpu > 0 && `${number(used.resources.gpu ?? 0)} of ${counted(resources.gpu, "GPU")} in use`;

export const nodeCards = (cards) =>
  h("ul.nodes", cards.map(({ node, chart, shrink_count: shrinks }) =>
    h(
      "li.node",
      { key: node.name },
      h("div.row", h("h3", nodeLink(node.name)), badge(node.state)),
      sparkline(chart, node.peak_cores),
      h("p", h("b", number(node.used.cores)), ` of ${counted(node.cores, "core")} in use`),
      h("p.quiet", `${number(node.running_tasks)} running`,
        node.suspended_tasks > 0 && [", ", h("span.warn", `${number(node.suspended_tasks)} suspended`)]),
      node.ends_at && h("p.warn", `ends ${date(node.ends_at)}`),
      gpus(node) && h("p.quiet", gpus(node)),
      h("p.quiet", `${shrinks ? counted(shrinks, "shrink") : "no shrink"} in the last day`),
      node.remarks.length > 0 && h("p.warn", { title: node.remarks.join("\n") }, counted(node.remarks.length, "remark")),
    )));

export const shrinkList = (shrinks, now, named) =>
  shrinks.length
    ? table("Shrinks", [
        named && ["Node", (shrink) => nodeLink(shrink.node), "name"],
        ["Cores", (shrink) => `${number(shrink.before)} → ${number(shrink.after)}`, "tight"],
        ["When", (shrink) => ago(shrink.at, now), "right"],
      ], shrinks, (shrink) => `${shrink.node} ${shrink.at}`)
    : empty("No shrink in the last day.");

export const taskKey = (row) => `${row.job} ${row.task.stage} ${row.task.index}`;

export function reasonOf(task) {
  if (task.detail) return prose(task.detail);
  return task.reason ? words(task.reason) : "";
}

export function timelineColumn(rows, now, span) {
  const stories = rows.filter((row) => row.timeline.length);
  if (!stories.length) return null;
  const start = span?.start ?? Math.min(...stories.map((row) => row.timeline[0][0]));
  const end = span?.end ?? Math.max(start + 1, ...stories.map((row) => row.task.ended_at ?? now));
  const title = [h("span.unseen", "Timeline"), timeAxis(start, end)];
  return [title, (row) => timeline(row.timeline, start, end, now), "lane"];
}
