// A run as a conversation: who said what to whom, and each call with its arguments and its result.

const ROLES = {
  root_cause: "Root cause",
  contender: "Possible cause",
  symptom: "Symptom",
  separate: "Separate failure",
};
const SPEECH = ["user", "llm", "agent"];
/** A longer run shows its two ends and the steps near those that matter. The rest wait behind a button. */
const LONG_RUN = 150;
const STEPS_AT_ONCE = 100;

const roleOf = (failure, place) => failure.role ?? (place ? "separate" : "root_cause");

/** What the steps of one run need to know of it. `mine` is false for the passing run shown beside it. */
function readingOf(run, { mine = true, differs = null } = {}) {
  const { steps, earlier_steps: earlier, final_output: answer } = run.trajectory;
  const failures = run.verdict.failure_steps.map((failure, place) => ({ ...failure, role: roleOf(failure, place) }));
  const all = [...earlier, ...steps];
  return {
    mine,
    differs,
    agent: run.row.agent ?? "Assistant",
    failures: Map.groupBy(failures, (failure) => failure.step_id),
    requests: Map.groupBy(all, (step) => step.requested_by),
    following: new Map(all.map((step, place) => [step, all[place + 1]])),
    answer: answer && steps.findLast((step) => step.type !== "user" && step.output.trim() === answer.trim()),
  };
}

function whoOf(step, reading) {
  const name = (text) => words(text, "b");
  const toward = (text) => text && [html("span", { class: "quiet" }, "to"), words(text)];
  const agent = step.agent ?? reading.agent;
  if (step.type === "user")
    return [name(step.name && step.name !== "user" ? step.name : "User"), toward(step.recipient)];
  if (step.type === "agent") return [name(step.name || agent), toward(step.recipient)];
  if (step.type !== "llm") {
    const verb = { tool: "calls", retrieval: "searches", handoff: "hands over", guardrail: "is checked by" }[step.type];
    return [
      name(agent),
      html("span", { class: "quiet" }, verb),
      words(step.name, "b", { class: "code" }),
      toward(step.recipient),
    ];
  }
  const requests = reading.requests.get(step.step_id);
  const isReply = step === reading.answer || (!requests && reading.following.get(step)?.type === "user");
  // A chat log's speaker may say more than the agent's name, as in "Planner (thought)". Any other name is the model's.
  const detail = step.name.startsWith(agent) ? step.name.slice(agent.length) : step.name;
  const asks = requests && !step.output && `asks for ${[...new Set(requests.map((call) => call.name))].join(", ")}`;
  return [
    name(agent),
    toward(step.recipient ?? (isReply && "User")),
    asks
      ? words(asks, "span", { class: "quiet" })
      : !step.recipient && detail !== "assistant" && words(detail, "small"),
  ];
}

function marksOf(step, reading, failures) {
  return [
    failures.slice(0, 1).map(({ role }) => tag(ROLES[role], role)),
    step.step_id === reading.differs && tag("First difference", "accent"),
    step === reading.answer && tag("Final answer", "accent"),
    step.status !== "ok" && tag(titled(step.status), step.status),
    step.retry_of && tag(`Retry of step ${step.retry_of}`, "neutral"),
    step.paused && tag("Did not run", "warning"),
    (step.input_lost || step.output_lost) && tag("Not recorded whole", "warning"),
    step.cut > 0 && tag(`${counted(step.cut, "character")} left out`, "warning"),
  ];
}

function textsOf(step, generous) {
  const isCall = !SPEECH.includes(step.type);
  const text = (field, code) => {
    const quoted = step.quote?.field === field ? [step.quote.start, step.quote.end] : null;
    return passage(step[field], { code, quoted, generous });
  };
  const part = (field, name) =>
    step[field] && html("div", { class: "part" }, html("small", {}, name), text(field, isCall));
  const error = (step.error !== step.output || step.quote?.field === "error") && part("error", "Error");
  const parts = present(
    isCall ? [part("input", "Arguments"), part("output", "Result"), error] : [part("input", "Was given"), error],
  );
  return [parts.length > 0 && html("div", { class: "call" }, parts), !isCall && step.output && text("output", false)];
}

/** In the review queue, a click anywhere on a step's first line marks the step. */
function pressFaultButton({ target, currentTarget }) {
  if (target.closest(".in-review") && !target.closest("button") && getSelection().isCollapsed)
    currentTarget.querySelector(".fault")?.click();
}

function stepOf(step, reading) {
  const id = step.step_id;
  const failures = reading.failures.get(id) ?? [];
  const isOwn = reading.mine && id > 0;
  const classes = [
    "step",
    step.type,
    step.type === "llm" && !step.output && "silent",
    failures.length && `blamed ${failures[0].role}`,
    id === reading.differs && "differs",
  ];
  return html(
    "li",
    {
      class: classes.filter(Boolean).join(" "),
      id: isOwn && `step-${id}`,
      tabindex: -1,
      style: step.depth > 0 && `--depth: ${Math.min(step.depth, 4)}`,
    },
    html("span", { class: "number" }, id > 0 && (isOwn ? stepLink(id, id) : id)),
    html(
      "div",
      { class: "said" },
      html(
        "div",
        { class: "who", onclick: pressFaultButton },
        whoOf(step, reading),
        marksOf(step, reading, failures),
        html(
          "span",
          { class: "end" },
          isOwn && server.live && faultButton(id),
          step.duration_ms > 0 && html("small", {}, duration(step.duration_ms)),
        ),
      ),
      failures.map((failure) => words(failure.explanation, "p", { class: "why" })),
      textsOf(step, failures.length > 0 || step === reading.answer),
    ),
  );
}

