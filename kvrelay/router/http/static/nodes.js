// The table of nodes.

import { bar, byId, byteRate, coloured, count, element, legendItems } from "./draw.js";
import { Samples } from "./metrics.js";

const PAGE_STATES = [
  { name: "held", colour: "blue" },
  { name: "quarantined", colour: "red" },
  { name: "cached", colour: "pale" },
  { name: "free", colour: "line" },
];

const ROLES = {
  prefill: {
    colour: "amber",
    arrivals: "num_prefill_bootstrap_queue_reqs",
    handoffs: "num_prefill_inflight_queue_reqs",
    tokens: "prefill_tokens_total",
    bytes: "kv_sent_bytes_total",
  },
  decode: {
    colour: "blue",
    arrivals: "num_decode_prealloc_queue_reqs",
    handoffs: "num_decode_transfer_queue_reqs",
    tokens: "decode_tokens_total",
    bytes: "kv_transfer_bytes_total",
  },
};

const inOrder = new Intl.Collator("en", { numeric: true }).compare;

byId("page-states").append(...legendItems(PAGE_STATES));

/** Those with a remark come first, so that they are seen among many. */
export function drawNodes(recent, now) {
  const bySource = Map.groupBy(now.all, (sample) => sample.source);
  const isSplit = Object.keys(ROLES).every((role) => now.pick("partners", { role }).length);
  const nodes = now.pick("partners").map(({ labels, source }) => {
    const own = new Samples(bySource.get(source));
    const remarks = [
      own.sum("draining") && "draining",
      isSplit && !own.sum("partners") && "unpaired",
      own.sum("fault_injection") && "injects faults",
    ];
    return { ...labels, own, remark: remarks.filter(Boolean).join(", ") };
  });
  nodes.sort((a, b) => !a.remark - !b.remark || inOrder(b.role, a.role) || inOrder(a.node, b.node));
  byId("nodes").replaceChildren(...nodes.map((node) => row(node, recent)));
  byId("cluster").hidden = !nodes.length;
}

function row({ node, role, own, remark }, recent) {
  const { colour, arrivals, handoffs, tokens, bytes } = ROLES[role];
  const numbers = [
    count(own.sum(handoffs)),
    count(own.sum("num_running_reqs")),
    count(recent.rate(tokens, { node, role })),
    byteRate(recent.rate(bytes, { node, role })),
  ];
  const pages = PAGE_STATES.map((state) => ({ ...state, value: own.sum("pages", { state: state.name }) }));
  return element(
    "tr",
    {},
    element("td", {}, element("bdi", {}, node), element("small", { className: "trouble" }, remark)),
    coloured(colour, element("td", { className: "role" }, role)),
    element("td", {}, count(own.sum(arrivals) + own.sum("num_queue_reqs"))),
    ...numbers.map((number) => element("td", { className: "wide-only" }, number)),
    element("td", {}, bar(pages, (value) => `${value} pages`)),
    element("td", { className: "wide-only" }, `${Math.round(100 * own.sum("token_usage"))}%`),
  );
}
