// The page's state, its filters, the list of runs and the keyboard.

const PAGE_RUNS = 25;
const FIRST_PATTERNS = 6;
const DAY_MS = 86_400_000;
const URGENCY = { fail: 0, not_evaluated: 1, pass: 2, no_findings: 2 };
const FACETS = { outcome: titled, category: titled, service: String, agent: String, version: String, judge: String, day: String };

const data = JSON.parse(byId("data").textContent);
data.patterns.forEach((pattern, rank) => (pattern.rank = rank));
const allRuns = data.runs.map(runFrom);
const ordered = allRuns.toSorted((first, second) => URGENCY[first.outcome] - URGENCY[second.outcome] || second.time - first.time);
const selects = new Map();
const state = { matching: [], listed: [], history: null, pattern: null, patternLimit: FIRST_PATTERNS, page: 0, open: null };

function runFrom(row, index) {
  const run = { index };
  data.columns.forEach((name, column) => (run[name] = row[column]));
  run.pattern = data.patterns[run.pattern] ?? null;
  if (run.trace === true) run.trace = run.id;
  run.category = run.pattern?.category ?? null;
  run.day = run.time ? Math.floor(run.time / DAY_MS) : null;
  return run;
}

function addFilters() {
  for (const [facet, word] of Object.entries(FACETS)) {
    const values = groupBy(allRuns, (run) => [run[facet]]).map(([value]) => value).sort();
    if (values.length < 2) continue;
    const nameOf = facet === "day" ? (day) => moment(day * DAY_MS).slice(0, 10) : word;
    const options = values.map((value) => html("option", { value }, nameOf(value)));
    const select = html("select", { "aria-label": titled(facet), change: applyFilters }, html("option", { value: "" }, `Any ${facet}`), options);
    selects.set(facet, select);
    byId("clear").before(select);
  }
}

function applyFilters() {
  const chosen = [...selects].filter(([, select]) => select.value).map(([facet, select]) => [facet, select.value]);
  const sought = byId("search").value.trim().toLowerCase();
  const textOf = (run) => (run.text ??= [run.id, run.case, run.task, run.reason, ...run.rules].join(" ").toLowerCase());
  state.matching = ordered.filter((run) => chosen.every(([facet, value]) => String(run[facet]) === value) && (!sought || textOf(run).includes(sought)));
  state.history = historyOf(state.matching);
  for (const select of selects.values()) select.classList.toggle("set", Boolean(select.value));
  drawTiles(state.matching);
  drawHistory(state.matching, state.history);
  drawCategories(state.matching, selects.has("category") ? chooseCategory : null);
  drawEfficiency(state.matching, data.measures);
  drawStanding(state.matching, data.dimensions);
  choosePattern(null);
}

function chooseCategory(category) {
  selects.get("category").value = category;
  applyFilters();
  selects.get("category").focus();
}

/** A pattern narrows only the list of runs, so that the others stay in view. */
function choosePattern(pattern) {
  state.pattern = pattern;
  state.listed = pattern ? state.matching.filter((run) => run.pattern === pattern) : state.matching;
  byId("clear").hidden = state.listed.length === allRuns.length && !byId("search").value && !pattern;
  listPatterns();
  listRuns(0);
}

function listPatterns() {
  const choose = (pattern) => {
    choosePattern(pattern === state.pattern ? null : pattern);
    (state.pattern ? byId("runs-title") : document.querySelector(`[data-key="pattern ${pattern.rank}"]`)).focus();
    if (state.pattern) byId("runs-title").scrollIntoView();
  };
  drawPatterns(state.matching, state.history, { limit: state.patternLimit, chosen: state.pattern, choose });
}

function listRuns(page) {
  const { listed, pattern } = state;
  const [start, end] = [page * PAGE_RUNS, Math.min((page + 1) * PAGE_RUNS, listed.length)];
  state.page = page;
  show(byId("runs-title"), "Runs", pattern && tag(`${titled(pattern.category)}${pattern.tool ? ` in ${pattern.tool}` : ""}`));
  show(byId("runs").tBodies[0], listed.slice(start, end).map(runRow));
  show(byId("page"), listed.length ? `${figure(start + 1)} to ${figure(end)} of ${figure(listed.length)}` : "No run matches.");
  byId("previous-page").disabled = page === 0;
  byId("next-page").disabled = end === listed.length;
}

