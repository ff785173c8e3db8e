// The controls that narrow a screen. Each reads the address and writes to it.

const AGES = [
  ["", "Any time"],
  ["1h", "Last hour"],
  ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
];

/** A list to choose from. A value in the address that the list lacks is added, so that no filter is ever unseen. */
function chooser(name, options) {
  const chosen = route().params[name];
  const unlisted =
    chosen && !options.some(([value]) => value === chosen) ? [[chosen, `${titled(name)} ${chosen}`]] : [];
  const onchange = (event) => go(changed({ [name]: event.target.value }));
  return select([...options, ...unlisted], chosen, {
    "aria-label": titled(name),
    "data-key": name,
    class: chosen && "chosen",
    onchange,
  });
}

/** A filter that has no list of its own, as a link that removes it. */
function chip(name, value = route().params[name]) {
  const attributes = {
    class: "button chosen",
    href: changed({ [name]: null }),
    "aria-label": `Remove the filter ${titled(name)}: ${value}`,
  };
  return route().params[name] && html("a", attributes, `${titled(name)}:`, words(value), "×");
}

function scopeFilters(choices = {}) {
  const { params } = route();
  const one = (name) => {
    const values = choices[name] ?? [];
    const options = values.map((value) => [value, name === "category" ? titled(value) : value]);
    return (values.length > 1 || params[name]) && chooser(name, [["", `Any ${name}`], ...options]);
  };
  return [EXPORT_SCOPE.map(one), EXPORT ? chip("since") : [one("judge"), chooser("since", AGES)], chip("until")];
}

/** Typing makes one entry in the history, not one for each letter. */
function searchBox() {
  const oninput = ({ target }) => {
    if (route().params.q && target.value) rewrite(changed({ q: target.value }));
    else history.pushState(null, "", changed({ q: target.value }));
    navigate({ delay: 150 });
  };
  const hints = {
    placeholder: "Search text, tools, rules and ids",
    "aria-label": "Search runs",
    "aria-keyshortcuts": "/",
  };
  return html("input", { id: "search", type: "search", dir: "auto", value: route().params.q ?? "", oninput, ...hints });
}

/** A screen's title, with the filters of the scope beside it. */
const titleBar = (title, choices) =>
  html("header", { class: "row spread" }, heading(title), html("div", { class: "row filters" }, scopeFilters(choices)));

const noFigures = () =>
  notice("No run matches, or this export has no figures for these filters. ", link(to("runs"), "List the runs"), ".");
