// Numbers, times and names as the page words them, and the small parts that every screen uses.

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const ROUNDED = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const PERCENT = new Intl.NumberFormat("en-US", { style: "percent", maximumFractionDigits: 1 });
const DAY = { timeZone: "UTC", month: "short", day: "numeric" };
const MOMENT = new Intl.DateTimeFormat("en-US", { ...DAY, hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

const figure = (number) => (Math.abs(number) >= 100 ? WHOLE : ROUNDED).format(number);
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : PERCENT.format(share));
const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
const titled = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
const duration = (ms) => (ms < 1000 ? `${figure(ms)} ms` : `${figure(ms / 1000)} s`);
const interval = (rate) => `95% CI ${percent(rate.low)} to ${percent(rate.high)}`;
const moment = (ms) => MOMENT.format(ms);
const fullMoment = (ms) => `${new Date(ms).toISOString().slice(0, 16).replace("T", " ")} UTC`;
const timeOf = (ms) => ms && html("time", { title: fullMoment(ms) }, moment(ms));

/**
 * Words from a trace, a model or a person. They are laid out in their own direction, and cannot turn their
 * neighbours.
 */
const words = (text, tag = "bdi", attributes = {}) => text && html(tag, { dir: "auto", ...attributes }, text);
const note = (...children) => html("p", { class: "quiet" }, children);
const notice = (...children) => html("p", { class: "notice" }, children);
const tag = (text, tone = "") => text && html("span", { class: `tag ${tone}` }, words(text));
const badge = (name, text = titled(name)) => html("span", { class: `badge ${name}` }, text);
const link = (address, ...children) => html("a", { href: address }, children);
const heading = (text) => words(text, "h1", { tabindex: -1, class: text.length > 120 && "long" });
const command = (text) => html("pre", { class: "command" }, text);
const card = (title, ...children) =>
  html("section", { class: "card", "data-key": title }, html("h2", {}, title), children);

/** A button. `key` is its shortcut, which main.js looks for. */
function button(text, onclick, { key, ...attributes } = {}) {
  const hint = key && html("kbd", { "aria-hidden": "true" }, key);
  return html("button", { type: "button", onclick, "aria-keyshortcuts": key, ...attributes }, text, hint);
}

/** Named values. One that is missing is left out. */
function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return html(
    "dl",
    { class: "facts" },
    given.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

function table(header, rows) {
  const row = (kind, cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html(kind, {}, cell)),
    );
  return html(
    "table",
    {},
    html("thead", {}, row("th", header)),
    html(
      "tbody",
      {},
      rows.map((cells) => row("td", cells)),
    ),
  );
}
