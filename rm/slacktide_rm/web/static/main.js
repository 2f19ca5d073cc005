// Signs in, and keeps the view that the address names up to date.

import * as cluster from "./cluster.js";
import { h, printable, update } from "./dom.js";
import { capital, clock } from "./format.js";
import * as jobs from "./jobs.js";
import { Log } from "./log.js";
import { FIRST_PAGE, address, code, link, prose } from "./parts.js";

const VIEWS = new Map(Object.entries({ ...cluster, ...jobs }));
const TABS = { overview: ["overview"], nodes: ["nodes", "node"], queues: ["queues"], jobs: ["jobs", "job", "task"] };
const THEMES = ["auto", "light", "dark"];
const POLL_MS = 1000;
const SLOW_POLL_MS = 5000;
// With no answer for this long the page says so, and goes on waiting.
const DOUBT_MS = 3000;
const PATIENCE_MS = 25_000;
const [header, notice, main] = ["header", "notice", "main"].map((id) => document.getElementById(id));

const state = { who: null, paused: false, away: false, shownAt: null, shown: null, log: null, forecast: null };
// Ends the following of the view before.
let following = new AbortController();

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function ask(path, query, { method = "GET", secret = localStorage.session, signal } = {}) {
  let response, body;
  try {
    response = await fetch(`page/${path}?${new URLSearchParams(query)}`, {
      method,
      headers: { Authorization: `Bearer ${secret}` },
      signal: AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), ...(signal ? [signal] : [])]),
    });
    body = await response.json();
  } catch {
    throw new Refusal(503, "no answer");
  }
  if (!response.ok) throw new Refusal(response.status, body.error);
  return body;
}

function currentPlace() {
  const [, view, query] = location.hash.match(/^#\/(\w+)\??(.*)$/) ?? [];
  return { view: VIEWS.has(view) ? view : "overview", query: Object.fromEntries(new URLSearchParams(query)) };
}

function drawFrame() {
  const { who, paused, away } = state;
  const { view } = currentPlace();
  const theme = THEMES.includes(localStorage.theme) ? localStorage.theme : "auto";
  const button = (action, ...label) => h("button", { key: action, "data-action": action }, label);
  const tab = ([name, views]) =>
    h("a", { href: address(name), "aria-current": views.includes(view) && "page" }, capital(name));
  document.documentElement.dataset.theme = theme;
  update(
    header,
    who && h("button.skip", { key: "skip", "data-action": "skip" }, "Skip to the content"),
    h("span.brand", h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }), "Slacktide"),
    who && h("nav", { "aria-label": "Views" }, Object.entries(TABS).map(tab)),
    h(
      "div.tools",
      who && h(`span.pulse.${away ? "away" : paused ? "paused" : "live"}`, away ? "Away" : paused ? "Paused" : "Live"),
      who && button("pause", paused ? "Resume" : "Pause"),
      button("theme", `Theme: ${theme}`),
      who && [h("span.who", `${who.user} (${who.role})`), button("signOut", "Sign out")],
    ),
  );
  const age = state.shownAt ? ` This is how things stood at ${clock(state.shownAt)}.` : "";
  update(notice, away && h("p", `The server is not answering.${age} Trying again. If a standby has taken over, `,
    code("slacktide dashboard"), " prints its address."));
  main.classList.toggle("stale", away);
}

function showMessage(title, ...children) {
  document.title = `${title} · Slacktide`;
  state.shown = null;
  update(main, h("section.message", h("h1", { tabindex: -1 }, title), children));
}

function signedOut(why) {
  following.abort();
  Object.assign(state, { who: null, away: false, paused: false, shownAt: null, log: null });
  drawFrame();
  showMessage("Signed out", why && h("p", why), h("p", "For a link that signs you in, run"), code("slacktide dashboard"));
}

function show(place, data) {
  const { job, name, index, stage } = place.query;
  const subject = [place.view, job, name, place.view === "task" && [stage, index]].join();
  const arrived = state.shown !== subject;
  const first = state.shownAt === null;
  Object.assign(state, { who: data, away: false, shownAt: data.now, shown: subject });
  drawFrame();
  update(main, h("div.view", { key: subject }, VIEWS.get(place.view)({ ...data, forecast: state.forecast }, place)));
  if (!arrived) return;
  const title = main.querySelector("h1");
  document.title = `${printable(title.textContent)} · Slacktide`;
  if (first) return;
  scrollTo(0, 0);
  title.focus({ preventScroll: true });
}

