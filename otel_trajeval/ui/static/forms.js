// What people type is held in drafts, apart from the screen, so that neither new runs nor a failed save can lose it.

const drafts = new Map();

/** The draft under a key. Until it is first edited it is `initial`, and so follows what the server says. */
const draftOf = (key, initial = {}) => drafts.get(key) ?? { ...initial, key };

function edit(draft, changes) {
  drafts.set(draft.key, Object.assign(draft, changes));
  redraw();
}

function discard(draft) {
  drafts.delete(draft.key);
  redraw();
}

/** Do some work once, however often it is asked for meanwhile. If it fails, the draft stays and says why. */
async function attempt(draft, work, failure = "Not saved.") {
  if (draft.busy) return;
  edit(draft, { busy: true, problem: null });
  try {
    await work();
    edit(draft, { busy: false });
  } catch (error) {
    edit(draft, { busy: false, problem: `${failure} ${error.message}`, refusal: error.answer });
  }
}

/**
 * Save a draft by `work`, which returns the server's answer or an address to go on to. The draft lasts until the
 * result is on the screen.
 */
async function save(draft, message, work) {
  if (draft.busy) return;
  await attempt(draft, async () => {
    const from = location.hash;
    const next = await work();
    toast(next?.message ?? message);
    if (typeof next === "string" && location.hash === from) history.pushState(null, "", next);
    await navigate();
  });
  if (!draft.problem) discard(draft);
}

const problemOf = (draft) => html("p", { class: "problem", role: "alert", "data-key": "problem" }, draft.problem);
const labelled = (text, control) =>
  html("label", { class: "field", "data-key": control.name }, html("span", {}, text), control);

/** The attributes that tie a field to a draft. */
const bound = (draft, name) => ({
  name,
  readonly: draft.busy,
  oninput: (event) => edit(draft, { [name]: event.target.value }),
});
const textField = (draft, name, attributes) =>
  html("input", { ...bound(draft, name), value: draft[name] ?? "", dir: "auto", autocomplete: "off", ...attributes });

/** `options` are pairs of a value and its text. */
const select = (options, chosen, attributes) =>
  html(
    "select",
    attributes,
    options.map(([value, text]) => html("option", { value, selected: value === (chosen ?? "") }, text)),
  );

function form(submit, attributes, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return html("form", { ...attributes, onsubmit }, children);
}

function toast(message) {
  show(byId("toast"), message);
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => show(byId("toast")), 2000 + 50 * message.length);
}
