// The box that sends a prompt, streams the answer, and shows where its time went.

import { byId, duration, element, stageFigure } from "./draw.js";

const ENDINGS = {
  abort: "Aborted by the server.",
  length: "Cut at the limit of tokens.",
};

let underWay = null; // its AbortController
let failure = null; // the one that is shown

/** `waitsFor` is "router" or "cluster" if that one's recovery makes the message untrue. */
class Failure extends Error {
  constructor(message, waitsFor) {
    super(message);
    this.waitsFor = waitsFor;
  }
}

function showFailure(error) {
  failure = error;
  byId("problem").textContent = error?.message ?? "";
}

/** Takes "router" or "cluster". */
export function noteRecovery(of) {
  if (failure?.waitsFor === of) showFailure(null);
}

function keyHeader() {
  const bytes = String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())); // a header is not text
  return bytes ? { Authorization: `Bearer ${bytes}` } : {};
}

/** Offers the models and adapters that the key may use. */
export async function listModels() {
  const reply = await fetch("v1/models", { headers: keyHeader() }).catch(() => null);
  const listed = reply?.ok && (await reply.json().catch(() => null))?.data;
  if (!listed) return;
  const chosen = byId("model").value;
  byId("model").replaceChildren(...listed.map(({ id }) => new Option(id, id, false, id === chosen)));
  byId("model-field").hidden = listed.length < 2;
}

function send(signal) {
  const prompt = byId("prompt").value;
  const [path, input] = byId("as-chat").checked
    ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }], separate_reasoning: false }]
    : ["v1/completions", { prompt }];
  const options = {
    model: byId("model").value || null,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const headers = { "Content-Type": "application/json", ...keyHeader() };
  return fetch(path, { method: "POST", headers, body: JSON.stringify({ ...input, ...options }), signal });
}

async function refusal(reply) {
  if (reply.status !== 401) {
    const body = await reply.json().catch(() => null); // a proxy's page is not JSON
    return new Failure(`${reply.status}: ${body?.error?.message ?? reply.statusText}`, "cluster");
  }
  byId("key-field").hidden = false;
  byId("key").focus();
  return new Failure(byId("key").value ? "That is not this router's API key." : "This router needs its API key.");
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Failure("The connection ended before the answer did.", "router");
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

/** Follows the text's end, unless the reader has scrolled away from it. */
function extendAnswer(texts) {
  const answer = byId("answer");
  const isAtEnd = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 4;
  answer.append(...texts);
  if (isAtEnd) answer.scrollTop = answer.scrollHeight;
}

function show({ error, choices, choice_timings, usage }) {
  if (error) throw new Failure(error.message, "cluster");
  extendAnswer(choices.map((choice) => choice.text ?? choice.delta.content ?? ""));
  if (choices[0]?.finish_reason) byId("ending").textContent = ENDINGS[choices[0].finish_reason] ?? "";
  if (usage) {
    const cached = usage.prompt_tokens_details.cached_tokens;
    byId("usage").textContent = `${usage.prompt_tokens} tokens in, ${cached} cached, ${usage.completion_tokens} out`;
  }
  const timings = choice_timings?.[0];
  if (timings) {
    const route = [timings.prefill_node, timings.decode_node].filter(Boolean).join(" → ");
    const retried = timings.attempts > 1 ? `, of which failed attempts took ${duration(timings.failed_attempts)}` : "";
    const caption = element("small", {}, `${route}: ${duration(timings.total)} in all${retried}`);
    byId("timings").append(caption, ...stageFigure((stage) => timings[stage]));
  }
}

/** Send and Stop are separate buttons, so that the second click of a double click does nothing. */
function setUnderWay(controller) {
  underWay = controller;
  [byId("send").disabled, byId("stop").disabled] = [Boolean(controller), !controller];
}

async function ask() {
  for (const id of ["answer", "ending", "usage", "timings"]) byId(id).replaceChildren();
  showFailure(null);
  setUnderWay(new AbortController());
  byId("reply").hidden = false;
  byId("reply").scrollIntoView({ block: "nearest" }); // only once, as the box does not grow
  try {
    const reply = await send(underWay.signal);
    if (!reply.ok) throw await refusal(reply);
    for await (const event of events(reply)) show(event);
  } catch (error) {
    if (underWay.signal.aborted) {
      byId("ending").textContent = "Stopped by you.";
    } else {
      if (byId("answer").textContent) byId("ending").textContent = "Cut off by an error.";
      else byId("reply").hidden = true;
      showFailure(error instanceof TypeError ? new Failure("The router does not answer.", "router") : error);
    }
  }
  underWay.abort(); // after an error, the request may still be running
  setUnderWay(null);
}

byId("try").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!underWay) ask();
});
byId("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault(); // the first click's answer may have ended already
});
byId("stop").addEventListener("click", () => underWay?.abort());
byId("key").addEventListener("change", listModels);
