// The views of jobs and tasks.

import { ended, progress, statesIn, timeAxis, timeline, timelineLegend, total } from "./charts.js";
import { h } from "./dom.js";
import { ago, capital, clock, counted, duration, number, percent, size, words, work } from "./format.js";
import * as ui from "./parts.js";

const JOB_FILTERS = [["", "All"], ...["live", "succeeded", "failed", "cancelled"].map((state) => [state, capital(state)])];
const ATTEMPTS_KEPT = 10;

export function jobs(data, place) {
  const { state, user, from } = place.query;
  const none = state || user || from
    ? ui.empty("No job matches.")
    : ui.empty("No job yet. Try ", ui.code("slacktide run -- hostname"), ".");
  return [
    ui.heading("Jobs", ui.search("A user's exact name", "user", place), ui.choices("State", place, "state", JOB_FILTERS)),
    ui.card("Newest first", null, data.jobs.length ? ui.jobTable(data.jobs, data.now, true) : none, ui.pages(place, data.next)),
  ];
}

export function job(data, place) {
  const { job, now } = data;
  const about = `${job.user} · queue ${job.queue} · priority ${job.priority}`;
  return [
    ui.heading([h("span.id", `#${job.id}`), " ", job.name], ui.badge(job.state), job.held && ui.badge("held"), ui.quiet(about)),
    ui.figures(
      ui.figure("Tasks ended", number(ended(job.counts)), `of ${number(total(job.counts))}`, progress(job.counts)),
      ui.figure(job.ended_at ? "It took" : "Time so far", ui.jobTime(job, now), "", `Submitted ${ago(job.submitted_at, now)}`),
      ui.figure("Work that succeeded", ...work(job.useful_core_seconds),
        `${work(job.wasted_core_seconds).join(" ")} lost in ${counted(job.requeues, "requeue")}`),
      ui.figure("Saved by suspension", ...work(job.saved_core_seconds), counted(job.suspensions, "suspension"), "good"),
      job.moves > 0 && ui.figure("Kept by moves", ...work(job.moved_core_seconds), counted(job.moves, "move"), "good"),
    ),
    h(
      "div.split",
      ui.card("Why", data.more_why && ui.quiet("For the rest, run ", ui.code(`slacktide why ${job.id}`)), data.why.length
        ? h("ul.whys", data.why.map((why) => explanation(job.id, why)))
        : ui.empty("Nothing to explain.")),
      stagesCard(data, place),
    ),
    tasksCard(data, place),
  ];
}

function stagesCard({ job, stage_count: count }, { query }) {
  const stage = (each) =>
    h(
      "li",
      { key: each.name },
      h("div.row",
        count > 1
          ? h("a", { href: ui.address("job", { job: job.id, stage: each.name }), "aria-current": query.stage === each.name && "true" }, each.name)
          : h("b", each.name),
        ui.quiet(`${counted(each.cores, "core")} a task${each.checkpoint ? ` · checkpoint ${each.checkpoint}` : ""}`)),
      ui.progressCell(each.counts),
      each.command.length > 0 && h("code.command", each.command.map(quoted).join(" ").slice(0, 600)),
    );
  return ui.card("Stages", query.stage && ui.link("job", { job: job.id }, "Show all stages"),
    h("ul.stages", job.stages.map(stage)),
    count > job.stages.length && ui.empty(`And ${number(count - job.stages.length)} more.`));
}

