// The list of runs, with its filters and its search.

const PAGE_RUNS = 50;
const FACETS = ["outcome", "review", "issue", "rule", "unchecked", "case", "time", "q"];
const OUTCOMES = [
  ["", "Any outcome"],
  ...["fail", "not_evaluated", "pass", "no_findings"].map((name) => [name, titled(name)]),
];
const REVIEWS = [
  ["", "Any review state"],
  ["waiting", "Waiting for review"],
  ["marked", "Marked for review"],
  ["unlabelled", "Not labelled"],
  ["labelled", "Labelled"],
  ["corrected", "Corrected by a person"],
];

function labelTag(row) {
  if (row.label) return tag(row.corrected ? "Corrected" : `Labelled ${row.label}`, "accent");
  return row.review.length > 0 && tag("To review", "warning");
}

/** A random id says little, so the run's case or the start of the id stands for it. */
const shortName = ({ id, case: name }) => (/^[0-9a-f-]{32,}$/.test(id) ? (name ?? id.slice(0, 8)) : id);

function runRow(row) {
  const why = row.outcome === "fail" || row.outcome === "not_evaluated" ? row.reason : row.review[0];
  return html(
    "li",
    { class: "run-row", "data-key": row.key },
    html("span", { class: "state" }, badge(row.outcome), labelTag(row)),
    html(
      "div",
      { class: "what" },
      words(row.task || row.id, "a", { class: "title", href: to("run", { key: row.key }) }),
      words(why, "p", { class: "quiet" }),
    ),
    html("small", { class: "whose" }, words(row.agent ?? row.service), tag(row.version, "neutral")),
    html("small", { class: "when" }, timeOf(row.time_ms), words(shortName(row))),
  );
}

const loadRuns = (params) => get("runs", { ...params, limit: PAGE_RUNS });

/** One page of runs, as `loadRuns` gives it. */
function runList({ total, offset, runs }, ...controls) {
  listed = runs.map((row) => row.key);
  const turn = (text, at, disabled) => button(text, () => go(changed({ offset: at || null })), { disabled });
  const range = runs.length > 0 && `${figure(offset + 1)} to ${figure(offset + runs.length)} of ${figure(total)}`;
  return html(
    "section",
    { class: "card flush", "data-key": "runs" },
    html(
      "header",
      { class: "row spread" },
      html("h2", { id: "total", "aria-live": "polite" }, counted(total, "run")),
      controls,
    ),
    runs.length ? html("ol", { class: "list" }, runs.map(runRow)) : note("No run matches."),
    (total > PAGE_RUNS || offset > 0) &&
      html(
        "footer",
        { class: "row spread" },
        html("small", {}, range),
        html(
          "span",
          { class: "row" },
          turn("Newer", Math.max(offset - PAGE_RUNS, 0), !offset),
          turn("Older", offset + PAGE_RUNS, offset + PAGE_RUNS >= total),
        ),
      ),
  );
}

async function runsScreen(params, overview) {
  const filters = pick(params, [...SCOPE, ...FACETS]);
  const page = await loadRuns({ ...filters, ...pick(params, ["offset"]) });
  const rules = Object.keys(overview?.summary.violations ?? {}).map((rule) => [rule, rule]);
  const issue = overview?.issues.find(({ id }) => id === params.issue);
  return () => [
    titleBar("Runs", overview?.choices),
    html(
      "div",
      { class: "row filters", role: "search" },
      searchBox(),
      chooser("outcome", OUTCOMES),
      chooser("review", REVIEWS),
      (rules.length > 0 || params.rule) && chooser("rule", [["", "Any rule"], ...rules]),
      chip("issue", issue?.title),
      ["time", "unchecked", "case"].map((name) => chip(name)),
    ),
    runList(page, Object.keys(filters).length > 0 && link("#/runs", "Clear filters")),
  ];
}
