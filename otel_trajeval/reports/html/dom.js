// Building elements and wording numbers. A string given as a child is always a text node, never markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  return show(node, children);
}

function show(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => html("p", { class: "quiet" }, text);
const tag = (text) => text && html("span", { class: "tag" }, text);
const outcomeBadge = (outcome) => html("span", { class: `outcome ${outcome}` }, titled(outcome));

function table(header, rows) {
  const row = (cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)));
  return html("table", {}, html("tr", {}, header.map((name) => html("th", {}, name))), rows.map(row));
}

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const ROUNDED = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const PERCENT = new Intl.NumberFormat("en-US", { style: "percent", maximumFractionDigits: 1 });
const figure = (number) => (Math.abs(number) >= 100 ? WHOLE : ROUNDED).format(number);
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : PERCENT.format(share));
const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
const titled = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
const moment = (ms) => new Date(ms).toISOString().slice(0, 16).replace("T", " ");
const duration = (ms) => (ms < 1000 ? `${ms} ms` : `${figure(ms / 1000)} s`);
