// The overview, and the views of nodes and queues.

import { coresChart, coresLegend, legend, timelineLegend } from "./charts.js";
import { h } from "./dom.js";
import { ago, counted, date, duration, number, percent, size, sum, work } from "./format.js";
import * as ui from "./parts.js";

const FEW_QUEUES = 6;
const all = (view, text) => h("a.more", { href: ui.address(view) }, `${text} →`);
const noNodes = () => ui.empty("The cluster has no nodes. Start one with ", ui.code("slacktide agent"), ".");
const coresCard = (chart, place) =>
  ui.card("Cores over time", [coresLegend(chart), ui.windows(place)], coresChart(chart));

export function overview(data, place) {
  const { savings, now } = data;
  const states = Object.entries(data.node_states);
  const nodeCount = sum(Object.values(data.node_states));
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
    ui.card("Nodes", all("nodes", nodeCount > data.nodes.length ? `All ${number(nodeCount)} nodes` : "All nodes"), data.nodes.length ? ui.nodeCards(data.nodes) : noNodes()),
    h(
      "div.split",
      ui.card("Latest jobs", all("jobs", "All jobs"), data.jobs.length
        ? ui.jobTable(data.jobs, now, false)
        : ui.empty("No job yet. Try ", ui.code("slacktide run -- hostname"), ".")),
      queuesCard(data.queues),
    ),
    suspendedCard(data),
  ];
}

// Of those that take jobs, the busiest.
function queuesCard(queues) {
  const parents = new Set(queues.map((queue) => queue.parent));
  const leaves = queues.filter((queue) => !parents.has(queue.name));
  const load = (queue) => queue.used.cores + queue.waiting_cores;
  const busiest = new Set(leaves.toSorted((a, b) => load(b) - load(a) || b.active_jobs - a.active_jobs).slice(0, FEW_QUEUES));
  return ui.card("Queues", all("queues", "Details"),
    ui.queueTable(queues, leaves.filter((queue) => busiest.has(queue))),
    leaves.length > busiest.size && h("p.rest", `The ${busiest.size} busiest of ${number(leaves.length)}`));
}

function suspendedCard({ suspended, suspended_tasks: count, now }) {
  const columns = [
    ["Job", (row) => ui.jobLink(row.job, row.job_name), "name"],
    ["Task", (row) => ui.taskLink(row.job, row.task), "name"],
    ["Node", (row) => ui.nodeLinks(row.task), "name"],
    ["Reason", (row) => ui.reasonOf(row.task), "reason"],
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
  const [before, shown] = [page * data.page_size, data.nodes.length];
  const none = place.query.find || page ? ui.empty("No node matches.") : noNodes();
  return [
    ui.heading("Nodes", ui.search("Name, rack, label or state", "find", place),
      ui.choices("Order", place, "order", [["", "By name"], ["trouble", "Most shrunk"], ["shrinks", "Least stable"]])),
    ui.card("Cores of each node", [coresLegend(...data.nodes.map((card) => card.chart)), ui.windows(place)],
      data.nodes.length ? ui.nodeCards(data.nodes) : none,
      ui.pages(place, {
        before, shown, total: data.total,
        previous: page > 0 && { page: page - 1 || "" },
        next: before + shown < data.total && { page: page + 1 },
      })),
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
    tasks.some((row) => row.task.nodes.length > 1) && ["Nodes", (row) => ui.nodeLinks(row.task), "extra"],
    ui.timelineColumn(tasks, now, data.chart),
    ["Reason", (row) => ui.reasonOf(row.task), "reason"],
  ];
  return [
    ui.heading(node.name, ui.badge(node.state)),
    node.remarks.length > 0 && ui.card("Remarks", null, h("ul.reasons.warn", node.remarks.map((remark) => h("li", ui.prose(remark))))),
    ui.figures(
      ui.figure("Cores in use", number(node.used.cores), `of ${number(node.cores)}`, `It has had up to ${number(node.peak_cores)}`),
      ui.figure("Tasks running", number(node.running_tasks), "", `${number(node.suspended_tasks)} suspended`),
      ui.figure("Memory reserved", size(node.used.memory_bytes), `of ${size(node.memory_bytes)}`, `Network load ${percent(node.network_load)}`),
      node.resources.gpu > 0 && ui.figure("GPUs in use", number(node.used.resources.gpu ?? 0), `of ${number(node.resources.gpu)}`),
      node.ends_at && ui.figure("Ends in", duration(Math.max(node.ends_at - now, 0)), "",
        [date(node.ends_at), node.end_reason && `: ${node.end_reason}`], "warn"),
      ui.figure("Shrinks, last day", number(data.shrink_count), "",
        node.shrinks_per_day !== null && `${number(Math.round(10 * node.shrinks_per_day) / 10)} a day since it joined, recent days counting most`),
    ),
    h("div.split", coresCard(data.chart, place), ui.card("Latest shrinks", null, ui.shrinkList(data.shrinks, now, false))),
    ui.card("Tasks on this node", tasks.length > 0 && [timelineLegend(), ui.link("jobs", { node: node.name }, "Their jobs →")],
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
        ["CRIU", node.checkpoint_obstacle ? ["No: ", ui.prose(node.checkpoint_obstacle)] : "Works"],
      )),
    ),
  ];
}

export function queues({ queues, users, user_count: count }) {
  const policy = queues[0] && ui.quiet("Order ", ui.code(queues[0].order), ", placement ", ui.code(queues[0].placement));
  const key = legend(["running", "Used"], ["tick", "Guarantee"], ["pending", "Up to its maximum"]);
  const columns = [
    ["User", (user) => ui.link("jobs", { find: user.name }, user.name), "name"],
    ["Core-hours, last week", (user) => number(Math.round(user.core_seconds / 36) / 100), "right"],
    ["Part of recent use", (user) => percent(user.recent_share), "right"],
  ];
  return [
    ui.heading("Queues", policy),
    ui.card("Queue tree", key, ui.queueTable(queues)),
    ui.card("Fair share", ui.quiet("Recent use fades with time"),
      users.length ? ui.table("Users", columns, users, (user) => user.name) : ui.empty("Nothing has run in the last week."),
      count > users.length && h("p.rest", `The ${users.length} who used most, of ${number(count)}`)),
  ];
}