/** A stretch of steps that are not built until they are asked for. */
function gapOf(steps, reading) {
  const [first, last] = [steps[0].step_id, steps.at(-1).step_id];
  const open = () => {
    const [shown] = gap.open(0, STEPS_AT_ONCE);
    shown.focus({ preventScroll: true });
  };
  const which = steps.length > STEPS_AT_ONCE ? `the next ${STEPS_AT_ONCE} of ` : "";
  const gap = html("li", { class: "gap" }, button(`Show ${which}${counted(steps.length, "step")}`, open));
  gap.open = (from = 0, until = steps.length) => {
    const rest = (some) => (some.length ? [gapOf(some, reading)] : []);
    const shown = steps.slice(from, until).map((step) => stepOf(step, reading));
    gap.replaceWith(...rest(steps.slice(0, from)), ...shown, ...rest(steps.slice(until)));
    return shown;
  };
  gap.openAround = (id) =>
    reading.mine && first <= id && id <= last && gap.open(Math.max(id - first - 5, 0), id - first + 6);
  return gap;
}

function stepList(steps, reading) {
  const anchors = [...reading.failures.keys(), reading.differs, reading.answer?.step_id].filter(Boolean);
  const isShown = (step, place) =>
    steps.length <= LONG_RUN ||
    place < 10 ||
    place >= steps.length - 10 ||
    anchors.some((id) => Math.abs(id - step.step_id) <= 5);
  const [items, waiting] = [[], []];
  steps.forEach((step, place) => {
    if (!isShown(step, place)) return waiting.push(step);
    if (waiting.length) items.push(gapOf(waiting.splice(0), reading));
    items.push(stepOf(step, reading));
  });
  return html("ol", { class: `steps ${steps.length > LONG_RUN ? "long" : ""}` }, items);
}

const aside = (title, ...children) => html("details", { class: "aside" }, html("summary", {}, title), children);
const remark = (title, text) =>
  text && html("div", { class: "remark" }, html("b", {}, title), passage(text, { generous: true }));

/** What the agent had before the first step. */
function preamble({ system, tools, earlier_steps: earlier, task, steps }, reading) {
  const toolOf = (tool) =>
    html("div", {}, words(tool.name, "b", { class: "code" }), tool.description && passage(tool.description));
  return [
    system && aside("System prompt", passage(system)),
    tools.length > 0 &&
      aside(`${counted(tools.length, "tool")} offered`, html("div", { class: "stack" }, tools.map(toolOf))),
    earlier.length > 0 &&
      Object.assign(aside(`Earlier turns, ${counted(earlier.length, "step")}`, stepList(earlier, reading)), {
        open: earlier.length <= 8,
      }),
    !steps.some((step) => step.type === "user" && step.output.includes(task)) && remark("Task", task),
  ];
}

/** What came after the last step. */
function ending({ final_output: answer, error, expected, feedback, records }, reading) {
  const recordOf = ({ name, attributes }) =>
    html("div", {}, words(name, "b", { class: "code" }), passage(JSON.stringify(attributes), { code: true }));
  return [
    !reading.answer && remark("Final answer", answer),
    remark("The run ended with an error", error),
    remark("What was expected", expected),
    remark("What the user said afterwards", feedback),
    records.length > 0 &&
      aside(
        `${counted(records.length, "event")} from the application`,
        html("div", { class: "stack" }, records.map(recordOf)),
      ),
  ];
}

function conversationOf(run) {
  const reading = readingOf(run);
  return [preamble(run.trajectory, reading), stepList(run.trajectory.steps, reading), ending(run.trajectory, reading)];
}

/** Two runs side by side, lined up at the first step that differs. */
function comparisonOf(run, passing, { step, other_step: otherStep }) {
  const side = (one, mine, differs) => {
    const title = () => (mine ? "This run" : link(to("run", { key: one.row.key }), "The passing run"));
    const [reading, { steps }] = [readingOf(one, { mine, differs }), one.trajectory];
    const shared = differs ? differs - 1 : steps.length;
    const rest = shared < steps.length ? stepList(steps.slice(shared), reading) : note("This run has no more steps.");
    const part = (...children) =>
      html(
        "div",
        {},
        html("h3", { class: "row" }, title(), badge(one.row.outcome), tag(one.row.version, "neutral")),
        children,
      );
    return [
      part(preamble(one.trajectory, reading), stepList(steps.slice(0, shared), reading)),
      part(rest, ending(one.trajectory, reading)),
    ];
  };
  const [left, right] = [side(run, true, step), side(passing, false, otherStep)];
  const parting =
    step || otherStep
      ? `The runs first differ at step ${step ?? otherStep}, comparing calls before words`
      : "No step differs";
  return html(
    "div",
    { class: "pair" },
    left[0],
    right[0],
    html("p", { id: "difference", tabindex: -1 }, parting),
    left[1],
    right[1],
  );
}

/** A link to a step. Following it leaves no entry in the history, so Back still leaves the run. */
function stepLink(id, ...children) {
  const address = changed({ step: id });
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    rewrite(address);
    revealStep(id);
  };
  return html("a", { href: address, onclick }, children);
}

function revealStep(id) {
  for (const gap of document.querySelectorAll(".gap")) gap.openAround(Number(id));
  reveal(byId(`step-${id}`));
}

function reveal(node) {
  node?.scrollIntoView({ block: node.offsetHeight > innerHeight * 0.7 ? "start" : "center" });
  node?.focus({ preventScroll: true });
}

function openEverything(isOpen) {
  const each = (selector, act) => byId("conversation").querySelectorAll(selector).forEach(act);
  if (isOpen) each(".gap", (gap) => gap.open());
  each("details", (details) => (details.open = isOpen));
  each(".passage", (text) => text.setOpen(isOpen));
}