function runRow(run) {
  const line = (text, more = "") => text && html("span", { class: `clipped ${more}`, title: text }, text);
  const click = (event) => {
    event.preventDefault();
    openRun(run);
  };
  const link = html("a", { href: `#run-${run.index}`, id: `link-${run.index}`, class: "clipped" }, html("code", {}, run.id));
  const cells = [outcomeBadge(run.outcome), [link, line(run.case, "quiet")], [line(run.reason), line(run.task, "quiet")], line(run.version), run.time && moment(run.time)];
  return html("tr", { click }, cells.map((cell) => html("td", {}, cell)));
}

async function openRun(run) {
  state.open = run;
  const details = await detailsOf(run, data);
  if (state.open !== run) return;
  const place = state.listed.indexOf(run);
  show(byId("run-title"), outcomeBadge(run.outcome), html("code", { class: "clipped" }, run.id));
  show(byId("run-body"), runView(run, details, data));
  byId("previous-run").disabled = place <= 0;
  byId("next-run").disabled = place === state.listed.length - 1;
  history.replaceState(null, "", `#run-${run.index}`);
  if (!byId("run").open) byId("run").showModal();
  if (!byId("run").contains(document.activeElement) || document.activeElement.disabled) byId("run-body").focus();
  byId("run-body").scrollTop = 0;
}

function focusRun(run) {
  const place = state.listed.indexOf(run);
  if (place < 0) return;
  if (Math.floor(place / PAGE_RUNS) !== state.page) listRuns(Math.floor(place / PAGE_RUNS));
  byId(`link-${run.index}`).focus();
}

function moveBy(distance) {
  const current = state.open ?? allRuns[/^link-(\d+)$/.exec(document.activeElement.id)?.[1]];
  const next = state.listed[current ? state.listed.indexOf(current) + distance : state.page * PAGE_RUNS];
  if (next) (state.open ? openRun : focusRun)(next);
}

function afterClosing() {
  const run = state.open;
  state.open = null;
  history.replaceState(null, "", location.href.split("#")[0]);
  focusRun(run);
}

function openLinkedRun() {
  const run = allRuns[/^#run-(\d+)$/.exec(location.hash)?.[1]];
  if (run) openRun(run);
}

function onKey(event) {
  const action = { j: () => moveBy(1), k: () => moveBy(-1), "/": () => byId("search").focus() }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  event.preventDefault();
  action();
}

function clearFilters() {
  for (const control of [byId("search"), ...selects.values()]) control.value = "";
  applyFilters();
  byId("search").focus();
}

function switchTheme() {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
}

function describeScope() {
  const names = (facet) => groupBy(allRuns, (run) => [run[facet]]).map(([name]) => name);
  const few = (found) => found.slice(0, 3).join(", ") + (found.length > 3 ? ` and ${found.length - 3} more` : "");
  const span = historyOf(allRuns);
  const judges = names("judge");
  const parts = [few(names("service")), span && `${moment(span.first)} to ${moment(span.last)} UTC`, judges.length && `Judge: ${few(judges)}`];
  show(byId("scope"), parts.filter(Boolean).join(" · "));
}

const CLICKS = {
  theme: switchTheme,
  clear: clearFilters,
  "more-patterns": () => {
    state.patternLimit += 25;
    listPatterns();
  },
  "previous-page": () => listRuns(state.page - 1),
  "next-page": () => listRuns(state.page + 1),
  "previous-run": () => moveBy(-1),
  "next-run": () => moveBy(1),
  "close-run": () => byId("run").close(),
  run: (event) => event.target === byId("run") && byId("run").close(),
};
for (const [id, action] of Object.entries(CLICKS)) byId(id).addEventListener("click", action);
byId("search").addEventListener("input", applyFilters);
byId("run").addEventListener("close", afterClosing);
addEventListener("keydown", onKey);
addEventListener("hashchange", openLinkedRun);
addEventListener("resize", () => drawHistory(state.matching, state.history));

for (const column of ["version", "time"]) byId("runs").classList.toggle(`no-${column}`, !allRuns.some((run) => run[column]));
describeScope();
addFilters();
applyFilters();
openLinkedRun();
