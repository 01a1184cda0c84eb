// The cards that plot a few numbers over time.

import { byId, byteRate, coloured, count, duration, legendItems } from "./draw.js";
import { SPAN } from "./metrics.js";

const line = (name, colour, read) => ({ name, colour, read });
const rate = (name) => (recent) => recent.rate(name);
const onDecodeNodes = (...names) => (_, now) =>
  names.reduce((sum, name) => sum + now.sum(name, { role: "decode" }), 0);
const quantiles = (name) => [
  line("median", "blue", (recent) => recent.quantile(name, 0.5)),
  line("95th percentile", "violet", (recent) => recent.quantile(name, 0.95)),
];

class Plot {
  #card = byId("plot").content.firstElementChild.cloneNode(true);
  #points = [];

  constructor(title, format, lines) {
    Object.assign(this, { format, lines });
    this.#card.querySelector("h2").textContent = title;
    byId("plots").append(this.#card);
  }

  add(time, values) {
    this.#points = [...this.#points.filter((point) => point.time > time - SPAN), { time, values }];
    const highest = Math.max(0, ...this.#points.flatMap((point) => point.values).filter(Number.isFinite));
    const top = roundUp(highest || 1);
    const latest = this.lines.map((line, index) => ({ ...line, value: values[index] }));
    const paths = this.lines.map(({ colour }, index) => coloured(colour, this.#path(index, time, top)));
    this.#card.querySelector(".legend").replaceChildren(...legendItems(latest, this.format));
    this.#card.querySelector(".scale").textContent = highest ? `0 to ${this.format(top)}` : "";
    this.#card.querySelector("g").replaceChildren(...paths.reverse());
  }

  /** The line breaks where a value is missing, and a value between two breaks is a dot. */
  #path(index, now, top) {
    const moves = this.#points.map(({ time, values }, at) => {
      if (!Number.isFinite(values[index])) return "";
      const place = `${100 - (100 * (now - time)) / SPAN} ${100 - (100 * values[index]) / top}`;
      return Number.isFinite(this.#points[at - 1]?.values[index]) ? `L${place}` : `M${place}h0`;
    });
    const path = document.createElementNS(this.#card.querySelector("svg").namespaceURI, "path");
    path.setAttribute("d", moves.join(""));
    return path;
  }
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

const PLOTS = [
  new Plot("Tokens a second", count, [
    line("generated", "blue", rate("decode_tokens_total")),
    line("prefilled", "amber", rate("prefill_tokens_total")),
  ]),
  new Plot("Time to first token", duration, quantiles("time_to_first_token_seconds")),
  new Plot("Time between tokens", duration, quantiles("inter_token_latency_seconds")),
  new Plot("Sequences", count, [
    line("running", "blue", onDecodeNodes("num_running_reqs")),
    line("in hand-off", "green", onDecodeNodes("num_decode_transfer_queue_reqs")),
    line("waiting", "grey", onDecodeNodes("num_decode_prealloc_queue_reqs", "num_queue_reqs")),
  ]),
  new Plot("KV transfer", byteRate, [line("received", "green", rate("kv_transfer_bytes_total"))]),
  new Plot("Time from end to end", duration, quantiles("e2e_request_latency_seconds")),
];

export function drawPlots(time, recent, now) {
  for (const plot of PLOTS) plot.add(time, plot.lines.map(({ read }) => read(recent, now)));
}

export function drawGap(time) {
  for (const plot of PLOTS) plot.add(time, []);
}