async function readLog(place, data, signal) {
  const element = document.getElementById("logs");
  if (!element) return;
  if (state.log?.element !== element) state.log = new Log(element);
  const { log } = state;
  // A retry gives a task that had ended more to say.
  if (log.complete && (place.query.attempt || log.cursor.of === data.tasks[0].task.attempts)) return;
  if (log.signal?.aborted === false) return;
  log.signal = signal;
  try {
    for (let pieces = 0; pieces < 8; pieces += 1) {
      if (!log.take(await ask("log", { ...place.query, ...log.cursor }, { signal }))) return;
    }
  } finally {
    if (log.signal === signal) log.signal = null;
  }
}

// It may take seconds, and the next drawing of the job shows it.
async function readForecast(place, data, signal) {
  if (place.view !== "job" || data.job.ended_at !== null) return;
  // If the server is in trouble, the view says so.
  const reply = await ask("forecast", { job: data.job.id }, { signal }).catch(() => null);
  if (!signal.aborted) state.forecast = reply?.forecast;
}

function showAway() {
  state.away = true;
  drawFrame();
}

// Says that the server is away if the answer is long in coming.
async function awaited(answer, signal) {
  const doubt = setTimeout(() => signal?.aborted || showAway(), DOUBT_MS);
  try {
    return await answer;
  } finally {
    clearTimeout(doubt);
  }
}

function showFailure(error) {
  if (!(error instanceof Refusal)) {
    reportError(error);
    showMessage("Cannot show that", h("p", "The page has failed. Please reload it."));
  } else if (error.status === 401) {
    delete localStorage.session;
    notePlace(location.hash);
    signedOut("Your session has expired or was revoked, or the server has restarted. Signing in again brings you back here.");
  } else if (error.status <= 500 && error.status !== 429) {
    state.away = false;
    drawFrame();
    showMessage(error.status === 404 ? "Not found" : "Cannot show that", h("p", prose(capital(error.message))), link("overview", {}, "Go to the overview"));
  } else {
    showAway();
  }
}

async function follow() {
  following.abort();
  const { signal } = (following = new AbortController());
  if (!localStorage.session) return signedOut();
  const fail = (error) => signal.aborted || showFailure(error);
  const place = currentPlace();
  let forecasting = null;
  do {
    const began = performance.now();
    let settled = false;
    try {
      const data = await awaited(ask(place.view, place.query, { signal }), signal);
      show(place, data);
      // A log may wait for its node, and the view does not wait with it.
      readLog(place, data, signal).catch(fail);
      forecasting ??= readForecast(place, data, signal).then(() => (forecasting = null));
      settled = place.view === "job" && data.job.ended_at !== null;
    } catch (error) {
      fail(error);
    }
    // A slow server is asked less often, and so is one about a job that only a retry can change.
    const took = performance.now() - began;
    const rest = settled ? SLOW_POLL_MS : Math.min(Math.max(POLL_MS, 5 * took), SLOW_POLL_MS);
    await new Promise((resolve) => setTimeout(resolve, rest));
  } while (!signal.aborted && !state.paused && !document.hidden);
}

// A link may open in another tab, so the place to come back to is kept where all tabs see it.
function notePlace(hash) {
  if (hash.startsWith("#/")) localStorage.place = hash;
}

async function arrive(event) {
  const secret = location.hash.match(/^#code=(\w+)/)?.[1];
  if (!secret && !localStorage.session) notePlace(location.hash);
  if (secret) {
    following.abort();
    if (event && localStorage.session) notePlace(new URL(event.oldURL).hash);
    history.replaceState(null, "", localStorage.place ?? address("overview"));
    try {
      localStorage.session = (await awaited(ask("session", {}, { method: "POST", secret }))).session;
      delete localStorage.place;
    } catch (error) {
      const why = error.status === 401 ? "This link has been used, or has expired." : "The server is not answering.";
      if (!localStorage.session) return signedOut(why);
    }
  }
  follow();
}

const ACTIONS = {
  skip: () => main.focus(),
  pause() {
    state.paused = !state.paused;
    if (state.paused) following.abort();
    else follow();
    drawFrame();
  },
  theme() {
    localStorage.theme = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length];
    drawFrame();
  },
  signOut() {
    ask("session", {}, { method: "DELETE" }).catch(console.warn);
    delete localStorage.session;
    signedOut();
  },
};

header.addEventListener("click", ({ target }) => ACTIONS[target.closest("button")?.dataset.action]?.());
main.addEventListener("input", ({ target }) => {
  const { view, query } = currentPlace();
  history.replaceState(null, "", address(view, { ...query, ...FIRST_PAGE, [target.name]: target.value }));
  follow();
});
addEventListener("hashchange", arrive);
// Another tab has signed in or out.
addEventListener("storage", ({ key }) => key === "session" && follow());
document.addEventListener("visibilitychange", () => state.who && !document.hidden && !state.paused && follow());
drawFrame();
arrive();
