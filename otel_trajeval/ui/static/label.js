// A person's word on a run: agree with the judge, or say pass or fail, with the step at fault and a note.

/** The button on a step that fills in the form's "Step at fault", or empties it again. */
function faultButton(id) {
  const toggle = () => {
    const field = byId("fault");
    field.value = field.value === String(id) ? "" : id;
    field.dispatchEvent(new Event("input"));
  };
  return button("Mark at fault", toggle, {
    class: "fault",
    "aria-label": `Mark at fault: step ${id}`,
    "aria-pressed": String(byId("fault")?.value === String(id)),
  });
}

/** The conversation is built only once, so its buttons are brought into line with the form by hand. */
function markFault(id) {
  document.querySelector(".fault[aria-pressed=true]")?.setAttribute("aria-pressed", "false");
  byId(`step-${id}`)?.querySelector(".fault").setAttribute("aria-pressed", "true");
}

function labelText({ failed, step_ids: ids, category, note: text }) {
  const where = failed && ids.length > 0 && ` at step ${ids[0]}`;
  return [
    html("b", {}, failed ? "Fail" : "Pass"),
    where,
    category && `, ${titled(category).toLowerCase()}`,
    text && [": ", words(text)],
  ];
}

/** `next` is the address to go on to once the label is saved. */
function labelForm({ row, opened, verdict, label, label_tag: seen }, next) {
  // The draft keeps the tag of the label that it began from, by which the server sees that someone else came between.
  const draft = draftOf(`label ${opened}`, {
    tag: seen,
    step: String(label?.step_ids[0] ?? ""),
    category: label?.category ?? "",
    note: label?.note ?? "",
  });
  const conflict = draft.problem && draft.refusal?.label_tag !== undefined ? draft.refusal : null;
  const submit = (answer, message) =>
    save(draft, message, async () => {
      if (conflict) draft.tag = conflict.label_tag;
      await post("label", { key: row.key, tag: draft.tag, note: draft.note, ...answer });
      return next;
    });
  const fail = () => {
    const step = Number(draft.step);
    const stepIds = !draft.step ? [] : step === label?.step_ids[0] ? label.step_ids : [step];
    if (byId("fault").reportValidity())
      submit({ failed: true, step_ids: stepIds, category: draft.category || null }, "Labelled as a failure.");
  };
  const blamesAnother = draft.step && Number(draft.step) !== verdict.failure_steps[0]?.step_id;
  const categories = [["", "Not said"], ...server.categories.map((name) => [name, titled(name)])];
  const onkeydown = (event) => {
    if (event.key === "Enter") fail();
  };
  queueMicrotask(() => markFault(draft.step));
  return card(
    "Your verdict",
    label &&
      html(
        "p",
        { id: "label" },
        "Labelled ",
        labelText(label),
        " ",
        button("Remove", () => submit({ failed: null }, "The label is removed."), { class: "plain" }),
      ),
    html(
      "div",
      { class: "fields", "data-key": "fields" },
      labelled(
        ["Step at fault ", html("kbd", {}, "s")],
        textField(draft, "step", {
          id: "fault",
          inputmode: "numeric",
          pattern: "[1-9][0-9]*",
          title: "A step's number",
          "aria-keyshortcuts": "s",
          onkeydown,
        }),
      ),
      labelled("Category", select(categories, draft.category, { ...bound(draft, "category"), readonly: null })),
      labelled(
        ["Note ", html("kbd", {}, "n")],
        html(
          "textarea",
          {
            ...bound(draft, "note"),
            rows: 2,
            dir: "auto",
            "aria-keyshortcuts": "n",
            placeholder: "Why? Press Esc to use the keys again.",
          },
          draft.note,
        ),
      ),
    ),
    problemOf(draft),
    conflict &&
      html(
        "p",
        { "data-key": "theirs" },
        conflict.label ? ["Theirs is ", labelText(conflict.label)] : "It has no label now.",
        html("br"),
        "Choose again to replace it with yours.",
      ),
    html(
      "div",
      { class: "row choices", "data-key": "choices" },
      button("Agree", () => submit({ agree: true }, "You agreed with the judge."), {
        key: "a",
        class: "primary",
        disabled: verdict.outcome === "not_evaluated" || Boolean(blamesAnother),
      }),
      button("Pass", () => submit({ failed: false }, "Labelled as a pass."), { key: "p" }),
      button("Fail", fail, { key: "f" }),
    ),
  );
}
