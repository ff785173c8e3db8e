// Building elements, and bringing those on the screen up to date. A string given as a child is always text, never
// markup.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** The content security policy forbids a style attribute, and allows the property. */
const setAttribute = (node, name, value) =>
  name === "style" ? (node.style.cssText = value) : node.setAttribute(name, value);

/**
 * Set attributes and children. A function is an event's handler, and an attribute that is false or null is left
 * out.
 */
function fill(node, attributes, children) {
  node.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.handlers[name] = value;
    else if (value !== null && value !== undefined && value !== false)
      setAttribute(node, name, value === true ? "" : value);
  }
  for (const child of present(children)) node.append(child);
  return Object.assign(node, node.handlers);
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const show = (node, ...children) => node.replaceChildren(...present(children));

/** A part that is built once for its key, and that `update` then leaves alone, such as a long conversation. */
const kept = (key, build, attributes) =>
  Object.assign(html("div", { ...attributes, "data-key": key, "data-kept": true }), { build });
const buildKept = () => document.querySelectorAll("[data-kept]:empty").forEach((node) => show(node, node.build()));

/**
 * Give a node these children by changing only what differs, so that focus, selection and scrolling stay as they
 * are.
 */
function update(parent, ...children) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;
  const unused = Map.groupBy(parent.childNodes, identity);
  const nodes = present(children).map((child) => {
    const wanted = child instanceof Node ? child : new Text(child);
    const old = unused.get(identity(wanted))?.shift();
    return old ? updateNode(old, wanted) : wanted;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  nodes.forEach(
    (node, place) => parent.childNodes[place] === node || parent.insertBefore(node, parent.childNodes[place] ?? null),
  );
}

function updateNode(old, wanted) {
  if (old instanceof Text) {
    if (old.data !== wanted.data) old.data = wanted.data;
  } else if (!("kept" in old.dataset)) {
    for (const name of old.getAttributeNames())
      if (name !== "open" && !wanted.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of wanted.attributes)
      if (old.getAttribute(name) !== value) setAttribute(old, name, value);
    for (const name of Object.keys(old.handlers)) old[name] = null;
    Object.assign(old, wanted.handlers, { handlers: wanted.handlers });
    const { value } = wanted;
    update(old, [...wanted.childNodes]);
    if (old.matches("input, select, textarea") && old.value !== value) old.value = value;
  }
  return old;
}
