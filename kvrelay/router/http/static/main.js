// Asks the router for its metrics once a second, and redraws the page.

import { byId, count, element, stageFigure } from "./draw.js";
import { History, SPAN } from "./metrics.js";
import { assignedRole, drawNodes, drawUnknownStates } from "./nodes.js";
import { drawGap, drawPlots } from "./plots.js";
import { listModels, noteRecovery } from "./prompt.js";
import { canServe, drawStatus, UNKNOWN, verdicts } from "./status.js";

const SMOOTHING = 10; // seconds behind each rate and percentile

const history = new History();
const clock = () => performance.now() / 1000;

let serving = []; // the models that could serve at the last reading

function drawSummary(now) {
  const roles = now.pick("node_state", { state: "ready" }).map((sample) => assignedRole(now, sample.labels));
  const shown = ["prefill", "decode", ...(roles.includes("shared") ? ["shared"] : [])];
  const ready = shown.map((role) => `${roles.filter((each) => each === role).length} ${role}`);
  byId("summary").textContent = [...ready, `${now.sum("requests_in_flight")} in flight`].join(" · ");
}

function followModels(models) {
  const before = serving;
  serving = models.filter(([, verdict]) => canServe(verdict)).map(([name]) => name);
  if (serving.some((name) => !before.includes(name))) {
    noteRecovery("cluster");
    listModels();
  }
  drawStatus(models);
}

function drawTotals(grown) {
  const stages = "per_stage_req_latency_seconds";
  const mean = (stage) => grown.sum(`${stages}_sum`, { stage }) / grown.sum(`${stages}_count`, { stage: "queue" });
  byId("stages").replaceChildren(...stageFigure(mean));

  const answered = (status) => grown.sum("num_requests_total", { status });
  const failed = grown.pick("num_requests_total").filter((sample) => sample.labels.status >= 500);
  const events = [
    ["Served", answered("200"), false],
    ["Client left", grown.sum("num_aborted_requests_total"), false],
    ["Prompt tokens", grown.sum("prompt_tokens_total"), false],
    ["Found cached", grown.sum("cached_tokens_total"), false],
    ["Too busy (429)", answered("429"), true],
    ["Failed (5xx)", failed.reduce((sum, sample) => sum + sample.value, 0), true],
    ["Retries", grown.sum("retries_total"), true],
    ["Failed hand-offs", grown.sum("num_transfer_failed_reqs_total"), true],
    ["Fallbacks", grown.sum("fallbacks_total") + grown.sum("local_retries_total") + grown.sum("rested_total"), true],
    ["Retractions", grown.sum("retractions_total"), true],
  ];
  const entries = events.map(([name, times, isBad]) => {
    const number = element("dd", { className: isBad && times ? "trouble" : "" }, count(times));
    return element("div", {}, element("dt", {}, name), number);
  });
  byId("events").replaceChildren(...entries);
}

async function scrape() {
  const reply = await fetch("metrics", { cache: "no-store", signal: AbortSignal.timeout(4000) });
  return reply.ok ? reply.text() : null;
}

async function refresh() {
  const text = await scrape().catch(() => null);
  setTimeout(refresh, 1000);
  document.body.classList.toggle("away", text === null);
  if (text === null) {
    history.interrupt();
    drawGap(clock());
    byId("summary").textContent = "";
    followModels(UNKNOWN);
    drawUnknownStates();
    return;
  }
  history.add(text, clock());
  const recent = history.last(SMOOTHING);
  noteRecovery("router");
  followModels(verdicts(history.now));
  drawSummary(history.now);
  drawPlots(clock(), recent, history.now);
  drawNodes(recent, history.now);
  drawTotals(history.last(SPAN));
}

refresh();
