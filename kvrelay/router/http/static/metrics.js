// Reads the router's /metrics, and remembers how its counters have grown.

export const SPAN = 120; // seconds that are remembered

const SAMPLE = /^kvrelay_(\w+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;
const COUNTER = /_(total|bucket|sum|count)$/;

/** Nodes of different models may have the same name. */
export const sourceOf = ({ model, role, node }) => (node === undefined ? "router" : `${model} ${role} ${node}`);

function parse(text) {
  return text.split("\n").flatMap((line) => {
    const [, name, pairs = "", value] = SAMPLE.exec(line) ?? [];
    if (!name) return [];
    const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
    const labels = Object.fromEntries([...pairs.matchAll(LABEL)].map(([, label, text]) => [label, unescaped(text)]));
    return [{ name, labels, source: sourceOf(labels), key: `${name} ${pairs}`, value: Number(value) }];
  });
}

/** Samples, to be picked by name and labels. */
export class Samples {
  #named;

  constructor(all) {
    this.all = all;
    this.#named = Map.groupBy(all, (sample) => sample.name);
  }

  pick(name, labels = {}) {
    const wanted = Object.entries(labels);
    return (this.#named.get(name) ?? []).filter((each) => wanted.every(([label, text]) => each.labels[label] === text));
  }

  labels(name) {
    return this.pick(name).map((sample) => sample.labels);
  }

  sum(name, labels) {
    return this.pick(name, labels).reduce((sum, sample) => sum + sample.value, 0);
  }

  /** As Prometheus estimates it; NaN if the histogram is empty. */
  quantile(name, share) {
    const rank = share * this.sum(`${name}_count`);
    const bounds = new Set(this.pick(`${name}_bucket`).map((sample) => sample.labels.le));
    let [lower, below] = [0, 0];
    for (const le of [...bounds].filter((le) => le !== "+Inf").sort((a, b) => a - b)) {
      const count = this.sum(`${name}_bucket`, { le });
      if (count >= rank) return lower + ((le - lower) * (rank - below)) / (count - below);
      [lower, below] = [Number(le), count];
    }
    return rank ? lower : NaN;
  }
}

/** A source that is new, or that has started again, is only counted from its next reading. */
function growth(before, now) {
  const earlier = new Map(before.map((sample) => [sample.key, sample.value]));
  const counters = now.filter((sample) => COUNTER.test(sample.name));
  const grown = counters.map((sample) => ({ ...sample, value: sample.value - (earlier.get(sample.key) ?? 0) }));
  const steady = new Set(before.map((sample) => sample.source));
  for (const sample of grown) if (sample.value < 0) steady.delete(sample.source);
  // An empty bucket is still a bound. The nodes' many zeros would only take room.
  return grown.filter((sample) => steady.has(sample.source) && (sample.value || sample.source === "router"));
}

export class History {
  now = new Samples([]);
  #steps = [];
  #time = null; // of the last reading

  add(text, time) {
    const samples = parse(text);
    if (this.#time !== null) {
      this.#steps.push({ time, seconds: time - this.#time, grown: growth(this.now.all, samples) });
    }
    this.#steps = this.#steps.filter((step) => step.time > time - SPAN);
    [this.now, this.#time] = [new Samples(samples), time];
  }

  /** The next reading is not to be compared with the last. */
  interrupt() {
    this.#time = null;
  }

  /** How much each counter has grown lately; `rate` gives that by the second. */
  last(seconds) {
    const steps = this.#steps.filter((step) => step.time > this.#time - seconds);
    const sums = new Map();
    for (const sample of steps.flatMap((step) => step.grown)) {
      sums.set(sample.key, { ...sample, value: sample.value + (sums.get(sample.key)?.value ?? 0) });
    }
    const [grown, covered] = [new Samples([...sums.values()]), steps.reduce((sum, step) => sum + step.seconds, 0)];
    return Object.assign(grown, { rate: (name, labels) => grown.sum(name, labels) / covered });
  }
}
