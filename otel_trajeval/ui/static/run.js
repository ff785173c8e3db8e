// The screen of one run: the conversation, with the diagnosis beside it. The review queue shows the same.

/** The runs of the list that was last shown, so that a reader can go through them without going back. */
let listed = [];

/** Fetch a run, and the passing run beside it if the address asks for that. */
async function loadRun({ key, judge, compare }) {
  // A revision changes the run's own key, so drafts are kept under the one in the address.
  const run = { ...(await get("run", { key, judge })), opened: key };
  if (!compare || !run.passing) return run;
  const difference = await get("compare", { key, judge });
  return { ...run, difference, beside: await get("run", { key: difference.key, judge }) };
}

function runHeader({ row, verdict, issues, trace_url: traceUrl }, ...controls) {
  const issueLink = (issue) =>
    html(
      "span",
      {},
      link(to("issue", { id: issue.id }), words(issue.title)),
      issue.state !== "open" && [" ", tag(titled(issue.state), issue.state)],
    );
  return html(
    "header",
    { class: "stack run-header" },
    html(
      "div",
      { class: "row spread" },
      html("span", { class: "row" }, badge(row.outcome), labelTag(row), words(row.id, "code", { class: "quiet" })),
      html("span", { class: "row" }, controls),
    ),
    heading(row.task || row.id),
    facts({
      Service: words(row.service),
      Agent: words(row.agent),
      Version: words(row.version),
      Case: row.case && link(addressOf("runs", { case: row.case }), words(row.case)),
      Started: row.time_ms && fullMoment(row.time_ms),
      Revision: verdict?.revision > 1 && verdict.revision,
      Trace:
        /^https?:/i.test(traceUrl) &&
        html("a", { href: traceUrl, target: "_blank", rel: "noreferrer noopener" }, "Open the trace"),
      [issues.length > 1 ? "Issues" : "Issue"]:
        issues.length > 0 && html("span", { class: "issue-links" }, issues.map(issueLink)),
    }),
  );
}

function conversationCard(run) {
  const { row, verdict, trajectory, beside } = run;
  if (!trajectory)
    return card(
      "Conversation",
      note("The steps of this run were not kept. A store keeps them, and a file of verdicts does not."),
    );
  const key = `${route().name} ${row.key} ${verdict.revision} ${beside?.row.key}`;
  const isOpen = byId("conversation")?.dataset.open === key;
  const toggle = () => {
    byId("conversation").dataset.open = isOpen ? "" : key;
    openEverything(!isOpen);
    redraw();
  };
  const root = verdict.failure_steps[0];
  const build = () => (beside?.trajectory ? comparisonOf(run, beside, run.difference) : conversationOf(run));
  return html(
    "section",
    { class: "card flush conversation" },
    html(
      "header",
      { class: "row spread" },
      html("h2", {}, counted(trajectory.steps.length, "step")),
      html(
        "span",
        { class: "row" },
        root && button("Root cause", () => revealStep(root.step_id), { key: "r" }),
        run.passing &&
          button("Compare with a pass", () => go(changed({ compare: beside ? null : 1, step: null })), {
            key: "c",
            "aria-pressed": String(Boolean(beside)),
          }),
        button(isOpen ? "Fold all" : "Open all", toggle, { key: "o" }),
      ),
    ),
    beside && !beside.trajectory && notice(beside.omitted ?? "The steps of the passing run were not kept."),
    kept(key, build, { id: "conversation" }),
  );
}

function moveForm({ row, opened, issues: own }, issues) {
  const draft = draftOf(`move ${opened}`);
  const others = issues.filter((issue) => isSameAgent(issue, row) && !own.some(({ id }) => id === issue.id));
  const isNew = draft.into === "new";
  const target = isNew ? { title: draft.title } : { into: draft.into };
  const move = () => save(draft, "The run is moved.", () => post("issue/move", { key: row.key, ...target }));
  const fields = [
    issueChooser(draft, [...others, { id: "new", title: "A new issue" }], { "aria-label": "The issue to move it to" }),
    isNew &&
      textField(draft, "title", { required: true, "aria-label": "The new issue's title", placeholder: "Its title" }),
  ];
  return card(
    "Move to another issue",
    form(move, { class: "row inline" }, fields, html("button", {}, "Move")),
    problemOf(draft),
  );
}

/** `panels` go beside the conversation, above what else was found. */
function runBody(run, panels, issues = []) {
  return [
    run.omitted && notice(run.omitted),
    run.verdict &&
      html(
        "div",
        { class: `run in-${route().name}`, "data-key": run.opened },
        html(
          "section",
          { class: "stack panels", "aria-label": "What was found", tabindex: 0 },
          panels,
          findingsOf(run),
          server.live && run.row.outcome === "fail" && moveForm(run, issues),
        ),
        conversationCard(run),
      ),
  ];
}

/** Links to the runs before and after, given as addresses. */
const neighbours = (previous, next) => [
  button("Previous", () => go(previous), { key: "k", disabled: !previous }),
  button("Next", () => go(next), { key: "j", disabled: !next }),
];

async function runScreen(params, overview) {
  const run = await loadRun(params);
  const place = listed.indexOf(run.row.key);
  const [previous, next] = [place - 1, place + 1].map((at) => listed[at] && to("run", { key: listed[at] }));
  return () => [
    runHeader(run, place >= 0 && neighbours(previous, next)),
    run.verdict ? null : sentence(run.row.reason),
    runBody(
      run,
      run.verdict && [
        diagnosisOf(run),
        server.live ? labelForm(run) : run.label && card("A person's verdict", html("p", {}, labelText(run.label))),
      ],
      overview?.issues,
    ),
  ];
}