const quoted = (argument) => (/^[\w@%+=:,./-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`);

function tasksCard({ job, tasks, state, next, now }, place) {
  const counts = job.stages.find((stage) => stage.name === place.query.stage)?.counts ?? job.counts;
  const filters = [
    ["all", "All"],
    ...(job.ended_at ? [] : [["placed", "On a node"]]),
    ...statesIn(counts).map((each) => [each, `${capital(each)} ${number(counts[each])}`]),
  ];
  const columns = [
    ["Task", (row) => [ui.taskLink(job.id, row.task), " ", ui.quiet(row.task.item)], "name"],
    ["State", (row) => ui.badge(row.task.state)],
    ["Node", (row) => ui.nodeLink(row.task.node), "name.extra"],
    ui.timelineColumn(tasks, now),
    ["Attempts", (row) => row.task.attempts, "right.extra"],
    ...(job.moves ? [["Moves", (row) => row.task.moves, "right.extra"]] : []),
    ["Reason", (row) => ui.reasonOf(row.task), "reason"],
  ];
  return ui.card("Tasks", [timelineLegend(), ui.choices("State", place, "state", filters, state)],
    tasks.length ? ui.table("Tasks", columns, tasks, ui.taskKey) : ui.empty("No task matches."),
    ui.pages({ ...place, query: { ...place.query, state } }, next));
}

function explanation(job, why) {
  const what = why.count === 1
    ? ui.taskLink(job, { stage: why.stage, index: why.tasks })
    : h("b", `${why.stage} ${why.tasks}`);
  return h(
    "li",
    { key: `${why.stage} ${why.count === 1 ? why.tasks : why.reason}` },
    h("div.line", what, ui.badge(why.state), why.reason !== why.state && why.reason && ui.quiet(words(why.reason))),
    why.summary !== words(why.reason ?? "") && h("p", ui.prose(why.summary)),
    why.remedy && h("p.quiet", ui.prose(why.remedy)),
  );
}

export function task(data, place) {
  const { job, now, tasks: [row], why: [why] } = data;
  const { task } = row;
  const start = row.timeline[0]?.[0];
  const end = Math.max(task.ended_at ?? now, start + 1);
  const used = [
    task.cpu_seconds !== null && `${duration(task.cpu_seconds)} of CPU`,
    task.peak_memory_bytes !== null && `${size(task.peak_memory_bytes)} at most`,
  ];
  return [
    h("nav.crumbs", { "aria-label": "Job" }, "← ", ui.jobLink(job.id, job.name)),
    ui.heading(`${task.stage} ${task.index}`, ui.badge(task.state), ui.quiet(task.item)),
    ui.figures(
      ui.figure("Node", ui.nodeLink(task.node), "", typeof why?.chance === "number" && `${percent(why.chance)} chance of no shrink, when placed`),
      ui.figure("Attempts", task.attempts, "", task.exit_code !== null && `Exit code ${task.exit_code}`),
      ui.figure("Has run", duration(task.run_seconds), "", used.filter(Boolean).join(", ")),
      ui.figure("Suspended for", duration(task.suspended_seconds), "", "In its latest attempt", task.state === "suspended" ? "warn" : "plain"),
      task.moves > 0 && ui.figure("Kept by moves", duration(task.kept_seconds), "", counted(task.moves, "move"), "good"),
    ),
    h(
      "div.split",
      ui.card("Timeline", start && timelineLegend(),
        start ? [timeline(row.timeline, start, end, now), timeAxis(start, end), story(row, why)] : ui.empty("No node has had it yet.")),
      ui.card("Why", null, why ? [h("ul.whys", explanation(job.id, why)), candidates(why)] : ui.empty("Nothing to explain.")),
    ),
    logCard(data, place),
  ];
}

function story(row, why) {
  const steps = why?.story.length ? why.story : row.timeline.map(([at, state]) => ({ at, state, cause: "" }));
  return ui.table("Story", [
    ["When", (step) => clock(step.at), "tight"],
    ["State", (step) => ui.badge(step.state)],
    ["Cause", (step) => ui.prose(step.cause), "most"],
  ], steps, (step) => `${step.at} ${step.state}`);
}

const candidates = (why) =>
  why.candidates.length > 0 && ui.table("Nodes weighed", [
    ["Node weighed", (each) => ui.nodeLink(each.node), "name"],
    ["Chance", (each) => percent(each.chance), "right"],
    ["Done in", (each) => duration(each.expected_seconds), "right"],
  ], why.candidates, (each) => each.node);

function logCard({ job, owns, tasks: [{ task }] }, place) {
  if (!owns) return ui.card("Log", null, ui.empty(`Only ${job.user} and admins can read this job's logs.`));
  const earlier = Array.from({ length: Math.min(Math.max(task.attempts - 1, 0), ATTEMPTS_KEPT) }, (_, back) => task.attempts - 1 - back);
  const options = [["", "Latest attempt"], ...earlier.map((attempt) => [String(attempt), `Attempt ${attempt}`])];
  return ui.card("Log", earlier.length > 0 && ui.choices("Attempt", place, "attempt", options),
    h("div.logs", { id: "logs", key: ui.address("task", place.query), "data-own": true }));
}
