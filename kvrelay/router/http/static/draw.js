// Numbers as text, and the small figures that several cards share.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const inOrder = new Intl.Collator("en", { numeric: true }).compare;

export function coloured(colour, made) {
  made.style.setProperty("--colour", `var(--${colour})`);
  return made;
}

const digits = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 1,
  roundingPriority: "lessPrecision",
});

/** Makes a formatter that takes the largest of the units that fits. */
const inUnits = (...units) => (value) => {
  if (!Number.isFinite(value)) return "–";
  const [size, unit] = units.findLast(([size]) => value >= size) ?? units[0];
  return digits.format(value / size) + unit;
};

export const count = inUnits([1, ""], [1e3, "k"], [1e6, "M"]);
export const duration = inUnits([1e-3, " ms"], [1, " s"]);
export const byteRate = inUnits([1e3, " kB/s"], [1e6, " MB/s"], [1e9, " GB/s"]);

/** Each part is `{ name, colour }`, with a `value` if there is a `format` for it. */
export function legendItems(parts, format) {
  return parts.map(({ name, colour, value }) => {
    const number = format ? element("b", {}, format(value)) : "";
    return coloured(colour, element("li", {}, number, element("span", {}, name)));
  });
}

export function bar(parts, format) {
  const title = parts.map(({ name, value }) => `${name} ${format(value)}`).join(", ");
  const filled = parts.filter(({ value }) => value > 0);
  const total = filled.reduce((sum, { value }) => sum + value, 0);
  const pieces = filled.map(({ colour, value }) => {
    const piece = coloured(colour, element("span"));
    piece.style.width = `${(100 * value) / total}%`;
    return piece;
  });
  return element("div", { className: "bar", role: "img", title }, ...pieces);
}

const STAGES = { queue: "grey", prefill_queue: "violet", prefill: "amber", transfer: "green", decode: "blue" };

/** A request's time from end to end, given each stage's seconds. */
export function stageFigure(seconds) {
  const parts = Object.entries(STAGES).map(([stage, colour]) => {
    return { name: stage.replace("_", " "), colour, value: seconds(stage) };
  });
  return [bar(parts, duration), element("ul", { className: "legend" }, ...legendItems(parts, duration))];
}
