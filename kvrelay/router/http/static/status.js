// Whether the cluster can serve, and each node's state, in words.

import { byId, coloured, element, inOrder } from "./draw.js";

/** By the `state` of `kvrelay_node_state`: what a node's row says, and in which colour. */
export const STATES = {
  ready: { words: "Ready", colour: "green" },
  starting: { words: "Starting", colour: "grey" },
  paused: { words: "Paused", colour: "amber" },
  updating: { words: "Updating", colour: "amber" },
  released: { words: "Memory released", colour: "amber" },
  draining: { words: "Draining", colour: "amber" },
  out_of_service: { words: "Out of service", colour: "red" },
  other_model: { words: "Has another model", colour: "red" },
  lost: { words: "Not answering", colour: "red" },
  missing: { words: "Gone", colour: "red" },
};

const verdict = (title, colour, advice = "") => ({ title, colour, advice });
const SERVING = verdict("Ready to serve", "green");
const waiting = (advice) => verdict("Waiting for nodes", "grey", advice);
const down = (advice) => verdict("Cannot serve", "red", advice);

/** A model without a ready decode node has the verdict of the first of these states that a decode node is in. */
const VERDICTS = {
  paused: verdict("Paused", "amber", "Requests wait until /continue_generation is called."),
  updating: verdict("Updating", "amber", "Requests wait until an admin command has finished."),
  released: down("The nodes' memory is released until /resume_memory_occupation is called."),
  starting: waiting("The router is connecting to a decode node."),
  out_of_service: down("The decode nodes are out of service, and /cluster says why."),
  other_model: down("The decode nodes have another model than the router, and /cluster says what differs."),
  lost: down("No decode node answers."),
  missing: down("No decode node answers."),
  draining: down("The last decode node is draining."),
};
const PENDING = {
  loading: verdict("Starting", "grey", "The router is loading its tokenizer."),
  failed: down("The router cannot load its files, and /cluster says why."),
};

/** `nodes` are the labels of one model's nodes. */
function verdictOf(nodes) {
  const has = (role, state) => nodes.some((node) => node.role === role && node.state === state);
  if (!has("decode", "ready")) {
    const [, found] = Object.entries(VERDICTS).find(([state]) => has("decode", state)) ?? [];
    return found ?? waiting("A decode node appears here once it has loaded the model, which can take minutes.");
  }
  const lacksPrefill = nodes.some((node) => node.role === "prefill") && !has("prefill", "ready");
  return lacksPrefill ? { ...SERVING, advice: "No prefill node is ready, so decode nodes compute prompts." } : SERVING;
}

/** Pairs of a model's name and its verdict. The router's own model has the name "". */
export function verdicts(now) {
  const byModel = Map.groupBy(now.labels("node_state"), (node) => node.model ?? "");
  const found = new Map(now.labels("model_pending").map(({ model, state }) => [model, PENDING[state]]));
  for (const [model, nodes] of byModel) found.set(model, verdictOf(nodes));
  return found.size ? [...found].sort(([a], [b]) => inOrder(a, b)) : [["", verdictOf([])]];
}

export const canServe = ({ title }) => title === SERVING.title;

export const UNKNOWN = [["", verdict("The router does not answer", "red", "This page keeps trying.")]];

let drawn = "";

export function drawStatus(models) {
  if (drawn === (drawn = JSON.stringify(models))) return; // or a screen reader repeats it
  const lines = models.map(([model, { title, colour, advice }]) => {
    const name = model || (models.length > 1 && "Default model");
    const heading = element("b", { className: "dot" }, ...(name ? [element("bdi", {}, name), ": "] : []), title);
    return coloured(colour, element("p", {}, heading, " ", element("span", {}, advice)));
  });
  byId("status").replaceChildren(...lines);
}
