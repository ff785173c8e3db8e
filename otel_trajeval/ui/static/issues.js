// The first screen: how the runs went, and the issues behind the failures.

const ISSUE_TABS = { active: ["open", "regressed"], resolved: ["resolved"], ignored: ["ignored"] };

const severityTag = ({ severity }) => severity && tag(titled(severity), severity);
const stateTag = ({ state }) => tag(titled(state), state);

/** The server lists every issue on which something was decided, even those of another agent. */
const isInScope = (issue) =>
  issue.runs > 0 || ["service", "agent"].every((name) => !scope()[name] || scope()[name] === issue[name]);

function totalsOf({ summary, review }) {
  const { runs, outcomes, failure_rate: rate, lower_bound: isLowerBound, corrected } = summary;
  const tile = (name, count, filters, detail, tone = "") =>
    html(
      "a",
      { class: `tile ${count ? tone : ""}`, href: to("runs", filters) },
      html("span", {}, name),
      html("strong", {}, figure(count)),
      html("small", {}, detail),
    );
  const failures = isLowerBound
    ? "at least this many"
    : rate && `${percent(rate.value)}${summary.sampled ? ", from a sample" : ""}`;
  return html(
    "div",
    { class: "tiles" },
    tile("Runs", runs, {}, corrected > 0 && `${figure(corrected)} corrected`),
    tile(
      "Failed",
      outcomes.fail,
      { outcome: "fail" },
      [failures, !isLowerBound && rate && [html("br"), interval(rate)]],
      "fail",
    ),
    tile("Not evaluated", outcomes.not_evaluated, { outcome: "not_evaluated" }, "left out of rates", "not_evaluated"),
    tile("To review", review.waiting, { review: "waiting" }, `of ${figure(summary.needs_review)} marked`),
  );
}

function issueRow(issue) {
  return html(
    "li",
    { class: "issue-row", "data-key": issue.id },
    html("span", { class: "state" }, severityTag(issue)),
    html(
      "div",
      { class: "what" },
      words(issue.title, "a", { class: "title", href: to("issue", { id: issue.id }) }),
      issue.cause !== issue.title && words(issue.cause, "p", { class: "quiet" }),
      html(
        "small",
        { class: "row" },
        stateTag(issue),
        words(issue.agent ?? issue.service),
        issue.last_ms && html("span", {}, "last seen ", timeOf(issue.last_ms)),
      ),
    ),
    trendOf(issue),
    html(
      "span",
      { class: "count" },
      html("strong", {}, figure(issue.runs)),
      html("small", {}, issue.runs === 1 ? "run" : "runs"),
    ),
  );
}

/** Failures that a model found, and that no model has put in an issue yet. */
function ungroupedOf(count) {
  const draft = draftOf("group");
  const group = () =>
    attempt(
      draft,
      async () => {
        toast((await post("group", {})).message);
        await draw();
      },
      "Not grouped.",
    );
  const how =
    server.live && server.model
      ? button(draft.busy ? "Grouping…" : `Group them with ${server.model}`, group)
      : html(
          "small",
          {},
          "A model groups them: ",
          html("code", {}, `trajeval issues group ${storeArgument()} --judge MODEL`),
        );
  const which = html(
    "p",
    {},
    link(to("runs", { issue: "ungrouped" }), counted(count, "failed run")),
    ` ${count === 1 ? "is" : "are"} in no issue yet.`,
  );
  return html("footer", { class: "row spread" }, which, how, problemOf(draft));
}

async function issuesScreen(params, overview) {
  if (!overview) return () => [titleBar("Issues"), noFigures()];
  const chosen = Object.hasOwn(ISSUE_TABS, params.state) ? params.state : "active";
  const under = (name) => overview.issues.filter((issue) => ISSUE_TABS[name].includes(issue.state) && isInScope(issue));
  const tab = (name) =>
    html(
      "a",
      { href: changed({ state: name === "active" ? null : name }), "aria-current": name === chosen && "true" },
      titled(name),
      " ",
      html("small", {}, figure(under(name).length)),
    );
  const issues = under(chosen);
  const limit = Number(params.limit) || 100;
  return () => [
    titleBar("Issues", overview.choices),
    server.notice && notice(server.notice),
    html(
      "section",
      { class: "card summary", "aria-label": "Totals" },
      totalsOf(overview),
      outcomeChart(overview.chart),
      overview.summary.lower_bound && note(overview.summary.lower_bound),
    ),
    html(
      "section",
      { class: "card flush", "data-key": "issues" },
      html("header", {}, html("nav", { class: "row tabs", "aria-label": "States" }, Object.keys(ISSUE_TABS).map(tab))),
      issues.length
        ? html("ol", { class: "list" }, issues.slice(0, limit).map(issueRow))
        : note(`No issue is ${chosen}.`),
      issues.length > limit &&
        html("p", {}, link(changed({ limit: issues.length }), `Show all ${figure(issues.length)}`)),
      overview.summary.ungrouped > 0 && ungroupedOf(overview.summary.ungrouped),
    ),
  ];
}
