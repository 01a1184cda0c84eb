// The box that sends a prompt, streams the answer, and shows where its time went.

import { byId, duration, element, stageFigure } from "./draw.js";

let underWay = null; // its AbortController

function send(signal) {
  const [prompt, key] = [byId("prompt").value, byId("key").value.trim()];
  const [path, input] = byId("as-chat").checked
    ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }], separate_reasoning: false }]
    : ["v1/completions", { prompt }];
  const options = {
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header holds bytes, not text
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bytes}` }) };
  return fetch(path, { method: "POST", headers, body: JSON.stringify({ ...input, ...options }), signal });
}

async function refusal(reply) {
  if (reply.status !== 401) {
    const body = await reply.json().catch(() => null); // a proxy's page is not JSON
    return `${reply.status}: ${body?.error?.message ?? reply.statusText}`;
  }
  byId("key-field").hidden = false;
  byId("key").focus();
  return byId("key").value ? "That is not this router's API key." : "This router needs its API key.";
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection ended before the answer did.");
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

function show({ error, choices, choice_timings, usage }) {
  if (error) throw new Error(error.message);
  byId("answer").append(...choices.map((choice) => choice.text ?? choice.delta.content ?? ""));
  byId("answer").scrollTop = byId("answer").scrollHeight;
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

async function ask() {
  for (const id of ["answer", "problem", "usage", "timings"]) byId(id).replaceChildren();
  byId("send").textContent = "Stop";
  underWay = new AbortController();
  try {
    const reply = await send(underWay.signal);
    if (!reply.ok) throw new Error(await refusal(reply));
    for await (const event of events(reply)) show(event);
  } catch (error) {
    const cause = error instanceof TypeError ? "The router does not answer." : error.message; // as `fetch` fails
    if (!underWay.signal.aborted) byId("problem").textContent = cause;
  }
  underWay = null;
  byId("send").textContent = "Send";
}

byId("try").addEventListener("submit", (event) => {
  event.preventDefault();
  if (underWay) underWay.abort();
  else ask();
});
