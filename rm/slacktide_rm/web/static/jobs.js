// The views of jobs and tasks.

import { ended, inWords, progress, statesIn, timeAxis, timeline, timelineLegend, total } from "./charts.js";
import { h } from "./dom.js";
import { ago, capital, clock, counted, date, duration, moment, number, percent, size, words, work } from "./format.js";
import * as ui from "./parts.js";

const JOB_FILTERS = [["", "All"], ...["live", "succeeded", "failed", "cancelled"].map((state) => [state, capital(state)])];
const ATTEMPTS_KEPT = 10;
const COMMAND_CHARACTERS = 300;
const ROW_CHARACTERS = 120;
// How many pages of tasks can be turned back one by one.
const TRAIL = 30;

export function jobs(data, place) {
  const { state, find, queue, node, from } = place.query;
  const none = state || find || queue || node || from
    ? ui.empty("No job matches.")
    : ui.empty("No job yet. Try ", ui.code("slacktide run -- hostname"), ".");
  // The job with just this id may be pages behind those whose ids contain it.
  const id = Number(find?.match(/^\s*(\d{1,15})\s*$/)?.[1]);
  return [
    ui.heading("Jobs", ui.search("Part of a name, id or user", "find", place), ui.select("All queues", "queue", place, data.queues),
      ui.choices("State", place, "state", JOB_FILTERS)),
    ui.card("Newest first",
      [
        id > 0 && data.next && !data.jobs.some((job) => job.id === id) && ui.link("job", { job: id }, `Go to job #${id}`),
        node && ui.quiet("With a task on ", ui.nodeLink(node), " · ", ui.link("jobs", { ...place.query, ...ui.FIRST_PAGE, node: "" }, "Any node")),
      ],
      data.jobs.length ? ui.jobTable(data.jobs, data.now, true) : none,
      ui.pages(place, {
        before: data.newer, shown: data.jobs.length, total: data.total,
        previous: data.newer > 0 && { from: data.previous },
        next: data.next && { from: data.next },
      })),
  ];
}

