// The screens that stand in for the others: an empty store, a missing token, and an error.

const welcome = (title, ...children) => html("section", { class: "card welcome" }, heading(title), children);

function emptyScreen() {
  if (!server.live)
    return welcome("No runs", note("The report was made from no runs. Check its store and its filters."));
  const endpoint = server.otlp ?? "http://127.0.0.1:4318";
  return welcome(
    "No runs yet",
    note("They appear here as soon as they are judged. You need not reload."),
    html("h2", {}, "Send traces from your agent"),
    !server.otlp && [
      html("p", {}, "Start the receiver on this store:"),
      command(`trajeval serve --store ${storeArgument()}`),
    ],
    html("p", {}, "Point your agent's OpenTelemetry exporter at the receiver:"),
    command(`export OTEL_EXPORTER_OTLP_ENDPOINT=${endpoint}\nexport OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf`),
    html("h2", {}, "Or judge runs that you have saved"),
    command(`trajeval diagnose traces.jsonl --store ${storeArgument()}`),
  );
}

function tokenScreen() {
  const draft = draftOf("token");
  const enter = () => {
    memory.trajevalToken = draft.token.trim().replace(/^.*#token=/, "");
    draft.problem = "That token was not accepted.";
    navigate();
  };
  const field = textField(draft, "token", { type: "password", required: true });
  return welcome(
    "This page needs its token",
    note("Open the address that trajeval printed when it started, or paste that address or its token here."),
    form(
      enter,
      { class: "stack" },
      labelled("Token", field),
      problemOf(draft),
      html("div", {}, html("button", { class: "primary" }, "Open")),
    ),
  );
}

const errorScreen = (error) =>
  welcome(
    "This cannot be shown",
    words(error.message, "p", { role: "alert" }),
    html("p", {}, link("#/issues", "Go to the issues")),
  );
