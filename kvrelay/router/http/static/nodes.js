// The table of nodes.

import { bar, byId, byteRate, coloured, count, element, inOrder, legendItems } from "./draw.js";
import { Samples, sourceOf } from "./metrics.js";
import { STATES } from "./status.js";

const PAGE_STATES = [
  { name: "held", colour: "blue" },
  { name: "quarantined", colour: "red" },
  { name: "cached", colour: "pale" },
  { name: "free", colour: "line" },
];

const ROLES = {
  prefill: {
    partner: "decode",
    arrivals: "num_prefill_bootstrap_queue_reqs",
    handoffs: "num_prefill_inflight_queue_reqs",
    tokens: "prefill_tokens_total",
    bytes: "kv_sent_bytes_total",
  },
  decode: {
    partner: "prefill",
    arrivals: "num_decode_prealloc_queue_reqs",
    handoffs: "num_decode_transfer_queue_reqs",
    tokens: "decode_tokens_total",
    bytes: "kv_transfer_bytes_total",
  },
};

byId("page-states").append(...legendItems(PAGE_STATES));

/** A node with an automatic role is labelled as a decode node, whatever it does now. */
export function assignedRole(samples, { model, node, role }) {
  return samples.pick("assigned_role", { model, node, role }).find((sample) => sample.value)?.labels.assigned ?? role;
}

/** Those that are not simply ready come first, so that they are seen among many. */
export function drawNodes(recent, now) {
  const bySource = Map.groupBy(now.all, (sample) => sample.source);
  const listed = now.labels("node_state");
  const ready = new Set(listed.filter(({ state }) => state === "ready").map(({ model, role }) => `${model} ${role}`));
  const nodes = listed.map((labels) => {
    const own = new Samples(bySource.get(sourceOf(labels)));
    const couldPair = labels.state === "ready" && ready.has(`${labels.model} ${ROLES[labels.role].partner}`);
    const remarks = [couldPair && !own.sum("partners") && "unpaired", own.sum("fault_injection") && "injects faults"];
    const remark = remarks.filter(Boolean).join(", ");
    return { ...labels, own, remark, isWell: labels.state === "ready" && !remark };
  });
  nodes.sort(
    (a, b) =>
      a.isWell - b.isWell || inOrder(a.model ?? "", b.model ?? "") || inOrder(b.role, a.role) || inOrder(a.node, b.node),
  );
  byId("nodes").replaceChildren(...nodes.map((node) => row(node, recent)));
  byId("cluster").hidden = !nodes.length;
}

/** While the router is away, the rows stay, but their states may no longer be true. */
export function drawUnknownStates() {
  for (const state of byId("nodes").querySelectorAll(".dot")) coloured("grey", state).textContent = "Unknown";
}

function row({ model, node, role, state, own, remark }, recent) {
  const assigned = assignedRole(own, { model, node, role });
  const { arrivals, handoffs } = ROLES[role];
  const { tokens, bytes } = ROLES[assigned] ?? ROLES[role];
  const { words, colour } = STATES[state];
  const reports = own.pick("pages").length > 0;
  const figure = (className, content) => element("td", { className }, reports ? content : "");
  const numbers = [
    count(own.sum(arrivals) + own.sum("num_queue_reqs")),
    count(own.sum(handoffs)),
    count(own.sum("num_running_reqs")),
    count(recent.rate(tokens, { model, node, role })),
    byteRate(recent.rate(bytes, { model, node, role })),
  ];
  const pages = PAGE_STATES.map((each) => ({ ...each, value: own.sum("pages", { state: each.name }) }));
  const stateInWords = coloured(colour, element("span", { className: "dot" }, words));
  return element(
    "tr",
    {},
    element("td", {}, element("bdi", {}, node), element("small", {}, model ?? "")),
    element("td", {}, assigned),
    element("td", {}, stateInWords, element("small", { className: "trouble" }, remark)),
    ...numbers.map((number) => figure("wide-only", number)),
    figure("", bar(pages, (value) => `${value} pages`)),
    figure("wide-only", `${Math.round(100 * own.sum("token_usage"))}%`),
  );
}