export function job(data, place) {
  const { job, now } = data;
  const about = `${job.user} · queue ${job.queue} · priority ${job.priority}`;
  return [
    ui.heading([h("span.id", `#${job.id}`), " ", job.name], ui.jobBadges(job), ui.quiet(about)),
    ui.figures(
      ui.figure("Tasks ended", number(ended(job.counts)), `of ${number(total(job.counts))}`, [progress(job.counts), inWords(job.counts)]),
      job.begin_at && !job.ended_at && ui.figure("Begins in", duration(Math.max(job.begin_at - now, 0)), "", `Not before ${date(job.begin_at)}`),
      ui.figure(job.ended_at ? "It took" : "Time so far", ui.jobTime(job, now), "", `Submitted ${ago(job.submitted_at, now)}`),
      ui.figure("Work that succeeded", ...work(job.useful_core_seconds),
        `${work(job.wasted_core_seconds).join(" ")} lost in ${counted(job.requeues, "requeue")}`),
      ui.figure("Saved by suspension", ...work(job.saved_core_seconds), counted(job.suspensions, "suspension"), "good"),
      job.moves > 0 && ui.figure("Kept by moves", ...work(job.moved_core_seconds), counted(job.moves, "move"), "good"),
    ),
    !job.ended_at && h("p.quiet", data.forecast?.job === job.id ? likely(data.forecast, now) : "Working out a forecast…"),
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

function likely({ start, end, detail }, now) {
  const span = ({ early, late }) => h("b", `${moment(early, late - now)} to ${moment(late, late - now)}`);
  return [start && ["Likely start: ", span(start), ". "], end ? ["Likely end: ", span(end), "."] : ["No forecast of its end: ", ui.prose(detail ?? "")]];
}

function stagesCard({ job, slurm, stage_count: count }, { query }) {
  const stage = (each) =>
    h(
      "li",
      { key: each.name },
      h("div.row",
        count > 1
          ? h("a", { href: ui.address("job", { job: job.id, stage: each.name }), "aria-current": query.stage === each.name && "true" }, each.name)
          : h("b", each.name),
        ui.quiet(asked(each))),
      ui.progressCell(each.counts),
      memory(each, each.peak_memory_bytes) && h("p.quiet", `Memory: ${memory(each, each.peak_memory_bytes)}`),
      each.used_cores > 0 && h("p.quiet", `Cores: ${number(each.cores)} asked, ${number(each.used_cores)} used at most`),
      each.command.length > 0 && folded((slurm ?? each).command.map(quoted).join(" ")),
      slurm?.script && folded(slurm.script.trimEnd()),
    );
  return ui.card("Stages", query.stage && ui.link("job", { job: job.id }, "Show all stages"),
    h("ul.stages", job.stages.map(stage)),
    count > job.stages.length && ui.empty(`And ${number(count - job.stages.length)} more.`));
}

const asked = (stage) => [
  `${counted(stage.cores, "core")} ${stage.nodes > 1 ? `on each of ${number(stage.nodes)} nodes` : "a task"}`,
  stage.time_limit_seconds && `limit ${duration(stage.time_limit_seconds)}`,
  stage.checkpoint && `checkpoint ${stage.checkpoint}`,
].filter(Boolean).join(" · ");

const memory = (stage, peak) => [
  stage.memory_bytes && `${size(stage.memory_bytes)} asked`,
  stage.raised_memory_bytes && `raised to ${size(stage.raised_memory_bytes)}`,
  peak && `${size(peak)} used at most`,
].filter(Boolean).join(", ");

const cut = (text, most) => (text.length > most ? `${text.slice(0, most).toWellFormed()}…` : text);

const folded = (text) =>
  text.length <= COMMAND_CHARACTERS
    ? h("code.command", text)
    : h("details",
        h("summary", h("code.command", cut(text, COMMAND_CHARACTERS)), `All ${number(text.length)} characters`),
        h("code.command", text));

// What tells a task from the others.
const rowOf = ({ row, item }) => Object.entries(row).map(([column, cell]) => `${column}=${cell}`).join(" ") || item || "";

const quoted = (argument) => (/^[\w@%+=:,./-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`);

function tasksCard({ job, tasks, state, counts, total, next, now }, place) {
  const filters = [
    ["all", "All"],
    ...(job.ended_at ? [] : [["placed", "On a node"]]),
    ...statesIn(counts).map((each) => [each, `${capital(each)} ${number(counts[each])}`]),
  ];
  const columns = [
    ["Task", (row) => [ui.taskLink(job.id, row.task), " ", ui.quiet(cut(rowOf(row.task), ROW_CHARACTERS))], "name"],
    ["State", (row) => ui.badge(row.task.state)],
    ["Node", (row) => ui.nodeLinks(row.task), "name.extra"],
    ui.timelineColumn(tasks, now),
    ["Attempts", (row) => row.task.attempts, "right.extra"],
    ...(job.moves ? [["Moves", (row) => row.task.moves, "right.extra"]] : []),
    ["Reason", (row) => ui.reasonOf(row.task), "reason"],
  ];
  return ui.card("Tasks", [timelineLegend(), ui.choices("State", place, "state", filters, state)],
    tasks.length ? ui.table("Tasks", columns, tasks, ui.taskKey) : ui.empty("No task matches."),
    taskPages({ ...place, query: { ...place.query, state } }, tasks.length, total, next));
}

// The server pages tasks only forwards, so the address holds the way back.
function taskPages(place, shown, total, next) {
  const { from = "", page, trail } = place.query;
  const [before, steps] = [Number(page) || 0, trail ? trail.split(" ") : []];
  const [backFrom, backBefore] = steps.at(-1)?.split("_") ?? [];
  return ui.pages(place, {
    before, shown, total,
    previous: steps.length > 0 && { from: backFrom, page: Number(backBefore) || "", trail: steps.slice(0, -1).join(" ") },
    next: next && { from: next, page: before + shown, trail: [...steps, `${from}_${before}`].slice(-TRAIL).join(" ") },
  });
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
  const [stage] = job.stages;
  const cells = Object.entries(task.row);
  return [
    h("nav.crumbs", { "aria-label": "Job" }, "← ", ui.jobLink(job.id, job.name)),
    ui.heading(`${task.stage} ${task.index}`, ui.badge(task.state), !cells.length && ui.quiet(task.item)),
    ui.figures(
      ui.figure("Node", ui.nodeLink(task.node), task.nodes.length > 1 && `and ${number(task.nodes.length - 1)} more`, typeof why?.chance === "number" && `${percent(why.chance)} chance of no shrink, when placed`),
      ui.figure("Attempts", task.attempts, "", task.exit_code !== null && `Exit code ${task.exit_code}`),
      ui.figure("Has run", duration(task.run_seconds), "", task.cpu_seconds !== null && `${duration(task.cpu_seconds)} of CPU`),
      (task.peak_memory_bytes !== null || stage.memory_bytes > 0) &&
        ui.figure("Memory used", task.peak_memory_bytes === null ? "–" : size(task.peak_memory_bytes), "", memory(stage, null)),
      ui.figure("Suspended for", duration(task.suspended_seconds), "", "In its latest attempt", task.state === "suspended" ? "warn" : "plain"),
      task.moves > 0 && ui.figure("Kept by moves", duration(task.kept_seconds), "", counted(task.moves, "move"), "good"),
    ),
    h(
      "div.split",
      ui.card("Timeline", start && timelineLegend(),
        start ? [timeline(row.timeline, start, end, now), timeAxis(start, end), story(row, why)] : ui.empty("No node has had it yet.")),
      ui.card("Why", null, why ? [h("ul.whys", explanation(job.id, why)), candidates(why)] : ui.empty("Nothing to explain.")),
    ),
    task.nodes.length > 1 && ui.card("Nodes", ui.quiet("Its command runs on the first"), h("p", ui.nodeLinks(task, Infinity))),
    cells.length > 0 && ui.card("Row", null, ui.facts(...cells.map(([column, cell]) => [column, cell || ui.quiet("empty")]))),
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
