// The screen of one issue: its cause, its fix, its runs, and what a person can do about it.

const isSameAgent = (one, other) => one.service === other.service && one.agent === other.agent;
const issueChooser = (draft, issues, attributes) =>
  select([["", "Choose an issue"], ...issues.map((issue) => [issue.id, issue.title])], draft.into, {
    ...bound(draft, "into"),
    readonly: null,
    required: true,
    ...attributes,
  });

/** The decisions that ask something first. Each has the name of its field, and is saved by api/issue/NAME. */
const DECISIONS = {
  resolve: {
    field: "version",
    asks: "Fixed as of version (leave it empty for now)",
    done: "Resolved. A later run of this cause will bring it back.",
  },
  ignore: { field: "reason", asks: "Why is this acceptable? The judge is told.", done: "Ignored." },
  rename: { field: "title", asks: "Title", done: "Renamed." },
  merge: { field: "into", asks: "Merge into", done: "Merged." },
};

function decisionForm(issue, draft, others) {
  const { field, asks, done } = DECISIONS[draft.decision];
  const submit = () =>
    save(draft, done, async () => {
      await post(`issue/${draft.decision}`, { id: issue.id, [field]: draft[field]?.trim() || null });
      return field === "into" ? to("issue", { id: draft.into }) : null;
    });
  const control =
    field === "into"
      ? issueChooser(draft, others, { id: "decision" })
      : textField(draft, field, { id: "decision", required: field !== "version" });
  const buttons = [
    html("button", { class: "primary" }, `${titled(draft.decision)} the issue`),
    button("Cancel", () => discard(draft)),
  ];
  return form(
    submit,
    { class: "card decision", "data-key": draft.decision },
    labelled(asks, control),
    html("div", { class: "row" }, buttons),
  );
}

function decisionsOf(issue, draft, others) {
  const ask = (decision, attributes) => {
    const begin = () => {
      edit(draft, { decision, problem: null });
      byId("decision").focus();
    };
    return button(titled(decision), begin, {
      "data-key": decision,
      "aria-expanded": String(draft.decision === decision),
      ...attributes,
    });
  };
  const isActive = ISSUE_TABS.active.includes(issue.state);
  return [
    isActive
      ? [ask("resolve", { class: "primary" }), ask("ignore")]
      : button("Reopen", () => save(draft, "Reopened.", () => post("issue/reopen", { id: issue.id }))),
    ask("rename"),
    others.length > 0 && ask("merge"),
  ];
}

function download(name, blob) {
  const address = URL.createObjectURL(blob);
  html("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

/** A proposed rule changes nothing until it is accepted. */
function proposalOf(draft) {
  const { report, diff, proposal } = draft.proposed;
  const accept = () => save(draft, "The rule is in the policy.", () => post("issue/accept", { proposal }));
  const line = (text) => html("span", { class: { "+": "pass", "-": "fail" }[text[0]] }, `${text}\n`);
  return [
    command(report),
    diff && html("pre", { class: "command diff" }, diff.trimEnd().split("\n").map(line)),
    html(
      "div",
      { class: "row" },
      proposal && button("Accept into the policy", accept, { class: "primary" }),
      button("Discard", () => discard(draft)),
    ),
  ];
}

function mendingOf({ id, markdown, category, rule: broken }) {
  const draft = draftOf(`mend ${id}`);
  const ticket = () => download(`issue-${id}.md`, new Blob([markdown], { type: "text/markdown" }));
  const cases = () =>
    attempt(
      draft,
      async () => download(`cases-${id}.zip`, await (await send("issue/cases", { id })).blob()),
      "No cases were written.",
    );
  const rule = () =>
    attempt(draft, async () => (draft.proposed = await post("issue/rule", { id })), "No rule was proposed.");
  const needsRule = !(broken && category === "policy_violation");
  const canPropose = server.live && server.model;
  return card(
    "Keep it from coming back",
    html(
      "div",
      { class: "row" },
      button("Download a ticket", ticket),
      server.live && button("Download regression cases", cases),
      needsRule && canPropose && button(`Propose a rule with ${server.model}`, rule),
      draft.busy && html("small", { role: "status" }, "Working…"),
    ),
    needsRule &&
      !canPropose &&
      html(
        "small",
        {},
        "A model can propose a rule for it: ",
        html("code", {}, `trajeval issues rule ${storeArgument()} ${id} --judge MODEL`),
      ),
    problemOf(draft),
    draft.proposed && proposalOf(draft),
  );
}

async function issueScreen(params, overview) {
  const issue = await get("issue", { ...scope(), id: params.id });
  const page = await loadRuns({ ...scope(), ...pick(params, ["offset"]), issue: issue.id });
  const others = overview.issues.filter((other) => other.id !== issue.id && isSameAgent(other, issue));
  const about = facts({
    Runs: `${figure(issue.runs)} (${percent(issue.rate)})`,
    "Last seen": issue.last_ms && fullMoment(issue.last_ms),
    "Since it was resolved": issue.regressions > 0 && counted(issue.regressions, "run"),
    Service: words(issue.service),
    Agent: words(issue.agent),
    Category: issue.category && titled(issue.category),
    Tool: words(issue.tool, "code"),
    Rule: words(issue.rule, "code"),
    "Resolved as of": words(issue.resolved_version),
  });
  return () => {
    const draft = draftOf(`issue ${issue.id}`, { title: issue.title });
    return [
      html(
        "header",
        { class: "stack run-header" },
        html(
          "div",
          { class: "row spread" },
          html(
            "span",
            { class: "row", id: "standing" },
            stateTag(issue),
            issue.severity && tag(`${titled(issue.severity)} severity`, issue.severity),
            words(issue.id, "code", { class: "quiet" }),
          ),
          html(
            "span",
            { class: "row" },
            Object.keys(scope()).map((name) => chip(name)),
            server.live && decisionsOf(issue, draft, others),
          ),
        ),
        heading(issue.title),
      ),
      draft.decision && decisionForm(issue, draft, others),
      problemOf(draft),
      html(
        "div",
        { class: "issue" },
        html(
          "div",
          { class: "stack" },
          card(
            "Cause, as its latest run shows it",
            sentence(issue.cause) || note("It has no run here."),
            issue.fix && html("div", { class: "fix" }, html("b", {}, "Fix"), sentence(issue.fix)),
            issue.reason && notice("Ignored: ", words(issue.reason)),
          ),
          mendingOf(issue),
        ),
        card("How often", trendOf(issue), about),
      ),
      runList(page, link(to("runs", { issue: issue.id }), "Search and filter them")),
    ];
  };
}
