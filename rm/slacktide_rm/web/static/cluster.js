// The overview, and the views of nodes and queues.

import { coresChart, coresLegend, legend, timelineLegend } from "./charts.js";
import { h } from "./dom.js";
import { ago, counted, duration, number, percent, size, sum, work } from "./format.js";
import * as ui from "./parts.js";

const all = (view, text) => h("a.more", { href: ui.address(view) }, `${text} →`);
const noNodes = () => ui.empty("No node has joined. Start one with ", ui.code("slacktide agent"), ".");
const coresCard = (chart, place) =>
  ui.card("Cores over time", [coresLegend(), ui.windows(place)], coresChart(chart));

export function overview(data, place) {
  const { savings, now } = data;
  const states = Object.entries(data.node_states);
  const waiting = sum(data.queues.filter((queue) => !queue.parent).map((queue) => queue.waiting_tasks));
  return [
    h("h1.unseen", { tabindex: -1 }, "Overview"),
    ui.figures(
      ui.figure("Cores in use", number(data.used_cores), `of ${number(data.cores)}`,
        states.length ? `Nodes: ${states.map(([state, count]) => `${number(count)} ${state}`).join(", ")}` : "No nodes"),
      ui.figure("Tasks running", number(data.running_tasks), "",
        `${number(waiting)} waiting, in ${counted(data.live_jobs, "live job")}`),
      ui.figure("Tasks suspended", number(data.suspended_tasks), "", "Frozen, with their progress kept",
        data.suspended_tasks ? "warn" : "plain"),
      ui.figure("Saved by suspension, last day", ...work(savings.saved_core_seconds),
        `${counted(savings.suspensions, "suspension")}; ${work(savings.wasted_core_seconds).join(" ")} lost`, "good"),
      savings.moves > 0 && ui.figure("Kept by moves, last day", ...work(savings.moved_core_seconds), counted(savings.moves, "move"), "good"),
    ),
    h("div.split", coresCard(data.chart, place), ui.card("Latest shrinks", null, ui.shrinkList(data.shrinks, now, true))),
    ui.card("Nodes", all("nodes", "All nodes"), data.nodes.length ? ui.nodeCards(data.nodes) : noNodes()),
    h(
      "div.split",
      ui.card("Latest jobs", all("jobs", "All jobs"), data.jobs.length
        ? ui.jobTable(data.jobs, now, false)
        : ui.empty("No job yet. Try ", ui.code("slacktide run -- hostname"), ".")),
      ui.card("Queues", all("queues", "Details"), ui.queueTable(data.queues.slice(0, 6), false)),
    ),
    suspendedCard(data),
  ];
}

function suspendedCard({ suspended, suspended_tasks: count, now }) {
  const columns = [
    ["Job", (row) => ui.jobLink(row.job, row.job_name), "name"],
    ["Task", (row) => ui.taskLink(row.job, row.task), "name"],
    ["Node", (row) => ui.nodeLink(row.task.node), "name"],
    ["Reason", (row) => ui.reasonOf(row.task), "grow"],
    ["Progress kept", (row) => duration(row.task.run_seconds), "right.extra"],
    ["Since", (row) => ago(row.timeline.at(-1)[0], now), "right.extra"],
  ];
  return ui.card(
    "Suspended tasks",
    count > suspended.length && ui.quiet(`The latest ${suspended.length} of ${number(count)}`),
    count ? ui.table("Suspended tasks", columns, suspended, ui.taskKey) : ui.empty("No task is suspended."),
  );
}

export function nodes(data, place) {
  const page = Number(place.query.page ?? 0);
  const [first, last] = [page * data.page_size + 1, page * data.page_size + data.nodes.length];
  const turn = (key, to, text) => h("a", { key, href: ui.address("nodes", { ...place.query, page: to || "" }) }, text);
  const none = place.query.find || page ? ui.empty("No node matches.") : noNodes();
  return [
    ui.heading("Nodes", ui.search("Name, rack, label or state", "find", place),
      ui.choices("Order", place, "order", [["", "By name"], ["trouble", "Most shrunk"], ["shrinks", "Least stable"]])),
    ui.card("Cores of each node", [coresLegend(), ui.windows(place)],
      data.nodes.length ? ui.nodeCards(data.nodes) : none,
      (page > 0 || last < data.total) && h(
        "nav.pages",
        { "aria-label": "Pages" },
        data.nodes.length > 0 && ui.quiet(`${number(first)} to ${number(last)} of ${number(data.total)}`),
        page > 0 && turn("previous", page - 1, "← Previous page"),
        last < data.total && turn("next", page + 1, "Next page →"),
      )),
  ];
}

export function node(data, place) {
  const { node, now, tasks } = data;
  const pairs = (mapping) => {
    const entries = Object.entries(mapping);
    return entries.length > 0 && entries.map(([key, value]) => [ui.code(`${key}=${value}`), " "]);
  };
  const columns = [
    ["Job", (row) => ui.jobLink(row.job, row.job_name), "name"],
    ["Task", (row) => ui.taskLink(row.job, row.task), "name"],
    ["State", (row) => ui.badge(row.task.state)],
    ui.timelineColumn(tasks, now, data.chart),
    ["Reason", (row) => ui.reasonOf(row.task), "reason"],
  ];
  return [
    ui.heading(node.name, ui.badge(node.state)),
    ui.figures(
      ui.figure("Cores in use", number(node.used.cores), `of ${number(node.cores)}`, `It has had up to ${number(node.peak_cores)}`),
      ui.figure("Tasks running", number(node.running_tasks), "", `${number(node.suspended_tasks)} suspended`),
      ui.figure("Memory reserved", size(node.used.memory_bytes), `of ${size(node.memory_bytes)}`, `Network load ${percent(node.network_load)}`),
      ui.figure("Stability", node.shrinks_per_day === null ? "–" : number(node.shrinks_per_day), "shrinks a day",
        node.shrinks_per_day === null ? "Too little history to tell" : "Recent days count most"),
    ),
    h("div.split", coresCard(data.chart, place), ui.card("Latest shrinks", null, ui.shrinkList(data.shrinks, now, false))),
    ui.card("Tasks on this node", tasks.length > 0 && timelineLegend(),
      tasks.length ? ui.table("Tasks", columns, tasks, ui.taskKey) : ui.empty("It holds no task."),
      data.total > tasks.length && ui.empty(`And ${number(data.total - tasks.length)} more.`)),
    h(
      "div.split",
      ui.card("Why", null, data.reasons.length
        ? h("ul.reasons", data.reasons.map((reason) => h("li", ui.prose(reason))))
        : ui.empty("Nothing to explain.")),
      ui.card("About", null, ui.facts(
        ["Rack", node.rack], ["Labels", pairs(node.labels)], ["Resources", pairs(node.resources)],
        ["Isolation", node.isolation], ["Agent", node.version],
        ["CRIU", node.checkpoint_obstacle ? "No" : "Works"], ["Remarks", node.remarks.join("; ")],
      )),
    ),
  ];
}

export function queues({ queues }) {
  const policy = queues[0] && ui.quiet("Order ", ui.code(queues[0].order), ", placement ", ui.code(queues[0].placement));
  const key = legend(["running", "Used"], ["tick", "Guarantee"], ["pending", "Up to its maximum"]);
  return [ui.heading("Queues", policy), ui.card("Queue tree", key, ui.queueTable(queues, true))];
}
